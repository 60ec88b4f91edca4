"""Who produces a command's traces: this process, or several workers. Either way this process writes the run."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Protocol

from agents.errors import UserError
from harness.checkpoints import Save
from harness.concurrency import on_interrupt
from harness.grading import Grader, grader_of, prepared
from harness.resume import Facts
from harness.settings import WorkerSettings
from tasks.base import Instance, Task

if TYPE_CHECKING:
    from harness.model import LoadedModel


@dataclass(kw_only=True)
class Work(ABC):
    """What a command asks of an engine. Each worker gets a copy, and never sees a run's folder."""

    task: Task | None = None
    instances: Sequence[Instance] = ()

    @abstractmethod
    def load(self, changes: Mapping[str, Any]) -> "LoadedModel":
        """Load and check the model, with the `changes` to its settings that a worker's place calls for."""

    @abstractmethod
    def room(self, model: "LoadedModel") -> int:
        """How many orders one engine takes at once."""

    @abstractmethod
    async def produce(self, model: "LoadedModel", order: Any, save: Save) -> Any: ...

    def prepared(self) -> AbstractContextManager[None]:
        return prepared(self.task, self.instances) if self.task else nullcontext()


class Crew(Protocol):
    facts: Facts
    room: int
    """Of all its engines together."""

    async def produce(self, order: Any, key: str, save: Save = ...) -> Any:
        """Wait for room, then for the result. Orders with the same `key` go to the same engine."""

    def grader(self, key: str) -> Grader:
        """Grades where `key` was produced, since that machine has its image."""


def discard(_: object) -> None:
    """The `save` of work that has no turns to keep."""


class ThisProcess:
    def __init__(self, work: Work, changes: Mapping[str, Any]) -> None:
        self._work, self._model = work, work.load(changes)
        self.facts, self.room = Facts.of(self._model), work.room(self._model)
        self._places = asyncio.Semaphore(self.room)

    async def produce(self, order: Any, key: str, save: Save = discard) -> Any:
        async with self._places:
            return await self._work.produce(self._model, order, save)

    def grader(self, key: str) -> Grader:
        assert self._work.task, "only a task's traces are graded"
        return grader_of(self._work.task)


@contextmanager
def hired(work: Work, settings: WorkerSettings) -> Iterator[Crew]:
    """A crew with its models loaded and its task prepared."""
    with on_interrupt():
        if settings.workers == 1:
            with work.prepared():
                yield ThisProcess(work, {})
            return
        if not find_spec("ray"):
            raise UserError("--workers needs Ray: pip install 'rollprobe[ray]'")
        from harness.cluster.driver import on_ray

        with on_ray(work, settings) as crew:
            yield crew
