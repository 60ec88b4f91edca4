"""The spans of one forward pass, packed into one row of tokens with no padding."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from harness.engine.cache import PAGE, SCRATCH, Cache
from harness.engine.interventions import Intervention
from harness.engine.scheduler import Span

Indices = NDArray[np.int64]


class Layout:
    """Where each token comes from and goes to, on the host. N counts spans and T tokens.

    Spans of one token must come first. Filler spans, up to `rows`, give a CUDA graph its fixed shape.
    """

    def __init__(self, spans: list[Span], history: int, rows: int = 0, table_width: int = 0) -> None:
        filler = max(rows - len(spans), 0)
        self.spans = spans
        self.counts = [span.stop - span.start for span in spans] + [1] * filler
        self.singles = self.counts.count(1)
        self.starts = list(accumulate(self.counts, initial=0))
        self.lengths = [span.stop for span in spans] + [1] * filler
        width = max(table_width, *(len(span.allocation.pages) for span in spans))
        self.table = np.full((len(self.counts), width), SCRATCH)
        for row, span in zip(self.table, spans, strict=False):
            row[: len(span.allocation.pages)] = span.allocation.pages

        counts_N, starts_N = np.array(self.counts), np.array(self.starts)
        self.span_of = np.repeat(np.arange(len(counts_N)), counts_N)
        offset_T = np.arange(self.starts[-1]) - starts_N[self.span_of]
        self.positions = offset_T + (np.array(self.lengths) - counts_N)[self.span_of]
        ids = [token for span in spans for token in span.sequence.tokens[span.start : span.stop]]
        taps_TW = _convolution_taps(self.span_of, offset_T, history)
        self.arrays: dict[str, Indices] = {
            "ids": np.array(ids + [0] * filler),
            "positions": self.positions,
            "pages": self.table[self.span_of, self.positions // PAGE],
            "offsets": self.positions % PAGE,
            "starts": starts_N,
            "lengths": np.array(self.lengths),
            "slots": np.array([span.allocation.slot for span in spans] + [SCRATCH] * filler),
            "table": self.table,
            "taps": taps_TW,
            "tails": taps_TW[starts_N[1:] - 1, 1:],
        }

    def flat(self) -> Tensor:
        """All the arrays in one tensor, so that they reach the device in one copy."""
        return torch.from_numpy(np.concatenate([array.ravel() for array in self.arrays.values()]))


def _convolution_taps(span_of_T: Indices, offset_T: Indices, history: int) -> Indices:
    """For each token, the rows its convolution reads in [the stored history of every span; the batch's tokens]."""
    back_W = np.arange(history, -1, -1)
    stored = (span_of_T[:, None] + 1) * history + offset_T[:, None] - back_W
    fresh = (span_of_T[-1] + 1) * history + np.arange(len(offset_T))[:, None] - back_W
    return np.where(offset_T[:, None] >= back_W, fresh, stored)


@dataclass
class Edit:
    """Interventions at one layer on different sequences. Token t takes row `choice[t]` of `terms`; row 0 is none."""

    layer: int
    choice: Tensor
    terms: Tensor
    targets: list[tuple[Span, Intervention, range, int]]
    """Each with the token indices that it changes, and the batch row of the first."""
    applied: Tensor | None = None


def plan_edits(layout: Layout, unchanged: Tensor, rows: int = 0) -> list[Edit]:
    """The pass's interventions, grouped so that several on one token act in turn. `terms` has at least `rows` rows."""
    groups = defaultdict(list)
    for span, first_row in zip(layout.spans, layout.starts, strict=False):
        depth: dict[int, int] = defaultdict(int)
        for intervention in span.sequence.interventions:
            stop = span.stop if intervention.stop is None else min(span.stop, intervention.stop)
            if indices := range(max(span.start, intervention.start), stop):
                target = (span, intervention, indices, first_row + indices.start - span.start)
                groups[intervention.layer, depth[intervention.layer]].append(target)
                depth[intervention.layer] += 1
    edits = []
    for (layer, _), targets in sorted(groups.items()):
        choice_T = np.zeros(layout.starts[-1], dtype=np.int64)
        for number, (_, _, indices, row) in enumerate(targets, start=1):
            choice_T[row : row + len(indices)] = number
        terms = [unchanged, *(span.sequence.interventions[intervention] for span, intervention, _, _ in targets)]
        terms += [unchanged] * (rows - len(terms))
        edits.append(Edit(layer, torch.from_numpy(choice_T).to(unchanged.device), torch.stack(terms), targets))
    return edits


@dataclass
class Batch:
    """What the model's blocks receive: the layout on the device, and room for what they record."""

    layout: Layout
    cache: Cache
    flat: Tensor
    edits: list[Edit]
    wanted: Tensor | None
    """The rows to record at the captured layers. None is all."""
    residuals: dict[int, Tensor] = field(default_factory=dict)
    plans: dict[Any, Any] = field(default_factory=dict)
    """What kernels work out once and use at every layer."""

    def __post_init__(self) -> None:
        arrays = self.layout.arrays
        parts = self.flat.split([array.size for array in arrays.values()])
        self.index = {name: part.view(array.shape) for (name, array), part in zip(arrays.items(), parts, strict=True)}
