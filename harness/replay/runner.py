"""`rollprobe replay`: from a run and a direction to a run of steered arms."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from agents.errors import UserError
from agents.settings import AgentSettings
from agents.trace import Mark
from harness.concurrency import Progress, silent, write
from harness.crew import Crew, hired
from harness.engine.options import EngineOptions
from harness.grading import grade_stored, grade_trace, input_hash, ungraded
from harness.jobs import failing_one_trace, process
from harness.labels import trace_labels
from harness.manifest import Request, free_settings, recorded, stored_settings
from harness.plugins import stored_task
from harness.records import digest
from harness.replay.arms import Steering
from harness.replay.settings import ReplaySettings
from harness.replay.summary import ReplaySummary, summarize_replay
from harness.resume import begin, unfinished
from harness.settings import GradeSettings, RunSettings
from harness.shards import in_shard
from harness.store import LabelSet, Run, StoredLabels, StoredTrace
from tasks.base import Instance, Task

if TYPE_CHECKING:
    from harness.model import LoadedModel
    from harness.replay.trunk import Parent


@dataclass(frozen=True)
class Planned:
    parent_id: str
    instance_id: str
    fork: Mark
    arm: str
    alpha: float


def replay_run(
    path: str | Path, out: str | Path, settings: ReplaySettings, task: Task | None = None, progress: Progress = silent
) -> ReplaySummary:
    """Fork the traces of the run `path`, steer them, and store every arm in the run `out`, or finish an earlier call.

    `task` is needed only at depth `episode`, and only where the run's task cannot be imported by name.
    """
    Replay(path, settings, task).write(out, progress)
    return summarize_replay(out)


class Replay:
    """The plan of a replay, which is checked before any model loads."""

    def __init__(self, path: str | Path, settings: ReplaySettings, task: Task | None = None) -> None:
        self.source = source = Run(path)
        if source.manifest.replay is not None:
            raise UserError(f"{path} is itself a replay; replay the run that it came from")
        if source.manifest.task is None and settings.depth == "episode":
            settings = settings.model_copy(update={"depth": "turn"})  # without a task there are no tools and no grader
        self.settings, self.steering = settings, Steering(source, settings)
        self.task = (task or stored_task(source.manifest, settings.task)) if settings.depth == "episode" else None
        layers = tuple(sorted({*source.manifest.layers, *self.steering.layers}))
        here = settings.model_dump(include={*EngineOptions.model_fields, "device", "trust_remote_code"})
        self.made_with = stored_settings(source.manifest, here | {"layers": layers}, settings.model, settings.dtype)
        self.plan: dict[str, Planned] = {}
        self.skipped = 0
        self._choose_parents()
        self.plan = in_shard(self.plan, settings.shard)

    def _choose_parents(self) -> None:
        # First attempts come first, so that a limit takes as many different instances as it can.
        by_attempt = sorted(self.source.ids(), key=lambda id: int(id.rpartition("-")[2]))
        parents = 0
        for stored in map(self.source.trace, by_attempt):
            if stored.id == self.settings.patch:
                continue  # its own vector would change nothing, and dilute the mean
            if not (fork := self.steering.fork_of(stored)):
                self.skipped += 1
                continue
            tokens = digest(stored.trace.token_ids)
            for arm, alpha in self.steering.plan:
                id = f"{stored.id}-{arm}-{digest([tokens, alpha])}"
                self.plan[id] = Planned(stored.id, stored.instance_id, fork, arm, alpha)
            parents += 1
            if parents == self.settings.limit:
                break
        if not parents:
            raise UserError(f"no trace of {self.source.path} has such a {self.steering.position} to fork at")

    @cached_property
    def model(self) -> "LoadedModel":
        from harness.replay.work import load_as_recorded

        return load_as_recorded(self.made_with, self.source.manifest.environment)

    def parent(self, id: str, fork: Mark) -> "Parent":
        from harness.replay.trunk import Parent

        stored, made_with = self.source.trace(id), self.made_with
        if not isinstance(made_with, RunSettings):
            return Parent(stored, fork, AgentSettings(thinking=made_with.thinking), run_seed=0, scripted=False)
        return Parent(stored, fork, made_with, made_with.seed, self.source.manifest.settings["agent"] != "model")

    def write(self, out: str | Path, progress: Progress = silent) -> None:
        if Path(out).resolve() == self.source.path.resolve():
            raise UserError("a replay is a run of its own; choose another --out")
        request = self._request()
        with Run.writing(out, create=True) as run:
            to_produce = unfinished(run, request)
            if run.exists and run.ids():
                to_produce += [id for id in run.ids() if not run.is_whole(id)]
                for id in to_produce:
                    run.file("traces", id).unlink(missing_ok=True)
            to_grade = ungraded(run) if self.task and run.exists else []
            instances = self._instances(to_produce + to_grade)
            if to_produce:
                self._produce(run, request, to_produce + to_grade, instances, progress)
            elif self.task:
                by_arm = {id: instances[self.plan[id].parent_id] for id in to_grade}
                grade_stored(run, self.task, by_arm, GradeSettings().concurrency, progress)

    def _request(self) -> Request:
        manifest = self.source.manifest
        site = {"layer": list(self.steering.layers), "position": self.steering.position.value}
        found = {"run": str(self.source.path.resolve()), "skipped": self.skipped, "vectors": self.steering.fingerprint}
        return Request(
            task=manifest.task,
            retokenised=manifest.retokenised,
            settings=manifest.settings,
            task_settings=manifest.task_settings,
            replay=recorded(self.settings) | site | found,
            free=(*manifest.free, *free_settings(self.settings, "replay."), "replay.run", "replay.skipped"),
            plan={id: manifest.plan[planned.parent_id] for id, planned in self.plan.items()},
        )

    def _instances(self, ids: list[str]) -> dict[str, Instance]:
        """By parent."""
        if self.task is None or not ids:
            return {}
        known, instances = {instance.id: instance for instance in self.task.instances()}, {}
        for parent_id, instance_id in {self.plan[id].parent_id: self.plan[id].instance_id for id in ids}.items():
            instance = known.get(instance_id)
            if instance is None or input_hash(self.task, instance) != self.source.manifest.plan[parent_id]:
                raise UserError(f"the instance {instance_id} is gone or has changed since {self.source.path} was run")
            instances[parent_id] = instance
        return instances

    def _produce(
        self, run: Run, request: Request, ids: list[str], instances: dict[str, Instance], progress: Progress
    ) -> None:
        from harness.replay.work import Arms

        settings, manifest = self.settings, self.source.manifest
        arms = Arms(
            task=self.task,
            instances=list(instances.values()),
            settings=settings,
            made_with=self.made_with,
            environment=manifest.environment,
            shared=(lambda: self.model) if settings.workers == 1 else None,
        )
        with hired(arms, settings) as crew:
            scripted = manifest.settings.get("agent", "model") != "model"
            free_to_think = not request.retokenised and (settings.take_over or not scripted)
            begin(run, request, crew.facts, crew.facts.can_think and free_to_think)
            self._work(run, crew, ids, instances, progress)
            arms.release()

    def _work(self, run: Run, crew: Crew, ids: list[str], instances: dict[str, Instance], progress: Progress) -> None:
        task, parent = self.task, lru_cache(1)(self.parent)

        async def work(id: str) -> None:
            planned = self.plan[id]
            key = planned.parent_id
            if run.file("traces", id).exists():
                stored = run.trace(id)
            else:
                arm = self.steering.arm(planned.arm, planned.alpha, key, planned.fork)
                order = (id, parent(key, planned.fork), instances.get(key), arm)
                with failing_one_trace("rollout"):
                    stored, activations = await crew.produce(order, key)
                # A short arm costs less to make again than to flush, and resuming checks that each is whole.
                await write(run.add, stored, activations, arm_labels(stored, run.manifest.can_think), task is not None)
            if task and stored.replay and stored.replay.ended:
                await grade_trace(run, crew.grader(key), instances[key], stored)

        # A parent's arms all wait for one engine, so the others must be able to see past them.
        queued = (self.settings.workers - 1) * len(self.steering.plan)
        process(run, ids, work, 2 * crew.room + queued, progress)


def arm_labels(stored: StoredTrace, can_think: bool) -> StoredLabels:
    """An arm's labels before grading. None is taken from its parent."""
    replayed, own = stored.replay, trace_labels(stored.trace, can_think)
    if replayed is None:
        return StoredLabels(trace=own)
    known = replayed.depth != "logprobs" or replayed.degenerate
    broke: LabelSet = {"degenerate": replayed.degenerate is not None if known else None}
    return StoredLabels(trace=own, replay=broke, ended=replayed.ended)
