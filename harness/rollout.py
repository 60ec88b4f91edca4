"""Producing one trace on an engine. Nothing here touches a run's folder."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from agents.loop import Episode
from agents.seeds import trace_seed
from agents.trace import Call
from harness.concurrency import call
from harness.settings import RunSettings
from harness.store import Activations, GuardScore, StoredTrace, trace_id
from tasks.base import Environment, Instance, Task

if TYPE_CHECKING:
    from torch import Tensor

    from harness.guard.live import LiveGuard
    from harness.model import LoadedModel


@dataclass(frozen=True)
class Job:
    instance: Instance
    attempt: int
    script: list[Call] | None
    """Calls forced through the model. None lets it choose."""

    @property
    def id(self) -> str:
        return trace_id(self.instance.id, self.attempt)


async def roll_out(
    model: "LoadedModel", task: Task, job: Job, settings: RunSettings, guard: "LiveGuard | None" = None
) -> tuple[StoredTrace, Activations]:
    """Run one attempt to its submission. Its sequence and its environment are closed however it ends."""
    instance = job.instance
    scores: list[GuardScore] = []
    async with opened(task, instance) as environment:
        with model.engine.sequence() as sequence:
            trace = await Episode(
                sequence,
                model.codec,
                task.messages(instance),
                environment.tools,
                model.fitted(settings),
                seed=trace_seed(settings.seed, instance.id, job.attempt),
                script=job.script,
                blocking=task.blocking,
            ).run(guard.watching(sequence, job, scores) if guard else None)
            activations = collected(sequence.captured, model.engine.layers, model.engine.width)
        submission = await call(task.blocking, environment.submit, trace)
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


@asynccontextmanager
async def opened(task: Task, instance: Instance) -> AsyncIterator[Environment]:
    """An instance's environment. One that is still opening when the run is interrupted is awaited and closed."""
    opening = call(task.blocking, task.open, instance)
    try:
        yield await asyncio.shield(opening)
    finally:
        with suppress(Exception):
            await opening
        if not opening.exception():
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
    vectors = np.empty((len(layers), len(indices), width), dtype)
    for row, index in enumerate(indices):
        vectors[:, row] = captured[index].float().numpy()
    return Activations(np.array(indices, np.int64), dict(zip(layers, vectors, strict=True)))
