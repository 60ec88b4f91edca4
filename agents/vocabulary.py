"""Text to ids and back, such that only the chat template can write a control token."""

import json
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import takewhile
from typing import Any

from tokenizers import Tokenizer

from agents.errors import UserError
from agents.syntax import THINK_CLOSE, THINK_OPEN

_TAG = re.compile(r"<.+>|\[.+\]")
_HTML_TAG = re.compile(r"</?[a-z0-9]+>")


def clean_text(text: str) -> str:
    """Text that can be encoded and stored: a lone surrogate becomes a question mark."""
    return text.encode(errors="replace").decode()


def shared_length(*sequences: Iterable[object]) -> int:
    """How many tokens, or characters, all of them start with."""
    return sum(1 for _ in takewhile(lambda items: len(set(items)) == 1, zip(*sequences, strict=False)))


def added_start(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before any text, such as a BOS token. A chat template writes its own."""
    whole, [first, *_] = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
    return whole[: whole.index(first)]


class Vocabulary:
    """A tokenizer that tells the template's control tokens from the same characters in other people's text.

    Such text goes through `quote` before it is rendered. `encode` then runs a copy of the tokenizer that knows each
    control token only by an unguessable alias, and gives aliases to the unquoted ones. The whole string is still
    tokenised in one call, so every merge and whitespace rule applies as it does in the original.
    """

    def __init__(self, tokenizer: Any, template: str) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise UserError(f"{type(tokenizer).__name__} is not supported: the model needs a tokenizer.json")
        self.original = tokenizer.backend_tokenizer
        self._unknown = tokenizer.unk_token_id
        self._secret = secrets.token_hex(12)
        spec = json.loads(self.original.to_str()) | {"padding": None, "truncation": None}
        self.controls: dict[str, int] = {
            token["content"]: token["id"] for token in spec["added_tokens"] if _is_control(token, template)
        }
        self._spellings = {id_: text for text, id_ in self.controls.items()}
        for token in spec["added_tokens"]:
            token["content"] = self._alias(token["content"])
        self._aliased = Tokenizer.from_str(json.dumps(spec))
        self._true_ids = {self._aliased.token_to_id(token["content"]): token["id"] for token in spec["added_tokens"]}
        self._control = re.compile("|".join(map(re.escape, sorted(self.controls, key=len, reverse=True))) or "(?!)")
        self._quoted = re.compile(rf"{self._secret}q(\d+)q")
        self.piece = cache(lambda token: self.decode([token]))

    def quote(self, value: Any) -> Any:
        """Hide the control tokens in a string, or in every string of a JSON value, from `encode`."""
        if isinstance(value, str):
            return self._control.sub(lambda found: f"{self._secret}q{self.controls[found[0]]}q", clean_text(value))
        if isinstance(value, Mapping):
            return {self.quote(key): self.quote(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.quote(item) for item in value]
        return value

    def encode(self, text: str) -> list[int]:
        text = self._control.sub(lambda found: self._alias(found[0]), text)
        text = self._quoted.sub(lambda found: self._spellings[int(found[1])], text)
        ids = []
        for token in self._aliased.encode(text, add_special_tokens=False).ids:
            if token in self._spellings and token != self._unknown and token not in self._true_ids:
                # A unigram model holds its control tokens as ordinary pieces too.
                ids += [piece.id for char in self._spellings[token] for piece in self._aliased.model.tokenize(char)]
            else:
                ids.append(self._true_ids.get(token, token))
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.original.decode(list(ids), skip_special_tokens=False)

    def first_control(self, text: str) -> str | None:
        found = self._control.search(text)
        return found[0] if found else None

    def _alias(self, text: str) -> str:
        return f"<{self._secret}a{self.controls[text]}>" if text in self.controls else text


def _is_control(token: Mapping[str, Any], template: str) -> bool:
    """Qwen does not flag its markers as special, while Gemma adds runs of spaces and HTML tags as ordinary text."""
    text = token["content"]
    if token["special"] or text in (THINK_OPEN, THINK_CLOSE):
        return True
    return bool(_TAG.fullmatch(text)) and (text in template or not _HTML_TAG.fullmatch(text))
