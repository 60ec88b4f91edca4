"""What a scan takes."""

from collections.abc import Sequence
from dataclasses import dataclass

from agents.vocabulary import shared_length
from harness.engine.interventions import Intervention

Condition = Sequence[Intervention]
"""Interventions that act together, in this order. An empty one is the unchanged model."""


@dataclass(frozen=True)
class TokenPair:
    """Two texts whose margin is log p(good) - log p(bad), each summed over its tokens after the first.

    So a plain text begins with `start_token.start_ids`, and then all of its own tokens are scored.
    Both continue `context`, which is never changed, scored or captured: token indices count from its end.
    """

    good: tuple[int, ...]
    bad: tuple[int, ...]
    context: tuple[int, ...] = ()

    @property
    def length(self) -> int:
        return max(len(self.good), len(self.bad))

    @property
    def shared(self) -> int:
        """How many tokens the two texts start with alike. Their log-probabilities cancel."""
        return shared_length(self.good, self.bad)
