"""Keeping a trace within its share of the page."""

from typing import Any

from harness.common.records import leaves

SHORTEST_CUT = 160


def clipped(value: Any, budget: int) -> Any:
    """A JSON value whose longest strings have lost their middles, just enough that all fit in `budget` characters."""
    lengths = sorted(map(len, leaves(value, str)))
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
