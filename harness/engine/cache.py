"""The memory that sequences keep between steps: pages of keys and values, and slots of recurrent state."""

from dataclasses import dataclass, field
from typing import Any

import psutil
import torch
from torch import Tensor

from agents.errors import UserError
from harness.engine.options import EngineOptions

PAGE = 64
"""Tokens in a page."""
SCRATCH = 0
"""The page and the slot that no sequence owns. The filler rows of a CUDA graph write there."""
SPARE_SLOTS = 2
"""Beyond one for each running sequence, for shared prefixes."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


@dataclass
class Allocation:
    """One sequence's share of the cache, holding the state after its first `length` tokens."""

    slot: int
    pages: list[int] = field(default_factory=list)
    length: int = 0


@dataclass(frozen=True)
class Snapshot:
    """An allocation's contents in host memory."""

    length: int
    pages: list[Tensor]
    conv: Tensor
    recurrent: Tensor


class Cache:
    """Full pages never change, so sequences with a common prefix share them."""

    def __init__(self, model: Any, options: EngineOptions) -> None:
        config, dtype, device = model.config, model.dtype, model.device
        kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
        linear = [layer for layer, kind in enumerate(kinds) if kind == "linear_attention"]
        attention = [layer for layer in range(len(kinds)) if layer not in linear]
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        conv_shape, recurrent_shape = _delta_net_shapes(config) if linear else ((0, 0), (0, 0, 0))

        self.page_bytes = len(attention) * 2 * heads * PAGE * head_size * dtype.itemsize
        self.slot_bytes = len(linear) * (
            torch.Size(conv_shape).numel() * dtype.itemsize + torch.Size(recurrent_shape).numel() * 4
        )
        budget = int(options.memory_gb * 1e9) if options.memory_gb else _free_memory(device)
        wanted = options.max_sequences + SPARE_SLOTS
        # Slots get a third of the budget at most: long contexts need the rest. Without recurrent layers they are free.
        slots = 1 + (max(min(wanted, budget // 3 // self.slot_bytes), 2) if linear else 4096 + wanted)
        pages = (budget - slots * self.slot_bytes) // max(self.page_bytes, 1)
        pages = min(pages, wanted * pages_for(config.max_position_embeddings), 1 << 18)
        if pages < 4:
            raise UserError(f"{budget / 1e9:.3g} GB beside the weights is too little memory to run this model")

        self._pool = torch.empty(len(attention), 2, pages, heads, PAGE * head_size, dtype=dtype, device=device)
        self._conv = torch.empty(len(linear), slots, *conv_shape, dtype=dtype, device=device)
        self._recurrent = torch.empty(len(linear), slots, *recurrent_shape, dtype=torch.float32, device=device)
        # Keys are stored transposed: scores and outputs are then both weighted sums of contiguous rows.
        self.keys = {n: pool[0].view(pages, heads, -1, PAGE) for n, pool in zip(attention, self._pool, strict=True)}
        self.values = {n: pool[1].view(pages, heads, PAGE, -1) for n, pool in zip(attention, self._pool, strict=True)}
        self.conv = dict(zip(linear, self._conv, strict=True))
        self.recurrent = dict(zip(linear, self._recurrent, strict=True))
        self.conv_history = conv_shape[0]

        self.page_count = pages - 1
        # Stacks, so that a CPU touches no more memory than was ever needed at once.
        self.free_pages = list(range(pages - 1, SCRATCH, -1))
        self.free_slots = list(range(slots - 1, SCRATCH, -1))
        self._users = [0] * pages
        self._clear_page(SCRATCH)
        self._clear_slot(SCRATCH)

    def allocate(self, source: Allocation | Snapshot | None = None) -> Allocation:
        """A new allocation that is empty, or continues from `source`. The caller has checked that there is room."""
        new = Allocation(self.free_slots.pop(), length=source.length if source else 0)
        if source is None:
            self._clear_slot(new.slot)
        elif isinstance(source, Snapshot):
            self.grow(new, source.length)
            for page, saved in zip(new.pages, source.pages, strict=True):
                self._pool[:, :, page] = saved
            self._conv[:, new.slot], self._recurrent[:, new.slot] = source.conv, source.recurrent
        else:
            full = source.length // PAGE
            new.pages = source.pages[:full]
            for page in new.pages:
                self._users[page] += 1
            self.grow(new, source.length)
            if len(new.pages) > full:
                self._pool[:, :, new.pages[full]] = self._pool[:, :, source.pages[full]]
            for state in (self._conv, self._recurrent):
                state[:, new.slot] = state[:, source.slot]
        return new

    def grow(self, allocation: Allocation, tokens: int) -> None:
        while len(allocation.pages) * PAGE < tokens:
            page = self.free_pages.pop()
            self._users[page] = 1
            self._clear_page(page)
            allocation.pages.append(page)

    def release(self, allocation: Allocation) -> None:
        self.free_slots.append(allocation.slot)
        for page in reversed(allocation.pages):
            self._users[page] -= 1
            if not self._users[page]:
                self.free_pages.append(page)

    def snapshot(self, allocation: Allocation) -> Snapshot:
        # Page by page: the device is full when this is called.
        pages = [
            self._pool[:, :, page].to("cpu", copy=True) for page in allocation.pages[: pages_for(allocation.length)]
        ]
        conv, recurrent = (state[:, allocation.slot].to("cpu", copy=True) for state in (self._conv, self._recurrent))
        return Snapshot(allocation.length, pages, conv, recurrent)

    def bytes_for(self, tokens: int) -> int:
        return pages_for(tokens) * self.page_bytes + self.slot_bytes

    def _clear_page(self, page: int) -> None:
        # Kernels read whole pages and give unwritten tokens no weight, but zero times a stale NaN is still NaN.
        self._pool[:, :, page].zero_()

    def _clear_slot(self, slot: int) -> None:
        self._conv[:, slot].zero_()
        self._recurrent[:, slot].zero_()


def _delta_net_shapes(config: Any) -> tuple[tuple[int, int], tuple[int, int, int]]:
    key_size, value_size = config.linear_key_head_dim, config.linear_value_head_dim
    channels = 2 * config.linear_num_key_heads * key_size + config.linear_num_value_heads * value_size
    return (config.linear_conv_kernel_dim - 1, channels), (config.linear_num_value_heads, key_size, value_size)


def _free_memory(device: torch.device) -> int:
    if device.type == "cpu":
        return psutil.virtual_memory().available // 2
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    # What is left over holds a step's activations, the CUDA graphs and the kernels' workspaces.
    return free - max(total // 25, 2 << 30)
