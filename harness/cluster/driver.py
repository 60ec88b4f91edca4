"""Handing orders to Ray workers as they have room, and replacing those that die."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError

from agents.errors import InfrastructureError, UserError
from harness.checkpoints import Save
from harness.cluster.session import Placement, connected
from harness.cluster.worker import CLEANUP_SECONDS, Outcome, Worker
from harness.concurrency import run_to_completion
from harness.crew import Work, discard
from harness.grading import Grader
from harness.resume import Facts
from harness.settings import WorkerSettings
from probing.changes import differences
from tasks.base import Instance, Labels, Submission

REPLACEMENTS = 3
"""Of each worker, in one command."""
PLACEMENT_SECONDS = 600

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Member:
    actor: Any
    replacements_left: int
    room: int = 0
    busy: int = 0


class RayCrew:
    facts: Facts
    room: int

    def __init__(self, work: Work, placement: Placement) -> None:
        self._work, self._placement = ray.put(work), placement
        self._actors: list[Any] = []
        self._members: list[Member] = []
        self._homes: dict[str, Member] = {}
        self._replacing: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Condition()
        self._last_loss = ""

    async def start(self, count: int) -> None:
        started = await asyncio.gather(*(self._recruit(REPLACEMENTS) for _ in range(count)))
        self.facts = started[0][1]
        for member, facts in started:
            self._admit(member, facts)
        self.room = sum(member.room for member in self._members)

    async def produce(self, order: Any, key: str, save: Save = discard) -> Any:
        member = await self._member_for(key, needs_room=True)
        try:
            with self._watching(member):
                async for reference in member.actor.produce.remote(order, key):
                    if isinstance(message := await reference, Outcome):
                        return message.get()
                    save(message)
                raise InfrastructureError("a worker ended a trace without a result")
        finally:
            member.busy -= 1
            await self._notify()

    def grader(self, key: str) -> Grader:
        return partial(self._grade, key)

    def close(self) -> None:
        closing = [actor.close.remote() for actor in self._actors]
        try:
            ray.wait(closing, num_returns=len(closing), timeout=2 * CLEANUP_SECONDS)
        finally:
            for actor in self._actors:
                ray.kill(actor)

    async def _grade(self, key: str, instance: Instance, submission: Submission) -> Labels:
        member = await self._member_for(key, needs_room=False)
        with self._watching(member):
            return (await member.actor.grade.remote(key, instance, submission)).get()

    async def _recruit(self, replacements_left: int) -> tuple[Member, Facts]:
        placement = self._placement
        actor: Any = ray.remote(Worker).options(**placement.resources, max_concurrency=100_000).remote()
        self._actors.append(actor)
        try:
            await asyncio.wait_for(actor.__ray_ready__.remote(), PLACEMENT_SECONDS)
            facts, room = (await actor.start.remote(self._work, placement.changes, placement.sharing_memory)).get()
        except TimeoutError:
            ray.kill(actor)
            raise InfrastructureError(
                f"the cluster had no place for a worker with {placement.resources} in {PLACEMENT_SECONDS} s"
            ) from None
        except RayError as error:
            raise InfrastructureError(f"a worker did not start: {error}") from error
        return Member(actor, replacements_left, room), facts

    def _admit(self, member: Member, facts: Facts) -> None:
        if changes := differences(self.facts.model_dump(), facts.model_dump()):
            raise UserError("a worker differs from the run's first:" + "".join(f"\n  {change}" for change in changes))
        self._members.append(member)

    async def _member_for(self, key: str, needs_room: bool) -> Member:
        async with self._changed:
            while self._members or self._replacing:
                home = self._homes.get(key)
                choices = [home] if home and home in self._members else self._members
                if choices := [member for member in choices if member.busy < member.room or not needs_room]:
                    chosen = self._homes[key] = min(choices, key=lambda member: member.busy / member.room)
                    chosen.busy += needs_room
                    return chosen
                await self._changed.wait()
        raise InfrastructureError(f"no worker is left: {self._last_loss}")

    @contextmanager
    def _watching(self, member: Member) -> Iterator[None]:
        """A worker sends its own errors as outcomes, so one from Ray means that the worker is lost."""
        try:
            yield
        except RayError as error:
            if member in self._members:
                self._members.remove(member)
                ray.kill(member.actor)
                self._last_loss = str(error)
                log.warning("lost a worker, and its traces go on from their last turn: %s", error)
                if member.replacements_left:
                    self._replacing.add(asyncio.create_task(self._replace(member)))
            raise InfrastructureError(f"a worker died: {error}") from error

    async def _replace(self, lost: Member) -> None:
        member = None
        try:
            member, facts = await self._recruit(lost.replacements_left - 1)
            self._admit(member, facts)
        except Exception as error:
            self._last_loss = str(error)
            log.warning("a lost worker could not be replaced: %s", error)
            if member:
                ray.kill(member.actor)
        self._replacing.discard(asyncio.current_task())
        await self._notify()

    async def _notify(self) -> None:
        async with self._changed:
            self._changed.notify_all()


@contextmanager
def on_ray(work: Work, settings: WorkerSettings) -> Iterator[RayCrew]:
    with connected(settings) as placement:
        crew = RayCrew(work, placement)
        try:
            run_to_completion(crew.start(settings.workers), threads=1)
            yield crew
        finally:
            crew.close()
