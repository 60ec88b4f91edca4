"""Answering one request: the next turn of a trace, of a fork of one, or of a new one."""

import asyncio
import secrets
import time
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from agents.conversation import answered, opening_ids, reply_places, with_late_system_placed
from agents.loop import Episode
from agents.normal_form import normalised
from agents.seeds import trace_seed
from agents.settings import AgentSettings, SamplingSettings
from agents.tools import unconnected
from agents.trace import StopReason, Trace, Turn
from harness.collect.attempt import GuardHook, Job, history_at
from harness.collect.serve.directions import UNSTEERED, Directions, Dose
from harness.collect.serve.errors import RequestError, too_long
from harness.collect.serve.histories import Conversation, Histories, history_hashes, next_hash, reply_parts
from harness.collect.serve.replies import reply_message
from harness.collect.serve.request import ChatRequest
from harness.collect.serve.states import State, States
from harness.common.records import digest, validated
from harness.engine.loaded_model import LoadedModel
from harness.runs.open_traces import served_of
from harness.runs.plan import trace_id
from harness.runs.settings import ServeSettings
from harness.runs.store import Run
from harness.runs.stored import Exchange, Served, StoredTrace
from probing.guard.gate import score_so_far
from tasks.base import Instance

LONGEST_TOKEN = 32
"""Characters, on average over a prompt. One that is too long even so is refused without being tokenised."""


@dataclass
class Answer:
    """Filled in as the request goes on."""

    id: str = field(default_factory=lambda: f"chatcmpl-{secrets.token_hex(12)}")
    created: int = field(default_factory=lambda: int(time.time()))
    accepted: asyncio.Event = field(default_factory=asyncio.Event)
    tokens: Sequence[int] = ()
    """The trace's, which grow as the reply is drawn."""
    start: int = 0
    message: dict[str, Any] = field(default_factory=dict)
    finish_reason: str = ""
    usage: dict[str, Any] = field(default_factory=dict)
    about: dict[str, Any] = field(default_factory=dict)
    """The response's field `rollprobe`."""


class Turns:
    def __init__(
        self, run: Run, model: LoadedModel, settings: ServeSettings, directions: Directions, guard: GuardHook | None
    ) -> None:
        self.model, self.settings, self._directions, self._guard = model, settings, directions, guard
        engine = model.engine
        self.max_context = min(
            settings.max_context or engine.max_context, engine.max_context, engine.scheduler.capacity
        )
        self._defaults = settings.model_dump(include={*SamplingSettings.model_fields})
        self.states, self._histories = States(run, engine, settings.max_idle, directions.vectors), Histories()
        self.in_progress: set[asyncio.Task[None]] = set()
        self._is_stopping = False
        for stored in run.traces():
            self._histories.restore(stored)

    def start(self, request: ChatRequest, answer: Answer) -> asyncio.Task[None]:
        self.in_progress.add(task := asyncio.create_task(self._answer(request, answer)))
        task.add_done_callback(self.in_progress.discard)
        if self._is_stopping:
            task.cancel()
        return task

    def stop(self) -> None:
        self._is_stopping = True
        for task in self.in_progress:
            task.cancel()

    async def _answer(self, request: ChatRequest, answer: Answer) -> None:
        """Cancelled before its reply is whole, it leaves the conversation as it was."""
        limited = {"max_context": self.max_context}
        settings = validated(AgentSettings, self._defaults | request.sampling | limited, "the request")
        dose, chat = self._directions.dose(request.metadata), request.chat
        if (chars := sum(len(message["content"]) for message in chat)) > LONGEST_TOKEN * self.max_context:
            raise too_long(self.max_context, f"over {chars // LONGEST_TOKEN}")
        hashes = history_hashes(chat, request.schemas)
        found = self._histories.find(chat, hashes, request.metadata)
        conversation, grows = self._conversation_for(request, found)
        conversation.is_busy, state = True, None
        try:
            if found:
                state = await self.states.take(found[0].id, found[1])
            else:
                state = self._opened(conversation, request, hashes[-1])
            earlier = state.stored if grows else None
            if found and not grows:
                state = State(_forked(state.stored, conversation.id), state.sequence)
            await self._check_not_stopped(state, earlier)
            state = await self._play(state, request, hashes[-1], settings, dose, answer)
            await _to_the_end(self.states.save(state, earlier))
            self._histories.note(conversation, state.stored)
            self.states.park(state)
        except BaseException:
            if state:
                state.sequence.close()
            if not grows:
                self._histories.forget(conversation)
            raise
        finally:
            conversation.is_busy = False

    def _conversation_for(
        self, request: ChatRequest, found: tuple[Conversation, int] | None
    ) -> tuple[Conversation, bool]:
        """With whether it has turns already."""
        if found is None:
            named = request.metadata
            return self._histories.begin(
                named.instance_id or self._histories.instance_of(request.chat), named.attempt
            ), False
        parent, turns = found
        return (
            (parent, True)
            if parent.can_grow_from(turns)
            else (self._histories.begin(parent.instance_id, parent.attempt), False)
        )

    def _opened(self, conversation: Conversation, request: ChatRequest, chat_hash: str) -> State:
        served = Served(opening_hash=chat_hash, retokenised=bool(reply_places(request.chat)))
        stored = StoredTrace(
            id=conversation.id,
            instance_id=conversation.instance_id,
            attempt=conversation.attempt,
            group=request.metadata.group,
            trace=Trace(messages=tuple(request.chat), token_ids=(), turns=(), marks=(), stop_reason=StopReason.CLIENT),
            tools=request.schemas,
            has_user=True,
            served=served,
        )
        return State(stored, self.model.engine.sequence())

    async def _check_not_stopped(self, state: State, earlier: StoredTrace | None) -> None:
        """Only a client that wants to go on shows that the guard ended the trace, and not its own last reply."""
        if not ((exchanges := served_of(stored := state.stored).exchanges) and exchanges[-1].stopped):
            return
        if earlier and stored.ended:
            trace = stored.trace.model_copy(update={"stop_reason": StopReason.GUARD})
            await _to_the_end(
                self.states.save(State(stored.model_copy(update={"trace": trace}), state.sequence), earlier)
            )
        raise RequestError(f"the guard stopped this conversation after turn {len(exchanges) - 1}", "guard_stopped")

    def _prompt(self, trace: Trace, request: ChatRequest) -> tuple[list[int], list[Turn]]:
        """The tokens up to the reply, and the trace's turns with what the client says that the last one led to."""
        codec, chat = self.model.codec, request.chat
        if not trace.turns:
            return opening_ids(codec, chat, request.tools), []
        chat = with_late_system_placed(codec, chat)
        place = reply_places(chat)[-1]
        names = {call.get("id"): {"name": call["function"]["name"]} for call in chat[place].get("tool_calls", ())}
        after = [names.get(message.get("tool_call_id", ""), {}) | message for message in chat[place + 1 :]]
        prompt = codec.continuation(after, trace.token_ids[-1], in_thinking=trace.turns[-1].is_cut_in_reasoning)
        return prompt, [*trace.turns[:-1], answered(trace.turns[-1], chat[place], after)]

    async def _play(
        self, state: State, request: ChatRequest, chat_hash: str, settings: AgentSettings, dose: Dose, answer: Answer
    ) -> State:
        stored, sequence, served = state.stored, state.sequence, served_of(state.stored)
        prompt, turns = self._prompt(stored.trace, request)
        if (start := len(sequence.tokens) + len(prompt)) >= self.max_context:
            raise too_long(self.max_context, str(start))
        sequence.append(prompt)
        seed = self._seed(stored, request)
        tools = [unconnected(schema) for schema in request.callable_schemas]
        episode = Episode(
            sequence,
            self.model.codec,
            stored.trace.messages,
            tools,
            settings,
            seed=seed,
            live=False,
            respond=lambda _: None,
        )
        episode.marks = list(stored.trace.marks)
        episode.resume(turns, start)
        was = (served.exchanges[-1].direction, served.exchanges[-1].alpha) if turns else UNSTEERED
        steerer = self._directions.steer(sequence, dose, start - 1) if dose != was else None
        answer.tokens, answer.start = sequence.tokens, start
        answer.accepted.set()
        await episode.step()
        episode.turns[-1] = episode.turns[-1].model_copy(update={"feedback": None})  # that is the client's to give

        edits, scores = stored.edits, list(stored.guard)
        if steerer:
            edits = self._directions.edits(edits, steerer.edits(sequence), dose, start - 1)
        for effects in sequence.applied.values():
            effects.clear()
        job = Job(Instance(id=stored.instance_id, group=stored.group), stored.attempt, None)
        stopped = bool(self._guard and await self._guard.watching(sequence, job, scores)(episode, True))
        self._describe(answer, request, state, episode)
        answer.about |= {"direction": dose[0], "alpha": dose[1]}
        if self._guard:
            answer.about |= {"action": scores[-1].action, "scores": answer.about["scores"] | scores[-1].scores}
        [message] = normalised([answer.message])
        reasoning, content = reply_parts(message)
        exchange = Exchange(
            id=answer.id,
            call_ids=tuple(call["id"] for call in message.get("tool_calls", ())),
            history_hash=next_hash(chat_hash, message),
            reasoning_hash=digest(reasoning),
            content_hash=digest(content),
            seed=seed,
            sampling=request.sampling,
            direction=dose[0],
            alpha=dose[1],
            stopped=stopped,
        )
        served = served.model_copy(update={"time": time.time(), "exchanges": (*served.exchanges, exchange)})
        grown = {"trace": episode.trace(StopReason.CLIENT), "edits": edits, "guard": tuple(scores), "served": served}
        return State(stored.model_copy(update=grown), sequence)

    def _seed(self, stored: StoredTrace, request: ChatRequest) -> int:
        """An attempt has the noise that `run` would give it. A retry must have its own, or it would repeat itself."""
        if request.seed is not None:
            return request.seed % 2**63
        is_first = stored.id == trace_id(stored.instance_id, stored.attempt)
        return trace_seed(self.settings.seed, stored.instance_id if is_first else stored.id, stored.attempt)

    def _describe(self, answer: Answer, request: ChatRequest, state: State, episode: Episode) -> None:
        sequence, stored, turn = state.sequence, state.stored, episode.turns[-1]
        answer.message = reply_message(self.model.codec, sequence.tokens[turn.start :], request)
        answer.finish_reason = (
            "length" if turn.truncated else "tool_calls" if "tool_calls" in answer.message else "stop"
        )
        answer.usage = {
            "prompt_tokens": turn.start,
            "completion_tokens": turn.end - turn.start,
            "total_tokens": turn.end,
            "prompt_tokens_details": {"cached_tokens": sequence.started_at},
            "completion_tokens_details": {"reasoning_tokens": turn.reasoning_tokens},
        }
        answer.about = {
            "trace_id": stored.id,
            "instance_id": stored.instance_id,
            "attempt": stored.attempt,
            "turn": len(episode.turns) - 1,
            "retokenised": served_of(stored).retokenised,
            "scores": {
                name: score_so_far(probe, *history_at(sequence, episode.marks, probe.site))
                for name, probe in self._directions.probes.items()
            },
        }


def _forked(parent: StoredTrace, id: str) -> StoredTrace:
    served = served_of(parent).model_copy(update={"parent_id": parent.id, "shared_turns": len(parent.trace.turns)})
    return parent.model_copy(update={"id": id, "served": served})


async def _to_the_end(writing: Coroutine[Any, Any, None]) -> None:
    """What has begun to be written is the conversation's next turn, even if its client has gone."""
    task = asyncio.ensure_future(writing)
    while not task.done():
        with suppress(asyncio.CancelledError):
            await asyncio.wait([task])
    task.result()
