"""Watches one short pass of a model, to learn what the engine must keep for it and whether that is all it needs.

The tests here are of structure, so they are as sharp in 16 bits as in 32, and hold for texts of any length. The
pass has attention and Gated DeltaNet cut out, as the engine will have. What is left must treat each token alone:
a NaN planted in one token reaches no other, and no block asks transformers' cache for more than keys and values.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from agents.errors import UserError
from harness.common.records import leaves
from harness.engine.anatomy import body_of, path_to_blocks, refusal, text_config, twin_of
from harness.engine.cache import is_out_of_memory
from harness.engine.delta_net import delta_net_of
from harness.engine.mixers import DeltaNetLayer, Mixer
from harness.engine.sources import one_line
from harness.engine.survey_attention import SURVEYING, AttentionReader, Unsupported

IDS, POSITIONS = [5, 6, 7, 8, 5, 6, 7], [0, 1, 2, 3, 0, 1, 2]
"""Two texts, packed as the engine packs them. The second repeats the start of the first."""
PLANTED = 3
"""The row that holds NaN."""


@dataclass(frozen=True)
class Survey:
    mixers: list[Mixer]
    """What mixes tokens in each block."""
    final_norm: str | None
    """The module between the last block and the body's output, if it is one module."""
    shares_state: bool
    """Whether blocks hand each other more than the residual stream, as those that share keys and values do."""


def check_config(config: Any) -> None:
    """The refusals that need no weights."""
    text = config.get_text_config(decoder=True)
    if config.is_encoder_decoder or getattr(text, "add_cross_attention", False):
        raise refusal(config, "it attends to the output of an encoder")
    if not isinstance(getattr(text, "max_position_embeddings", None), int):
        raise refusal(config, "it states no context length (max_position_embeddings)")
    rope = getattr(text, "rope_parameters", None) or {}
    for parameters in (rope, *rope.values()):
        kind = parameters.get("rope_type") or "" if isinstance(parameters, dict) else ""
        if "dynamic" in kind or kind == "longrope":
            raise refusal(config, f"with {kind!r} rotary scaling a cached key depends on the tokens that follow it")


def survey(model: Any) -> Survey:
    """Raises `UserError` for a model that the engine cannot run exactly."""
    check_config(model.config)
    watch = _Watch(model)
    try:
        return watch.run()
    except Exception as error:  # the model's code, on inputs that it may not expect
        if isinstance(error, UserError) or is_out_of_memory(error):
            raise
        place = "its body" if watch.block is None else f"block {watch.block}"
        fault = f"fails on packed tokens ({type(error).__name__}: {one_line(error)})"
        raise refusal(model.config, f"{place} {error if isinstance(error, Unsupported) else fault}") from error


class _Watch:
    def __init__(self, model: Any) -> None:
        self._model, self._config = model, text_config(model)
        self._reader = AttentionReader(self._config.max_position_embeddings, self._config._attn_implementation)  # noqa: SLF001
        self.block: int | None = None
        self._part = ""
        self._mixers: list[Mixer] = []
        self._stream = torch.empty(0)
        """A copy of the last block's output."""
        self._given: set[int] = set()
        """Where the tensors are that the first block was given."""
        self._norm: tuple[str, Tensor] | None = None
        self._shares_state = self._attended = False

    @torch.no_grad()
    def run(self) -> Survey:
        twin = twin_of(self._model, attention=SURVEYING)
        body, (*_, decoder, blocks) = body_of(twin), path_to_blocks(twin)
        twin.get_input_embeddings().register_forward_hook(_plant)
        for layer, block in enumerate(blocks):
            block.forward = partial(self._run_block, layer, block.forward)
            if mixer := delta_net_of(block):
                mixer.forward = partial(self._delta_net, mixer)
            for part in block.children():
                part.register_forward_pre_hook(self._enter)
                part.register_forward_hook(self._leave)
        for name, module in twin.named_modules():
            if any(module is child for child in decoder.children()):
                module.register_forward_hook(partial(self._note_norm, name, len(blocks)))

        ids_1T, positions_1T = (torch.tensor([row], device=self._model.device) for row in (IDS, POSITIONS))
        keyword = "cache" if "cache" in signature(body.forward).parameters else "past_key_values"
        cache = {keyword: _WatchedCache(self._asked)}
        with self._reader.noting_masks():
            output = body(ids_1T, position_ids=positions_1T, use_cache=True, batch=self, **cache).last_hidden_state
        if len(self._mixers) != len(blocks):
            raise Unsupported("does not run each block once and in order")
        _check_apart(output, "after its last block")
        bare, first_1T = body_of(twin_of(self._model, 0)), ids_1T[:, :PLANTED]
        if not _same(
            *(bare(first_1T, position_ids=given, use_cache=False)[0] for given in (None, positions_1T[:, :PLANTED]))
        ):
            raise Unsupported("does not count positions from 0")
        norm = self._norm[0] if self._norm and _same(self._norm[1], output) else None
        return Survey(self._mixers, norm, self._shares_state)

    def _run_block(self, layer: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor:
        if layer != len(self._mixers):
            raise Unsupported("does not run each block once and in order")
        self.block = layer
        self._mixers.append(None)
        shape = (1, len(IDS), self._config.hidden_size)
        if not args or getattr(args[0], "shape", None) != shape:
            raise Unsupported("does not take one residual stream, with a vector for each token")
        if layer and not _same(args[0], self._stream):
            raise Unsupported("is not given the output of the block before it")
        _check_apart(args[0], "in its input")
        before, passed_on = args[0].clone(), kwargs.pop("batch", None)
        if not layer:
            self._given = {tensor.data_ptr() for tensor in leaves([args, kwargs], Tensor)}
        output = forward(*args, **kwargs, **({"attend": self._attend} if passed_on else {}))
        if getattr(output, "shape", None) != shape:
            raise Unsupported("returns more than the residual stream")
        self._check_dtype(output)
        if not passed_on:
            raise Unsupported("is not passed the arguments that the model is given")
        if not _same(args[0], before):
            raise Unsupported("overwrites its input")
        _check_apart(output, "outside attention")
        others = [*args[1:], *kwargs.values()]
        for tensor in leaves(others, Tensor):
            if tensor.shape[-2:] == shape[1:] and tensor.isnan().any() and tensor.data_ptr() not in self._given:
                raise Unsupported("is given a second residual stream")
        self._shares_state |= any(isinstance(each, Mapping | list) for each in others)
        self.block, self._stream = None, output.clone()
        return output

    def _attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if {query.shape[::2], key.shape[::2], value.shape[::2]} != {(1, len(IDS))}:
            raise Unsupported("attends over other things than its tokens")
        self._check_dtype(key, value)
        self._mixes(self._reader.read(module, query, key, value, *args, **kwargs))
        if not self._attended:
            self._attended = True
            for vectors in (query[0].float(), key[0].float()):
                first, again = vectors[:, :PLANTED], vectors[:, PLANTED + 1 :]
                if (first - again).norm() > 0.02 * first.norm():
                    raise Unsupported("does not take a token's position from position_ids")
        # The zero carries a NaN on that has strayed into a query or a key.
        mixed = (value + 0 * key.sum(-1, keepdim=True)).repeat_interleave(query.shape[1] // key.shape[1], dim=1)
        return (mixed + 0 * query.sum(-1, keepdim=True)).transpose(1, 2).contiguous()

    def _delta_net(self, mixer: Any, hidden_states: Tensor, **_: Any) -> Tensor:
        self._mixes(DeltaNetLayer.of(mixer))
        return hidden_states

    def _check_dtype(self, *tensors: Tensor) -> None:
        if any(tensor.dtype != self._model.dtype for tensor in tensors):
            raise Unsupported("computes in several precisions at once; use --dtype float32")

    def _mixes(self, mixer: Mixer) -> None:
        if self._mixers[-1] is not None:
            raise Unsupported("mixes tokens more than once")
        self._mixers[-1] = mixer

    def _enter(self, part: Any, _inputs: Any) -> None:
        self._part = type(part).__name__

    def _leave(self, part: Any, _inputs: Any, output: Any) -> None:
        first = output[0] if isinstance(output, tuple) else output
        if isinstance(first, Tensor) and first.shape[:2] == (1, len(IDS)):
            _check_apart(first, f"in {type(part).__name__}")

    def _asked(self, name: str) -> None:
        if self.block is not None:
            raise Unsupported(f"needs more from the cache than keys and values (`{name}` in {self._part})")
        if name.startswith("update"):
            raise Unsupported(f"keeps state outside its blocks (`{name}`)")

    def _note_norm(self, name: str, block_count: int, _module: Any, inputs: Any, output: Any) -> None:
        if len(self._mixers) == block_count and len(inputs) == 1 and _same(inputs[0], self._stream):
            self._norm = name, output.clone()


class _WatchedCache(DynamicCache):
    """Stays empty, and reports each use but the storing of keys and values."""

    def __init__(self, report: Callable[[str], None]) -> None:
        super().__init__()
        self._report = report

    def __getattribute__(self, name: str) -> Any:
        found = super().__getattribute__(name)
        if not name.startswith("_") and name != "update" and (report := vars(self).get("_report")):
            report(name)
        return found

    def update(self, *args: Any, **_: Any) -> tuple[Tensor, Tensor]:
        return args[0], args[1]


def _plant(_module: Any, _inputs: Any, embedded_1TD: Tensor) -> Tensor:
    return embedded_1TD.index_fill(-2, torch.tensor([PLANTED], device=embedded_1TD.device), torch.nan)


def _check_apart(values_1T: Tensor, where: str) -> None:
    if values_1T[0, :PLANTED].isnan().any() or values_1T[0, PLANTED + 1 :].isnan().any():
        raise Unsupported(f"mixes tokens {where}, which the engine does not replace")


def _same(first: Any, second: Tensor) -> bool:
    return isinstance(first, Tensor) and torch.equal(first.nan_to_num().to(second.device), second.nan_to_num())
