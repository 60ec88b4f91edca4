"""A hash of what a file or a folder holds, by which it is known again after a move."""

import hashlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

MOST_BYTES, MOST_FILES = 256 << 20, 10_000
"""Beyond the first, files count by name and size; beyond the second, not at all. A corpus must not delay a run."""


def contents_hash(path: Path) -> str:
    hashed, left = hashlib.sha256(), MOST_BYTES
    for file in islice(_files(path), MOST_FILES):
        hashed.update(f"{file.relative_to(path).as_posix()!a} {(size := file.stat().st_size)}".encode())
        with file.open("rb") as opened:
            while left > 0 and (block := opened.read(min(size, 1 << 20))):
                hashed.update(block)
                left -= len(block)
    return hashed.hexdigest()[:16]


def _files(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif path.is_dir() and not path.is_symlink():
        for child in sorted(path.iterdir()):
            if not child.name.startswith(".") and child.name != "__pycache__":
                yield from _files(child)
