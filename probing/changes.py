"""What changed between two sets of settings or two environments. `--help` imports this, so it stays light."""

from collections.abc import Mapping
from typing import Any


def differences(was: Mapping[str, Any], now: Mapping[str, Any], prefix: str = "") -> list[str]:
    """One phrase for each key whose value differs."""
    found = []
    for key in {**was, **now}:
        old, new = was.get(key), now.get(key)
        if isinstance(old, Mapping) and isinstance(new, Mapping):
            found += differences(old, new, f"{prefix}{key}.")
        elif old != new:
            found.append(f"{prefix}{key} was {old!r:.200}, now {new!r:.200}")
    return found
