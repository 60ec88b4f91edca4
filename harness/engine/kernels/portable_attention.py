"""Paged attention from torch's own operations.

A few queries over a long history are bound by memory, and torch's attention kernels would need the pages copied
together first. But a page's scores are a weighted sum of rows of its transposed keys, and the output is a weighted
sum of rows of values: `embedding_bag` computes both straight from the pages, for all sequences in one call.
Long spans, and pages that many queries share, have enough arithmetic to pay for the copy, and use matrix products.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from harness.engine.attention import Scoring, softmax
from harness.engine.batch import BatchLayout, Indices
from harness.engine.cache import PAGE, pages_for
from harness.engine.kernels import onednn

BAG_PAIRS = 4096
"""Up to this many query-key pairs, a span of several tokens also goes through `embedding_bag`."""
BLOCK_QUERIES = 128
"""Queries in one matrix product, which bounds the memory that scores take."""
SHARED_QUERIES, SHARED_READS = 16, 500
"""The fewest queries with a common prefix, and reads of its pages by them, for which a matrix product pays."""
ONEDNN_PAIRS = 1 << 15
"""Query-key pairs in one product, from which calling oneDNN head by head pays."""

Weigh = Callable[[Tensor, int | slice], Tensor]
"""Turns the scores of one key head, or of a slice of them, into weights. Its rows are (query head, query)."""


def _mask(positions_Q: Indices, key_positions_QK: Indices, window: int | None, like: Tensor) -> Tensor:
    age = positions_Q[:, None] - key_positions_QK
    hidden = torch.from_numpy((age < 0) | (age >= window) if window else age < 0).to(like.device)
    return like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)


def _sinks(scoring: Scoring, kv_heads: int, head: int | slice, queries: int) -> Tensor | None:
    """The sink of each row that a `Weigh` is given."""
    if scoring.sinks_H is None:
        return None
    return scoring.sinks_H.view(kv_heads, -1)[head].repeat_interleave(queries, dim=-1)[..., None]


def _weighted_sums(table: Tensor, rows: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
    return torch.embedding_bag(table.flatten(0, 2), rows, starts, per_sample_weights=weights.view(-1))[0]


def _dense(query_QHD: Tensor, keys: Tensor, values: Tensor, pages: Tensor, weigh: Weigh) -> Tensor:
    """Attention over a copy of `pages`."""
    _, kv_heads, size, _ = keys.shape
    query_HGD = query_QHD.transpose(0, 1).reshape(kv_heads, -1, size)
    keys_HDK = keys.index_select(0, pages).permute(1, 2, 0, 3).reshape(kv_heads, size, -1)
    values_HKD = values.index_select(0, pages).transpose(0, 1).flatten(1, 2)
    large = query_HGD.shape[1] * keys_HDK.shape[2] >= ONEDNN_PAIRS
    if large and keys.dtype == torch.float32 and keys.is_cpu and onednn.runs(keys.dtype):
        # torch gives float32 products to MKL, which on AMD's processors takes three times as long.
        weights = (weigh(onednn.linear(keys_HDK[h].T, None, query_HGD[h]), h) for h in range(kv_heads))
        output_HGD = torch.stack([onednn.linear(v.T, None, w) for v, w in zip(values_HKD, weights, strict=True)])
    else:
        output_HGD = weigh(query_HGD @ keys_HDK, slice(None)) @ values_HKD
    return output_HGD.view(-1, len(query_QHD), size).transpose(0, 1)


def _by_prefix(layout: BatchLayout, rows_Q: Indices) -> Iterator[tuple[Indices, int]]:
    """The rows in groups, each with the number of leading pages to read only once. Equal pages have equal pasts."""
    pages_QP, depth_P = layout.table[layout.span_of[rows_Q]], np.arange(1, layout.table.shape[1] + 1)
    full_QP = depth_P <= layout.positions[rows_Q, None] // PAGE
    readers = np.bincount(pages_QP[full_QP], minlength=pages_QP.max() + 1)
    spared_QP = (readers[pages_QP] - 1) * depth_P * full_QP
    best_Q = spared_QP.argmax(1)
    last_Q = np.where(spared_QP.max(1) > 0, pages_QP[np.arange(len(rows_Q)), best_Q], -1)
    alone_Q = np.ones(len(rows_Q), bool)
    for last in np.unique(last_Q[last_Q >= 0]):
        shared = int(best_Q[group_Q := last_Q == last][0]) + 1
        if group_Q.sum() >= max(SHARED_QUERIES, SHARED_READS / shared):
            alone_Q &= ~group_Q
            yield rows_Q[group_Q], shared
    if alone_Q.any():
        yield rows_Q[alone_Q], 0


class _Bags:
    """Attention for the batch rows `rows_Q`, each on its own but for the `shared` pages that all begin with."""

    def __init__(
        self, layout: BatchLayout, rows_Q: Indices, shared: int, query: Tensor, kv_heads: int, window: int | None
    ) -> None:
        _, heads, size = query.shape
        positions_Q = layout.positions[rows_Q]
        self.shared = torch.from_numpy(layout.table[layout.span_of[rows_Q[0]], :shared]).to(query.device)
        first_Q = np.maximum(positions_Q - window + 1, 0) // PAGE if window else np.full_like(positions_Q, shared)
        counts_Q = positions_Q // PAGE + 1 - first_Q
        width = int(counts_Q.max())
        # One entry for each (query, head, page) that exists. Only the softmax sees them as a rectangle.
        exists = np.broadcast_to((np.arange(width) < counts_Q[:, None])[:, None], (len(rows_Q), heads, width))
        query_E, head_E, page_E = exists.nonzero()
        pages_E = layout.table[layout.span_of[rows_Q][query_E], first_Q[query_E] + page_E]

        def tensor(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array.astype(np.int32)).to(query.device)

        blocks_E = tensor(pages_E * kv_heads + head_E // (heads // kv_heads))[:, None]
        self.key_rows = (blocks_E * size + tensor(np.arange(size))).view(-1)
        self.value_rows = self.key_rows if size == PAGE else (blocks_E * PAGE + tensor(np.arange(PAGE))).view(-1)
        self.key_starts = tensor((exists.cumsum() - exists.ravel()) * size)
        self.value_starts = self.key_starts[::width] // size * PAGE
        self.queries = tensor(rows_Q[query_E] * heads + head_E)
        self.entries = None if exists.all() else tensor(np.flatnonzero(exists))
        self.mask = _mask(positions_Q, first_Q[:, None] * PAGE + np.arange(width * PAGE), window, query)[:, None]
        self.rows = torch.from_numpy(rows_Q).to(query.device)

    def attend(self, query_THD: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        _, heads, size = query_THD.shape
        queries_ED = query_THD.reshape(-1, size).index_select(0, self.queries)
        scores_QHK = _weighted_sums(keys, self.key_rows, self.key_starts, queries_ED).view(len(self.rows), heads, -1)
        scoring.capped(scores_QHK).add_(self.mask)
        if not len(self.shared):
            sinks_H1 = None if scoring.sinks_H is None else scoring.sinks_H.view(-1, 1)
            return self._own_outputs(softmax(scores_QHK, sinks_H1), values)
        own_HGK = scores_QHK.transpose(0, 1).reshape(keys.shape[1], -1, scores_QHK.shape[2])

        def weigh(shared: Tensor, head: int | slice) -> Tensor:
            both = torch.cat([scoring.capped(shared), own_HGK[head]], dim=-1)
            softmax(both, _sinks(scoring, keys.shape[1], head, len(self.rows)))
            weights, own_HGK[head] = both.tensor_split([shared.shape[-1]], dim=-1)
            return weights

        output_QHD = _dense(query_THD.index_select(0, self.rows), keys, values, self.shared, weigh)
        return self._own_outputs(own_HGK.view(heads, len(self.rows), -1).transpose(0, 1), values).add_(output_QHD)

    def _own_outputs(self, weights_QHK: Tensor, values: Tensor) -> Tensor:
        weights_ES = weights_QHK.contiguous().view(-1, PAGE)
        if self.entries is not None:
            weights_ES = weights_ES.index_select(0, self.entries)
        return _weighted_sums(values, self.value_rows, self.value_starts, weights_ES).view(*weights_QHK.shape[:2], -1)


@dataclass(frozen=True)
class _Block:
    """Consecutive queries of one span. `mask` covers the last of the keys that they can see."""

    rows: slice
    pages: Tensor
    mask: Tensor

    def attend(self, query_THD: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        def weigh(scores: Tensor, head: int | slice) -> Tensor:
            scoring.capped(scores).view(-1, len(self.mask), scores.shape[-1])[:, :, -self.mask.shape[1] :] += self.mask
            return softmax(scores, _sinks(scoring, keys.shape[1], head, len(self.mask)))

        return _dense(query_THD[self.rows], keys, values, self.pages, weigh)


class AttentionPlan:
    """The indices and masks of one pass, which all layers with the same window share."""

    def __init__(self, layout: BatchLayout, query: Tensor, kv_heads: int, window: int | None) -> None:
        self.parts: list[_Block | _Bags] = []
        counts_N = np.array(layout.counts)
        bagged_N = (counts_N == 1) | (counts_N * layout.lengths <= BAG_PAIRS)
        for span in np.flatnonzero(~bagged_N):
            for start in range(layout.starts[span], layout.starts[span + 1], BLOCK_QUERIES):
                rows = slice(start, min(start + BLOCK_QUERIES, layout.starts[span + 1]))
                positions_Q = layout.positions[rows]
                first = max(positions_Q[0] - window + 1, 0) // PAGE if window else 0
                stop = pages_for(positions_Q[-1] + 1)
                masked_K = np.arange(first * PAGE if window else positions_Q[0], stop * PAGE)
                pages = torch.from_numpy(layout.table[span, first:stop]).to(query.device)
                self.parts.append(_Block(rows, pages, _mask(positions_Q, masked_K[None], window, query)))
        if len(rows_Q := np.flatnonzero(bagged_N[layout.span_of])):
            for group_Q, shared in [(rows_Q, 0)] if window else _by_prefix(layout, rows_Q):
                self.parts.append(_Bags(layout, group_Q, shared, query, kv_heads, window))

    def attend(self, query_THD: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        if len(self.parts) == 1:
            return self.parts[0].attend(query_THD, keys, values, scoring)
        output_THD = query_THD.new_empty(query_THD.shape)
        for part in self.parts:
            output_THD[part.rows] = part.attend(query_THD, keys, values, scoring)
        return output_THD
