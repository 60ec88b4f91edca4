"""The ways in which models write tool calls. A chat template shows which is its own."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from agents.call_readers import (
    CALL_CLOSE,
    CALL_OPEN,
    PYTHON_TAG,
    TOOL_CALLS,
    WrittenCall,
    llama_calls,
    mistral_calls,
    tagged_calls,
    tagged_or_bare_calls,
)


@dataclass(frozen=True)
class CallFormat:
    name: str
    sign: re.Pattern[str]
    """Tells a call of this format from those of the others."""
    start: re.Pattern[str]
    """Where a call begins, be it sound or not."""
    read: Callable[[str, int, bool], list[WrittenCall]]
    """From a text, such a place in it, and whether the text was cut."""
    markers: tuple[str, ...]
    """Its control tokens, if the tokenizer has them. The first is how a template's own call opens."""
    initials: str = "<"
    """The characters that a call can begin with."""
    separator: str | None = "\n"
    """Between two calls. None if they share one list."""
    ends: tuple[str, ...] = ()
    """Tokens that end a reply in the place of the end of the turn."""
    has_ids: bool = False
    """Whether the template wants each result to name its call, by nine letters or digits."""


HERMES = CallFormat(
    name="Hermes JSON",
    sign=re.compile(r"<tool_call>\s*+\{"),
    # A marker inside a line of prose, with no call after it, is only a mention.
    start=re.compile(r"<tool_call>(?=\s*+(?:\{|<function=))|^[ \t]*+(?:<tool_call>|<function=)", re.MULTILINE),
    read=tagged_calls,
    markers=(CALL_OPEN, CALL_CLOSE),
)
QWEN_XML = replace(HERMES, name="Qwen XML", sign=re.compile(r"<tool_call>\s*+<function="))
MISTRAL_LIST = CallFormat(
    name="Mistral",
    sign=re.compile(r"\[TOOL_CALLS\]\s*+\["),
    start=re.compile(re.escape(TOOL_CALLS)),
    read=mistral_calls,
    markers=(TOOL_CALLS, "[CALL_ID]", "[ARGS]"),
    initials="[{",
    separator=None,
    has_ids=True,
)
MISTRAL = replace(MISTRAL_LIST, sign=MISTRAL_LIST.start, separator="")
_BARE = r'(?:^|(?<=</think>))[ \t]*+\{\s*+(?:"type":\s*+"function",\s*+)?"name":\s*+"[^"\n]*+",\s*+'
"""The start of a call's JSON, at the start of a line."""
HERMES_OR_BARE = replace(
    HERMES,
    start=re.compile(rf'{HERMES.start.pattern}|{_BARE}"arguments"', re.MULTILINE),
    read=tagged_or_bare_calls,
    initials="<{",
)
"""SmolLM3 is asked for tags, and after reasoning it mostly leaves them out."""
LLAMA = CallFormat(
    name="Llama 3",
    sign=re.compile(rf'<\|python_tag\|>|{_BARE}"parameters"', re.MULTILINE),
    start=re.compile(rf'<\|python_tag\|>|{_BARE}"(?:parameters|arguments)"', re.MULTILINE),
    read=llama_calls,
    markers=("{", PYTHON_TAG),
    initials="<{",
    separator="; ",
    ends=("<|eom_id|>",),
)
FORMATS = (QWEN_XML, HERMES, MISTRAL_LIST, MISTRAL, LLAMA)


def format_of(text: str) -> CallFormat | None:
    """Of the first call in a text. One that begins like a tagged call is read as one, however broken it is."""
    found = [(match.start(), rank) for rank, one in enumerate(FORMATS) if (match := one.sign.search(text))]
    tagged = HERMES.start.search(text)
    return FORMATS[min(found)[1]] if found and not (tagged and tagged.end() < min(found)[0]) else None
