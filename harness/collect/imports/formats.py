"""Which format a row is in, known by what it holds."""

from dataclasses import replace

from agents.errors import UserError
from agents.normal_form import Json
from harness.collect.fields import missing_field
from harness.collect.imports import atif, inspect_logs, mini_swe_agent, swe_agent
from harness.collect.imports.conversations import Conversation

_READERS = (
    (atif.recognises, atif.read),
    (inspect_logs.recognises, inspect_logs.read),
    (swe_agent.recognises, swe_agent.read),
)


def is_trace(row: Json) -> bool:
    return _has_messages(row) or any(recognises(row) for recognises, _ in _READERS)


def conversation_of(row: Json, tools: list[Json], is_mini: bool = False) -> Conversation:
    """`tools` are for a trace that has none of its own. `is_mini` says so of a row that may not show it."""
    offered = row | {"tools": row.get("tools") or tools}
    if read := next((read for recognises, read in _READERS if recognises(row)), None):
        one = read(offered)
    elif _has_messages(row):
        one = Conversation.of("messages", offered | {"messages": mini_swe_agent.without_exit(row.get("messages"))})
        if is_mini or mini_swe_agent.recognises(row, one):
            one = mini_swe_agent.read(row, one)
    else:
        raise no_trace(row)
    if one.messages[0]["role"] == "assistant":
        one = replace(one, refusal="it opens with a reply, so the prompt that the model saw is missing")
    return one.described(row)


def no_trace(row: Json) -> UserError:
    return missing_field("messages", row)


def _has_messages(row: Json) -> bool:
    return bool(row.get("messages") or row.get("conversations"))
