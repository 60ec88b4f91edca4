"""Linear maps on a CPU, straight through oneDNN, which torch offers only under private names."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from harness.common.memory import spare_memory
from harness.engine.anatomy import is_plain_linear


@cache
def runs(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available() or not torch.cpu._is_avx2_supported():  # noqa: SLF001
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())  # noqa: SLF001


def linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")  # noqa: SLF001


def packed(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 16)  # noqa: SLF001


def pack_weights(model: Any) -> None:
    """oneDNN lays a weight out anew on every call unless it is given a packed copy, which doubles its memory."""
    size = sum(weight.nbytes for weight in model.parameters())
    if model.device.type == "cpu" and runs(model.dtype) and size < spare_memory() / 3:
        for module in model.modules():
            if is_plain_linear(module):
                module.forward = partial(linear, packed(module.weight), module.bias)
