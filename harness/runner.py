"""`rollprobe run`: from a task and settings to a folder of graded traces."""

import asyncio
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from agents.errors import UserError
from agents.trace import Call
from harness.concurrency import Progress, silent, write
from harness.grading import grade_trace, input_hash, prepared, ungraded
from harness.jobs import failing_one_trace, process
from harness.labels import trace_labels
from harness.manifest import Request, free_settings, recorded
from harness.plugins import load_task, task_name
from harness.resume import begin, unfinished
from harness.rollout import Job, roll_out
from harness.settings import GradeSettings, RunSettings
from harness.store import Run, StoredLabels
from harness.summary import Summary, summarize
from tasks.base import Instance, Task
from tasks.rows import read_rows


def run_task(task: str | Task, out: str | Path, settings: RunSettings, progress: Progress = silent) -> Summary:
    """Roll out, store and grade a task's instances in the run `out`, or finish what an earlier call left.

    `task` is `hotpotqa`, `swebench-pro`, `module:Class` or a `Task`. A trace that meets an infrastructure error is
    listed in the summary's `errors` and retried by the next call.
    """
    if isinstance(task, str):
        task = load_task(task, settings.task_settings)
    elif settings.task_settings:
        raise UserError("a Task object already has its settings; leave out `data` and `task`")
    jobs, request = _plan(task, settings)
    with Run.writing(out, create=True) as run:
        to_produce = unfinished(run, request)
        to_grade = ungraded(run) if run.exists else []
        if to_produce or to_grade:
            with prepared(task, [jobs[id].instance for id in to_produce + to_grade]):
                if to_produce:
                    _produce(run, request, task, jobs, settings, to_produce + to_grade, progress)
                else:
                    process(
                        run,
                        to_grade,
                        lambda id: grade_trace(run, task, jobs[id].instance, run.trace(id)),
                        GradeSettings().concurrency,
                        progress,
                    )
    return summarize(out)


def _produce(
    run: Run,
    request: Request,
    task: Task,
    jobs: dict[str, Job],
    settings: RunSettings,
    ids: list[str],
    progress: Progress,
) -> None:
    from harness.model import LoadedModel

    model = LoadedModel.load(settings)
    can_think = settings.agent == "model" and model.can_think
    begin(run, request, model, can_think)
    batch = model.engine.max_sequences
    # Spare rollouts keep the batch full while others wait on a tool.
    rollouts = batch + (-(-batch // 4) if task.blocking else 0)
    rolling = asyncio.Semaphore(rollouts)

    async def work(id: str) -> None:
        if run.file("traces", id).exists():
            stored = run.trace(id)
        else:
            async with rolling:
                with failing_one_trace("rollout"):
                    stored, activations = await roll_out(model, task, jobs[id], settings)
            labels = StoredLabels(trace=trace_labels(stored.trace, can_think))
            await write(run.add, stored, activations, labels)
            del activations
        await grade_trace(run, task, jobs[id].instance, stored)

    # A trace being written or graded has given its place to the next rollout.
    process(run, ids, work, rollouts + batch, progress)


def _plan(task: Task, settings: RunSettings) -> tuple[dict[str, Job], Request]:
    instances = list(task.instances())[: settings.limit]
    if not instances:
        raise UserError(f"{task_name(task)} has no instances with these settings")
    [(commonest, count)] = Counter(instance.id for instance in instances).most_common(1)
    if count > 1:
        raise UserError(f"{count} instances of {task_name(task)} have the id {commonest!r}")
    calls = read_rows(settings.script, Call) if settings.script else None
    scripts: dict[str, Callable[[Instance], list[Call] | None]] = {"oracle": task.oracle, "noop": task.noop}
    jobs, plan = {}, {}
    for instance in instances:
        script = scripts[settings.agent](instance) if settings.agent in scripts else calls
        hashed = input_hash(task, instance)
        for attempt in range(settings.attempts):
            job = Job(instance, attempt, script)
            jobs[job.id], plan[job.id] = job, hashed
    return jobs, Request(
        task=task_name(task),
        settings=recorded(settings) | {"script": [call.model_dump() for call in calls] if calls else None},
        task_settings=recorded(task.settings),
        free=free_settings(settings) + free_settings(task.settings, "task."),
        plan=plan,
    )
