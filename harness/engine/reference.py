"""The stock forward pass that the engine's results are checked against."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from harness.engine.loading import blocks_of


@torch.no_grad()
def plain_output(model: Any, token_ids: Sequence[int]) -> Tensor:
    """The normalised output [tokens, width] of one uncached pass of the model as transformers runs it."""
    # Its warning that fast kernels are missing concerns this pass alone, but would be read as about the engine.
    logging.getLogger("transformers.integrations.hub_kernels").setLevel(logging.ERROR)
    return model.base_model(torch.tensor([token_ids], device=model.device), use_cache=False).last_hidden_state[0]


def plain_residuals(model: Any, token_ids: Sequence[int], layers: Sequence[int], indices: Sequence[int]) -> Tensor:
    """Residuals [indices, layers, width], on the CPU, from the same pass."""
    rows = {}

    def record(layer: int, _block: Any, _inputs: Any, output: Tensor) -> None:
        rows[layer] = output[0, list(indices)].cpu()

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(blocks_of(model)[layer].register_forward_hook(partial(record, layer)))
        plain_output(model, token_ids[: max(indices) + 1])
    return torch.stack([rows[layer] for layer in layers], dim=1)
