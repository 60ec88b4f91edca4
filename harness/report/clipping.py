"""Keeping a trace within its share of the page."""

from collections.abc import Mapping
from typing import Any

from harness.common.records import leaves

SHORTEST_CUT = 160


def clipped(parts: Mapping[str, Any], budget: int, last: str) -> dict[str, Any]:
    """JSON values whose longest strings have lost their middles, just enough that all fit in `budget` characters.

    The part named `last` is cut only once the others are as short as they get.
    """
    others = {name: value for name, value in parts.items() if name != last}
    lengths, own = _lengths(others), _lengths(parts[last])
    least = sum(min(length, SHORTEST_CUT) for length in lengths)
    room = min(sum(own), max(budget - least, budget // 2))
    return _fitted(others, lengths, budget - room) | {last: _fitted(parts[last], own, room)}


def _lengths(value: Any) -> list[int]:
    return sorted(map(len, leaves(value, str)))


def _fitted(value: Any, lengths: list[int], budget: int) -> Any:
    for number, length in enumerate(lengths):
        if length > (share := budget // (len(lengths) - number)):
            return _cut(value, max(share, SHORTEST_CUT))
        budget -= length
    return value


def _cut(value: Any, longest: int) -> Any:
    if isinstance(value, dict):
        return {key: _cut(item, longest) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_cut(item, longest) for item in value]
    if isinstance(value, str) and len(value) > longest:
        kept = longest // 2 - 20
        return f"{value[:kept]}\n[… {len(value) - 2 * kept:,} characters left out …]\n{value[-kept:]}"
    return value
