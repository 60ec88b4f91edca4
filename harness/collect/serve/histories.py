"""Which trace a request goes on with. Clients send text, and each writes a reply back in its own way."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, count, takewhile
from typing import Any, NamedTuple

from agents.conversation import reply_places
from agents.tools import Schema
from harness.collect.serve.request import Choices
from harness.common.records import digest
from harness.runs.open_traces import served_of
from harness.runs.plan import trace_id
from harness.runs.stored import Exchange, StoredTrace

Chat = Sequence[Mapping[str, Any]]
"""Normalised messages."""
_INLINE_REASONING = re.compile(r"\s*+<think\b[^>]*+>(.*?)</think>", re.DOTALL)
NO_CONTENT = "(no content)"
"""What Inspect sends in the place of an empty text."""


def reply_parts(message: Mapping[str, Any]) -> tuple[str, str]:
    """Its reasoning and its text."""
    content, reasoning = message["content"], message.get("reasoning_content", "")
    if inline := _INLINE_REASONING.match(content):
        content, reasoning = content[inline.end() :], reasoning or inline[1]
    return str(reasoning).strip(), "" if content.strip() == NO_CONTENT else content.strip()


def history_hashes(chat: Chat, tools: Sequence[Schema]) -> list[str]:
    """For each message, a hash of all up to it, less what a client may drop or spell otherwise."""
    return list(accumulate(chat, next_hash, initial=digest(tools)))[1:]


def next_hash(earlier: str, message: Mapping[str, Any]) -> str:
    said = message["content"]
    if message["role"] == "assistant":
        calls = json.dumps([call["function"] for call in message.get("tool_calls", ())])
        said = json.loads(calls, parse_float=_plain_number) or reply_parts(message)[1]
    return digest([earlier, message["role"], said])


def _plain_number(text: str) -> float:
    """JavaScript writes 1.0 as 1."""
    return int(number) if (number := float(text)).is_integer() else number


class Said(NamedTuple):
    """Hashes of what `history_hashes` leaves out of a reply. Python's own are smaller, and these are never stored."""

    reasoning: int
    content: int
    call_ids: int

    @classmethod
    def of(cls, exchange: Exchange) -> "Said":
        return cls(hash(exchange.reasoning_hash), hash(exchange.content_hash), hash(exchange.call_ids))

    def fits(self, message: Mapping[str, Any]) -> bool:
        """A part that was dropped fits, and one that was edited does not."""
        return all(not text or hash(digest(text)) == own for text, own in zip(reply_parts(message), self, strict=False))


@dataclass(slots=True, eq=False)
class Conversation:
    """All that stays in memory of a trace."""

    id: str
    instance_id: str
    attempt: int
    replies: list[Said] = field(default_factory=list)
    is_busy: bool = False
    """A request is writing its next turn."""

    def can_grow_from(self, turns: int) -> bool:
        return len(self.replies) == turns and not self.is_busy


class Histories:
    def __init__(self) -> None:
        self._by_hash: dict[str, list[tuple[Conversation, int]]] = defaultdict(list)
        self._ids: set[str] = set()
        self._instances: dict[str, int] = {}
        """Each with the number of its next attempt."""

    def restore(self, stored: StoredTrace) -> None:
        self._reserve(stored.id, stored.instance_id, stored.attempt)
        self.note(Conversation(stored.id, stored.instance_id, stored.attempt), stored)

    def note(self, conversation: Conversation, stored: StoredTrace) -> None:
        """Take in the turns that it did not have."""
        served = served_of(stored)
        for exchange in served.exchanges[len(conversation.replies) :]:
            conversation.replies.append(Said.of(exchange))
            if (turns := len(conversation.replies)) > served.shared_turns:
                self._by_hash[exchange.history_hash].append((conversation, turns))

    def find(self, chat: Chat, hashes: Sequence[str], named: Choices) -> tuple[Conversation, int] | None:
        """The trace that wrote the chat's last reply after just these messages, and its turns up to there."""
        if not (places := reply_places(chat)):
            return None
        call_ids = hash(tuple(str(call.get("id")) for call in chat[places[-1]].get("tool_calls", ())))

        def likelihood(found: tuple[Conversation, int]) -> tuple[bool, bool]:
            return found[0].replies[found[1] - 1].call_ids == call_ids, found[0].can_grow_from(found[1])

        for one, turns in sorted(self._by_hash.get(hashes[places[-1]], ()), key=likelihood, reverse=True):
            is_named = named.instance_id in (None, one.instance_id) and named.attempt in (None, one.attempt)
            if is_named and all(said.fits(chat[n]) for said, n in zip(one.replies, places[-turns:], strict=False)):
                return one, turns
        return None

    def begin(self, instance_id: str, attempt: int | None) -> Conversation:
        attempt = self._instances.get(instance_id, 0) if attempt is None else attempt
        names = (trace_id(instance_id, attempt) + f"-{number}" * bool(number) for number in count())
        self._reserve(id := next(name for name in names if name not in self._ids), instance_id, attempt)
        return Conversation(id, instance_id, attempt)

    def forget(self, unanswered: Conversation) -> None:
        """Undo `begin`, so that a request which is sent again gets the same attempt."""
        self._ids.remove(unanswered.id)
        instance, attempt = unanswered.instance_id, unanswered.attempt
        if self._instances[instance] == attempt + 1 and trace_id(instance, attempt) == unanswered.id:
            self._instances[instance] = attempt

    def instance_of(self, chat: Chat) -> str:
        """For a client that names none: a hash of what the user asked, as `import` makes it.

        A history that was rewritten, or an opening with a complaint added, keeps the instance that it began as.
        """
        replies = reply_places(chat)
        first = [m["content"] for m in takewhile(lambda m: m["role"] != "assistant", chat) if m["role"] == "user"]
        earlier = (digest(first[:length]) for length in range(1, min(len(first), 8) + 1))
        asked = [message["content"] for message in chat if message["role"] == "user"] if replies else first
        return next((id for id in earlier if self._instances.get(id)), None) or digest(asked)

    def _reserve(self, id: str, instance_id: str, attempt: int) -> None:
        self._ids.add(id)
        self._instances[instance_id] = max(self._instances.get(instance_id, 0), attempt + 1)
