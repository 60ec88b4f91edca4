"""The spans of one forward pass, packed into one row of tokens with no padding."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from harness.engine.cache import PAGE, SCRATCH, Cache
from harness.engine.interventions import Intervention
from harness.engine.scheduler import Span

Indices = NDArray[np.int64]


class Shape(NamedTuple):
    """The fixed size of a CUDA graph's inputs. Filler spans, on scratch memory, make up the difference."""

    singles: int
    long_spans: int
    long_tokens: int
    table_width: int
    wanted: int


def wanted_indices(span: Span) -> list[int]:
    """The tokens whose residuals are recorded: those to hold, and the last, which may draw the next token."""
    return [*sorted(index for index in span.sequence.to_hold if index < span.stop - 1), span.stop - 1]


class BatchLayout:
    """Where each token comes from and goes to, on the host. N counts spans, those of one token first, and T tokens."""

    def __init__(self, spans: list[Span], history: int, shape: Shape | None = None) -> None:
        singles: list[Span | int] = [span for span in spans if span.count == 1]
        longer: list[Span | int] = [span for span in spans if span.count > 1]
        self.longest = max(span.count for span in spans)
        """No span has more tokens."""
        width = max(len(span.allocation.pages) for span in spans)
        if shape:
            singles += [1] * (shape.singles - len(singles))
            spare = shape.long_tokens - sum(span.count for span in spans if span.count > 1)
            longer = [*longer, spare, *[0] * shape.long_spans][: shape.long_spans]
            self.longest, width = shape.long_tokens, shape.table_width
        entries = singles + longer
        self.singles = len(singles)
        self.counts = [entry if isinstance(entry, int) else entry.count for entry in entries]
        self.lengths = [entry if isinstance(entry, int) else entry.stop for entry in entries]
        self.starts = list(accumulate(self.counts, initial=0))

        self.placed: list[tuple[Span, int]] = []
        """Each real span, with what turns one of its token indices into a row of the batch."""
        self.table = np.full((len(entries), width), SCRATCH)
        ids_T, slots_N = np.zeros(self.starts[-1], dtype=np.int64), np.full(len(entries), SCRATCH)
        for number, (span, row) in enumerate(zip(entries, self.starts, strict=False)):
            if isinstance(span, Span):
                self.placed.append((span, row - span.start))
                self.table[number, : len(span.allocation.pages)] = span.allocation.pages
                ids_T[row : row + span.count] = span.sequence.tokens[span.start : span.stop]
                slots_N[number] = span.allocation.slot
        wanted = [shift + index for span, shift in self.placed for index in wanted_indices(span)]

        counts_N, starts_N = np.array(self.counts), np.array(self.starts)
        self.span_of = np.repeat(np.arange(len(entries)), counts_N)
        offset_T = np.arange(self.starts[-1]) - starts_N[self.span_of]
        self.positions = offset_T + (np.array(self.lengths) - counts_N)[self.span_of]
        taps_TW = _convolution_taps(len(entries), self.span_of, offset_T, history)
        self.arrays: dict[str, Indices] = {
            "ids": ids_T,
            "positions": self.positions,
            "pages": self.table[self.span_of, self.positions // PAGE],
            "offsets": self.positions % PAGE,
            "starts": starts_N,
            "lengths": np.array(self.lengths),
            "slots": slots_N,
            "table": self.table,
            "taps": taps_TW,
            "tails": taps_TW[starts_N[1:] - 1, 1:],
            "wanted": np.array(wanted + [0] * (shape.wanted - len(wanted) if shape else 0)),
        }

    def flat(self) -> Tensor:
        """All the arrays in one tensor, so that they reach the device in one copy."""
        return torch.from_numpy(np.concatenate([array.ravel() for array in self.arrays.values()]))


def _convolution_taps(spans: int, span_of_T: Indices, offset_T: Indices, history: int) -> Indices:
    """For each token, the rows its convolution reads in [the stored history of every span; the batch's tokens]."""
    back_W = np.arange(history, -1, -1)
    stored = (span_of_T[:, None] + 1) * history + offset_T[:, None] - back_W
    fresh = spans * history + np.arange(len(offset_T))[:, None] - back_W
    return np.where(offset_T[:, None] >= back_W, fresh, stored)


@dataclass
class LayerEdit:
    """Interventions at one layer on different sequences. Token t takes row `choice[t]` of `terms`; row 0 is none."""

    layer: int
    choice: Tensor
    terms: Tensor
    targets: list[tuple[Span, Intervention, range, int]]
    """Each with the token indices that it changes, and the batch row of the first."""
    applied: Tensor | None = None


def plan_edits(layout: BatchLayout, unchanged: Tensor, rows: int = 0) -> list[LayerEdit]:
    """The pass's interventions, grouped so that several on one token act in turn. `terms` has at least `rows` rows."""
    groups = defaultdict(list)
    for span, shift in layout.placed:
        depth: dict[int, int] = defaultdict(int)
        for intervention in span.sequence.interventions:
            stop = span.stop if intervention.stop is None else min(span.stop, intervention.stop)
            if indices := range(max(span.start, intervention.start), stop):
                target = (span, intervention, indices, shift + indices.start)
                groups[intervention.layer, depth[intervention.layer]].append(target)
                depth[intervention.layer] += 1
    edits = []
    for (layer, _), targets in sorted(groups.items()):
        choice_T = np.zeros(layout.starts[-1], dtype=np.int64)
        for number, (_, _, indices, row) in enumerate(targets, start=1):
            choice_T[row : row + len(indices)] = number
        terms = [unchanged, *(span.sequence.interventions[intervention] for span, intervention, _, _ in targets)]
        terms += [unchanged] * (rows - len(terms))
        edits.append(LayerEdit(layer, torch.from_numpy(choice_T).to(unchanged.device), torch.stack(terms), targets))
    return edits


@dataclass
class Batch:
    """What the model's blocks receive: the layout on the device, and room for what they record."""

    layout: BatchLayout
    cache: Cache
    flat: Tensor
    edits: list[LayerEdit]
    residuals: dict[int, Tensor] = field(default_factory=dict)
    plans: dict[Any, Any] = field(default_factory=dict)
    """What kernels work out once and use at every layer."""

    @cached_property
    def index(self) -> dict[str, Tensor]:
        """The layout's arrays, as views of `flat`."""
        arrays = self.layout.arrays
        parts = self.flat.split([array.size for array in arrays.values()])
        return {name: part.view(array.shape) for (name, array), part in zip(arrays.items(), parts, strict=True)}

    def on(self, device: torch.device) -> "Batch":
        """The batch as the blocks on another device see it. What they record still lands in this one."""
        if device == self.flat.device:
            return self
        if device not in self.plans:
            self.plans[device] = replace(self, flat=self.flat.to(device), plans={})
        return self.plans[device]
