"""One instance played by the task's oracle, through the template, the tools and the grader, with no model."""

import asyncio
import json
from collections.abc import Collection, Sequence
from contextlib import AsyncExitStack

from agents.codec import ChatCodec
from agents.context import Sampling
from agents.errors import Postponed, UserError, describe
from agents.loop import Episode
from agents.settings import AgentSettings
from harness.collect.check.findings import Findings
from harness.pipeline.environments import opened, submitted
from harness.pipeline.grading import grader_of
from tasks.base import Explained, Instance, Task

TOPICS = ("environment", "template", "grader")


class Transcript:
    """A context that only keeps its tokens."""

    def __init__(self) -> None:
        self.tokens: list[int] = []

    def append(self, ids: Sequence[int], hold: Collection[int] = ()) -> None:
        self.tokens += ids

    async def sample(self, sampling: Sampling) -> list[int]:
        raise NotImplementedError("every reply is forced")

    async def capture(self, indices: Collection[int]) -> None:
        pass

    def begin_mean(self, start: int) -> None:
        pass

    async def capture_mean(self, stop: int) -> None:
        pass


class Rehearsal:
    def __init__(self, task: Task, instance: Instance, codec: ChatCodec, settings: AgentSettings) -> None:
        self._task, self._instance, self._codec, self._settings = task, instance, codec, settings
        self._topic = TOPICS[0]
        self.tools: list[dict] = []

    async def play(self, seconds: float, found: Findings) -> None:
        try:
            async with asyncio.timeout(seconds):
                await self._play(found)
        except TimeoutError:
            why = f"not done in time with {self._instance.id}; a higher --seconds waits for it"
            found.add(self._topic, why, "unknown")
        except Exception as error:
            found.add(self._topic, describe(error), "unknown" if isinstance(error, Postponed) else "failed")

    async def _play(self, found: Findings) -> None:
        task, instance, codec = self._task, self._instance, self._codec
        async with AsyncExitStack() as stack:
            environment = await stack.enter_async_context(opened(task, instance))
            self.tools = [tool.schema for tool in environment.tools]
            names = ", ".join(tool.name for tool in environment.tools) or "no tools"
            found.add("environment", f"{instance.id} opens, with {names}")

            self._topic = "template"
            codec.check_can_act()
            codec.opening(task.messages(instance), self.tools)
            try:
                script = task.oracle(instance)
            except UserError as error:
                found.add("template", "it writes the opening")
                found.add("grader", str(error), "unknown")
                return
            # A run's turn limit may be under the oracle's needs, which says nothing of the grader.
            settings = self._settings.model_copy(update={"max_turns": max(self._settings.max_turns, len(script))})
            episode = Episode(
                Transcript(), codec, task.messages(instance), environment.tools, settings,
                script=script, blocking=task.blocking, respond=environment.respond,
            )  # fmt: skip
            trace = await episode.run()
            if broken := [turn for turn in trace.turns if not turn.is_sound]:
                raise UserError(f"a call of the oracle was not read back: {broken[0].feedback or broken[0].error}")
            borrowed = ", in Hermes JSON, which is not the model's own format" * codec.template.has_other_format
            found.add("template", f"the oracle's {len(trace.turns)} calls were written and read back{borrowed}")

            self._topic = "grader"
            submission = await submitted(environment, trace, task.blocking)
        labels = await grader_of(task)(instance, submission)
        given = ", ".join(f"{name} = {json.dumps(value)}" for name, value in labels.items())
        if isinstance(labels, Explained) and labels.explanation.reason != "passed":
            why = labels.explanation
            raise UserError(f"the oracle gets {why.reason}: {', '.join(why.failing_tests[:3]) or why.log[-300:]}")
        found.add(
            "grader", f"the oracle gets {given}" if labels else "grading is deferred", "ok" if labels else "unknown"
        )
