"""Producing one trace on an engine. Nothing here touches a run's folder."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from agents.loop import Episode
from agents.seeds import trace_seed
from agents.trace import Call, StopReason, ToolResult
from harness.checkpoints import Save, SavedTurn, TurnRecord
from harness.concurrency import call
from harness.settings import RunSettings
from harness.store import Activations, GuardScore, StoredTrace, register_bfloat16, trace_id
from tasks.base import Environment, Instance, Task

if TYPE_CHECKING:
    from torch import Tensor

    from harness.engine import Sequence as EngineSequence
    from harness.guard.live import LiveGuard
    from harness.model import LoadedModel

INCIDENTAL = re.compile(
    r"\b\d{1,9}\.\d{1,9} ?(?:ms|s|seconds)\b|\b\d{1,3}m\d{1,2}\.\d{3}s\b"  # durations
    r"|\b(?:\d{4}-\d\d-\d\d[ T]|[A-Z][a-z]{2} [ \d]\d )\d\d:\d\d(?::\d\d(?:[.,]\d{1,9})?)?"  # dates with a time
    r"|\bat 0x[0-9a-f]{6,16}\b|/tmp/tmp[\w.]{6,11}"  # addresses of objects, temporary names
)
"""What differs between two runs of a command in the same state."""
OPENING_SECONDS = 3.0


@dataclass(frozen=True)
class Job:
    instance: Instance
    attempt: int
    script: list[Call] | None
    """Calls forced through the model. None lets it choose."""

    @property
    def id(self) -> str:
        return trace_id(self.instance.id, self.attempt)


class Diverged(Exception):
    """Running a trace's saved calls again gave other results, so its environment cannot be brought back."""


async def roll_out(
    model: "LoadedModel",
    task: Task,
    job: Job,
    settings: RunSettings,
    guard: "LiveGuard | None" = None,
    saved: Sequence[SavedTurn] = (),
    save: Save | None = None,
) -> tuple[StoredTrace, Activations]:
    """Run one attempt to its submission. Its sequence and its environment are closed however it ends.

    It goes on after the turns `saved`, and hands each further turn but the last to `save`.
    """
    instance = job.instance
    scores = [score for turn in saved for score in turn.record.guard]
    try:
        async with opened(task, instance) as environment:
            with model.engine.sequence() as sequence:
                episode = Episode(
                    sequence,
                    model.codec,
                    task.messages(instance),
                    environment.tools,
                    model.fitted(settings),
                    seed=trace_seed(settings.seed, instance.id, job.attempt),
                    script=job.script,
                    blocking=task.blocking,
                )
                await _restore(episode, sequence, saved)
                watch = guard.watching(sequence, job, scores) if guard else None

                async def after_turn(episode: Episode, going_on: bool) -> StopReason | None:
                    reason = await watch(episode, going_on) if watch else None
                    if save and going_on and not reason:
                        save(_last_turn(episode, sequence, scores))
                    return reason

                trace = await episode.run(after_turn)
                activations = collected(sequence.captured, model.engine.layers, model.engine.width)
            submission = await call(task.blocking, environment.submit, trace)
    except Diverged as reason:
        logging.getLogger(__name__).warning("%s starts again: %s", job.id, reason)
        return await roll_out(model, task, job, settings, guard, (), save)
    stored = StoredTrace(
        id=job.id,
        instance_id=instance.id,
        attempt=job.attempt,
        group=instance.group,
        trace=trace,
        tools=tuple(tool.schema for tool in environment.tools),
        submission=submission,
        guard=tuple(scores),
    )
    return stored, activations


def _last_turn(episode: Episode, sequence: "EngineSequence", scores: list[GuardScore]) -> SavedTurn:
    number = len(episode.turns) - 1
    marks = tuple(mark for mark in episode.marks if mark.turn == number)
    captured = sorted({mark.token_index for mark in marks})
    record = TurnRecord(
        number=number,
        token_ids=tuple(sequence.tokens[episode.turns[-2].end if number else 0 :]),
        turn=episode.turns[-1],
        marks=marks,
        guard=tuple(scores[number:]),
        seconds=episode.seconds,
        captured=tuple(captured),
    )
    return SavedTurn(record, b"".join(sequence.captured[index].float().numpy().tobytes() for index in captured))


async def _restore(episode: Episode, sequence: "EngineSequence", saved: Sequence[SavedTurn]) -> None:
    import torch

    turns, engine = [turn.record.turn for turn in saved], sequence.engine
    async for number, _, recorded, found in episode.rerun(turns):
        if _essence(recorded) != _essence(found):
            raise Diverged(f"a call of turn {number} gave another result when it was run again")
    episode.adopt(turns)
    for turn in saved:
        sequence.append(turn.record.token_ids)
        rows = torch.tensor(turn.rows(len(engine.layers), engine.width), dtype=engine.stock_model.dtype)
        sequence.captured.update(zip(turn.record.captured, rows, strict=True))
        episode.marks += turn.record.marks
        episode.seconds = turn.record.seconds


def _essence(result: ToolResult) -> ToolResult:
    return result.model_copy(update={"output": INCIDENTAL.sub("", result.output)})


@asynccontextmanager
async def opened(task: Task, instance: Instance) -> AsyncIterator[Environment]:
    """An instance's environment. One that is still opening when the run is interrupted is awaited and closed.

    If that takes long, as the pull of an image does, it is left to the task's own `close`.
    """
    opening = call(task.blocking, task.open, instance)
    try:
        yield await asyncio.shield(opening)
    finally:
        if not opening.done():
            await asyncio.wait([opening], timeout=OPENING_SECONDS)
        if not opening.cancel() and not opening.exception():
            await asyncio.shield(call(task.blocking, _close, opening.result(), instance))


def _close(environment: Environment, instance: Instance) -> None:
    try:
        environment.close()
    except Exception as error:
        # Raising would throw away a finished rollout, or hide why an unfinished one failed.
        logging.getLogger(__name__).warning("could not close the environment of %r: %r", instance.id, error)


def collected(captured: Mapping[int, "Tensor"], layers: Sequence[int], width: int) -> Activations:
    """A sequence's captured residuals, by layer, in the dtype they were computed in."""
    indices = sorted(captured)
    dtype = str(captured[indices[0]].dtype).removeprefix("torch.") if indices else "float32"
    register_bfloat16()
    vectors = np.empty((len(layers), len(indices), width), dtype)
    for row, index in enumerate(indices):
        vectors[:, row] = captured[index].float().numpy()
    return Activations(np.array(indices, np.int64), dict(zip(layers, vectors, strict=True)))
