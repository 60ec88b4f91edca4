"""A trace's text as the browser draws it: its opening, its turns, and where it departs from another trace."""

import json
import re
from typing import Any

from agents.trace import Trace
from agents.vocabulary import shared_length
from harness.report.tokens import TokenDecoder

PROMPT_TOKENS = 10
FORK_TOKENS = 24
TERMINAL_CODES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[()][0-9A-Z])")
"""Colours and cursor moves, titles and links, and character sets."""


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def uncoloured(output: str) -> str:
    return TERMINAL_CODES.sub("", output) if "\x1b" in output else output


def opening(trace: Trace, most: int) -> list[tuple[str, str]]:
    """The first and the last `most` messages."""
    said = [(str(m.get("role")), uncoloured(as_text(m.get("content") or m.get("tool_calls")))) for m in trace.messages]
    return said if len(said) <= 2 * most else [*said[:most], ("…", "left out"), *said[-most:]]


def turns(trace: Trace, decoder: TokenDecoder | None, most: int, first: int = 0) -> list[dict[str, Any]]:
    """From turn `first`. If there are more than `most`, the middle ones go."""
    if not trace.turns:
        end = len(trace.token_ids)
        return [{"number": 0, "actions": [], "tokens": _tokens(trace, decoder, 0, end, end)}]
    numbers = list(range(first, len(trace.turns)))
    shown = []
    for number in numbers if len(numbers) <= most else numbers[: most - most // 2] + numbers[-(most // 2) :]:
        turn = trace.turns[number]
        actions = [
            {
                "name": action.call.name,
                "arguments": [(name, as_text(value)) for name, value in action.call.arguments.items()],
                "result": action.result and {"output": uncoloured(action.result.output), "ok": action.result.ok},
            }
            for action in turn.actions
        ]
        parts = turn.model_dump(include={"reasoning", "content", "error", "truncated", "hurried"})
        parts["feedback"] = uncoloured(turn.feedback or "")
        parts = {name: value for name, value in parts.items() if value}
        tokens = _tokens(trace, decoder, number, turn.start, turn.end)
        shown.append({"number": number, "actions": actions, "tokens": tokens} | parts)
    return shown


def departure(other: Trace, own: Trace, decoder: TokenDecoder | None, most: int) -> dict[str, Any]:
    """Both traces from the first token that differs. `at` is None if none does, as far as both go."""
    if (at := shared_length(other.token_ids, own.token_ids)) in (len(other.token_ids), len(own.token_ids)):
        return {"at": None}
    turn = max(sum(turn.start <= at for turn in own.turns) - 1, 0)
    sides = [{"turns": turns(trace, decoder, most, turn)} for trace in (other, own)]
    found: dict[str, Any] = {"at": at, "turn": turn, "sides": sides}
    if decoder:
        found["shared"] = decoder.text(own.token_ids, max(at - FORK_TOKENS, 0), at)
        found["next"] = [decoder.text(trace.token_ids, at, at + FORK_TOKENS) for trace in (other, own)]
    return found


def _tokens(trace: Trace, decoder: TokenDecoder | None, turn: int, start: int, end: int) -> list[dict[str, Any]]:
    marks = [mark for mark in trace.marks if mark.turn == turn]
    if decoder:
        return decoder.marked(trace.token_ids, max(start - PROMPT_TOKENS, 0), end, marks)
    return [{"text": f"#{m.token_index}", "at": m.token_index, "positions": [m.position]} for m in marks]
