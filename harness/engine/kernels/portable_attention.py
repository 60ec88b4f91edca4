"""Paged attention from torch's own operations.

A few queries over a long history are bound by memory, and torch's attention kernels would need the pages copied
together first. But a page's scores are a weighted sum of rows of its transposed keys, and the output is a weighted
sum of rows of values: `embedding_bag` computes both straight from the pages, for all sequences in one call.
Long spans have enough arithmetic to pay for the copy, and use matrix products.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from harness.engine.batch import Indices, Layout
from harness.engine.cache import PAGE, pages_for

BAG_PAIRS = 4096
"""Up to this many query-key pairs, a span of several tokens also goes through `embedding_bag`."""
BLOCK_QUERIES = 128
"""Queries in one matrix product, which bounds the memory that scores take."""


def _mask(positions_Q: Indices, key_positions_QK: Indices, window: int | None, like: Tensor) -> Tensor:
    age = positions_Q[:, None] - key_positions_QK
    hidden = torch.from_numpy((age < 0) | (age >= window) if window else age < 0).to(like.device)
    return like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)


def _weighted_sums(table: Tensor, rows: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
    return torch.embedding_bag(table.flatten(0, 2), rows, starts, per_sample_weights=weights.view(-1))[0]


class _Bags:
    """Attention for the batch rows `rows_Q`, each on its own."""

    def __init__(self, layout: Layout, rows_Q: Indices, query: Tensor, kv_heads: int, window: int | None) -> None:
        _, heads, size = query.shape
        positions_Q = layout.positions[rows_Q]
        first_Q = np.maximum(positions_Q - window + 1, 0) // PAGE if window else np.zeros_like(positions_Q)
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

    def attend(self, query_THD: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        _, heads, size = query_THD.shape
        queries_ED = query_THD.reshape(-1, size).index_select(0, self.queries)
        scores_QHK = _weighted_sums(keys, self.key_rows, self.key_starts, queries_ED).view(len(self.rows), heads, -1)
        weights = scores_QHK.add_(self.mask).softmax(-1)
        if self.entries is not None:
            weights = weights.view(-1, PAGE).index_select(0, self.entries)
        return _weighted_sums(values, self.value_rows, self.value_starts, weights).view(-1, heads, size)


@dataclass(frozen=True)
class _Block:
    """Consecutive queries of one span. `mask` covers the last of the keys that they can see."""

    rows: slice
    pages: Tensor
    mask: Tensor

    def attend(self, query_THD: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        _, kv_heads, size, _ = keys.shape
        query_HGQD = query_THD[self.rows].unflatten(1, (kv_heads, -1)).permute(1, 2, 0, 3)
        keys_HDK = keys.index_select(0, self.pages).permute(1, 2, 0, 3).reshape(kv_heads, size, -1)
        values_HKD = values.index_select(0, self.pages).transpose(0, 1).reshape(kv_heads, -1, size)
        scores_HQK = query_HGQD.flatten(1, 2) @ keys_HDK
        scores_HQK.view(-1, len(self.mask), scores_HQK.shape[2])[:, :, -self.mask.shape[1] :] += self.mask
        output_HQD = torch.softmax(scores_HQK, -1, out=scores_HQK) @ values_HKD
        return output_HQD.view(-1, len(self.mask), size).transpose(0, 1)


class AttentionPlan:
    """The indices and masks of one pass, which all layers with the same window share."""

    def __init__(self, layout: Layout, query: Tensor, kv_heads: int, window: int | None) -> None:
        self.blocks = []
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
                self.blocks.append(_Block(rows, pages, _mask(positions_Q, masked_K[None], window, query)))
        rows_Q = np.flatnonzero(bagged_N[layout.span_of])
        self.bags = _Bags(layout, rows_Q, query, kv_heads, window) if len(rows_Q) else None

    def attend(self, query_THD: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if self.bags and not self.blocks:
            return self.bags.attend(query_THD, keys, values)
        output_THD = query_THD.new_empty(query_THD.shape)
        if self.bags:
            output_THD.index_copy_(0, self.bags.rows, self.bags.attend(query_THD, keys, values))
        for block in self.blocks:
            output_THD[block.rows] = block.attend(query_THD, keys, values)
        return output_THD
