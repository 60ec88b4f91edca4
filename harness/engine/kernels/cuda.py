"""Kernels for a GPU: Triton, flash-linear-attention where it is installed, and compiled norms."""

from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from harness.engine.anatomy import block_devices, text_config
from harness.engine.attention import Scoring
from harness.engine.batch import Batch
from harness.engine.kernels import Function
from harness.engine.kernels.triton_attention import paged_attention
from harness.engine.kernels.triton_delta_rule import recur


class CudaKernels:
    def __init__(self, model: Any, graphs: bool = True) -> None:
        # In float32, exactness matters more than speed: flash-linear-attention would round products to TF32.
        self._fast = model.dtype != torch.float32
        hybrid = "linear_attention" in (getattr(text_config(model), "layer_types", None) or ())
        self._chunked = self._fast and hybrid and find_spec("fla") is not None
        self.name = f"triton {version('triton')}" + (f", fla {version('fla-core')}" if self._chunked else "")
        # Experts are routed without asking the host only by the grouped matrix product, which needs bfloat16 on Hopper.
        grouped = model.dtype == torch.bfloat16 and torch.cuda.get_device_capability(model.device)[0] in (9, 10)
        experts = any(name.endswith("experts") for name, _ in model.named_modules())
        self.graphs = graphs and len(set(block_devices(model))) == 1 and (grouped or not experts)

    def attention(
        self, query_THD: Tensor, keys_PHDS: Tensor, values_PHSD: Tensor, batch: Batch, scoring: Scoring
    ) -> Tensor:
        return paged_attention(query_THD, keys_PHDS, values_PHSD, batch, scoring)

    def delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, states: Tensor, batch: Batch
    ) -> Tensor:
        inputs = tuple(tensor.contiguous() for tensor in (query, key, value, decay, beta))
        output, layout = torch.empty_like(inputs[2]), batch.layout
        stepped = layout.singles if self._chunked else len(layout.counts)
        if stepped:
            recur(inputs, states, output, batch, stepped)
        if stepped < len(layout.counts):
            from fla.ops.gated_delta_rule import chunk_gated_delta_rule

            slots_N = batch.index["slots"][stepped:]
            output[None, stepped:], states[slots_N] = chunk_gated_delta_rule(
                *(tensor[None, stepped:] for tensor in inputs[:3]),
                # Copies, because a slice that starts at any address would have Triton compile the kernels again.
                *(tensor[None, stepped:].clone() for tensor in inputs[3:]),
                initial_state=states[slots_N],
                output_final_state=True,
                cu_seqlens=batch.index["starts"][stepped:] - stepped,
                use_graph=True,
            )
        return output

    def fuse(self, function: Function) -> Function:
        return _compiled(function) if self._fast else function

    def tune(self, model: Any) -> None:
        for module in model.modules():
            if "RMSNorm" in type(module).__name__:
                module.forward = MethodType(self.fuse(type(module).forward), module)


@cache
def _compiled(function: Any) -> Any:
    # Rounding where the stock code rounds keeps the results those of the stock code.
    return torch.compile(function, dynamic=True, options={"emulate_precision_casts": True})
