"""A Gated DeltaNet mixer over packed sequences.

The stock mixer keeps one state for each row of a padded batch. This one uses its projections and norm, and takes
each span's convolution history and recurrent state from that sequence's slot.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu, softplus

from harness.engine.anatomy import is_plain_linear
from harness.engine.kernels import Kernels

SEPARATE, INTERLEAVED = {"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b"}, {"in_proj_qkvz", "in_proj_ba"}
"""The input projections, as Qwen3.5 and as Qwen3-Next have them."""


def delta_net_of(block: Any) -> Any:
    """The block's Gated DeltaNet, if it has one with just the parts that `PackedDeltaNet` uses."""
    for mixer in block.children():
        parts = {name for name, _ in (*mixer.named_children(), *mixer.named_parameters(recurse=False))}
        if parts ^ {"conv1d", "A_log", "dt_bias", "norm", "out_proj"} in (SEPARATE, INTERLEAVED):
            plain = type(mixer.conv1d) is nn.Conv1d and mixer.conv1d.bias is None
            return mixer if plain and mixer.activation in ("silu", "swish") else None
    return None


class PackedDeltaNet:
    def __init__(self, mixer: Any, kernels: Kernels) -> None:
        self.mixer = mixer
        self.kernels = kernels
        # As a parameter its shape is a constant to the compiler, which makes the convolution many times faster.
        self.taps_WC = nn.Parameter(mixer.conv1d.weight[:, 0].T.float().contiguous(), requires_grad=False)
        gates = [getattr(mixer, name, None) for name in ("in_proj_a", "in_proj_b")]
        joinable = all(is_plain_linear(gate) and gate.bias is None for gate in gates if gate) and all(gates)
        self.gates_2HD = torch.cat([mixer.in_proj_a.weight, mixer.in_proj_b.weight]) if joinable else None
        self.rate_H = -mixer.A_log.float().exp()
        self.convolve = kernels.fuse(_convolve)
        self.split = kernels.fuse(_split)

    def __call__(self, hidden_states: Tensor, batch: Any, **_: Any) -> Tensor:
        mixer = self.mixer
        input_TC, gate_TV, decay_TH, write_TH = self._project(hidden_states.flatten(0, 1))
        mixed_TC = self.convolution(input_TC, batch)
        query, key, value = mixed_TC.split([mixer.key_dim, mixer.key_dim, mixer.value_dim], dim=-1)
        inputs = self.split(
            query.unflatten(-1, (mixer.num_k_heads, -1)),
            key.unflatten(-1, (mixer.num_k_heads, -1)),
            value.unflatten(-1, (mixer.num_v_heads, -1)),
            decay_TH,
            write_TH,
            self.rate_H,
            mixer.dt_bias,
        )
        output_THV = self.recurrence(inputs, batch)
        gated = mixer.norm(output_THV.view(-1, mixer.head_v_dim), gate_TV.reshape(-1, mixer.head_v_dim))
        return mixer.out_proj(gated.view(*hidden_states.shape[:2], -1))

    def _project(self, hidden_TD: Tensor) -> tuple[Tensor, ...]:
        """The convolution's input, the output's gate, and what sets the decay and the strength of the write."""
        mixer = self.mixer
        if hasattr(mixer, "in_proj_qkvz"):
            parts = mixer.fix_query_key_value_ordering(
                mixer.in_proj_qkvz(hidden_TD[None]), mixer.in_proj_ba(hidden_TD[None])
            )
            query, key, value, gate, write, decay = (part[0].flatten(1) for part in parts)
            return torch.cat([query, key, value], dim=-1), gate, decay, write
        if self.gates_2HD is None:
            decay, write = mixer.in_proj_a(hidden_TD), mixer.in_proj_b(hidden_TD)
        else:
            decay, write = linear(hidden_TD, self.gates_2HD).chunk(2, dim=-1)
        return mixer.in_proj_qkv(hidden_TD), mixer.in_proj_z(hidden_TD), decay, write

    def convolution(self, input_TC: Tensor, batch: Any) -> Tensor:
        index, history_SWC = batch.index, batch.cache.conv[self.mixer.layer_idx]
        mixed_TC, tails_NWC = self.convolve(
            input_TC, history_SWC, self.taps_WC, index["slots"], index["taps"], index["tails"]
        )
        history_SWC.index_copy_(0, index["slots"], tails_NWC)
        return mixed_TC

    def recurrence(self, inputs: tuple[Tensor, Tensor, Tensor, Tensor, Tensor], batch: Any) -> Tensor:
        return self.kernels.delta_rule(*inputs, batch.cache.recurrent[self.mixer.layer_idx], batch)


def _convolve(
    input_TC: Tensor, history_SWC: Tensor, weight_WC: Tensor, slots_N: Tensor, taps_TW: Tensor, tails_NW: Tensor
) -> tuple[Tensor, Tensor]:
    """The causal convolution of each span, continued from its history; and the history that it leaves."""
    rows = torch.cat([history_SWC[slots_N].flatten(0, 1), input_TC])
    total = rows.index_select(0, taps_TW[:, 0]) * weight_WC[0]
    for tap in range(1, len(weight_WC)):
        total.addcmul_(rows.index_select(0, taps_TW[:, tap]), weight_WC[tap])
    return silu(total).to(input_TC.dtype), rows[tails_NW]


def _split(
    query: Tensor, key: Tensor, value: Tensor, decay_TH: Tensor, write_TH: Tensor, rate_H: Tensor, bias_H: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Unit queries and keys, values, the log of the state's decay, and the strength of the write."""
    return (
        _unit(query),
        _unit(key),
        value.contiguous(),
        rate_H * softplus(decay_TH.float() + bias_H),
        write_TH.sigmoid(),
    )


def _unit(vectors: Tensor) -> Tensor:
    exact = vectors.float()
    return (exact * (exact.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).to(vectors.dtype)
