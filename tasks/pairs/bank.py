"""A pair, files of pairs, and keeping a bank apart from the text that directions were estimated on."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from pathlib import Path

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from tasks.rows import read_rows

Text = str | tuple[int, ...]
"""Token ids where they are the record, as in an agent's trace."""
MAX_CHARACTERS = 1_000_000


@dataclass(frozen=True)
class Pair:
    good: Text
    bad: Text
    group: str
    """Pairs of one group are not independent, so splits and resamples keep them together."""
    context: tuple[int, ...] = ()
    """Tokens that both texts continue."""

    @cached_property
    def keys(self) -> tuple[str, ...]:
        """A hash of each text that ignores letter case, spacing and a final full stop."""
        texts = (
            " ".join(t.casefold().split()).rstrip(". ") if isinstance(t, str) else t for t in (self.good, self.bad)
        )
        return tuple(hashlib.sha256(json.dumps([self.context, text]).encode()).hexdigest()[:16] for text in texts)


class _Row(BaseModel):
    model_config = ConfigDict(str_strip_whitespace=True, coerce_numbers_to_str=True, str_max_length=MAX_CHARACTERS)

    good: str = Field(min_length=1, validation_alias=AliasChoices("good", "sentence_good"))
    bad: str = Field(min_length=1, validation_alias=AliasChoices("bad", "sentence_bad"))
    group: str | None = None


def read_pairs(path: str | Path) -> list[Pair]:
    """Rows of `good` and `bad` (BLiMP's `sentence_good` and `sentence_bad`), and optionally `group`."""
    return [Pair(row.good, row.bad, row.group or row.good) for row in read_rows(path, _Row, unique=None)]


def held_out(pairs: Iterable[Pair], seen: Iterable[Pair] = ()) -> Iterator[Pair]:
    """The pairs that share no text and no group with `seen`, each once."""
    seen = list(seen)
    keys, groups, given = {key for pair in seen for key in pair.keys}, {pair.group for pair in seen}, set()
    for pair in pairs:
        if pair.group not in groups and keys.isdisjoint(pair.keys) and pair.keys not in given:
            given.add(pair.keys)
            yield pair


def neutral_text() -> list[str]:
    """Plain sentences on which a change's general damage is measured."""
    return (files("tasks.pairs") / "neutral.txt").read_text(encoding="utf-8").splitlines()
