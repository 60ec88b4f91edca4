"""Runs a transformers model on a packed batch."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from harness.engine.anatomy import Head, block_devices, blocks_of, body_of, twin_of
from harness.engine.attention import ATTENTION
from harness.engine.batch import Batch
from harness.engine.delta_net import PackedDeltaNet, delta_net_of
from harness.engine.interventions import apply_terms
from harness.engine.kernels import Kernels
from harness.engine.mixers import AttentionLayer, Mixer


class PackedModel:
    """A second set of the model's modules over the same weights, so the caller's model stays as it was.

    Only what mixes tokens is replaced: attention, through transformers' own interface for that, and Gated DeltaNet.
    """

    def __init__(self, model: Any, mixers: Sequence[Mixer], layers: Sequence[int], kernels: Kernels) -> None:
        twin = twin_of(model, attention=ATTENTION)
        self.layers = layers
        self.kernels = kernels
        self._home, self._devices, self._mixers = model.device, block_devices(model), mixers
        for layer, block in enumerate(blocks_of(twin)[: len(self._devices)]):
            block.forward = partial(self._run_block, layer, block.forward)
            if mixer := delta_net_of(block):
                mixer.forward = PackedDeltaNet(mixer, kernels)
        self._body, self._head = body_of(twin), Head(model)
        kernels.tune(self._body)
        kernels.tune(self._head.module)

    @torch.inference_mode()
    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The normalised output [tokens, width], and the residuals [wanted rows, layers, width]."""
        ids_1T, positions_1T = batch.index["ids"][None], batch.index["positions"][None]
        output = self._body(ids_1T, position_ids=positions_1T, use_cache=False, batch=batch)
        output_TD = output.last_hidden_state[0].to(self._home)
        if not self.layers:
            return output_TD, output_TD.new_empty(len(batch.index["wanted"]), 0, output_TD.shape[1])
        return output_TD, torch.stack([batch.residuals[layer] for layer in self.layers], dim=1)

    @torch.inference_mode()
    def logits(self, output_BD: Tensor) -> Tensor:
        return self._head(output_BD).to(self._home).float()

    def _run_block(
        self, layer: int, forward: Callable[..., Tensor], hidden: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        device = self._devices[layer]
        batch = kwargs["batch"] = kwargs["batch"].on(device)
        if isinstance(mixer := self._mixers[layer], AttentionLayer):
            kwargs["attend"] = partial(self._attend, layer, mixer, batch)
        # Triton launches on the current GPU, whichever one the tensors are on.
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            output = forward(hidden, *args, **kwargs)
        for edit in batch.edits:
            if edit.layer == layer:
                terms_TC = edit.terms[edit.choice].to(device)
                changed_TD, edit.applied = apply_terms(hidden[0].to(device), output[0], terms_TC)
                output = changed_TD[None]
        if layer in self.layers:
            batch.residuals[layer] = output[0].index_select(0, batch.index["wanted"]).to(self._home)
        return output

    def _attend(
        self, layer: int, mixer: AttentionLayer, batch: Batch, query_1HTD: Tensor, key_1HTD: Tensor, value_1HTD: Tensor
    ) -> Tensor:
        query_THD, key_THD, value_THD = (
            (each if each.shape[-1] == mixer.size else pad(each, (0, mixer.size - each.shape[-1])))[0].transpose(0, 1)
            for each in (query_1HTD, key_1HTD, value_1HTD)
        )
        keys_PHDS, values_PHSD = batch.cache.keys[layer], batch.cache.values[layer]
        pages_T, offsets_T = batch.index["pages"], batch.index["offsets"]
        keys_PHDS[pages_T, :, :, offsets_T] = key_THD
        values_PHSD[pages_T, :, offsets_T] = value_THD
        output_THD = self.kernels.attention(query_THD, keys_PHDS, values_PHSD, batch, mixer.scoring)
        return output_THD[None, :, :, : value_1HTD.shape[-1]]
