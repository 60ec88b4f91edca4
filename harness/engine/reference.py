"""The stock forward pass that the engine's results are checked against."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from harness.engine.loading import blocks_of


@torch.no_grad()
def plain_residuals(model: Any, token_ids: Sequence[int], layers: Sequence[int], indices: Sequence[int]) -> Tensor:
    """Residuals [indices, layers, width], on the CPU, from one uncached pass of the model as transformers runs it."""
    rows = {}

    def record(layer: int, _block: Any, _inputs: Any, output: Tensor) -> None:
        rows[layer] = output[0, list(indices)].cpu()

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(blocks_of(model)[layer].register_forward_hook(partial(record, layer)))
        model.base_model(torch.tensor([token_ids[: max(indices) + 1]], device=model.device), use_cache=False)
    return torch.stack([rows[layer] for layer in layers], dim=1)
