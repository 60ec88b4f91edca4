"""Finds the leading tokens that sequences have in common.

Recurrent state cannot be rolled back, so a prefix cannot be cut out of a longer sequence afterwards. It is computed
as a sequence of its own, and its users continue from copies of that.
"""

from collections import OrderedDict

import numpy as np
from numpy.typing import NDArray

from harness.engine.sequence import Sequence

MIN_SAVING = 32
"""Tokens that a new prefix must add to the best existing one to be worth a step and a slot."""
REMEMBERED = 128


class Prefix(Sequence):
    """A sequence that is computed on behalf of those that start with its tokens."""


class Prefixes:
    def __init__(self) -> None:
        self._openings: OrderedDict[int, NDArray[np.int32]] = OrderedDict()
        self._prefixes: OrderedDict[Prefix, NDArray[np.int32]] = OrderedDict()

    def announce(self, sequence: Sequence) -> None:
        """Remember how a sequence opens, for those that are admitted with it or after it."""
        if (limit := sequence.shareable) >= MIN_SAVING:
            self._openings[sequence.order] = np.array(sequence.tokens[:limit], dtype=np.int32)
            if len(self._openings) > REMEMBERED:
                self._openings.popitem(last=False)

    def find(self, sequence: Sequence) -> Prefix | None:
        """The prefix that `sequence` should continue from. It may be new, and not computed yet."""
        if (limit := sequence.shareable) < MIN_SAVING:
            return None
        opening = np.array(sequence.tokens[:limit], dtype=np.int32)
        known = [prefix for prefix, tokens in self._prefixes.items() if _common(opening, tokens) == len(tokens)]
        best = max(known, key=lambda prefix: len(prefix.tokens), default=None)
        others = [_common(opening, tokens) for order, tokens in self._openings.items() if order != sequence.order]
        if isinstance(sequence, Prefix):
            # Those that hold all of it are its own users: look for where the rest branch off.
            others = [length for length in others if length < limit]
        length = max(others, default=0)
        if length >= MIN_SAVING + (len(best.tokens) if best else 0):
            best = Prefix(sequence.engine)
            best.tokens = sequence.tokens[:length]
            self._prefixes[best] = opening[:length]
        if best:
            self._prefixes.move_to_end(best)
        return best

    def pop_stale(self) -> Prefix | None:
        """Forget the prefix that was used longest ago, if there are too many."""
        return self._prefixes.popitem(last=False)[0] if len(self._prefixes) > REMEMBERED else None


def _common(first: NDArray[np.int32], second: NDArray[np.int32]) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    index = int(differs.argmax())
    return index if differs[index] else length
