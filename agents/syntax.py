"""The shape of a reply: where its reasoning and calls are, before any tool's schema is consulted.

Scanning only moves forward and stops at the first broken call, so its time is linear in the reply.
"""

from dataclasses import dataclass

from agents.call_formats import CallFormat
from agents.call_readers import BadCall, ReplyError, WrittenCall, skip_space

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
_Found = tuple[tuple[WrittenCall, ...], BadCall | None]


@dataclass(frozen=True)
class Outline:
    reasoning: slice | None
    reasoning_closed: bool
    body: int
    """Where the text after the reasoning starts."""
    calls: tuple[WrittenCall, ...]
    """The whole calls before `problem`."""
    problem: BadCall | None


def outline_reply(text: str, *, in_thinking: bool, truncated: bool, call_format: CallFormat) -> Outline:
    first = skip_space(text, 0)
    opens = text.startswith(THINK_OPEN, first)
    if not (opens or in_thinking):
        return Outline(None, False, 0, *_scan(text, 0, truncated, call_format))
    start = first + len(THINK_OPEN) if opens else 0
    close = text.find(THINK_CLOSE, start)
    if close < 0:
        calls, problem = ((), None) if truncated else _scan_unclosed_reasoning(text, start, call_format)
        end = calls[0].start if calls else len(text)
        return Outline(slice(start, end), False, end, calls, problem)
    body = close + len(THINK_CLOSE)
    calls, problem = _scan(text, body, truncated, call_format)
    if not calls and not problem and call_format.start.search(text, start, close):
        problem = _call_in_thinking()
    return Outline(slice(start, close), True, body, calls, problem)


def _call_in_thinking() -> BadCall:
    return BadCall(ReplyError.CALL_IN_THINKING, f"A call inside reasoning is not run. Write it after {THINK_CLOSE}.")


def _scan_unclosed_reasoning(text: str, start: int, call_format: CallFormat) -> _Found:
    """The calls that the reply ends on are meant; any before them are drafts."""
    calls, problem = _scan(text, start, False, call_format)
    keep, end = len(calls), len(text)
    while keep and not text[calls[keep - 1].end : end].strip():
        keep -= 1
        end = calls[keep].start
    if problem or (calls and keep == len(calls)):
        return (), _call_in_thinking()
    return calls[keep:], None


def _scan(text: str, at: int, truncated: bool, call_format: CallFormat) -> _Found:
    calls: list[WrittenCall] = []
    while found := call_format.start.search(text, at):
        try:
            calls += call_format.read(text, skip_space(text, found.start()), truncated)
        except BadCall as problem:
            # A copy, since a traceback would keep every caller's variables alive, such as a step's logits.
            return tuple(calls), BadCall(problem.kind, str(problem))
        at = calls[-1].end
    return tuple(calls), None
