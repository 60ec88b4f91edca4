"""Kernels made of torch's own operations, tuned for a CPU."""

from collections import defaultdict
from functools import partial
from inspect import unwrap
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from harness.engine.batch import Batch
from harness.engine.kernels import Function
from harness.engine.kernels.portable_attention import AttentionPlan


class PortableKernels:
    name = "torch"
    graphs = False

    def attention(
        self, query_THD: Tensor, keys_PHDS: Tensor, values_PHSD: Tensor, batch: Batch, scale: float, window: int | None
    ) -> Tensor:
        if window not in batch.plans:
            batch.plans[window] = AttentionPlan(batch.layout, query_THD, keys_PHDS.shape[1], window)
        return batch.plans[window].attend(query_THD * scale, keys_PHDS, values_PHSD)

    def delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, states: Tensor, batch: Batch
    ) -> Tensor:
        layout, slots_N = batch.layout, batch.index["slots"]
        output = torch.empty_like(value)
        inputs = (query, key, value, decay, beta)
        if singles := layout.singles:
            output[:singles] = _delta_step(*(tensor[:singles] for tensor in inputs), states, slots_N[:singles])
        by_count = defaultdict(list)
        for span in range(singles, len(layout.counts)):
            by_count[layout.counts[span]].append(span)
        for count, spans in by_count.items():
            rows_NT = batch.index["starts"][spans, None] + torch.arange(count, device=value.device)
            output[rows_NT], states[slots_N[spans]] = _stock_chunks()(
                *(tensor[rows_NT] for tensor in inputs),
                chunk_size=min(count, 32),
                initial_state=states[slots_N[spans]],
                output_final_state=True,
            )
        return output

    def fuse(self, function: Function) -> Function:
        return function

    def tune(self, model: Any) -> None:
        # oneDNN lays a weight out anew on every call unless it is given a packed copy, which doubles its memory.
        size = sum(weight.nbytes for weight in model.parameters())
        if model.device.type == "cpu" and _packs(model.dtype) and size < psutil.virtual_memory().available / 3:
            for module in model.modules():
                if type(module) is nn.Linear:
                    packed = torch.ops.mkldnn._reorder_linear_weight(module.weight.detach(), 16)
                    module.forward = partial(_packed_linear, packed, module.bias)  # type: ignore[method-assign]


def _packs(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available() or not torch.cpu._is_avx2_supported():
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _packed_linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


def _stock_chunks() -> Any:
    """transformers' own torch implementation, without the wrapper that would swap in other kernels."""
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    return unwrap(torch_chunk_gated_delta_rule)


def _delta_step(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, states: Tensor, slots_N: Tensor
) -> Tensor:
    """One token of each sequence: S <- a S + k (b (v - a S'k))', read by q."""
    repeats = value.shape[1] // key.shape[1]
    probes_NH2K = torch.stack([key, query], dim=2).float().repeat_interleave(repeats, dim=1)
    key_NH1K, query_NH1K = probes_NH2K.split(1, dim=2)
    state_NHKV = states.index_select(0, slots_N).mul_(decay.exp()[..., None, None])
    recalled_NH1V, read_NH1V = (probes_NH2K @ state_NHKV).split(1, dim=2)
    written_NH1V = (value[:, :, None] - recalled_NH1V) * beta[..., None, None]
    states.index_copy_(0, slots_N, state_NHKV.addcmul_(key_NH1K.mT, written_NH1V))
    overlap = (query_NH1K * key_NH1K).sum(-1, keepdim=True)
    return (read_NH1V + overlap * written_NH1V)[:, :, 0] * key.shape[-1] ** -0.5
