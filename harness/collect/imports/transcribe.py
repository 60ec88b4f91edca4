"""A conversation as the trace that is stored for it."""

from itertools import chain, repeat
from typing import Any

from agents.call_formats import HERMES
from agents.call_readers import CALL_OPEN
from agents.conversation import Transcriber, calls_of
from agents.errors import UserError
from agents.syntax import THINK_CLOSE, outline_reply
from agents.trace import Position, StopReason, Turn
from harness.collect.imports.conversations import Conversation
from harness.collect.prompts import stored_tools
from harness.runs.marks import marked
from harness.runs.stored import ImportSource, StoredTrace

UNLISTED = "have calls but no tool schemas, so their prompts list no tools; --tools FILE gives the schemas"


def unlisted_tools(one: Conversation) -> list[dict[str, Any]]:
    """Schemas that take any call which a trace without tools makes.

    They stay out of its prompt, where their names would tell the first token what the agent is going to do.
    """
    replies = [] if one.tools or one.fence else [message for message in one.messages if message["role"] == "assistant"]
    names = (name for reply in replies for name in _names_called(reply))
    return [{"name": name, "parameters": {"type": "object"}} for name in dict.fromkeys(names)]


def _names_called(reply: dict[str, Any]) -> list[str]:
    if "tool_calls" in reply or CALL_OPEN not in reply["content"]:
        return [call["function"]["name"] for call in reply.get("tool_calls", ())]
    raw = outline_reply(reply["content"], in_thinking=False, truncated=False, call_format=HERMES)
    return [call.name for call in raw.calls]


def transcribed(transcriber: Transcriber, id: str, one: Conversation, positions: tuple[Position, ...]) -> StoredTrace:
    """Like a rollout, the trace ends with its last reply: no decision was made on what came after."""
    tools = one.tools or unlisted_tools(one)
    trace = transcriber.trace(one.messages, tools, one.examples, fenced=one.fence is not None, listed=bool(one.tools))
    if trace.turns:
        replies = [message for message in one.messages if message["role"] == "assistant"][one.examples :]
        turns = tuple(_checked(turn, reply, one) for turn, reply in zip(trace.turns, replies, strict=True))
        update = {"turns": turns, "token_ids": trace.token_ids[: turns[-1].end], "stop_reason": StopReason.IMPORTED}
        trace = trace.model_copy(update=update)
    stored = StoredTrace(
        id=id,
        instance_id=one.instance_id,
        attempt=one.attempt or 0,
        group=one.group,
        trace=trace,
        tools=stored_tools(tools),
        imported=ImportSource(
            format=one.format, source=one.source, id=one.id, fence=one.fence, tools_listed=tools == one.tools
        ),
    )
    return marked(stored, transcriber.codec, positions)


def _checked(turn: Turn, reply: dict[str, Any], one: Conversation) -> Turn:
    """Positions are found in the text, so text that reads as a marker would move them."""
    recorded, read = [call.name for call in calls_of(reply)], [action.call.name for action in turn.actions]
    if recorded and read != recorded[: len(read)]:
        raise UserError(f"a reply makes the calls {recorded}, but its text reads as {read}")
    if THINK_CLOSE in str(reply.get("reasoning_content")):
        raise UserError(f"a reply's reasoning holds {THINK_CLOSE}, so where it ends is ambiguous")
    outcomes = (one.succeeded.get(str(call.get("id"))) for call in reply.get("tool_calls", ()))
    actions = tuple(
        action.model_copy(update={"result": action.result and action.result.model_copy(update={"ok": ok})})
        for action, ok in zip(turn.actions, chain(outcomes, repeat(None)), strict=False)
    )
    return turn.model_copy(update={"actions": actions})
