"""The paragraphs that an agent can search and read, and its tools."""

import html
import re
import sys
from collections import Counter
from collections.abc import Iterable
from functools import cache, cached_property
from importlib import import_module
from types import ModuleType
from typing import Any

from agents.tools import Tool
from agents.trace import ToolResult
from tasks.hotpotqa.questions import Paragraph

HITS = 3
_QUALIFIER = re.compile(r" \([^()]*\)$")
_TEXT = {"type": "string"}
_FACT = {"type": "array", "prefixItems": [_TEXT, {"type": "integer"}], "minItems": 2, "maxItems": 2}


def title_key(title: str) -> str:
    """Titles in the data hold entities such as `&amp;`, which a model may write either way."""
    return " ".join(html.unescape(title).casefold().split())


def _parameters(required: str, **optional: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": {required: _TEXT, **optional}, "required": [required]}


@cache
def _bm25s() -> ModuleType:
    """On import bm25s runs a JAX operation if it finds JAX, which then takes three quarters of the GPU's memory."""
    modules: dict[str, Any] = sys.modules
    found, modules["jax.lax"] = modules.pop("jax.lax", None), None
    try:
        return import_module("bm25s")
    finally:
        del modules["jax.lax"]
        if found:
            modules["jax.lax"] = found


def _words(texts: list[str]) -> Any:
    return _bm25s().tokenize(texts, stopwords="en", token_pattern=r"\w+", return_ids=False, show_progress=False)


class Library:
    def __init__(self, paragraphs: Iterable[Paragraph]) -> None:
        self._paragraphs = list(dict.fromkeys((title, tuple(sentences)) for title, sentences in paragraphs))
        # Several paragraphs may come from one article.
        self._by_title: dict[str, list[tuple[str, ...]]] = {}
        for title, sentences in self._paragraphs:
            self._by_title.setdefault(title, []).append(sentences)
        self._by_key = {title_key(title): title for title in self._by_title}
        # Models call "End of Days (film)" by its name alone, which will do if no other paragraph has that name.
        names = {key: _QUALIFIER.sub("", key) for key in self._by_key}
        counts = Counter(names.values())
        self._by_key |= {name: self._by_key[key] for key, name in names.items() if counts[name] == 1}

    @cached_property
    def _index(self) -> Any:
        """None if there is no word to find."""
        words = _words([f"{html.unescape(title)} {' '.join(text)}" for title, text in self._paragraphs])
        if not any(words):
            return None
        index = _bm25s().BM25()
        index.index(words, show_progress=False)
        return index

    def search(self, query: str) -> ToolResult:
        words = _words([html.unescape(query)])[0]
        lines = []
        if words and self._index is not None:
            scores = self._index.get_scores(words)
            # A stable order, so that ties fall the same way on every machine.
            for hit in (-scores).argsort(kind="stable")[:HITS]:
                title, sentences = self._paragraphs[hit]
                if scores[hit] > 0:
                    lines.append(f"{title}: {next(filter(None, map(str.strip, sentences)), '')}")
        return ToolResult(output="\n".join(lines) or "Nothing matches. Try other words.", ok=bool(lines))

    def read(self, title: str) -> ToolResult:
        found = title if title in self._by_title else self._by_key.get(title_key(title))
        if found is None:
            return ToolResult(output="No paragraph has that title. Use search to find titles.", ok=False)
        return ToolResult(output="\n\n".join(_numbered(found, sentences) for sentences in self._by_title[found]))

    def tools(self) -> list[Tool]:
        facts = {"type": "array", "items": _FACT}
        return [
            Tool("search", "Find paragraphs. Shows each title and first sentence.", _parameters("query"), self.search),
            Tool("read", "Show a whole paragraph, with sentence numbers.", _parameters("title"), self.read),
            Tool(
                "finish",
                "Give the answer, and the [title, sentence number] pairs that support it.",
                _parameters("answer", supporting_facts=facts),
                _finish,
            ),
        ]


def _numbered(title: str, sentences: Iterable[str]) -> str:
    return "\n".join([title, *(f"[{number}] {text.strip()}" for number, text in enumerate(sentences) if text.strip())])


def _finish(answer: str, supporting_facts: object = None) -> ToolResult:
    return ToolResult(output="Answer recorded.", final=True)


CLOSED_BOOK_TOOLS = (Tool("finish", "Give the answer.", _parameters("answer"), _finish),)
