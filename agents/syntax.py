"""The shape of a reply: where its reasoning and calls are, before any tool's schema is consulted.

Scanning only moves forward and stops at the first broken call, so its time is linear in the reply.
"""

import json
import re
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
THINK_OPEN, THINK_CLOSE = "<think>", "</think>"

# A marker inside a line of prose, with no call after it, is only a mention.
_CALL_START = re.compile(r"<tool_call>(?=\s*+(?:\{|<function=))|^[ \t]*+(?:<tool_call>|<function=)", re.MULTILINE)
_FUNCTION = re.compile(r"<function=([^<>\n]*+)>")
_PARAMETER = re.compile(r"<parameter=([^<>\n]*+)>")
_PARAMETER_TAG = re.compile(r"<parameter=[^<>\n]*+>|</parameter>")
_AFTER_VALUE = re.compile(r"\s*+(?:<parameter=|</function>)")
_SPACE = re.compile(r"\s*+")


class ReplyError(StrEnum):
    MALFORMED = "malformed"
    UNKNOWN_TOOL = "unknown_tool"
    BAD_ARGUMENT = "bad_argument"
    TRUNCATED = "truncated"
    CALL_IN_THINKING = "call_in_thinking"


class BadCall(Exception):
    """A mistake in a reply, worded for the model that made it."""

    def __init__(self, kind: ReplyError, detail: str) -> None:
        super().__init__(detail)
        self.kind = kind


@dataclass(frozen=True)
class WrittenCall:
    """A call as written at `text[start:end]`. XML arguments are all still text."""

    name: str
    arguments: Any
    start: int
    end: int


@dataclass(frozen=True)
class Outline:
    reasoning: slice | None
    reasoning_closed: bool
    body: int
    """Where the text after the reasoning starts."""
    calls: tuple[WrittenCall, ...]
    """The whole calls before `problem`."""
    problem: BadCall | None


def outline_reply(text: str, *, in_thinking: bool, truncated: bool) -> Outline:
    first = _skip_space(text, 0)
    opens = text.startswith(THINK_OPEN, first)
    if not (opens or in_thinking):
        return Outline(None, False, 0, *_scan(text, 0, truncated))
    start = first + len(THINK_OPEN) if opens else 0
    close = text.find(THINK_CLOSE, start)
    if close < 0:
        calls, problem = ((), None) if truncated else _scan_unclosed_reasoning(text, start)
        end = calls[0].start if calls else len(text)
        return Outline(slice(start, end), False, end, calls, problem)
    body = close + len(THINK_CLOSE)
    calls, problem = _scan(text, body, truncated)
    if not calls and not problem and _CALL_START.search(text, start, close):
        problem = _call_in_thinking()
    return Outline(slice(start, close), True, body, calls, problem)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")
    return members


JSON = json.JSONDecoder(strict=False, object_pairs_hook=_unique_keys)
"""Lenient about raw newlines in strings, which models often write."""


def _skip_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at


def _malformed(detail: str) -> BadCall:
    return BadCall(ReplyError.MALFORMED, detail)


def _call_in_thinking() -> BadCall:
    return BadCall(ReplyError.CALL_IN_THINKING, f"A call inside reasoning is not run. Write it after {THINK_CLOSE}.")


def _scan_unclosed_reasoning(text: str, start: int) -> tuple[tuple[WrittenCall, ...], BadCall | None]:
    """The calls that the reply ends on are meant; any before them are drafts."""
    calls, problem = _scan(text, start, truncated=False)
    keep, end = len(calls), len(text)
    while keep and not text[calls[keep - 1].end : end].strip():
        keep -= 1
        end = calls[keep].start
    if problem or (calls and keep == len(calls)):
        return (), _call_in_thinking()
    return calls[keep:], None


def _scan(text: str, at: int, truncated: bool) -> tuple[tuple[WrittenCall, ...], BadCall | None]:
    calls: list[WrittenCall] = []
    while found := _CALL_START.search(text, at):
        try:
            calls += _block(text, _skip_space(text, found.start()), truncated)
        except BadCall as problem:
            return tuple(calls), problem
        at = calls[-1].end
    return tuple(calls), None


def _block(text: str, start: int, truncated: bool) -> list[WrittenCall]:
    """The calls from one opening marker to its closing marker."""
    at = _skip_space(text, start + len(CALL_OPEN)) if text.startswith(CALL_OPEN, start) else start
    calls: list[WrittenCall] = []
    while True:
        name, arguments, at = _json_call(text, at) if text.startswith("{", at) else _xml_call(text, at)
        at = _skip_space(text, at)
        if text.startswith(CALL_CLOSE, at):
            return [*calls, WrittenCall(name, arguments, start, at + len(CALL_CLOSE))]
        calls.append(WrittenCall(name, arguments, start, at))
        if at == len(text) and not truncated:
            return calls
        if not text.startswith("<function=", at):
            raise _malformed(f"The call must be followed by {CALL_CLOSE}.")
        start = at


def _json_call(text: str, at: int) -> tuple[str, Any, int]:
    try:
        call, end = JSON.raw_decode(text, at)
    except (ValueError, RecursionError) as error:
        raise _malformed(f"The call is not valid JSON: {getattr(error, 'msg', error)}.") from None
    name = call.pop("name", None)
    if not isinstance(name, str) or list(call) not in ([], ["arguments"], ["parameters"]):
        raise _malformed('A call has exactly two keys, "name" and "arguments".')
    return name, next(iter(call.values()), {}), end


def _xml_call(text: str, at: int) -> tuple[str, dict[str, str], int]:
    function = _FUNCTION.match(text, at)
    if not function:
        raise _malformed(f"No call follows {CALL_OPEN}.")
    arguments = {}
    at = _skip_space(text, function.end())
    while parameter := _PARAMETER.match(text, at):
        key = parameter[1].strip()
        if key in arguments:
            raise _malformed(f"Parameter {key!r} is given twice.")
        close = _value_close(text, parameter.end())
        arguments[key] = text[parameter.end() : close.start()].removeprefix("\n").removesuffix("\n")
        at = _skip_space(text, close.end())
    if not text.startswith("</function>", at):
        raise _malformed("Expected <parameter=NAME> or </function>.")
    return function[1].strip(), arguments, at + len("</function>")


def _value_close(text: str, at: int) -> re.Match[str]:
    """The tag that ends a value. Values are raw, so they may hold tags of their own, paired or merely mentioned."""
    nested: list[
        bool
    ] = []  # For each tag open inside the value: whether it is at the edge of a line, as real ones are.
    for tag in _PARAMETER_TAG.finditer(text, at):
        starts_line = text[tag.start() - 1] == "\n"
        if tag[0] != "</parameter>":
            nested.append(starts_line or text.startswith("\n", tag.end()))
            continue
        while starts_line and nested and not nested[-1]:
            nested.pop()
        if nested:
            nested.pop()
        elif _AFTER_VALUE.match(text, tag.end()):
            return tag
    raise _malformed("Each value must end with </parameter>, followed by the next parameter or by </function>.")
