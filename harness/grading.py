"""Grading stored submissions and prediction files. Neither needs the model."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from agents.errors import UserError
from agents.trace import StopReason
from harness.concurrency import Progress, call, on_interrupt, silent, write
from harness.jobs import failing_one_trace, process
from harness.labels import checked_labels, trace_labels
from harness.plugins import stored_task
from harness.records import as_json, digest
from harness.settings import GradeSettings
from harness.store import LabelSet, Run, StoredTrace
from harness.summary import Summary, summarize
from tasks.base import Instance, Task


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


async def grade_trace(run: Run, task: Task, instance: Instance, stored: StoredTrace) -> None:
    """Replace a trace's task labels. A grader that fails or defers leaves the old ones."""
    if stored.trace.stop_reason is StopReason.GUARD:
        # Nobody knows how it would have ended. Recording that, rather than nothing, marks it as graded.
        graded: LabelSet = {"finished": None}
    else:
        with failing_one_trace("grading"):
            graded = checked_labels(await call(task.blocking, task.grade, instance, stored.submission), stored.trace)
    if graded:
        update = {"trace": trace_labels(stored.trace, run.manifest.can_think), "task": graded}
        await write(run.write_labels, stored.id, run.labels(stored.id).model_copy(update=update))


def ungraded(run: Run) -> list[str]:
    """Stored traces whose grading was deferred, interrupted or failed."""
    failed = set(run.ids("errors"))
    return [id for id in run.ids() if id in failed or not run.labels(id).task]


def grade_run(
    path: str | Path, settings: GradeSettings | None = None, task: Task | None = None, progress: Progress = silent
) -> Summary:
    """Grade a run's stored submissions again. `task` is needed only where it cannot be imported by name."""
    settings = settings or GradeSettings()
    with Run.writing(path) as run:
        grader = task or stored_task(run.manifest, settings.task)
        known = {instance.id: instance for instance in grader.instances()}
        instances = {}
        for stored in map(run.trace, ungraded(run) if settings.only_missing else run.ids()):
            instance = known.get(stored.instance_id)
            if instance is None or input_hash(grader, instance) != run.manifest.plan[stored.id]:
                raise UserError(f"the instance {stored.instance_id} is gone or has changed since {run.path} was run")
            instances[stored.id] = instance

        async def work(id: str) -> None:
            await grade_trace(run, grader, instances[id], run.trace(id))

        if instances:
            with prepared(grader, list(instances.values())):
                process(run, list(instances), work, settings.concurrency, progress)
    return summarize(path)


def score_predictions(benchmark: str, data: str | Path, predictions: str | Path) -> Mapping[str, Any]:
    """Score a predictions file as the benchmark's official scorer does, with its keys."""
    if benchmark != "hotpotqa":
        raise UserError(f"only hotpotqa has a scorer for files, not {benchmark!r}; `rollprobe grade` grades any run")
    from tasks import hotpotqa

    return hotpotqa.score_predictions(str(data), str(predictions))
