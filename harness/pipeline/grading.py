"""Grading stored submissions and prediction files. Neither needs the model."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from agents.errors import UserError
from harness.common.arguments import Progress, silent
from harness.common.concurrency import call, write
from harness.common.records import as_json, digest
from harness.pipeline.environments import prepared
from harness.pipeline.retries import failing_one_trace, process
from harness.runs.labels import checked_labels, trace_labels
from harness.runs.settings import GradeSettings
from harness.runs.store import Run
from harness.runs.stored import StoredTrace
from harness.runs.summary import Summary, summarize
from tasks.base import Instance, Labels, Submission, Task

Grader = Callable[[Instance, Submission], Awaitable[Labels]]


def grader_of(task: Task) -> Grader:
    return lambda instance, submission: call(task.blocking, task.grade, instance, submission)


def input_hash(task: Task, instance: Instance) -> str:
    return digest([as_json(instance), task.messages(instance)])


def recorded_instances(run: Run, task: Task, instance_ids: Mapping[str, str]) -> dict[str, Instance]:
    """For some traces of a run, from the id of each one's instance to that instance, which must not have changed."""
    known = {instance.id: instance for instance in task.instances()}
    for id, instance_id in instance_ids.items():
        if instance_id not in known or input_hash(task, known[instance_id]) != run.manifest.plan[id]:
            raise UserError(f"the instance {instance_id} is gone or has changed since {run.path} was run")
    return {id: known[instance_id] for id, instance_id in instance_ids.items()}


async def grade_trace(run: Run, grade: Grader, instance: Instance, stored: StoredTrace) -> None:
    """Replace a trace's task labels. A grader that fails or defers leaves the old ones."""
    with failing_one_trace("grading"):
        graded = checked_labels(await grade(instance, stored.submission), stored.trace)
    if graded:
        update = {"trace": trace_labels(stored.trace, run.manifest.can_think), "task": graded}
        await write(run.write_labels, stored.id, run.labels(stored.id).model_copy(update=update))


def ungraded(run: Run, ids: Iterable[str]) -> list[str]:
    """Of stored traces, those whose grading was deferred, interrupted or failed."""
    failed = set(run.ids("errors"))
    return [id for id in ids if (labels := run.labels(id)).ended and (id in failed or not labels.task)]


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
        task = task or run.manifest.load_task(settings.task)
        ids = ungraded(run, run.ids()) if settings.only_missing else [id for id in run.ids() if run.labels(id).ended]
        instances = recorded_instances(run, task, {id: run.trace(id).instance_id for id in ids})
        grade_stored(run, task, instances, settings.concurrency, progress)
    return summarize(path)


def score_predictions(benchmark: str, data: str | Path, predictions: str | Path) -> Mapping[str, Any]:
    """Score a predictions file as the benchmark's official scorer does, with its keys."""
    if benchmark != "hotpotqa":
        raise UserError(f"only hotpotqa has a scorer for files, not {benchmark!r}; `rollprobe grade` grades any run")
    from tasks import hotpotqa

    return hotpotqa.score_predictions(str(data), str(predictions))
