"""From the text of a reply to calls that fit their tools' schemas."""

import ast
import json
import math
import re
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from agents.call_formats import HERMES, CallFormat, format_of
from agents.call_readers import JSON, BadCall, ReplyError, WrittenCall
from agents.schemas import is_open
from agents.syntax import outline_reply
from agents.tools import Schema, bare_schema

MAX_DEPTH = 32
MAX_DETAIL_CHARS = 400

_SURROGATE = re.compile("[\ud800-\udfff]")
_WORDS = {"true": True, "false": False, "null": None, "none": None, "": None}


@dataclass(frozen=True)
class ParsedCall:
    name: str
    arguments: dict[str, Any]
    offset: int
    """Where the call's opening marker starts in the reply."""
    id: str | None = None


@dataclass(frozen=True)
class Reply:
    calls: list[ParsedCall]
    """The sound calls before the first error."""
    error: ReplyError | None
    detail: str | None
    """The error, worded for the model."""
    reasoning: str | None
    reasoning_closed: bool
    content: str
    """What stands between the reasoning and the first of `calls`."""
    refused: ParsedCall | None = None
    """The call after `calls`, as it was written, if it could be read but does not fit its tool."""


def parse_reply(
    text: str,
    tools: Iterable[Schema],
    *,
    in_thinking: bool = False,
    truncated: bool = False,
    call_format: CallFormat | None = None,
) -> Reply:
    """Read the calls of one reply, by default in the format of its first.

    `tools` are JSON schemas, bare or in OpenAI's wrapper. `in_thinking` says that the prompt opened a reasoning
    block, and `truncated` that the reply was cut before its end-of-turn token.
    """
    schemas = {tool["name"]: tool.get("parameters") or {} for tool in map(bare_schema, tools)}
    outline = outline_reply(
        text, in_thinking=in_thinking, truncated=truncated, call_format=call_format or format_of(text) or HERMES
    )
    calls, problem, refused = [], outline.problem, None
    if truncated:
        problem = BadCall(ReplyError.TRUNCATED, "Your reply was cut off at the length limit. Be briefer.")
    try:
        for written in outline.calls:
            calls.append(ParsedCall(written.name, _arguments(written, schemas), written.start, written.id))
    except BadCall as error:
        problem, refused = problem if truncated else error, _as_written(outline.calls[len(calls)])
    return Reply(
        calls=calls,
        error=problem.kind if problem else None,
        detail=_shorten(str(problem)) if problem else None,
        reasoning=text[outline.reasoning].strip() if outline.reasoning else None,
        reasoning_closed=outline.reasoning_closed,
        content=text[outline.body : calls[0].offset if calls else None].strip(),
        refused=refused,
    )


def _as_written(call: WrittenCall) -> ParsedCall | None:
    with suppress(BadCall):
        _check_storable([call.name, call.arguments])
        return ParsedCall(call.name, call.arguments, call.start) if isinstance(call.arguments, dict) else None
    return None


def looks_like_call(text: str, tool_names: Iterable[str]) -> bool:
    """Whether text that holds no call was meant as one: it has a call's JSON, a tag of one, or `tool(...)`."""
    names = "|".join(map(re.escape, tool_names))
    return bool(
        re.search(rf"""["']name["']:\s*+["'](?:{names})["']|</?tool_call|^\W{{0,9}}(?:{names})[({{]""", text, re.M)
    )


def _shorten(detail: str) -> str:
    half = MAX_DETAIL_CHARS // 2
    return detail if len(detail) <= MAX_DETAIL_CHARS else f"{detail[:half]}...{detail[-half:]}"


def _bad(detail: str) -> BadCall:
    return BadCall(ReplyError.BAD_ARGUMENT, detail)


@cache
def _validator() -> Any:
    """JSON Schema counts 3.0 as an integer, which a tool that indexes with it would not."""
    from jsonschema import Draft202012Validator, validators

    types = Draft202012Validator.TYPE_CHECKER.redefine("integer", lambda _, value: type(value) is int)
    return validators.extend(Draft202012Validator, type_checker=types)


def _arguments(call: WrittenCall, schemas: Mapping[str, Schema]) -> dict[str, Any]:
    from jsonschema.exceptions import best_match
    from referencing import Registry

    if call.name not in schemas:
        raise BadCall(ReplyError.UNKNOWN_TOOL, f"There is no tool {call.name!r}. The tools are: {', '.join(schemas)}.")
    schema = schemas[call.name]
    given = _from_text(call.arguments) if isinstance(call.arguments, str) else call.arguments
    if not isinstance(given, dict):
        raise _bad(f"The arguments of {call.name} must be an object of names and values.")
    _check_storable(given)
    validator = _validator()(schema, registry=Registry())  # the default one would fetch what a $ref names
    properties = schema.get("properties") or {}
    arguments = {}
    for key, value in given.items():
        if key not in properties and not is_open(schema):
            raise _bad(f"{call.name} has no argument {key!r}. It takes: {', '.join(properties) or 'none'}.")
        fits = validator.evolve(schema=properties.get(key, {})).is_valid
        if isinstance(value, str) and not fits(value):
            typed = _from_text(value)
            _check_storable(typed)
            value = value if isinstance(typed, str) else typed
        if value is not None or key in schema.get("required", ()) or fits(value):
            arguments[key] = value
    if error := best_match(validator.iter_errors(arguments)):
        where = f"argument {error.absolute_path[0]!r}" if error.absolute_path else "arguments"
        raise _bad(f"Bad {where} of {call.name}: {error.message}.")
    return arguments


def _from_text(text: str) -> Any:
    """The value that text spells, or else the text."""
    if (word := text.strip().lower()) in _WORDS:
        return _WORDS[word]
    with suppress(ValueError, RecursionError):
        return JSON.decode(text)
    return _from_python(text)


def _from_python(text: str) -> Any:
    """Models often write an array or an object as Python prints it. Nothing is evaluated but literals."""
    if text.lstrip().startswith(("[", "{")):
        unreadable = suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError, OverflowError)
        with unreadable, warnings.catch_warnings(action="ignore"):
            return JSON.decode(json.dumps(ast.literal_eval(text.strip())))
    return text


def _check_storable(value: Any, depth: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise _bad(f"Arguments may nest at most {MAX_DEPTH} deep.")
    if isinstance(value, str) and _SURROGATE.search(value):
        raise _bad("An argument holds half of a surrogate pair, which is not text.")
    if isinstance(value, float) and not math.isfinite(value):
        raise _bad("Numbers must be finite.")
    if isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _check_storable(item, depth + 1)
