"""`rollprobe run`: from a task and settings to a folder of graded traces."""

import asyncio
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
    from harness.guard.live import LiveGuard
    from harness.model import LoadedModel


def run_task(
    task: str | Task,
    out: str | Path,
    settings: RunSettings,
    progress: Progress = silent,
    load: Callable[[], "LoadedModel"] | None = None,
) -> Summary:
    """Roll out, store and grade a task's instances in the run `out`, or finish what an earlier call left.

    `task` is `hotpotqa`, `swebench-pro`, `module:Class` or a `Task`. A trace that meets an infrastructure error is
    listed in the summary's `errors` and retried by the next call. `load` lets several runs with the same settings
    share one model; it is called only if there is something to roll out.
    """
    if isinstance(task, str):
        task = load_task(task, settings.task_settings)
    elif settings.task_settings:
        raise UserError("a Task object already has its settings; leave out `data` and `task`")
    guard = None
    if settings.guard:
        from harness.guard.live import LiveGuard

        guard = LiveGuard.open(settings)
    jobs, request = _plan(task, settings, guard)
    with Run.writing(out, create=True) as run:
        to_produce = unfinished(run, request)
        to_grade = ungraded(run) if run.exists else []
        if to_produce or to_grade:
            with prepared(task, [jobs[id].instance for id in to_produce + to_grade]):
                if to_produce:
                    model = load() if load else _load(settings, guard)
                    if guard:
                        guard.check(model, settings)
                    begin(run, request, model, can_think=settings.agent == "model" and model.can_think)
                    _produce(run, model, task, [jobs[id] for id in to_produce + to_grade], settings, guard, progress)
                else:
                    process(
                        run,
                        to_grade,
                        lambda id: grade_trace(run, task, jobs[id].instance, run.trace(id)),
                        GradeSettings().concurrency,
                        progress,
                    )
    return summarize(out)


def _load(settings: RunSettings, guard: "LiveGuard | None") -> "LoadedModel":
    from harness.model import LoadedModel

    return LoadedModel.load(settings, guard.gate.layers if guard else ())


def _produce(
    run: Run,
    model: "LoadedModel",
    task: Task,
    todo: list[Job],
    settings: RunSettings,
    guard: "LiveGuard | None",
    progress: Progress,
) -> None:
    jobs = {job.id: job for job in todo}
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
                    stored, activations = await roll_out(model, task, jobs[id], settings, guard)
            labels = StoredLabels(trace=trace_labels(stored.trace, run.manifest.can_think))
            await write(run.add, stored, activations, labels)
            del activations
        await grade_trace(run, task, jobs[id].instance, stored)

    # A trace being written or graded has given its place to the next rollout.
    process(run, list(jobs), work, rollouts + batch, progress)


def _plan(task: Task, settings: RunSettings, guard: "LiveGuard | None") -> tuple[dict[str, Job], Request]:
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
    # Files are recorded by what they hold, so that they may move but not change.
    contents = {"script": [call.model_dump() for call in calls] if calls else None, "guard": guard and guard.identity}
    return jobs, Request(
        task=task_name(task),
        settings=recorded(settings) | contents,
        task_settings=recorded(task.settings),
        free=free_settings(settings) + free_settings(task.settings, "task."),
        plan=plan,
    )
