"""Replays decoding steps as CUDA graphs: launching a large model's kernels one by one takes longer than they run."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from harness.engine.batch import Batch, Layout, plan_edits
from harness.engine.cache import Cache
from harness.engine.model import PackedModel
from harness.engine.scheduler import Span

WARM_UP = 2
"""Steps of one shape that run as they are before it is recorded. They compile its kernels."""
MAX_GRAPHS = 64


@dataclass(frozen=True)
class _Recording:
    graph: torch.cuda.CUDAGraph
    batch: Batch
    outputs: tuple[Tensor, Tensor]


class Graphs:
    """One graph for each rounded batch size and set of steered layers. Vectors and strengths are inputs to it."""

    def __init__(self, model: PackedModel, cache: Cache, unchanged: Tensor) -> None:
        self._model, self._cache, self._unchanged = model, cache, unchanged
        self._uses: Counter[tuple] = Counter()
        self._recordings: dict[tuple, _Recording] = {}
        self._pool = torch.cuda.graph_pool_handle()

    def forward(self, spans: list[Span]) -> tuple[Batch, Tensor, Tensor]:
        """As `PackedModel.forward`, for spans of one token each, with the residuals of every row."""
        rows = max(1 << (len(spans) - 1).bit_length(), 2) if len(spans) <= 8 else -(-len(spans) // 8) * 8
        table_width = max(1 << (max(len(span.allocation.pages) for span in spans) - 1).bit_length(), 512)
        layout = Layout(spans, self._cache.conv_history, rows, table_width)
        edits = plan_edits(layout, self._unchanged, rows + 1)
        batch = Batch(layout, self._cache, layout.flat().to(self._unchanged.device), edits, None)
        shape = (rows, table_width, *(edit.layer for edit in edits))
        if shape not in self._recordings:
            self._uses[shape] += 1
            if self._uses[shape] <= WARM_UP or len(self._recordings) == MAX_GRAPHS:
                return batch, *self._model.forward(batch)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
                self._recordings[shape] = _Recording(graph, batch, self._model.forward(batch))
        recording = self._recordings[shape]
        recording.batch.flat.copy_(batch.flat)
        for recorded, edit in zip(recording.batch.edits, edits, strict=True):
            recorded.choice.copy_(edit.choice)
            recorded.terms.copy_(edit.terms)
            edit.applied = recorded.applied
        recording.graph.replay()
        output_TD, residuals_TLD = recording.outputs
        return batch, output_TD.clone(), residuals_TLD.clone()
