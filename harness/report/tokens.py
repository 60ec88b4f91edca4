"""Stored token ids as text, where the run's tokenizer is on this machine. Nothing is downloaded."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, Self

from huggingface_hub import try_to_load_from_cache
from tokenizers import Tokenizer

from agents.trace import Mark, Trace
from harness.runs.manifest import Manifest

TOKENIZER_FILE = "tokenizer.json"
CONTEXT_TOKENS = 40
"""Shown on each side of a captured token."""
LONGEST_CHARACTER = 4
"""In bytes, and so in tokens."""


@dataclass(frozen=True)
class TokenDecoder:
    tokenizer: Tokenizer

    @classmethod
    def of(cls, manifest: Manifest, sample: Trace) -> Self | None:
        model = manifest.settings.model
        try:
            if manifest.revision:
                file = try_to_load_from_cache(model, TOKENIZER_FILE, revision=manifest.revision)
            else:
                file = Path(model) / TOKENIZER_FILE
            decoder = cls(Tokenizer.from_file(str(file)))
        except Exception:  # tokenizers raises nothing narrower, and a report can do without.
            return None
        # A folder may hold another model by now, whose tokenizer would spell these ids as nonsense.
        words = question(sample).split()[:5]
        spelt = decoder.text(sample.token_ids, 0, len(sample.token_ids))
        return decoder if all(word in spelt for word in words if word.isascii()) else None

    def text(self, ids: Sequence[int], start: int, stop: int) -> str:
        if stop - start > 2 * CONTEXT_TOKENS and start:
            return f"{self.text(ids, start, start + CONTEXT_TOKENS)} … {self.text(ids, stop - CONTEXT_TOKENS, stop)}"
        # Some decoders drop the first token's space, so the one before it is decoded too.
        lead = max(start - 1, 0)
        before, whole = self._decode(ids[lead:start]), self._decode(ids[lead:stop])
        return whole[len(before) :] if whole.startswith(before) else self._decode(ids[start:stop])

    def pieces(self, ids: Sequence[int], start: int, stop: int) -> list[str]:
        """One for each token. A character that takes several goes to the last of them."""
        pieces, first = [], start
        for end in range(start + 1, stop + 1):
            text = self.text(ids, first, end)
            is_partial = text.endswith("\ufffd") and end - first < LONGEST_CHARACTER and end < stop
            pieces.append("" if is_partial else text)
            first = first if is_partial else end
        return pieces

    def marked(self, ids: Sequence[int], start: int, stop: int, marks: Sequence[Mark]) -> list[dict[str, Any]]:
        """`ids[start:stop]` in pieces. Each captured token is a piece of its own, with its positions."""
        ordered = sorted(marks, key=lambda mark: (mark.token_index, mark.position))
        positions = {i: [m.position.value for m in same] for i, same in groupby(ordered, lambda m: m.token_index)}
        cuts = sorted({start, stop, *positions, *(index + 1 for index in positions)})
        return [{"text": self.text(ids, a, b), "at": a, "positions": positions.get(a, [])} for a, b in pairwise(cuts)]

    def _decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=False)


def question(trace: Trace) -> str:
    """The last thing that the user said before the first reply."""
    said = (message.get("content") for message in reversed(trace.messages) if message.get("role") == "user")
    return text if isinstance(text := next(said, ""), str) else ""
