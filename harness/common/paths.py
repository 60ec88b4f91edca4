"""Paths as callers give them: text or `Path`, one or several."""

from collections.abc import Sequence
from pathlib import Path

OneOrMorePaths = str | Path | Sequence[str | Path]


def as_list(paths: OneOrMorePaths) -> list[str | Path]:
    """Each as it was given, since `Path` would spoil an address such as hf://owner/name."""
    return [paths] if isinstance(paths, str | Path) else list(paths)


def as_paths(paths: OneOrMorePaths) -> list[Path]:
    return list(map(Path, as_list(paths)))
