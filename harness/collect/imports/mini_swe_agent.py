"""mini-swe-agent's trajectories, and rows of a dataset that hold only their messages."""

from dataclasses import replace
from itertools import takewhile
from typing import Any

from agents.normal_form import Json
from harness.collect.imports.conversations import Conversation, at, by_call
from harness.runs.fences import ONLY_BLOCK

FORMAT = "mini-swe-agent"
UNFINISHED = ("LimitsExceeded", "TimeExceeded", "RepeatedFormatError")
"""Exits that are the agent's outcome. Any other but `Submitted` is an exception, which says nothing about it."""
BASH = {
    "name": "bash",
    "description": "Execute a bash command",
    "parameters": {
        "type": "object",
        "properties": {"command": {"type": "string", "description": "The bash command to execute"}},
        "required": ["command"],
    },
}
"""The one tool of mini-swe-agent 2, which its files leave out. The wording is part of the prompt."""


def recognises(row: Json, plain: Conversation) -> bool:
    """`plain` is the row read as any other. A chat that only shows a command is told apart by having no results."""
    if str(row.get("trajectory_format")).startswith(FORMAT) or at(row, "info", "mini_version"):
        return True
    results = (message["content"] for message in plain.messages if message["role"] in ("user", "tool"))
    return any(text.lstrip().startswith("<returncode>") for text in results)


def without_exit(messages: Any) -> Any:
    """Its last message records how it ended, and no model saw that."""
    return (
        [message for message in messages if at(message, "role") != "exit"] if isinstance(messages, list) else messages
    )


def read(row: Json, plain: Conversation) -> Conversation:
    called = {call["function"]["name"] for message in plain.messages for call in message.get("tool_calls", ())}
    fence = None if called else _fence(row.get("info"), plain.messages)
    own_tools = [] if fence else [BASH] if BASH["name"] in called else plain.tools
    codes = ((at(message, "tool_call_id"), at(message, "extra", "returncode")) for message in row.get("messages") or ())
    return replace(
        plain,
        format=FORMAT,
        tools=plain.tools if row.get("tools") else own_tools,
        fence=fence,
        labels=_outcome(row.get("info")),
        succeeded=by_call((str(id), code == 0) for id, code in codes if id and code is not None),
        unread=plain.unread - {"info", "trajectory_format"},
    )


def _fence(info: Any, messages: list[Json]) -> str | None:
    opening = takewhile(lambda message: message["role"] != "assistant", messages)
    pattern = at(info, "config", "model", "action_regex") or at(info, "config", "agent", "action_regex")
    described = str(pattern or [message["content"] for message in opening])
    return next((fence for fence in ONLY_BLOCK if fence in described), None)


def _outcome(info: Any) -> Json:
    status = at(info, "exit_status")
    if status != "Submitted" and status not in UNFINISHED:
        return {}
    at_limit: bool | None = False
    if status == "LimitsExceeded":
        # The same exit stands for the limit on cost.
        limit, calls = at(info, "config", "agent", "step_limit"), at(info, "model_stats", "api_calls")
        at_limit = 0 < limit <= calls if isinstance(limit, int) and isinstance(calls, int) else None
    return {"finished": status == "Submitted", "hit_turn_limit": at_limit}
