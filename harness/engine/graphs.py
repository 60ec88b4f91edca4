"""Replays small steps as CUDA graphs: launching a large model's kernels one by one takes longer than they run."""

from collections import Counter
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from harness.engine.batch import Batch, BatchLayout, Shape, plan_edits, wanted_indices
from harness.engine.cache import Cache
from harness.engine.packed_model import PackedModel
from harness.engine.scheduler import Span

WARM_UP = 2
"""Steps of one shape that run as they are before it is recorded. They compile its kernels."""
MAX_GRAPHS = 96
LONG_SPANS, LONG_TOKENS = 4, 1024
"""The most prompts or tool results, and tokens of them, in a recorded step. Beyond that the GPU is the slower side."""


def shape_for(spans: list[Span]) -> Shape | None:
    """The step's size rounded up, so that few graphs serve all steps; None if it is too large to gain from one."""
    longer = [span.count for span in spans if span.count > 1]
    singles = len(spans) - len(longer)
    table_width = _power_of_two(max(len(span.allocation.pages) for span in spans), 512)
    if not longer:
        rows = _power_of_two(singles, 2) if singles <= 8 else -(-singles // 8) * 8
        return Shape(rows, 0, 0, table_width, rows)
    rows = _power_of_two(singles, 16)
    if (
        len(longer) > LONG_SPANS
        or sum(longer) > LONG_TOKENS
        or sum(len(wanted_indices(span)) for span in spans) > 2 * rows
    ):
        return None
    return Shape(rows, LONG_SPANS + 1, -(-sum(longer) // 128) * 128, table_width, 2 * rows)


def _power_of_two(count: int, least: int) -> int:
    return 1 << (max(count, least) - 1).bit_length()


@dataclass(frozen=True)
class _Recording:
    graph: torch.cuda.CUDAGraph
    batch: Batch
    outputs: tuple[Tensor, Tensor]


class Graphs:
    """One graph for each shape and set of steered layers. Vectors and strengths are inputs to it."""

    def __init__(self, model: PackedModel, cache: Cache, unchanged: Tensor) -> None:
        self._model, self._cache, self._unchanged = model, cache, unchanged
        self._uses: Counter[tuple] = Counter()
        self._recordings: dict[tuple, _Recording] = {}
        self._pool = torch.cuda.graph_pool_handle()

    def forward(self, spans: list[Span], shape: Shape) -> tuple[Batch, Tensor, Tensor]:
        """The batch, and what `PackedModel.forward` gives for it. The output is good until the next step."""
        layout = BatchLayout(spans, self._cache.conv_history, shape)
        edits = plan_edits(layout, self._unchanged, len(layout.counts) + 1)
        batch = Batch(layout, self._cache, layout.flat(), edits)
        key = (shape, *(edit.layer for edit in edits))
        if key not in self._recordings:
            batch.flat = batch.flat.to(self._unchanged.device)
            self._uses[key] += 1
            if self._uses[key] <= WARM_UP or len(self._recordings) == MAX_GRAPHS:
                return batch, *self._model.forward(batch)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
                self._recordings[key] = _Recording(graph, batch, self._model.forward(batch))
        recording = self._recordings[key]
        recording.batch.flat.copy_(batch.flat)
        for recorded, edit in zip(recording.batch.edits, edits, strict=True):
            recorded.choice.copy_(edit.choice)
            recorded.terms.copy_(edit.terms)
            edit.applied = recorded.applied
        recording.graph.replay()
        output_TD, residuals_RLD = recording.outputs
        return replace(batch, flat=recording.batch.flat), output_TD, residuals_RLD.clone()
