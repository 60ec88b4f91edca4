"""Carries out one planned pass, and hands each sequence its part of the results."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from harness.engine.anatomy import text_config
from harness.engine.batch import Batch, BatchLayout, plan_edits, wanted_indices
from harness.engine.cache import Cache
from harness.engine.graphs import Graphs, shape_for
from harness.engine.interventions import Applied, pack_terms
from harness.engine.kernels import Kernels
from harness.engine.mixers import Mixer
from harness.engine.packed_model import PackedModel
from harness.engine.scheduler import Span
from harness.engine.sequence import Score, Sequence

LOGIT_VALUES = 1 << 25
"""Logits held at once while scoring."""


class Executor:
    def __init__(self, model: Any, mixers: list[Mixer], layers: list[int], kernels: Kernels, cache: Cache) -> None:
        self.model = PackedModel(model, mixers, layers, kernels)
        self._cache = cache
        self._device = model.device
        self._logit_rows = max(LOGIT_VALUES // text_config(model).vocab_size, 1)
        self._unchanged = pack_terms(text_config(model).hidden_size).to(model.device)
        self._graphs = Graphs(self.model, cache, self._unchanged) if kernels.graphs else None

    @torch.inference_mode()
    def run(self, spans: list[Span]) -> Batch:
        """Start the pass. Unless something is scored, this does not wait for a GPU to finish it."""
        if self._graphs and (shape := shape_for(spans)):
            batch, output_TD, residuals_RLD = self._graphs.forward(spans, shape)
        else:
            layout = BatchLayout(spans, self._cache.conv_history)
            batch = Batch(layout, self._cache, layout.flat().to(self._device), plan_edits(layout, self._unchanged))
            output_TD, residuals_RLD = self.model.forward(batch)

        recorded, scored = zip(output_TD.index_select(0, batch.index["wanted"]), residuals_RLD, strict=True), []
        for span, shift in batch.layout.placed:
            sequence = span.sequence
            for index in wanted_indices(span):
                output_D, residual_LD = next(recorded)
                if index in sequence.to_hold:
                    sequence.hold(index, residual_LD)
            if isinstance(request := sequence.request, Score):
                first, stop = request.start + len(request.logprobs) - 1, min(span.stop, len(sequence.tokens) - 1)
                if first < stop:
                    targets = sequence.tokens[first + 1 : stop + 1]
                    scored.append((request, output_TD[shift + first : shift + stop], targets))
            span.allocation.length = span.stop
            if span.stop > sequence.reached:
                sequence.reached, sequence.last_output, sequence.last_residual = span.stop, output_D, residual_LD
        self._score(scored)
        return batch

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


def record_effects(batch: Batch) -> None:
    """Tell each sequence what its interventions did. This waits for the device."""
    for edit in batch.edits:
        norms = edit.applied.tolist() if edit.applied is not None else []
        for span, intervention, indices, row in edit.targets:
            effects = (Applied(*values) for values in norms[row : row + len(indices)])
            span.sequence.applied[intervention].update(zip(indices, effects, strict=True))
