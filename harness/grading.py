"""Grading stored submissions and prediction files. Neither needs the model."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from agents.errors import UserError
from harness.concurrency import Progress, call, on_interrupt, silent, write
from harness.jobs import failing_one_trace, process
from harness.labels import checked_labels, trace_labels
from harness.plugins import stored_task
from harness.records import as_json, digest
from harness.settings import GradeSettings
from harness.store import Run, StoredTrace
from harness.summary import Summary, summarize
from tasks.base import Instance, Labels, Submission, Task

Grader = Callable[[Instance, Submission], Awaitable[Labels]]


def grader_of(task: Task) -> Grader:
    return lambda instance, submission: call(task.blocking, task.grade, instance, submission)


def input_hash(task: Task, instance: Instance) -> str:
    return digest([as_json(instance), task.messages(instance)])


@contextmanager
def prepared(task: Task, instances: Sequence[Instance]) -> Iterator[None]:
    """Prepare a task for these instances, each once, and close it however the work ends."""
    with on_interrupt():
        try:
            task.prepare(list({instance.id: instance for instance in instances}.values()))
            yield
        finally:
            task.close()


async def grade_trace(run: Run, grade: Grader, instance: Instance, stored: StoredTrace) -> None:
    """Replace a trace's task labels. A grader that fails or defers leaves the old ones."""
    with failing_one_trace("grading"):
        graded = checked_labels(await grade(instance, stored.submission), stored.trace)
    if graded:
        update = {"trace": trace_labels(stored.trace, run.manifest.can_think), "task": graded}
        await write(run.write_labels, stored.id, run.labels(stored.id).model_copy(update=update))


def ungraded(run: Run) -> list[str]:
    """Stored traces whose grading was deferred, interrupted or failed."""
    failed = set(run.ids("errors"))
    return [id for id in run.ids() if (labels := run.labels(id)).ended and (id in failed or not labels.task)]


def grade_stored(run: Run, task: Task, instances: Mapping[str, Instance], width: int, progress: Progress) -> None:
    """Grade the stored traces whose ids are the keys of `instances`, in this process."""

    async def work(id: str) -> None:
        await grade_trace(run, grader_of(task), instances[id], run.trace(id))

    if instances:
        with prepared(task, list(instances.values())):
            process(run, list(instances), work, width, progress)


def grade_run(
    path: str | Path, settings: GradeSettings | None = None, task: Task | None = None, progress: Progress = silent
) -> Summary:
    """Grade a run's stored submissions again. `task` is needed only where it cannot be imported by name."""
    settings = settings or GradeSettings()
    with Run.writing(path) as run:
        grader = task or stored_task(run.manifest, settings.task)
        known = {instance.id: instance for instance in grader.instances()}
        instances = {}
        ids = ungraded(run) if settings.only_missing else [id for id in run.ids() if run.labels(id).ended]
        for stored in map(run.trace, ids):
            instance = known.get(stored.instance_id)
            if instance is None or input_hash(grader, instance) != run.manifest.plan[stored.id]:
                raise UserError(f"the instance {stored.instance_id} is gone or has changed since {run.path} was run")
            instances[stored.id] = instance

        grade_stored(run, grader, instances, settings.concurrency, progress)
    return summarize(path)


def score_predictions(benchmark: str, data: str | Path, predictions: str | Path) -> Mapping[str, Any]:
    """Score a predictions file as the benchmark's official scorer does, with its keys."""
    if benchmark != "hotpotqa":
        raise UserError(f"only hotpotqa has a scorer for files, not {benchmark!r}; `rollprobe grade` grades any run")
    from tasks import hotpotqa

    return hotpotqa.score_predictions(str(data), str(predictions))
