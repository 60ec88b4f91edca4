"""Decides which tokens the next forward pass computes, within the cache's memory."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from harness.engine.cache import PAGE, Allocation, Cache, pages_for
from harness.engine.prefixes import Prefix, Prefixes
from harness.engine.sequence import Sequence


@dataclass(frozen=True)
class Span:
    """The tokens of one sequence in one pass: `sequence.tokens[start:stop]`."""

    sequence: Sequence
    allocation: Allocation
    start: int
    stop: int

    @property
    def count(self) -> int:
        return self.stop - self.start


class Scheduler:
    """Oldest first. A sequence that grows may evict younger ones; one that is not in memory waits for room."""

    def __init__(self, cache: Cache, max_sequences: int, step_tokens: int, swap_bytes: int, stats: Counter[str]):
        self.cache = cache
        self.max_sequences = max_sequences
        self.step_tokens = step_tokens
        self.swap_bytes = swap_bytes
        self.stats = stats
        self.prefixes = Prefixes()
        self.capacity = (cache.page_count - 1) * PAGE
        """The longest sequence that fits, beside the last page of a prefix that it continues from."""
        self._resident: dict[Sequence, None] = {}
        self._swapped: set[Sequence] = set()

    def plan(self, waiting: Iterable[Sequence]) -> list[Span]:
        """The next pass, for sequences in order of age. It is empty only if `waiting` is."""
        spans: dict[Sequence, Span] = {}
        tokens_left, blocked = self.step_tokens, None
        for sequence in waiting:
            if len(spans) == self.max_sequences:
                break
            if sequence.allocation is None and (blocked or tokens_left <= 0):
                continue
            work = self._next_work(sequence)
            if work in spans:
                continue
            # Only age decides who is evicted, so that no two sequences are traded back and forth.
            younger_than = sequence.order if work.allocation else None
            allocation = self._reserve(work, spans, younger_than, headroom=bool(spans))
            if allocation is None:
                blocked = blocked or work
                continue
            needed = work.goal - allocation.length
            if count := 1 if needed == 1 else min(needed, max(tokens_left, 0)):
                spans[work] = Span(work, allocation, allocation.length, allocation.length + count)
                tokens_left -= count * (needed > 1)
        if blocked and not spans and (allocation := self._reserve(blocked, spans, younger_than=-1, headroom=False)):
            # The memory was held by sequences that are idle, and may be waiting for this one.
            return [
                Span(blocked, allocation, allocation.length, min(blocked.goal, allocation.length + self.step_tokens))
            ]
        return list(spans.values())

    def share(self, parent: Sequence, child: Sequence) -> None:
        """Give a fork its parent's state if that can be had; if not, it will be computed again."""
        if parent.snapshot:
            child.snapshot = parent.snapshot
            self._swapped.add(child)
        elif parent.allocation and self._make_room(1, True, {parent}, younger_than=None):
            self._admit(child, self.cache.allocate(parent.allocation))
        elif parent.allocation:
            self._swap_out(child, parent.allocation)

    def release(self, sequence: Sequence) -> None:
        if sequence.allocation:
            self.cache.release(sequence.allocation)
            del self._resident[sequence]
        self._swapped.discard(sequence)
        sequence.allocation = sequence.snapshot = sequence.prefix = None

    def release_prefixes(self) -> None:
        for sequence in [sequence for sequence in self._resident if isinstance(sequence, Prefix)]:
            self.release(sequence)

    def _next_work(self, sequence: Sequence) -> Sequence:
        """The sequence itself, or the prefix that must be computed before it can start."""
        if sequence.allocation or sequence.snapshot:
            return sequence
        if sequence.prefix is None:
            sequence.prefix = self.prefixes.find(sequence)
            if stale := self.prefixes.pop_stale():
                self.release(stale)
        prefix = sequence.prefix
        if prefix is None or (prefix.allocation and prefix.allocation.length == len(prefix.tokens)):
            return sequence
        return self._next_work(prefix)

    def _reserve(
        self, sequence: Sequence, running: Iterable[Sequence], younger_than: int | None, headroom: bool
    ) -> Allocation | None:
        """Memory for all of the sequence's request, so that a prompt is never left half computed for lack of it."""
        pages = pages_for(sequence.goal)
        if allocation := sequence.allocation:
            missing = pages - len(allocation.pages)
            if missing > 0 and not self._make_room(missing, False, {sequence, *running}, younger_than):
                return None
        else:
            shared = sequence.prefix.allocation if sequence.prefix else None
            # Without headroom the newcomer would be evicted as soon as the others grew.
            missing = pages - (shared.length // PAGE if shared else 0) + headroom * (self.cache.page_count // 20)
            if not self._make_room(missing, True, {sequence.prefix, *running}, younger_than):
                return None
            allocation = self.cache.allocate(sequence.snapshot or shared)
            self.stats["shared_tokens"] += shared.length if shared else 0
            self._admit(sequence, allocation)
        self.cache.grow(allocation, sequence.goal)
        return allocation

    def _admit(self, sequence: Sequence, allocation: Allocation) -> None:
        if sequence.prefix in self._resident:
            self._resident[sequence.prefix] = self._resident.pop(sequence.prefix)  # now the most recently used
        self.release(sequence)
        sequence.allocation = allocation
        self._resident[sequence] = None

    def _make_room(self, pages: int, slot: bool, spared: set[Sequence | None], younger_than: int | None) -> bool:
        def enough() -> bool:
            return len(self.cache.free_pages) >= pages and len(self.cache.free_slots) >= slot

        if enough():
            return True
        candidates = [sequence for sequence in self._resident if sequence not in spared]
        victims: list[Sequence] = [sequence for sequence in candidates if isinstance(sequence, Prefix)]
        if younger_than is not None:
            younger = [other for other in candidates if not isinstance(other, Prefix) and other.order > younger_than]
            victims += sorted(younger, key=lambda other: -other.order)
        for victim in victims:
            self._evict(victim)
            if enough():
                return True
        return False

    def _evict(self, sequence: Sequence) -> None:
        allocation = sequence.allocation
        self.release(sequence)
        if allocation and not isinstance(sequence, Prefix):
            self.stats["evictions"] += 1
            self._swap_out(sequence, allocation)  # nothing has overwritten the freed memory yet

    def _swap_out(self, sequence: Sequence, allocation: Allocation) -> None:
        used = sum(self.cache.bytes_for(other.snapshot.length) for other in self._swapped if other.snapshot)
        if allocation.length and used + self.cache.bytes_for(allocation.length) <= self.swap_bytes:
            sequence.snapshot = self.cache.snapshot(allocation)
            self._swapped.add(sequence)
