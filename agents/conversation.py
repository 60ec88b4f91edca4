"""Chat messages from elsewhere as a trace, laid out append-only as a rollout would have been."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise, zip_longest
from typing import Any

from agents.call_formats import QWEN_XML
from agents.call_readers import CALL_OPEN
from agents.codec import ChatCodec
from agents.errors import UserError, describe
from agents.normal_form import normalised
from agents.plain_chat import Messages, with_late_system_as_user
from agents.positions import ReplyLayout, layout_of
from agents.schemas import normal_tools
from agents.syntax import THINK_CLOSE, THINK_OPEN
from agents.template import PLACEHOLDER, USER
from agents.tools import Schema, bare_schema
from agents.trace import TOKEN_POSITIONS, Action, Call, Mark, Message, Position, StopReason, ToolResult, Trace, Turn

_REMEMBERED = 256
_STAND_IN = re.compile(rf'\{{\s*"{PLACEHOLDER}":\s*0\s*\}}|<parameter={PLACEHOLDER}>\s*0\s*</parameter>')


def calls_of(message: Mapping[str, Any]) -> list[Call]:
    """Of a normal message. A broken call has no arguments here."""
    written = (call["function"] for call in message.get("tool_calls", ()))
    return [Call(name=call["name"], arguments={} if _is_broken(call) else call["arguments"]) for call in written]


def _is_broken(call: Mapping[str, Any]) -> bool:
    return isinstance(bare_schema(call)["arguments"], str)


def opening_ids(codec: ChatCodec, chat: Messages, tools: Sequence[Schema] = ()) -> list[int]:
    """Normal messages as one prompt."""
    if broken := [call["function"] for message in chat for call in message.get("tool_calls", ()) if _is_broken(call)]:
        raise UserError(f"a tool call in a prompt needs `arguments` as a JSON object: {broken[0]!r:.200}")
    return codec.opening(with_late_system_placed(codec, chat), tools)


def with_late_system_placed(codec: ChatCodec, chat: Messages) -> Messages:
    """A system message after the first becomes the user's, where the template refuses it or drops it."""
    late = {"role": "system", "content": "late7c1f"}
    if all(message["role"] != "system" for message in chat[1:]) or _shows(codec, late, USER):
        return chat
    return with_late_system_as_user(chat, joined=not _shows(codec, late | {"role": "user"}, USER))


def _shows(codec: ChatCodec, *messages: Mapping[str, Any]) -> bool:
    """Whether the template renders these after a reply."""
    with suppress(UserError):
        return messages[0]["content"] in codec.template.after_reply([dict(message) for message in messages])
    return False


class Transcriber:
    """Text is all there is to go by, so a reply gets the tokenizer's usual ids, which a sampled one need not have had.

    Pieces are remembered, so a conversation that grew costs only its new messages.
    """

    def __init__(self, codec: ChatCodec) -> None:
        self.codec = codec
        markers = (THINK_OPEN, THINK_CLOSE, *codec.call_format.markers)
        self._markers = re.compile(f"({'|'.join(map(re.escape, markers))})")
        self._opening = lru_cache(_REMEMBERED)(lambda key: opening_ids(codec, *json.loads(key)))
        self._between = lru_cache(_REMEMBERED)(lambda key: codec.continuation(json.loads(key), codec.end_id))
        self._turn = lru_cache(_REMEMBERED)(lambda key: self._lay_out(*json.loads(key)))

    def trace(
        self,
        messages: Sequence[Message],
        tools: Sequence[Schema] = (),
        examples: int = 0,
        *,
        fenced: bool = False,
        listed: bool = True,
    ) -> Trace:
        """The first `examples` assistant messages are worked examples inside the opening; each later one is a turn.

        Unless it ends with a reply, the trace ends with the next turn's prompt, which has its `last_prompt` mark.
        `fenced` says that the agent had no tools and wrote its commands as text, so a call's marker is only text.
        Tools that are not `listed` serve to read the calls, and stay out of the prompt.
        """
        chat, tools = with_late_system_placed(self.codec, normalised(messages)), normal_tools(tools)
        places = [*reply_places(chat)[examples:], len(chat)]
        calling = (chat[n].get("tool_calls") or (CALL_OPEN in chat[n]["content"] and not fenced) for n in places[:-1])
        if not tools and any(calling):
            raise UserError("the conversation has tool calls, so it needs the `tools` that the model was offered")
        opening = chat[: places[0]]
        tokens = list(self._opening(json.dumps([opening, tools if listed else []])))
        turns: list[Turn] = []
        marks: list[Mark] = []
        for place, following in pairwise(places):
            after = chat[place + 1 : following]
            ids, layout, turn = self._turn(json.dumps([chat[place], after, tools, len(tokens)]))
            marks += layout.marks(len(turns), TOKEN_POSITIONS)
            turns.append(turn)
            tokens += ids
            if place + 1 < len(chat):
                tokens += self._between(json.dumps(after))
        if not turns or turns[-1].end < len(tokens):
            marks.append(Mark(position=Position.LAST_PROMPT, turn=len(turns), token_index=len(tokens) - 1))
        return Trace(
            messages=tuple(opening),
            token_ids=tuple(tokens),
            turns=tuple(turns),
            marks=tuple(marks),
            stop_reason=StopReason.SCRIPT_END if turns else StopReason.PROMPT_ONLY,
        )

    def _lay_out(
        self, message: dict[str, Any], after: list[dict[str, Any]], tools: list[Schema], start: int
    ) -> tuple[list[int], ReplyLayout, Turn]:
        codec, ids = self.codec, self._reply(message, bool(tools))
        try:
            reply = codec.parse(ids, tools)
        except Exception as error:  # jsonschema has no one error for a schema that is none
            raise UserError(f"a tool's `parameters` are no valid JSON schema: {describe(error):.200}") from error
        layout = layout_of(codec, ids, start, len(reply.calls))
        actions = (Action(call=Call(name=call.name, arguments=call.arguments), result=None) for call in reply.calls)
        return ids, layout, answered(layout.turn(reply, actions, reply.error if tools else None, None), message, after)

    def _reply(self, message: dict[str, Any], has_tools: bool) -> list[int]:
        codec, vocabulary = self.codec, self.codec.vocabulary
        content, calls = message["content"], calls_of(message)
        reasoning = message.get("reasoning_content")
        head, ids = "", list[int]()
        # A raw reply's own markers stay markers. No other control token can be written.
        markers = {*codec.call_format.markers} if has_tools and not calls else set()
        if reasoning and codec.may_think:
            thought = vocabulary.quote(str(reasoning).strip())
            head = f"{THINK_OPEN}\n" * (not codec.opens_thinking) + f"{thought}\n{THINK_CLOSE}\n\n"
        elif THINK_CLOSE in content or content.startswith(THINK_OPEN):
            content = re.sub(f"^{THINK_OPEN}\n?", "", content) if codec.opens_thinking else content
            markers |= {THINK_OPEN, THINK_CLOSE}
        else:
            ids = self._forced(Call(name="any", arguments={}))[0]
        text = ""
        for part in self._markers.split(content):
            text += part if part in markers else vocabulary.quote(part)
            if part == THINK_CLOSE:
                markers -= {THINK_OPEN, THINK_CLOSE}
        if calls and content.strip():
            text = text.rstrip() + "\n" * (1 + (codec.call_format is QWEN_XML))
        ids += vocabulary.encode(head + text)
        separator = codec.call_format.separator
        written = message.get("tool_calls", [])
        for number, group in enumerate([written] * bool(calls) if separator is None else [[call] for call in written]):
            ids += vocabulary.encode((separator or "") * bool(number)) + self._calls(group)
        return [*ids, codec.end_id]

    def _calls(self, written: list[dict[str, Any]]) -> list[int]:
        """A broken call has its text where the template puts the arguments, so it reads as the mistake that it was."""
        codec, calls = self.codec, calls_of({"tool_calls": written})
        broken = {n: call["function"]["arguments"] for n, call in enumerate(written) if _is_broken(call)}
        if not broken:
            return self._forced(*calls)[1]
        for n in broken:
            calls[n] = Call(name=calls[n].name, arguments={PLACEHOLDER: 0})
        first, *rest = _STAND_IN.split(codec.written(*calls)[1])
        pieces = (codec.vocabulary.quote(text) + after for text, after in zip(broken.values(), rest, strict=True))
        return codec.vocabulary.encode(first + "".join(pieces))

    def _forced(self, *calls: Call) -> tuple[list[int], list[int]]:
        """What the template writes in place of reasoning, and the calls."""
        ids = self.codec.forced_reply(*calls)
        [marker] = layout_of(self.codec, ids, 0, 1).calls
        return ids[:marker], ids[marker:-1]


def reply_places(chat: Sequence[Mapping[str, Any]]) -> list[int]:
    return [place for place, message in enumerate(chat) if message["role"] == "assistant"]


def answered(turn: Turn, message: dict[str, Any], after: list[dict[str, Any]]) -> Turn:
    """The turn of the reply `message`, with the results and the feedback that the messages `after` it hold."""
    answers = _results(message, after)[: len(turn.actions)]
    results = [ToolResult(output=answer["content"]) if answer else None for answer in answers]
    others = [other["content"] for other in after if not any(other is answer for answer in answers)]
    actions = tuple(Action(call=action.call, result=result) for action, result in zip_longest(turn.actions, results))
    return turn.model_copy(update={"actions": actions, "feedback": "\n".join(others) or None})


def _results(message: dict[str, Any], after: list[dict[str, Any]]) -> Sequence[dict[str, Any] | None]:
    """One for each call where ids say which, with None for a call that got none. Otherwise as they came."""
    order = [str(call.get("id")) for call in message.get("tool_calls", ())]
    results = [result for result in after if result["role"] == "tool"]
    by_id = {str(result.get("tool_call_id", ...)): result for result in results}
    if len(by_id) == len(results) and by_id.keys() <= set(order):
        return [by_id.get(id) for id in order]
    return results
