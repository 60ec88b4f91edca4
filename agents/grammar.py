"""A grammar that lets a reply be only optional reasoning and then one well-formed call."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from agents.codec import ChatCodec
from agents.errors import UserError
from agents.syntax import CALL_CLOSE, CALL_OPEN, THINK_CLOSE, THINK_OPEN
from agents.tools import Schema, bare_schema

MAX_ITEMS = 8
MAX_INTEGER = 10**9
_JSON_STYLE = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}


class ReplyConstraint:
    """One reply's way through the grammar."""

    def __init__(self, matcher: LLMatcher, size: int) -> None:
        self._matcher, self._size = matcher, size

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.uint8)
        self._check()
        return np.unpackbits(bits, bitorder="little").view(np.bool_)[: self._size]

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0]
            raise UserError(f"--constrain cannot follow these tools' schemas; simplify their patterns: {reason}")


def reply_constraint(codec: ChatCodec, tools: Sequence[Schema], max_new_tokens: int) -> ReplyConstraint:
    """A fresh constraint. The grammar is compiled once for each set of tools.

    So that the call is closed within the reply, a string may have `max_new_tokens` characters and the reasoning
    twice that: about a quarter and a half of the reply.
    """
    matcher = _compile(codec, json.dumps([bare_schema(tool) for tool in tools]), max_new_tokens)
    return ReplyConstraint(matcher.deep_copy(), _tokenizer(codec).vocab_size)


@lru_cache(maxsize=2)
def _tokenizer(codec: ChatCodec) -> LLTokenizer:
    return LLTokenizer(codec.tokenizer.backend_tokenizer.to_str(), eos_token=codec.end_id)


@lru_cache(maxsize=16)
def _compile(codec: ChatCodec, tools_json: str, max_chars: int) -> LLMatcher:
    tools = json.loads(tools_json)
    rules = [
        f'start: reasoning {_marker(codec, CALL_OPEN)} "\\n" call "\\n" {_marker(codec, CALL_CLOSE)}',
        "call: " + " | ".join(f"tool{number}" for number in range(len(tools))),
        *_reasoning_rules(codec, 2 * max_chars),
    ]
    tool_rules = _xml_rules if codec.writes_xml else _json_rules
    for number, tool in enumerate(tools):
        parameters = _bounded({"type": "object", "properties": {}} | (tool.get("parameters") or {}), max_chars)
        rules += tool_rules(f"tool{number}", tool["name"], parameters)
    matcher = LLMatcher(_tokenizer(codec), LLMatcher.grammar_from_lark("\n".join(rules)), log_level=0)
    if matcher.is_error():
        raise UserError(f"calls to these tools cannot be constrained: {matcher.get_error()}")
    return matcher


def _marker(codec: ChatCodec, text: str) -> str:
    token = codec.vocabulary.controls.get(text)
    return json.dumps(text) if token is None else f"<[{token}]>"


def _text_without(tag: str, least: int, most: int) -> str:
    """A pattern for text that never completes `tag`. Intersecting with a negation is too much for the lexer."""
    strays = "|".join(f"{tag[1:at]}[^<{tag[at]}]" for at in range(1, len(tag))).replace("/", r"\/")
    return f"/([^<]|<{{1,8}}({strays})){{{least},{most}}}/"


def _reasoning_rules(codec: ChatCodec, max_chars: int) -> list[str]:
    if not codec.can_think:
        return ['reasoning: ""']
    thought = _text_without(THINK_CLOSE, 0, max_chars)
    close = _marker(codec, THINK_CLOSE)
    # The lexer is greedy, so a closing marker made of text must be part of the terminal that it ends.
    terminal, rest = (thought, close) if THINK_CLOSE in codec.vocabulary.controls else (f"{thought} {close}", "")
    block = f'THOUGHT {rest} "\\n\\n"'
    rule = block if codec.opens_thinking else f"({_marker(codec, THINK_OPEN)} {block})?"
    return [f"reasoning: {rule}", f"THOUGHT: {terminal}"]


def _json_rules(rule: str, name: str, parameters: Schema) -> list[str]:
    head = f'{{"name": {json.dumps(name)}, "arguments": '
    return [f'{rule}: {json.dumps(head)} {rule}_arguments "}}"', f"{rule}_arguments: {_json_value(parameters)}"]


def _xml_rules(rule: str, name: str, parameters: Schema) -> list[str]:
    close = json.dumps("\n</parameter>\n")
    rules, parts = [], []
    for number, (key, schema) in enumerate(parameters["properties"].items()):
        value = f"{rule}_value{number}"
        strings = [option for option in schema.get("anyOf", [schema]) if "string" in _types(option)]
        if options := [option for option in (strings or [schema])[0].get("enum", ()) if isinstance(option, str)]:
            rules.append(f"{value}: ({' | '.join(map(json.dumps, options))}) {close}")
        elif strings:
            text = _text_without("</parameter>", strings[0].get("minLength", 0), strings[0]["maxLength"])
            rules += [f"{value}: {value.upper()}", f"{value.upper()}: {text} {close}"]
        else:
            standalone = schema | {"$defs": parameters.get("$defs", {})}
            rules += [f"{value}: {value}_json {close}", f"{value}_json: {_json_value(standalone)}"]
        opening = json.dumps(f"<parameter={key}>\n")
        parts.append(f"({opening} {value})" + ("" if key in parameters.get("required", ()) else "?"))
    head = json.dumps(f"<function={name}>\n")
    return [f'{rule}: {head} {" ".join(parts)} "</function>"', *rules]


def _json_value(schema: Schema) -> str:
    return "%json " + json.dumps({**schema, **_JSON_STYLE})


def _types(schema: Schema) -> list[str]:
    kind = schema.get("type", [])
    return [kind] if isinstance(kind, str) else kind


def _bounded(schema: Any, max_chars: int) -> Any:
    """The schema with a limit on everything that has none, since a small model may never stop by itself."""
    if not isinstance(schema, dict):
        return schema
    limits: dict[str, dict[str, Any]] = {
        "string": {"maxLength": max(max_chars, schema.get("minLength", 0))},
        "array": {"maxItems": max(MAX_ITEMS, schema.get("minItems", 0))},
        "integer": {"minimum": -MAX_INTEGER, "maximum": MAX_INTEGER},
        "object": {"additionalProperties": False} if "properties" in schema else {},
    }
    bounded = schema | {key: limit for kind in _types(schema) for key, limit in limits.get(kind, {}).items()} | schema
    for key, value in schema.items():
        if key in ("properties", "$defs"):
            bounded[key] = {name: _bounded(part, max_chars) for name, part in value.items()}
        elif key in ("anyOf", "oneOf", "prefixItems"):
            bounded[key] = [_bounded(part, max_chars) for part in value]
        elif key == "items":
            bounded[key] = _bounded(value, max_chars)
    return bounded
