"""The pipeline behind every command that makes traces: resume, load, produce, store, grade.

A command plans its traces as a `Producer`, which stays in its process, and says how one is computed as a `Work`,
which goes to each engine. Only the command's own process writes the run.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from agents.errors import UserError
from harness.common.arguments import Progress
from harness.common.concurrency import on_interrupt, write
from harness.engine.loaded_model import check_same_model
from harness.pipeline.dates import check_one_date
from harness.pipeline.grading import Grading, grade_stored, ungraded
from harness.pipeline.retries import failing_one_trace, process
from harness.pipeline.work import ModelInfo, Produced, SharedModel, Work, WorkerPool, local_worker
from harness.runs.activations import Activations
from harness.runs.checkpoints import Checkpoint, update_manifest
from harness.runs.labels import first_labels
from harness.runs.manifest import Kind, Manifest, RunRequest
from harness.runs.settings import GradeSettings, WorkerSettings
from harness.runs.store import DAMAGED, Run
from harness.runs.stored import LabelSet, StoredLabels, StoredTrace
from harness.runs.summary import Summary, summarize
from harness.runs.timings import timed
from tasks.base import Instance


class Producer[Order](ABC):
    timed = False
    """Whether the run records its throughput."""
    backlog = 0
    """Orders that may be waiting for one engine, which the other engines must be able to see past."""

    def __init__(self, request: RunRequest, work: Work[Order, Produced], settings: WorkerSettings) -> None:
        self.request, self.work, self.settings = request, work, settings

    @abstractmethod
    def order(self, id: str) -> Order:
        """What to send to an engine for this trace. It is called after `admit`."""

    def key(self, id: str) -> str:
        """Traces with the same key go to the same engine."""
        return id

    def instances(self, ids: Sequence[str]) -> Mapping[str, Instance]:
        """By trace, where the work has a task."""
        return {}

    def given_labels(self, stored: StoredTrace) -> LabelSet:
        """Labels that come with the input. Stored traces take them again at every resume."""
        return {}

    def given_columns(self, stored: StoredTrace) -> dict[str, str]:
        """The same for columns."""
        return {}

    def admit(self, ids: Sequence[str], workers: WorkerPool[Order, Produced]) -> Manifest:
        """The run's manifest. This is the place to check `ids` against the model, before any is computed."""
        return manifest_for(self.request, workers.info)

    def store(self, run: Run, stored: StoredTrace, activations: Activations, labels: StoredLabels) -> None:
        run.add(stored, activations, labels)


def manifest_for(request: RunRequest, info: ModelInfo) -> Manifest:
    # A file without reasoning may have dropped it, so of an imported trace nothing is known.
    sampled = not request.forced and request.kind is not Kind.PROMPTS and request.origin is not Kind.IMPORTED
    made_on = info.model_dump(include={"layers", "width", "environment", "revision", "adapter"})
    return Manifest(**dict(request), **made_on, can_think=info.can_think and sampled)


def collect_run[Order](
    out: str | Path, producer: Producer[Order], progress: Progress, load: SharedModel = None
) -> Summary:
    """Start the run `out`, or finish what an earlier call left."""
    with Run.writing(out, create=True) as run:
        fill_run(run, producer, progress, load)
    return summarize(out)


def fill_run[Order](run: Run, producer: Producer[Order], progress: Progress, load: SharedModel = None) -> None:
    """Make and grade what a locked run lacks of the producer's plan.

    If nothing is to be made, no model is loaded, unless that alone can show that a moved model is the run's.
    """
    run.check_resumable(producer.request)
    whole = _resume(run, producer) if run.has_traces else set()
    to_make, task = [id for id in producer.request.plan if id not in whole], producer.work.task
    to_grade = ungraded(run, filter(whole.__contains__, producer.request.plan)) if task and whole else []
    instances = producer.instances(to_make + to_grade)
    if to_make:
        work = replace(producer.work, instances=list(instances.values()))
        with start_workers(work, producer.settings, load) as workers:
            manifest = producer.admit(to_make, workers)
            run.check_resumable(manifest)
            check_one_date(run, manifest.settings, workers)
            update_manifest(run, manifest)
            _set_aside(run, [id for id in run.ids() if id not in whole], "traces", "activations", "labels")
            ids = [id for id in to_make if id in manifest.plan] + to_grade
            _produce(run, producer, workers, ids, instances, progress)
        return
    _follow_moves(run, producer, load)
    if task:
        grade_stored(run, task, instances, GradeSettings().concurrency, progress)


@contextmanager
def start_workers[Order, Made](
    work: Work[Order, Made], settings: WorkerSettings, load: SharedModel = None
) -> Iterator[WorkerPool[Order, Made]]:
    """A pool with its task prepared and its models loaded."""
    if settings.workers == 1:
        with on_interrupt(), local_worker(work, load) as worker:
            yield worker
        return
    if not find_spec("ray"):
        raise UserError("--workers needs Ray: pip install 'rollprobe[ray]'")
    from harness.pipeline.cluster.pool import on_ray

    with on_interrupt(), on_ray(work, settings) as pool:
        yield pool


def _follow_moves[Order](run: Run, producer: Producer[Order], load: SharedModel) -> None:
    """Record where a finished run's model and data are now, so that later commands find them, and what was not read."""
    moved, named = run.manifest.with_paths_of(producer.request), producer.request.settings
    moved = moved.model_copy(update={"unread": producer.request.unread, "left_out": producer.request.left_out})
    if producer.request.names_another_model(moved):
        with start_workers(producer.work, producer.settings, load) as workers:
            check_same_model(run.path, moved.environment, named.model, workers.info.environment)
            settings = moved.settings.model_copy(update=named.model_dump(include={"model", "revision", "adapter"}))
            found = workers.info.model_dump(include={"revision", "adapter"})
            moved = moved.model_copy(update={"settings": settings, **found})
    if moved != run.manifest:
        run.write_manifest(moved)


def _resume[Order](run: Run, producer: Producer[Order]) -> set[str]:
    """The stored traces that are whole, with their labels brought up to date. Lost labels cost no new trace."""
    whole, changed, lost = set(), {}, []
    for stored in filter(None, map(run.intact_trace, ids := run.ids())):
        whole.add(stored.id)
        if not (held := run.intact_labels(stored.id)):
            lost.append(stored.id)
        if (labels := _labels(run, producer, stored, held)) != held:
            changed[stored.id] = labels
    if len(whole) < len(ids) and run.recapture_stage.exists:
        raise UserError(f"a recapture of {run.path} was interrupted; run it again before anything else")
    _set_aside(run, lost, "labels")
    for id, labels in changed.items():
        run.write_labels(id, labels)
    return whole


def _labels[Order](run: Run, producer: Producer[Order], stored: StoredTrace, held: StoredLabels | None) -> StoredLabels:
    labels, given = held or first_labels(stored, run.manifest.can_think), producer.given_labels(stored)
    columns = producer.given_columns(stored)
    return labels.model_copy(update={"task": labels.task | given, "columns": columns}) if given or columns else labels


def _set_aside(run: Run, ids: list[str], *parts: str) -> None:
    if ids:
        logging.getLogger(__name__).warning(
            f"{len(ids)} traces, such as {ids[0]}, have missing or damaged files. Their {', '.join(parts)} are made "
            f"again, and what was there is kept in {run.path / DAMAGED}."
        )
    for id in ids:
        run.set_aside(id, *parts)


def _produce[Order](
    run: Run,
    producer: Producer[Order],
    workers: WorkerPool[Order, Produced],
    ids: list[str],
    instances: Mapping[str, Instance],
    progress: Progress,
) -> None:
    async def make(id: str) -> StoredTrace:
        order, checkpoint = producer.order(id), Checkpoint(run, id)
        saved = checkpoint.recover()
        with failing_one_trace("rollout"):
            stored, activations = await workers.produce(order, producer.key(id), saved, checkpoint.save)
        await write(producer.store, run, stored, activations, _labels(run, producer, stored, None))
        count(() if run.manifest.forced else stored.trace.turns[len(saved) :])
        return stored

    async def finish(id: str) -> None:
        stored = run.trace(id) if run.file("traces", id).exists() else await make(id)
        run.remove("unfinished", id)
        if grading and id in instances and stored.ended:
            await grading.grade(partial(workers.grade, producer.key(id)), instances[id], stored)

    grading = Grading(run, ids) if instances else None
    with timed(run) if producer.timed else nullcontext(lambda turns: None) as count:
        # A trace being written or graded has given its place to the next.
        process(run, ids, finish, 2 * workers.room + producer.backlog, progress)
