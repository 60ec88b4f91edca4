"""Preparing a task and opening its environments, so that both are closed however the work ends."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager

from pydantic import TypeAdapter, ValidationError

from agents.calling import call, returned, wrong_return
from agents.tools import Tool
from agents.trace import Trace
from harness.common.concurrency import cleanup, on_interrupt
from harness.common.secrets import redacted
from tasks.base import Environment, Instance, Submission, Task

OPENING_SECONDS = 3.0
_SUBMISSION: TypeAdapter[Submission] = TypeAdapter(Submission)


@contextmanager
def prepared(task: Task, instances: Sequence[Instance]) -> Iterator[None]:
    """Prepare a task for these instances, each once, and close it however the work ends."""
    with on_interrupt(), cleanup(task.close):
        task.prepare(list({instance.id: instance for instance in instances}.values()))
        yield


@asynccontextmanager
async def opened(task: Task, instance: Instance) -> AsyncIterator[Environment]:
    """An instance's environment. One that is still opening when the run is interrupted is awaited and closed.

    If that takes long, as the pull of an image does, it is left to the task's own `close`.
    """
    opening = call(task.blocking, _open, task, instance)
    try:
        yield await asyncio.shield(opening)
    finally:
        if not opening.done():
            await asyncio.wait([opening], timeout=OPENING_SECONDS)
        if not opening.cancel() and not opening.exception():
            await asyncio.shield(call(task.blocking, _close, opening.result(), instance))


async def submitted(environment: Environment, trace: Trace, blocking: bool) -> Submission:
    submission = await call(blocking, environment.submit, trace)
    try:
        return _SUBMISSION.validate_python(submission)
    except ValidationError:
        raise wrong_return(submission, "the environment's submit", "a dict of JSON values") from None


def _open(task: Task, instance: Instance) -> Environment:
    environment = returned(task.open(instance), Environment, "the task's open", "Environment(tools)")
    for tool in environment.tools:
        returned(tool, Tool, "as one of its tools, the task's open", "Tool(name, description, schema, function)")
    return environment


def _close(environment: Environment, instance: Instance) -> None:
    try:
        environment.close()
    except (Exception, SystemExit) as error:
        # Raising would throw away a finished rollout, or hide why an unfinished one failed.
        logging.getLogger(__name__).warning(
            "could not close the environment of %r: %s", instance.id, redacted(repr(error))
        )
