"""Carries out one planned pass, and hands each sequence its part of the results."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from harness.engine.batch import Batch, Layout, plan_edits
from harness.engine.cache import Cache
from harness.engine.graphs import Graphs
from harness.engine.interventions import Applied, pack_terms
from harness.engine.kernels import Kernels
from harness.engine.model import PackedModel
from harness.engine.scheduler import Span
from harness.engine.sequence import Score, Sequence

LOGIT_VALUES = 1 << 25
"""Logits held at once while scoring."""


class Executor:
    def __init__(self, model: Any, layers: list[int], kernels: Kernels, cache: Cache) -> None:
        self.model = PackedModel(model, layers, kernels)
        self._cache = cache
        self._device = model.device
        self._logit_rows = max(LOGIT_VALUES // model.config.vocab_size, 1)
        self._unchanged = pack_terms(model.config.hidden_size).to(model.device)
        self._graphs = Graphs(self.model, cache, self._unchanged) if kernels.graphs else None

    @torch.inference_mode()
    def run(self, spans: list[Span]) -> None:
        spans = sorted(spans, key=lambda span: span.stop - span.start > 1)
        # Each span records its last token, which may draw the next, after those that it was asked to hold.
        held = [sorted(index for index in span.sequence.to_hold if index < span.stop - 1) for span in spans]
        if self._graphs and spans[-1].stop - spans[-1].start == 1:
            batch, output_TD, residuals_RLD = self._graphs.forward(spans)
        else:
            batch = self._batch(spans, held)
            output_TD, residuals_RLD = self.model.forward(batch)
        starts = batch.layout.starts
        last_outputs = output_TD if len(output_TD) == batch.layout.singles else output_TD[batch.index["starts"][1:] - 1]

        residuals, scored = iter(residuals_RLD), []
        for span, indices, first_row, last_output in zip(spans, held, starts, last_outputs, strict=False):
            sequence = span.sequence
            for index in indices:
                sequence.hold(index, next(residuals))
            last_residual = next(residuals)
            if span.stop - 1 in sequence.to_hold:
                sequence.hold(span.stop - 1, last_residual)
            if isinstance(request := sequence.request, Score):
                first, stop = request.start + len(request.logprobs) - 1, min(span.stop, len(sequence.tokens) - 1)
                if first < stop:
                    offset = first_row - span.start
                    scored.append(
                        (request, output_TD[offset + first : offset + stop], sequence.tokens[first + 1 : stop + 1])
                    )
            span.allocation.length = span.stop
            if span.stop > sequence.reached:
                sequence.reached, sequence.last_output, sequence.last_residual = span.stop, last_output, last_residual
        self._score(scored)
        _record_effects(batch)

    def score_last_outputs(self, sequences: Iterable[Sequence]) -> None:
        """Score the first token of requests that continue from a token computed for an earlier one."""
        self._score(
            [
                (request, sequence.last_output[None], [sequence.tokens[request.start]])
                for sequence in sequences
                if isinstance(request := sequence.request, Score)
                and not request.logprobs
                and sequence.reached == request.start
            ]
        )

    def _batch(self, spans: list[Span], held: list[list[int]]) -> Batch:
        layout = Layout(spans, self._cache.conv_history)
        rows = [
            first_row + index - span.start
            for span, indices, first_row in zip(spans, held, layout.starts, strict=False)
            for index in (*indices, span.stop - 1)
        ]
        wanted = None if len(rows) == layout.starts[-1] else torch.tensor(rows, device=self._device)
        return Batch(layout, self._cache, layout.flat().to(self._device), plan_edits(layout, self._unchanged), wanted)

    def _score(self, parts: list[tuple[Score, Tensor, list[int]]]) -> None:
        if not parts:
            return
        outputs_TD = torch.cat([outputs for _, outputs, _ in parts])
        targets_T = torch.tensor([token for _, _, tokens in parts for token in tokens], device=self._device)
        logprobs = [
            self.model.logits(outputs).log_softmax(-1).gather(1, targets[:, None])[:, 0]
            for outputs, targets in zip(
                outputs_TD.split(self._logit_rows), targets_T.split(self._logit_rows), strict=True
            )
        ]
        for (request, _, _), values in zip(
            parts, torch.cat(logprobs).cpu().split([len(part[2]) for part in parts]), strict=True
        ):
            request.logprobs += values.tolist()


def _record_effects(batch: Batch) -> None:
    for edit in batch.edits:
        norms = edit.applied.tolist() if edit.applied is not None else []
        for span, intervention, indices, row in edit.targets:
            effects = (Applied(*values) for values in norms[row : row + len(indices)])
            span.sequence.applied[intervention].update(zip(indices, effects, strict=True))
