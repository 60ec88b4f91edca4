"""Preparing a task and opening its environments, so that both are closed however the work ends."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager

from harness.common.concurrency import call, on_interrupt
from tasks.base import Environment, Instance, Task

OPENING_SECONDS = 3.0


@contextmanager
def prepared(task: Task, instances: Sequence[Instance]) -> Iterator[None]:
    """Prepare a task for these instances, each once, and close it however the work ends."""
    with on_interrupt():
        try:
            task.prepare(list({instance.id: instance for instance in instances}.values()))
            yield
        finally:
            task.close()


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
