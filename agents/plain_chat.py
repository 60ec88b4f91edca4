"""Tools, calls, results and system prompts as ordinary messages, for templates that have no form for them."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from agents.call_readers import CALL_CLOSE, CALL_OPEN
from agents.errors import UserError
from agents.tools import Schema, bare_schema

Messages = list[dict[str, Any]]

PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\n\n' }}{% endfor %}"
    "{{ 'Assistant:\n' if add_generation_prompt }}"
)
"""For a tokenizer without a chat template."""


def call_text(name: str, arguments: Any) -> str:
    return f"{CALL_OPEN}\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n{CALL_CLOSE}"


def with_tools_in_system(messages: Messages, tools: Sequence[Schema]) -> Messages:
    listing = "\n".join(json.dumps(bare_schema(tool), ensure_ascii=False) for tool in tools)
    text = f"Tools:\n{listing}\n\nCall a tool like this:\n{call_text('NAME', {'KEY': 'VALUE'})}"
    if messages[0]["role"] == "system":
        return [{"role": "system", "content": f"{_text(messages[0])}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def with_calls_as_text(messages: Messages) -> Messages:
    def spell(message: dict[str, Any]) -> dict[str, Any]:
        calls = [call_text(call["name"], call["arguments"]) for call in map(bare_schema, message["tool_calls"])]
        return {"role": "assistant", "content": "\n".join(filter(None, [_text(message), *calls]))}

    return [spell(message) if message.get("tool_calls") else message for message in messages]


def with_results_as_user(messages: Messages) -> Messages:
    """Results, and what the user says right after them, share one turn: many templates insist that roles alternate."""
    turns: Messages = []
    after_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        if is_result:
            message = {"role": "user", "content": f"<tool_response>\n{_text(message)}\n</tool_response>"}
        if after_result and message["role"] == "user":
            message = {"role": "user", "content": f"{turns.pop()['content']}\n{_text(message)}"}
        turns.append(message)
        after_result = is_result
    return turns


def with_user_in_result(messages: Messages) -> Messages:
    """For a template that wants a reply after every result: what the user says joins the result before it."""
    turns: Messages = []
    for message in messages:
        if message["role"] == "user" and turns and turns[-1]["role"] == "tool":
            turns[-1] = turns[-1] | {"content": f"{_text(turns[-1])}\n\n{_text(message)}"}
        else:
            turns.append(message)
    return turns


def with_call_ids(messages: Sequence[Mapping[str, Any]]) -> Messages:
    """Each call and its result with an id of nine letters or digits. Without ids, results follow the calls' order."""

    def valid(id: Any, number: int) -> str:
        return id if re.fullmatch("[A-Za-z0-9]{9}", str(id)) else f"call{number:05}"

    named, waiting = list[dict[str, Any]](), list[tuple[Any, str]]()
    for place, message in enumerate(map(dict, messages)):
        if calls := message.get("tool_calls"):
            waiting = [(call.get("id"), valid(call.get("id"), 10 * place + n)) for n, call in enumerate(calls)]
            message["tool_calls"] = [call | {"id": id} for call, (_, id) in zip(calls, waiting, strict=True)]
        elif message["role"] == "tool":
            given = message.get("tool_call_id")
            own = next((n for n, (id, _) in enumerate(waiting) if id == given), 0)
            message["tool_call_id"] = waiting.pop(own)[1] if waiting else valid(given, place)
        named.append(message)
    return named


def with_system_as_user(messages: Messages) -> Messages:
    if messages[0]["role"] != "system":
        return messages
    count = 2 if messages[1:] and messages[1]["role"] == "user" else 1
    return [{"role": "user", "content": "\n\n".join(map(_text, messages[:count]))}, *messages[count:]]


def with_late_system_as_user(messages: Messages, joined: bool) -> Messages:
    """If `joined`, such a message shares a turn with the user's on either side, since roles must alternate."""
    turns, after_system = messages[:1], False
    for message in messages[1:]:
        if is_system := message["role"] == "system":
            message = message | {"role": "user"}
        if joined and (is_system or after_system) and message["role"] == turns[-1]["role"] == "user":
            message = message | {"content": f"{_text(turns.pop())}\n\n{_text(message)}"}
        turns.append(message)
        after_system = is_system
    return turns


def with_text_content(messages: Messages) -> Messages:
    """Join content given as a list of parts, so that no control token can be put together from two of them."""
    return [message | {"content": _text(message)} for message in messages]


def _text(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    try:
        return "".join(part["text"] for part in content)
    except (KeyError, TypeError):
        raise UserError("a message's content must be text, or a list of text parts") from None
