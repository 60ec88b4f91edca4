"""The memory that sequences keep between steps: pages of keys and values, and slots of recurrent state."""

import gc
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from math import prod
from typing import Any

import torch
from torch import Tensor

from agents.errors import UserError
from harness.common.memory import spare_memory
from harness.engine.anatomy import block_devices, text_config
from harness.engine.mixers import AttentionLayer, DeltaNetLayer, Mixer
from harness.engine.settings import EngineOptions

PAGE = 64
"""Tokens in a page."""
SCRATCH = 0
"""The page and the slot that no sequence owns. The filler rows of a CUDA graph write there."""
SPARE_SLOTS = 2
"""Beyond one for each running sequence, for shared prefixes."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, torch says so only in the text of a `RuntimeError`."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "allocate memory" in str(error)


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
    parts: list[Tensor]


class _Store:
    """The cache of the layers on one device. It has no memory until `fill`."""

    def __init__(self, mixers: dict[int, Mixer], dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self.attention: dict[tuple[int, int], list[int]] = defaultdict(list)
        """The layers, by the number and size of their key heads. Each such group has a pool."""
        self.linear: list[int] = []
        self.shapes = DeltaNetLayer((0, 0), (0, 0, 0))
        for layer, mixer in mixers.items():
            if isinstance(mixer, AttentionLayer):
                self.attention[mixer.heads, mixer.size].append(layer)
            elif mixer:
                self.linear.append(layer)
                self.shapes = mixer
        widths = sum(len(layers) * prod(shape) for shape, layers in self.attention.items())
        self.page_bytes = 2 * PAGE * widths * dtype.itemsize
        self.slot_bytes = len(self.linear) * (prod(self.shapes.history) * dtype.itemsize + prod(self.shapes.state) * 4)

    def fill(self, pages: int, slots: int) -> None:
        empty = partial(torch.empty, dtype=self.dtype, device=self.device)
        self.pools = [
            empty(len(layers), 2, pages, heads, PAGE * size) for (heads, size), layers in self.attention.items()
        ]
        self.conv = empty(len(self.linear), slots, *self.shapes.history)
        self.recurrent = empty(len(self.linear), slots, *self.shapes.state, dtype=torch.float32)


class Cache:
    """Full pages never change, so sequences with a common prefix share them."""

    def __init__(self, model: Any, mixers: list[Mixer], options: EngineOptions) -> None:
        places = block_devices(model)
        self._stores = [
            _Store({layer: mixers[layer] for layer, place in enumerate(places) if place == device}, model.dtype, device)
            for device in dict.fromkeys(places)
        ]
        self.page_bytes = sum(store.page_bytes for store in self._stores)
        self.slot_bytes = sum(store.slot_bytes for store in self._stores)
        self.conv_history = max(store.shapes.history[0] for store in self._stores)
        pages, slots = _sizes(self._stores, options, text_config(model).max_position_embeddings)

        self.keys: dict[int, Tensor] = {}
        self.values: dict[int, Tensor] = {}
        self.conv: dict[int, Tensor] = {}
        self.recurrent: dict[int, Tensor] = {}
        for store in self._stores:
            store.fill(pages, slots)
            for layer, (keys, values) in zip(chain(*store.attention.values()), chain(*store.pools), strict=True):
                # Keys are stored transposed: scores and outputs are then both weighted sums of contiguous rows.
                self.keys[layer], self.values[layer] = keys.unflatten(2, (-1, PAGE)), values.unflatten(2, (PAGE, -1))
            self.conv.update(zip(store.linear, store.conv, strict=True))
            self.recurrent.update(zip(store.linear, store.recurrent, strict=True))

        self.page_count = pages - 1
        # Stacks, so that a CPU touches no more memory than was ever needed at once.
        self.free_pages = list(range(pages - 1, SCRATCH, -1))
        self.free_slots = list(range(slots - 1, SCRATCH, -1))
        self._users = [0] * pages
        _clear(self._page(SCRATCH) + self._slot(SCRATCH))

    def allocate(self, source: Allocation | Snapshot | None = None) -> Allocation:
        """A new allocation that is empty, or continues from `source`. The caller has checked that there is room."""
        new = Allocation(self.free_slots.pop(), length=source.length if source else 0)
        if source is None:
            _clear(self._slot(new.slot))
        elif isinstance(source, Snapshot):
            self.grow(new, source.length)
            _copy(source.parts, self._parts(new))
        else:
            full = source.length // PAGE
            new.pages = source.pages[:full]
            for page in new.pages:
                self._users[page] += 1
            self.grow(new, source.length)
            if len(new.pages) > full:
                _copy(self._page(source.pages[full]), self._page(new.pages[full]))
            _copy(self._slot(source.slot), self._slot(new.slot))
        return new

    def grow(self, allocation: Allocation, tokens: int) -> None:
        while len(allocation.pages) * PAGE < tokens:
            page = self.free_pages.pop()
            self._users[page] = 1
            # Kernels read whole pages and give unwritten tokens no weight, but zero times a stale NaN is still NaN.
            _clear(self._page(page))
            allocation.pages.append(page)

    def release(self, allocation: Allocation) -> None:
        self.free_slots.append(allocation.slot)
        for page in reversed(allocation.pages):
            self._users[page] -= 1
            if not self._users[page]:
                self.free_pages.append(page)

    def snapshot(self, allocation: Allocation) -> Snapshot:
        # Page by page: the device is full when this is called.
        return Snapshot(allocation.length, [part.to("cpu", copy=True) for part in self._parts(allocation)])

    def bytes_for(self, tokens: int) -> int:
        return pages_for(tokens) * self.page_bytes + self.slot_bytes

    def _page(self, page: int) -> list[Tensor]:
        return [pool[:, :, page] for store in self._stores for pool in store.pools]

    def _slot(self, slot: int) -> list[Tensor]:
        return [state[:, slot] for store in self._stores if store.linear for state in (store.conv, store.recurrent)]

    def _parts(self, allocation: Allocation) -> list[Tensor]:
        pages = allocation.pages[: pages_for(allocation.length)]
        return [part for page in pages for part in self._page(page)] + self._slot(allocation.slot)


def _clear(parts: list[Tensor]) -> None:
    for part in parts:
        part.zero_()


def _copy(sources: list[Tensor], targets: list[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)


def _sizes(stores: list[_Store], options: EngineOptions, max_context: int) -> tuple[int, int]:
    """How many pages and slots fit on every device, the scratch ones included."""
    budgets = {
        store: int(options.memory_gb * 1e9) if options.memory_gb else _free_memory(store.device) for store in stores
    }
    wanted = options.max_sequences + SPARE_SLOTS
    # Slots get a third of the budget at most: long contexts need the rest. Without recurrent layers they are free.
    affordable = [min(budget // 3 // store.slot_bytes, wanted) for store, budget in budgets.items() if store.linear]
    slots = 1 + max(min(affordable, default=4096 + wanted), 2)
    pages = min((budget - slots * store.slot_bytes) // max(store.page_bytes, 1) for store, budget in budgets.items())
    if pages < 4:
        raise UserError(f"{min(budgets.values()) / 1e9:.3g} GB beside the weights is too little to run this model")
    return min(pages, wanted * pages_for(max_context), 1 << 18), slots


def _free_memory(device: torch.device) -> int:
    if device.type == "cpu":
        return spare_memory() // 2
    gc.collect()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    # What is left over holds a step's activations, the CUDA graphs and the kernels' workspaces.
    return free - max(total // 25, 2 << 30)
