"""SWE-agent's `.traj` files. Their `history` holds the messages, with calls or with a command in each reply."""

import re
from itertools import takewhile
from typing import Any

from agents.errors import UserError
from agents.normal_form import Json
from agents.schemas import from_json_text
from harness.collect.imports.conversations import Conversation, at
from harness.runs.fences import LAST_BLOCK, command_at

FORMAT = "swe-agent"
UNFINISHED = ("exit_cost", "exit_context", "exit_format", "exit_forfeit", "exit_command", "exit_total_execution_time")
"""Exits that are the agent's outcome. Any other but `submitted` is a fault, which says nothing about it."""
SHORTENED = "are whole here, though SWE-agent's history processor hid older results from the model"
_READ = ("agent", "action", "thought", "message_type", "is_demo", "tool_call_ids", "thinking_blocks")
"""`thought` and `action` repeat the reply's text and calls."""
_SCAFFOLDS_REPLY = re.compile(r"Exit(ing)? due to ")


def recognises(row: Json) -> bool:
    history = row.get("history")
    return isinstance(history, list) and any(at(item, "role") and at(item, "agent") for item in history)


def read(row: Json) -> Conversation:
    history = row["history"]
    if len(agents := {str(at(item, "agent")) for item in history if at(item, "agent")}) > 1:
        raise UserError(f"its history mixes the messages of the agents {', '.join(map(repr, sorted(agents))):.160}")
    # When it gives up, SWE-agent writes a last reply in the model's name.
    last = max((place for place, item in enumerate(history) if at(item, "role") == "assistant"), default=0)
    if _SCAFFOLDS_REPLY.match(str(at(history[last], "content"))):
        history = history[:last]
    replies = [item for item in history if at(item, "role") == "assistant"]
    config = from_json_text(row.get("replay_config"))
    processors = at(config, "agent", "history_processors") or [at(config, "agent", "history_processor")]
    shortened = any(at(one, "type") not in (None, "default", "cache_control") for one in processors)
    fence = _fence(replies)
    return Conversation.of(
        FORMAT,
        row | {"messages": [_message(item) for item in history]} | ({"tools": None} if fence else {}),
        ("history", "info", "replay_config"),
        instance_id=str(at(config, "problem_statement", "id") or ""),
        examples=len(list(takewhile(lambda reply: reply.get("is_demo"), replies))),
        fence=fence,
        labels=_outcome(str(at(row, "info", "exit_status"))),
        notes=(SHORTENED,) * shortened,
    )


def _message(item: Any) -> Any:
    if not isinstance(item, dict):
        return item
    message = {key: value for key, value in item.items() if key not in _READ}
    if ids := item.get("tool_call_ids"):
        message["tool_call_id"] = ids[0]
    if thoughts := [at(block, "thinking") for block in item.get("thinking_blocks") or ()]:
        message["thinking"] = "\n\n".join(filter(None, thoughts))
    return message


def _fence(replies: list[Json]) -> str | None:
    """The one that opens the commands which the file records."""
    if any(reply.get("tool_calls") for reply in replies):
        return None
    for reply in replies:
        text, action = str(reply.get("content")), str(reply.get("action") or "").strip()
        for fence in LAST_BLOCK:
            if action and (start := command_at(text, 0, fence)) is not None and action in text[start:]:
                return fence
    return None


def _outcome(status: str) -> Json:
    """After a limit, the patch so far is handed in, as "submitted (exit_cost)"."""
    if status == "submitted":
        return {"finished": True}
    return {"finished": False} if status.removeprefix("submitted (").rstrip(")") in UNFINISHED else {}
