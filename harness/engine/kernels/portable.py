"""Kernels made of torch's own operations, tuned for a CPU."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from harness.engine.attention import Scoring
from harness.engine.batch import Batch
from harness.engine.kernels import Function, onednn
from harness.engine.kernels.portable_attention import AttentionPlan

CHUNK = 32
"""Tokens of the delta rule that are solved together."""


class PortableKernels:
    name = "torch"
    graphs = False

    def attention(
        self, query_THD: Tensor, keys_PHDS: Tensor, values_PHSD: Tensor, batch: Batch, scoring: Scoring
    ) -> Tensor:
        if (kind := (keys_PHDS.shape, query_THD.shape, scoring.window)) not in batch.plans:
            batch.plans[kind] = AttentionPlan(batch.layout, query_THD, keys_PHDS.shape[1], scoring.window)
        return batch.plans[kind].attend(query_THD * scoring.scale, keys_PHDS, values_PHSD, scoring)

    def delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, states: Tensor, batch: Batch
    ) -> Tensor:
        output = torch.empty_like(value)
        spans_by_count = defaultdict(list)
        for span, count in enumerate(batch.layout.counts):
            spans_by_count[count].append(span)
        for count, spans in spans_by_count.items():
            rows_NT = batch.index["starts"][spans, None] + torch.arange(count, device=value.device)
            slots_N = batch.index["slots"][spans]
            state_NHKV = states.index_select(0, slots_N)
            for rows_NC in rows_NT.split(CHUNK, dim=1):
                inputs = (tensor[rows_NC].transpose(1, 2).float() for tensor in (query, key, value, decay, beta))
                output[rows_NC] = delta_chunk(state_NHKV, *inputs).transpose(1, 2).to(output.dtype)
            states.index_copy_(0, slots_N, state_NHKV)
        return output

    def fuse(self, function: Function) -> Function:
        return function

    def tune(self, model: Any) -> None:
        onednn.pack_weights(model)


def delta_chunk(state_NHKV: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
    """C tokens of N sequences, with inputs laid out [N, heads, C, ...]. The state is advanced in place.

    Each token does S <- a S + k w', where w = b (v - a S'k), and outputs S'q. A token's write w depends linearly
    on those before it, so all C are the solution of one triangular system.
    """
    count, size = key.shape[2:]
    probes_NH2K = torch.cat([key, query * size**-0.5], dim=2).repeat_interleave(value.shape[1] // key.shape[1], dim=1)
    key_NHKC, elapsed_NHC1 = probes_NH2K[:, :, :count].mT, decay.cumsum(-1)[..., None]
    surviving_NHCC = (elapsed_NHC1 - elapsed_NHC1.mT).exp().tril()
    recalled, read = (probes_NH2K @ state_NHKV).unflatten(2, (2, count)).mul_(elapsed_NHC1.exp()[:, :, None]).unbind(2)
    clashes, overlaps = (probes_NH2K @ key_NHKC).unflatten(2, (2, count)).mul_(surviving_NHCC[:, :, None]).unbind(2)
    writes_NHCV = (value - recalled) * beta[..., None]
    if count > 1:
        writes_NHCV = torch.linalg.solve_triangular(
            clashes * beta[..., None], writes_NHCV, upper=False, unitriangular=True
        )
    state_NHKV.mul_(elapsed_NHC1[:, :, -1:].exp())
    state_NHKV.flatten(0, 1).baddbmm_((key_NHKC * surviving_NHCC[:, :, -1:]).flatten(0, 1), writes_NHCV.flatten(0, 1))
    return read + overlaps @ writes_NHCV
