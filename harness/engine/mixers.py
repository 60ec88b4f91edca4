"""What mixes tokens in a block, as far as the cache and the kernels need to know."""

from dataclasses import dataclass
from typing import Any, Self

from harness.engine.attention import Scoring


@dataclass(frozen=True)
class AttentionLayer:
    heads: int
    """Of keys and values."""
    size: int
    """Of a head in the cache. Where keys and values differ in size, the smaller is padded with zeros."""
    scoring: Scoring


@dataclass(frozen=True)
class DeltaNetLayer:
    """The shapes of what one sequence keeps."""

    history: tuple[int, int]
    state: tuple[int, int, int]

    @classmethod
    def of(cls, mixer: Any) -> Self:
        channels, _, taps = mixer.conv1d.weight.shape
        return cls((taps - 1, channels), (mixer.num_v_heads, mixer.head_k_dim, mixer.head_v_dim))


Mixer = AttentionLayer | DeltaNetLayer | None
