"""What attention computes, and the function through which a model's blocks hand theirs over."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

ATTENTION = "rollprobe"


@dataclass(frozen=True)
class Scoring:
    """How the products of queries and keys become weights."""

    scale: float
    window: int | None = None
    """A token sees this many tokens, itself included. None: all before it."""
    softcap: float | None = None
    """A score s becomes softcap * tanh(s / softcap)."""
    sinks_H: Tensor | None = None
    """For each query head, the score of one more key, whose value is zero."""

    def capped(self, scores: Tensor) -> Tensor:
        """In place."""
        return scores if self.softcap is None else scores.div_(self.softcap).tanh_().mul_(self.softcap)


def softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Over the last axis, in place. `sinks` has a 1 there."""
    if sinks is None:
        return torch.softmax(scores, -1, out=scores)
    kept = (scores.float().logsumexp(-1, keepdim=True) - sinks).sigmoid()
    return torch.softmax(scores, -1, out=scores).mul_(kept)


def seen(length: int, window: int | None, device: torch.device) -> Tensor:
    """[queries, keys] of one text: whether the query sees the key."""
    return torch.ones(length, length, dtype=torch.bool, device=device).tril().triu(1 - (window or length))


def dense_attention(query_SHLD: Tensor, key_SHLD: Tensor, value_SHLD: Tensor, scoring: Scoring) -> Tensor:
    """Attention within each of S texts of L tokens, by plain products."""
    texts, heads, length, size = query_SHLD.shape
    scores = (query_SHLD * scoring.scale).reshape(texts, key_SHLD.shape[1], -1, size) @ key_SHLD.mT
    scores_SHLL = scoring.capped(scores).view(texts, heads, length, length)
    scores_SHLL.masked_fill_(~seen(length, scoring.window, scores.device), -torch.inf)
    softmax(scores_SHLL, None if scoring.sinks_H is None else scoring.sinks_H.view(-1, 1, 1))
    return (scores @ value_SHLD).view(texts, heads, length, -1)


def _hand_over(
    _module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, attend: Callable[..., Tensor], **__: Any
) -> tuple[Tensor, None]:
    """`attend` takes [batch, heads, tokens, size] and gives [batch, tokens, heads, size].

    It already holds what the other arguments say: `survey` has read them, and refused those that it does not know.
    """
    return attend(query, key, value), None


AttentionInterface.register(ATTENTION, _hand_over)
