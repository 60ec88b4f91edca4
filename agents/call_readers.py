"""Reading the calls that begin at one opening marker, for each call format."""

import json
import re
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
PYTHON_TAG, TOOL_CALLS = "<|python_tag|>", "[TOOL_CALLS]"

_FUNCTION = re.compile(r"<function=([^<>\n]*+)>")
_PARAMETER = re.compile(r"<parameter=([^<>\n]*+)>")
_PARAMETER_TAG = re.compile(r"<parameter=[^<>\n]*+>|</parameter>")
_AFTER_VALUE = re.compile(r"\s*+(?:<parameter=|</function>)")
_NEXT_OBJECT = re.compile(r"\s*+[;,]?\s*+(?=\{)")
_NAMED = re.compile(r"([^\s\[{]++)(?:\[CALL_ID\](\w++))?(?:\[ARGS\])?\s*+")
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
    id: str | None = None


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")
    return members


JSON = json.JSONDecoder(strict=False, object_pairs_hook=_unique_keys)
"""Lenient about raw newlines in strings, which models often write."""


def skip_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at


def malformed(detail: str) -> BadCall:
    return BadCall(ReplyError.MALFORMED, detail)


def tagged_calls(text: str, start: int, truncated: bool) -> list[WrittenCall]:
    """JSON or XML, from one `<tool_call>` to its closing marker. A model may write either, whatever it was shown."""
    at = skip_space(text, start + len(CALL_OPEN)) if text.startswith(CALL_OPEN, start) else start
    calls: list[WrittenCall] = []
    while True:
        name, arguments, at, *_ = _json_call(text, at) if text.startswith("{", at) else _xml_call(text, at)
        at = skip_space(text, at)
        if text.startswith(CALL_CLOSE, at):
            return [*calls, WrittenCall(name, arguments, start, at + len(CALL_CLOSE))]
        calls.append(WrittenCall(name, arguments, start, at))
        if at == len(text) and not truncated:
            return calls
        if not text.startswith("<function=", at):
            raise malformed(f"The call must be followed by {CALL_CLOSE}.")
        start = at


def tagged_or_bare_calls(text: str, start: int, truncated: bool) -> list[WrittenCall]:
    return _json_calls(text, start, start) if text.startswith("{", start) else tagged_calls(text, start, truncated)


def llama_calls(text: str, start: int, _truncated: bool) -> list[WrittenCall]:
    at = start + len(PYTHON_TAG) * text.startswith(PYTHON_TAG, start)
    return _json_calls(text, start, skip_space(text, at))


def mistral_calls(text: str, start: int, _truncated: bool) -> list[WrittenCall]:
    """A JSON list of calls; in later models, a name and its arguments."""
    at = skip_space(text, start + len(TOOL_CALLS))
    if text.startswith("[", at):
        *calls, last = _json_calls(text, start, skip_space(text, at + 1))
        if not text.startswith("]", end := skip_space(text, last.end)):
            raise malformed("The list of calls must end with ].")
        return [*calls, WrittenCall(last.name, last.arguments, last.start, end + 1, last.id)]
    if not (named := _NAMED.match(text, at)):
        raise malformed(f"No call follows {TOOL_CALLS}.")
    arguments, end = _json(text, named.end())
    return [WrittenCall(named[1], arguments, start, end, named[2])]


def _json_calls(text: str, start: int, at: int) -> list[WrittenCall]:
    """Objects in a row. The first begins at its marker, and a later one at its brace."""
    calls = []
    while True:
        name, arguments, end, id = _json_call(text, at, spare=("id", "type"))
        calls.append(WrittenCall(name, arguments, start, end, id))
        if not (following := _NEXT_OBJECT.match(text, end)):
            return calls
        start = at = following.end()


def _json(text: str, at: int) -> tuple[Any, int]:
    try:
        return JSON.raw_decode(text, at)
    except (ValueError, RecursionError) as error:
        raise malformed(f"The call is not valid JSON: {getattr(error, 'msg', error)}.") from None


def _json_call(text: str, at: int, spare: tuple[str, ...] = ()) -> tuple[str, Any, int, str | None]:
    call, end = _json(text, at)
    call = call if isinstance(call, dict) else {}
    name, others = call.pop("name", None), {key: call.pop(key, None) for key in spare}
    if not isinstance(name, str) or list(call) not in ([], ["arguments"], ["parameters"]):
        raise malformed('A call has exactly two keys, "name" and "arguments".')
    id = others.get("id")
    return name, next(iter(call.values()), {}), end, id if isinstance(id, str) else None


def _xml_call(text: str, at: int) -> tuple[str, dict[str, str], int]:
    function = _FUNCTION.match(text, at)
    if not function:
        raise malformed(f"No call follows {CALL_OPEN}.")
    arguments = {}
    at = skip_space(text, function.end())
    while parameter := _PARAMETER.match(text, at):
        key = parameter[1].strip()
        if key in arguments:
            raise malformed(f"Parameter {key!r} is given twice.")
        close = _value_close(text, parameter.end())
        arguments[key] = text[parameter.end() : close.start()].removeprefix("\n").removesuffix("\n")
        at = skip_space(text, close.end())
    if not text.startswith("</function>", at):
        raise malformed("Expected <parameter=NAME> or </function>.")
    return function[1].strip(), arguments, at + len("</function>")


def _value_close(text: str, at: int) -> re.Match[str]:
    """The tag that ends a value. Values are raw, so they may hold tags of their own, paired or merely mentioned."""
    # For each tag open inside the value: whether it is at the edge of a line, as real ones are.
    nested: list[bool] = []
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
    raise malformed("Each value must end with </parameter>, followed by the next parameter or by </function>.")
