"""Tools, calls, results and system prompts as ordinary messages, for templates that have no form for them."""

import json
from collections.abc import Sequence
from typing import Any

from agents.errors import UserError
from agents.syntax import CALL_CLOSE, CALL_OPEN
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


def with_system_as_user(messages: Messages) -> Messages:
    if messages[0]["role"] != "system":
        return messages
    count = 2 if messages[1:] and messages[1]["role"] == "user" else 1
    return [{"role": "user", "content": "\n\n".join(map(_text, messages[:count]))}, *messages[count:]]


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
