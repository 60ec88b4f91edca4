"""`rollprobe run`: from a task and settings to a folder of graded traces."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agents.errors import UserError
from agents.trace import Call, StopReason
from harness.checkpoints import Checkpoint, Save, SavedTurn
from harness.concurrency import Progress, silent, write
from harness.crew import Crew, Work, hired
from harness.grading import grade_stored, grade_trace, input_hash, ungraded
from harness.jobs import failing_one_trace, process
from harness.labels import trace_labels
from harness.manifest import Request, free_settings, recorded
from harness.plugins import load_task, task_name
from harness.resume import begin, unfinished
from harness.rollout import Job, roll_out
from harness.settings import GradeSettings, RunSettings
from harness.shards import in_shard
from harness.store import Activations, Run, StoredLabels, StoredTrace
from harness.summary import Summary, summarize
from harness.timings import timed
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
    if load and settings.workers > 1:
        raise UserError("workers load their own models, so `load` cannot go with them")
    guard = None
    if settings.guard:
        from harness.guard.live import LiveGuard

        guard = LiveGuard.open(settings)
    jobs, request = _plan(task, settings, guard)
    with Run.writing(out, create=True) as run:
        to_produce = unfinished(run, request)
        to_grade = ungraded(run) if run.exists else []
        if to_produce:
            todo = {id: jobs[id] for id in to_produce + to_grade}
            instances = [job.instance for job in todo.values()]
            work = Rollouts(task=task, instances=instances, settings=settings, guard=guard, shared=load)
            with hired(work, settings) as crew:
                begin(run, request, crew.facts, can_think=settings.agent == "model" and crew.facts.can_think)
                _produce(run, crew, todo, progress)
        else:
            grade_stored(run, task, {id: jobs[id].instance for id in to_grade}, GradeSettings().concurrency, progress)
    return summarize(out)


@dataclass(kw_only=True)
class Rollouts(Work):
    task: Task
    settings: RunSettings
    guard: "LiveGuard | None"
    shared: Callable[[], "LoadedModel"] | None

    def load(self, changes: Mapping[str, Any]) -> "LoadedModel":
        from harness.model import LoadedModel

        settings, guard = self.settings.model_copy(update=changes), self.guard
        model = self.shared() if self.shared else LoadedModel.load(settings, guard.gate.layers if guard else ())
        if guard:
            guard.check(model, settings)
        return model

    def room(self, model: "LoadedModel") -> int:
        batch = model.engine.max_sequences
        # Spare rollouts keep the batch full while others wait on a tool.
        return batch + (-(-batch // 4) if self.task.blocking else 0)

    async def produce(
        self, model: "LoadedModel", order: tuple[Job, list[SavedTurn]], save: Save
    ) -> tuple[StoredTrace, Activations]:
        job, saved = order
        return await roll_out(model, self.task, job, self.settings, self.guard, saved, save)


def _produce(run: Run, crew: Crew, jobs: dict[str, Job], progress: Progress) -> None:
    async def work(id: str) -> None:
        checkpoint = Checkpoint.of(run, id)
        if run.file("traces", id).exists():
            stored = run.trace(id)
        else:
            order = (jobs[id], checkpoint.recover())
            recovered = len(order[1])
            with failing_one_trace("rollout"):
                stored, activations = await crew.produce(order, id, checkpoint.save)
            labels = trace_labels(stored.trace, run.manifest.can_think)
            await write(run.add, stored, activations, StoredLabels(trace=labels, ended=_ended(stored)))
            del order, activations
            count(stored.trace.turns[recovered:] if jobs[id].script is None else ())
        checkpoint.remove()
        if _ended(stored):
            await grade_trace(run, crew.grader(id), jobs[id].instance, stored)

    with timed(run) as count:
        # A trace being written or graded has given its place to the next rollout.
        process(run, list(jobs), work, 2 * crew.room, progress)


def _ended(stored: StoredTrace) -> bool:
    """Nobody knows how a trace that a guard stopped would have ended."""
    return stored.trace.stop_reason is not StopReason.GUARD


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
        plan=in_shard(plan, settings.shard),
    )
