"""Producing the arms of one parent on an engine. Nothing here touches a run's folder."""

import asyncio
from collections.abc import Sequence as Items
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from agents.errors import InfrastructureError, Overflow
from agents.seeds import trace_seed
from agents.settings import AgentSettings
from agents.tools import Tool
from agents.trace import Mark, StopReason, Trace
from harness.concurrency import call
from harness.engine import Engine, Sequence
from harness.model import LoadedModel
from harness.replay.arms import Arm
from harness.replay.behaviour import choice_of, degeneracy_of
from harness.replay.branch import Branch
from harness.replay.reading import Reader
from harness.replay.record import Replayed, with_fork
from harness.replay.settings import ReplaySettings
from harness.rollout import collected, opened
from harness.store import Activations, StoredTrace
from tasks.base import Instance, Task


@dataclass(frozen=True)
class Parent:
    """A stored trace, where to fork it, and how it was made."""

    stored: StoredTrace
    fork: Mark
    agent: AgentSettings
    run_seed: int
    scripted: bool

    @property
    def reply_start(self) -> int:
        trace = self.stored.trace
        return trace.turns[self.fork.turn].start if len(trace.turns) > self.fork.turn else len(trace.token_ids)

    @property
    def tool_names(self) -> list[str]:
        return [str(schema["name"]) for schema in self.stored.tools]


def arms_at_once(engine: Engine, settings: ReplaySettings) -> int:
    """How many arms may grow together before one loses its recurrent state and has to compute its prefix again."""
    sequences_each = 3 if settings.scores else 2 if settings.steer == "every_turn" else 1
    return max(min(engine.max_sequences, (len(engine.cache.free_slots) - 2) // sequences_each), 1)


class Trunk:
    """A parent's tokens before the fork, computed once. It is freed when the last of its `arms` has left it.

    `task` and `instance` are needed at depth `episode`.
    """

    def __init__(
        self,
        model: LoadedModel,
        parent: Parent,
        settings: ReplaySettings,
        arms: int,
        task: Task | None = None,
        instance: Instance | None = None,
    ) -> None:
        self._model, self.parent, self._settings, self._waiting = model, parent, settings, arms
        self._task, self._instance = task, instance
        self._sequence = model.engine.sequence()
        self._reader: Reader | None = None
        self._computing: asyncio.Task[None] | None = None

    async def grow(self, id: str, arm: Arm) -> tuple[StoredTrace, Activations]:
        """Follow one arm to its depth. Await several together to run them as one batch."""
        parent, settings, engine = self.parent, self._settings, self._model.engine
        async with AsyncExitStack() as stack:
            sequence = stack.enter_context(await self._fork())
            environment = None
            if self._task and self._instance and settings.depth == "episode":
                environment = await stack.enter_async_context(opened(self._task, self._instance))
            branch = self._branch(sequence, arm, environment.tools if environment else None)
            stack.callback(lambda: branch.context.close())
            mismatches = await branch.restore(branch.turns) if environment else ()
            reading = await self._reader.read(sequence) if self._reader else None
            trace, finite = await self._follow(branch, arm)

            captured = {index: rows for index, rows in branch.context.captured.items() if rows.isfinite().all()}
            finite = finite and captured.keys() == branch.context.captured.keys() and not (self._reader and not reading)
            marks = with_fork(trace.marks, parent.fork, settings.depth)
            trace = trace.model_copy(update={"marks": tuple(m for m in marks if m.token_index in captured)})
            branch.context.close()
            submission = {}
            if environment and finite:
                submission = await call(branch.blocking, environment.submit, trace)

        choice = choice_of(self._model.codec, trace, parent.fork) if parent.tool_names else None
        limited = settings.max_new_tokens is not None
        replayed = Replayed(
            parent_id=parent.stored.id,
            arm=arm.name,
            alpha=arm.alpha,
            depth=settings.depth,
            fork=parent.fork,
            edits=branch.edits(),
            reading=reading,
            choice=choice,
            degenerate=degeneracy_of(trace, parent.fork, choice, parent.tool_names, limited)
            if finite
            else "non_finite",
            follows_parent=_agree(trace.token_ids, parent.stored.trace.token_ids, parent.fork.token_index + 1),
            mismatches=mismatches,
            knows_thinking=self._model.codec.knows_thinking,
        )
        inherited = {name: getattr(parent.stored, name) for name in ("instance_id", "attempt", "group", "tools")}
        stored = StoredTrace(id=id, trace=trace, submission=submission, replay=replayed, **inherited)
        return stored, replace(collected(captured, engine.layers, engine.width), steering=_vectors(arm))

    def hold(self) -> None:
        """Stay for one more arm."""
        self._waiting += 1

    def release(self) -> None:
        self._waiting -= 1
        if not self._waiting:
            self._sequence.close()

    async def _fork(self) -> Sequence:
        # One task for all to wait on: a lock would let the arms through one engine step apart.
        self._computing = self._computing or asyncio.create_task(self._compute())
        try:
            await self._computing
            return self._sequence.fork()
        finally:
            self.release()

    async def _compute(self) -> None:
        trunk, parent = self._sequence, self.parent
        trunk.append(parent.stored.trace.token_ids[: parent.fork.token_index + 1])
        await trunk.compute(parent.fork.token_index)
        if self._settings.scores:
            position = parent.fork.position
            self._reader = await Reader.at(trunk, self._model.codec, position, parent.tool_names, self._settings)

    def _branch(self, sequence: Sequence, arm: Arm, live_tools: Items[Tool] | None) -> Branch:
        parent, settings, stored = self.parent, self._settings, self.parent.stored
        agent = self._model.fitted(parent.agent)
        if settings.temperature is not None:
            agent = agent.model_copy(update={"temperature": settings.temperature})
        replies = None
        if parent.scripted and not settings.take_over:
            replies = [stored.trace.token_ids[turn.start : turn.end] for turn in stored.trace.turns]
        branch = Branch(
            sequence,
            self._model.codec,
            stored.trace.messages,
            [_unconnected(schema) for schema in stored.tools] if live_tools is None else live_tools,
            agent,
            seed=trace_seed(parent.run_seed, stored.instance_id, stored.attempt),
            script=replies,
            blocking=bool(self._task and self._task.blocking),
            live=live_tools is not None,
            arm=arm,
            fork=parent.fork,
            replay=settings,
        )
        branch.resume(stored.trace.turns[: parent.fork.turn], parent.reply_start)
        return branch

    async def _follow(self, branch: Branch, arm: Arm) -> tuple[Trace, bool]:
        """The arm's trace, and whether its logits stayed finite."""
        if not branch.live:
            await branch.context.capture([self.parent.fork.token_index])
        if self._settings.depth == "logprobs":
            return branch.trace(StopReason.PROMPT_ONLY), True
        try:
            if not branch.live:
                stop = await branch.step()
                cut_by_us = self._settings.max_new_tokens and branch.turns[-1].truncated
                return branch.trace(StopReason.REPLAY_CUT if cut_by_us or not stop else stop), True
            trace = await branch.run()
        except Overflow:
            if not arm.changes:
                raise
            return branch.trace(StopReason.OVERFLOW), False
        # The recorded replies end where the parent did, whatever stopped it.
        ran_out = trace.stop_reason is StopReason.SCRIPT_END
        return branch.trace(self.parent.stored.trace.stop_reason) if ran_out else trace, True


def _unconnected(schema: dict[str, Any]) -> Tool:
    def run(**_: Any) -> Any:
        raise InfrastructureError(f"the tool {schema['name']} has no environment to run in")

    return Tool(**schema, run=run)


def _agree(tokens: Items[int], parents: Items[int], start: int) -> bool | None:
    stop = min(len(tokens), len(parents))
    return tokens[start:stop] == parents[start:stop] if stop > start else None


def _vectors(arm: Arm) -> np.ndarray | None:
    rows = [(c.vector, np.zeros_like(c.vector) if c.centre is None else c.centre) for c in arm.changes]
    return np.array(rows, np.float32) if rows else None
