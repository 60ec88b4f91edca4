"""The one spelling of messages and tool schemas that `import`, `capture`, `assess` and `serve` share.

A normal message has a `role` and text as `content`. It may have `reasoning_content`, `tool_calls`, `tool_call_id`
and `name`, and no key is null. A call's `arguments` are an object, or for a broken call the text that was written.
"""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from agents.errors import UserError
from agents.schemas import from_json_text, normal_tools, without_padding
from agents.tools import Schema, bare_schema

Json = dict[str, Any]
ROLES = ("system", "user", "assistant", "tool")
CHAT_FIELDS = ("messages", "conversations", "prompt", "system", "tools")
"""Of a row. The first of the first three that it has is its text."""

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_ARGUMENTS_KEYS = ("arguments", "input", "args", "parameters")
_KEPT_KEYS = ("name", "tool_call_id")
_MESSAGE_KEYS = {"role", "content", "tool_calls", *_KEPT_KEYS, *_REASONING_KEYS}
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_BLOCK_KEYS = {
    "text": {"text"},
    "thinking": {"thinking"},
    "redacted_thinking": set(),
    "tool_use": {"id", "name", "input"},
    "tool_result": {"tool_use_id", "content"},
}
"""What is read of each kind of content block."""


@dataclass(frozen=True)
class Chat:
    messages: list[Json]
    tools: list[Json]
    unread: frozenset[str]
    """The fields that hold something and were not read, such as `run_id` or `messages.weight`."""


def read_chat(row: Mapping[str, Any], known: Collection[str] = ()) -> Chat:
    """The conversation of a row with `CHAT_FIELDS`. `known` are the other fields that the caller reads itself."""
    field = next((name for name in CHAT_FIELDS[:3] if row.get(name)), None)
    if field is None:
        raise UserError("a row needs either `prompt` or `messages`")
    said = row[field]
    said = [{"role": "user", "content": said}] if field == "prompt" and isinstance(said, str) else from_json_text(said)
    if isinstance(said, str):
        raise UserError(f"`{field}` is text that is not a valid JSON list: {said!r:.120}")
    tools = normal_tools(row.get("tools") or ())
    reader = _Reader({tool["name"]: tool.get("parameters") for tool in map(bare_schema, tools)})
    messages = reader.messages(said, row.get("system"))
    try:
        json.dumps([tools, [message.get("tool_calls") for message in messages]])
    except TypeError as error:
        # Arrow turns text that looks like a date into one, and how it was spelled is lost.
        raise UserError(f"a call or a tool holds a value that is not JSON: {error}") from None
    return Chat(messages, tools, frozenset(reader.unread | unread_keys(row, {field, "system", "tools", *known})))


def normalised(messages: Sequence[Any]) -> list[Json]:
    """Messages alone in the normal form. Those that are in it already stay as they are."""
    return _Reader(None).messages(messages)


def unread_keys(record: Mapping[str, Any], read: Collection[str], prefix: str = "") -> set[str]:
    return {f"{prefix}{key}" for key, value in record.items() if key not in read and value not in (None, "", [], {})}


class _Reader:
    """Only with the tools' `parameters`, by name, can it tell a null that pads a call from one that was meant."""

    def __init__(self, parameters: Mapping[str, Schema | None] | None) -> None:
        self._parameters = parameters
        self.unread: set[str] = set()

    def messages(self, given: Any, system: Any = None) -> list[Json]:
        if not (given and isinstance(given, list | tuple)):
            raise _not_messages(given)
        found = [message for one in given for message in self._split(_with_role(one))]
        leading = list(takewhile(lambda message: message["role"] == "system", found))
        texts = [message["content"] for message in leading]
        # Some datasets repeat the first message in a column.
        if (top := self._text(system)).strip() and top not in texts:
            texts.insert(0, top)
        elif len(leading) < 2:
            return found
        return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *found[len(leading) :]]

    def _split(self, given: Json) -> Iterator[Json]:
        """Anthropic's results are blocks of a user message. Each becomes a message of its own."""
        role, blocks = given["role"], self._blocks(given.get("content"))
        if given.get("function_call"):
            raise UserError("a message has the old field `function_call`; write it as `tool_calls`")
        unread = unread_keys(given, _MESSAGE_KEYS, "messages.")
        if not given.keys() & {"content", "tool_calls", *_REASONING_KEYS} and (unread or role != "assistant"):
            raise UserError(f"each message needs `role` and `content`, and one has {', '.join(given):.160}")
        self.unread |= unread
        for result in (results := blocks["tool_result"]):
            answers = {"tool_call_id": result["tool_use_id"]} if "tool_use_id" in result else {}
            yield {"role": "tool", "content": self._text(result.get("content"))} | answers
        message = {"role": role, "content": _joined(blocks["text"])}
        message |= {key: given[key] for key in _KEPT_KEYS if given.get(key) is not None}
        if (reasoning := self._reasoning(given, blocks["thinking"])) is not None:
            message["reasoning_content"] = reasoning
        written = from_json_text(given.get("tool_calls")) or []
        used = [{key: block.get(key) for key in _BLOCK_KEYS["tool_use"]} for block in blocks["tool_use"]]
        if calls := (written if isinstance(written, list | tuple) else [written]) or used:
            message["tool_calls"] = [self._call(call) for call in calls]
        if not results or message["content"] or calls:
            yield message

    def _reasoning(self, given: Json, blocks: list[Json]) -> str | None:
        texts = {key: self._text(given[key]) for key in _REASONING_KEYS if given.get(key) is not None}
        if blocks:
            texts["content.thinking"] = "\n\n".join(self._text(block.get("thinking")) for block in blocks)
        chosen = max(texts.values(), key=bool, default=None)
        self.unread |= {f"messages.{key}" for key, text in texts.items() if text and text != chosen}
        return chosen

    def _blocks(self, content: Any) -> dict[str, list[Json]]:
        """By kind."""
        found: dict[str, list[Json]] = {kind: [] for kind in _BLOCK_KEYS}
        for part in content if isinstance(content, list | tuple) else [content] * (content is not None):
            block = _present(part) if isinstance(part, dict) else {"text": part}
            kind = str(block.get("type", "text"))
            kind = "text" if "text" in block and kind not in _BLOCK_KEYS else kind
            if kind not in _BLOCK_KEYS or (kind == "text" and not isinstance(block.get("text"), str)):
                raise UserError(f"a message's content must be text, or a list of text parts, not {part!r:.80}")
            self.unread |= unread_keys(block, {"type", *_BLOCK_KEYS[kind]}, f"messages.content.{kind}.")
            found[kind].append(block)
        return found

    def _text(self, content: Any) -> str:
        blocks = self._blocks(content)
        self.unread |= {f"messages.content.{kind}" for kind, found in blocks.items() if found and kind != "text"}
        return _joined(blocks["text"])

    def _call(self, call: Any) -> Json:
        call = from_json_text(call)
        bare = from_json_text(bare_schema(_present(call))) if isinstance(call, dict) else None
        if not (isinstance(bare, dict) and isinstance(name := bare.get("name"), str)):
            raise UserError(f"a tool call needs a `name`, and `arguments` as a JSON object: {call!r:.200}")
        key = next((key for key in _ARGUMENTS_KEYS if bare.get(key) is not None), "arguments")
        self.unread |= unread_keys(bare, {"name", key, "id", "type"}, "messages.tool_calls.")
        arguments = bare.get(key) or {}
        if isinstance(arguments, str):
            # Some clients encode twice.
            with suppress(ValueError, RecursionError):
                read = from_json_text(json.loads(arguments, strict=False))
                arguments = read if isinstance(read, dict) else arguments
        elif not isinstance(arguments, dict):
            arguments = json.dumps(arguments, default=str)
        elif self._parameters is not None:
            arguments = without_padding(arguments, self._parameters.get(name))
        named = {"id": call["id"]} if call.get("id") is not None else {}
        return {"type": "function", "function": {"name": name, "arguments": arguments}} | named


def _with_role(message: Any) -> Json:
    """ShareGPT has `from` and `value`, and in LLaMA-Factory's form a speaker whose text is a call."""
    if not isinstance(message, dict):
        raise _not_messages(message)
    if message.get("role") is None and isinstance(speaker := message.get("from"), str) and "value" in message:
        rest = {key: value for key, value in message.items() if key not in ("from", "value")}
        if (speaker := speaker.lower()) == "function_call":
            return rest | {"role": "assistant", "tool_calls": message["value"]}
        message = rest | {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": message["value"]}
    if (role := str(message.get("role")).strip().lower()) not in (*ROLES, "developer"):
        raise _not_messages(message)
    return message | {"role": "system" if role == "developer" else role}


def _not_messages(found: Any) -> UserError:
    expected = f"a conversation is a list of messages, each with a `role` of {', '.join(ROLES)}"
    return UserError(f"{expected}; found {found!r:.120}")


def _present(record: Json) -> Json:
    return {key: value for key, value in record.items() if value is not None}


def _joined(blocks: list[Json]) -> str:
    return "".join(block["text"] for block in blocks)
