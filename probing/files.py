"""Writing a file whole or not at all, and one command at a time."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

PARTIAL = ".partial"


@contextmanager
def atomic_file(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """After a crash or a full disk, `path` holds all that was written or what it held before.

    With `durable`, also after a loss of power.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}{PARTIAL}")
    try:
        with partial.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def exclusive(path: Path, busy: Exception) -> Iterator[None]:
    """Hold the lock file `path`, or raise `busy` at once. The system frees the lock of a process that is killed."""
    from filelock import FileLock, Timeout

    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file, ExitStack() as held:
        try:
            held.enter_context(FileLock(path).acquire(blocking=False))
        except Timeout:
            raise busy from None
        # Its last holder may have removed the file meanwhile, and a lock on that one keeps nobody out.
        if not (path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat())):
            raise busy
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()
