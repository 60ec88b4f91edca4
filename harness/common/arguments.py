"""What public functions take: paths, as text or `Path`, one or several; and a callback for progress."""

from collections.abc import Callable, Sequence
from pathlib import Path

OneOrMorePaths = str | Path | Sequence[str | Path]
Progress = Callable[[int, int], None]
"""Called with how many items are done and how many there are."""


def as_list(paths: OneOrMorePaths) -> list[str | Path]:
    """Each as it was given, since `Path` would spoil an address such as hf://owner/name."""
    return [paths] if isinstance(paths, str | Path) else list(paths)


def as_paths(paths: OneOrMorePaths) -> list[Path]:
    return list(map(Path, as_list(paths)))


def silent(done: int, total: int) -> None:
    """The progress of a caller who wants none."""
