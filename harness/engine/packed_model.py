"""Runs a transformers model on a packed batch."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from harness.engine.batch import Batch
from harness.engine.delta_net import PackedDeltaNet
from harness.engine.interventions import apply_terms
from harness.engine.kernels import Kernels
from harness.engine.loading import block_devices, blocks_of, twin_of


class PackedModel:
    """A second set of the model's modules over the same weights, so the caller's model stays as it was.

    Only what mixes tokens is replaced: attention, through transformers' own interface for that, and Gated DeltaNet.
    """

    def __init__(self, model: Any, layers: Sequence[int], kernels: Kernels) -> None:
        twin = twin_of(model, attention="rollprobe")
        self.layers = layers
        self.kernels = kernels
        self._home, self._devices = model.device, block_devices(model)
        for layer, block in enumerate(blocks_of(twin)):
            block.forward = partial(self._run_block, layer, block.forward)
            if mixer := getattr(block, "linear_attn", None):
                mixer.forward = PackedDeltaNet(mixer, kernels)
        kernels.tune(twin)
        self._embed, self._body, self._head = twin.get_input_embeddings(), twin.base_model, twin.get_output_embeddings()

    @torch.inference_mode()
    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The normalised output [tokens, width], and the residuals [wanted rows, layers, width]."""
        output_TD = (
            self._body(
                inputs_embeds=self._embed(batch.index["ids"])[None],
                position_ids=batch.index["positions"][None],
                use_cache=False,
                batch=batch,
                kernels=self.kernels,
            )
            .last_hidden_state[0]
            .to(self._home)
        )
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


def _attention(
    module: Any,
    query_1HTD: Tensor,
    key_1HTD: Tensor,
    value_1HTD: Tensor,
    _mask: None,
    *,
    batch: Batch,
    kernels: Kernels,
    scaling: float,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    keys_PHDS, values_PHSD = batch.cache.keys[module.layer_idx], batch.cache.values[module.layer_idx]
    pages_T, offsets_T = batch.index["pages"], batch.index["offsets"]
    keys_PHDS[pages_T, :, :, offsets_T] = key_1HTD[0].transpose(0, 1)
    values_PHSD[pages_T, :, offsets_T] = value_1HTD[0].transpose(0, 1)
    query_THD = query_1HTD[0].transpose(0, 1)
    return kernels.attention(query_THD, keys_PHDS, values_PHSD, batch, scaling, sliding_window)[None], None


AttentionInterface.register("rollprobe", _attention)
