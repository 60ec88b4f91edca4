"""The rule for every `--out`: a command replaces only what that command wrote, whole or not at all."""

import glob
import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from probing.errors import Refusal
from probing.files import PARTIAL, exclusive

Recognise = Callable[[Path], bool]
"""Whether a file is one that the command wrote. It may raise on a file of another format."""


@dataclass(frozen=True)
class Destination:
    """The files of one result, in a folder that may hold others too."""

    folder: Path
    what: str
    files: Mapping[str, Recognise]
    """By glob pattern. The first is put in place last, so it should be the one that readers look for."""
    error: type[Exception] = Refusal

    @classmethod
    def of_file(cls, file: Path, what: str, recognise: Recognise, error: type[Exception] = Refusal) -> Self:
        file = file.resolve()  # a link stays a link
        return cls(file.parent, what, {glob.escape(file.name): recognise}, error)

    def plus(self, files: Mapping[str, Recognise]) -> Self:
        return replace(self, files={**self.files, **files})

    def earlier(self) -> list[Path]:
        """The files of an earlier result. Raises if anything else is in their place."""
        if self.folder.exists() and not self.folder.is_dir():
            raise self.error(f"{self.folder} is a file, and a folder is needed for {self.what}")
        found = self._matching(self.folder)
        for file, recognise in found.items():
            if not _is_replaceable(file, recognise):
                raise self.error(f"{file} exists, and rollprobe did not write it as {self.what}; choose another --out")
        return list(found)

    @contextmanager
    def replacing(self) -> Iterator[Path]:
        """Yield a hidden folder to write the files in. They replace the earlier ones if the block ends well."""
        self.earlier()
        name = "".join(filter(str.isalnum, next(iter(self.files))))[:64]
        work, busy = self.folder / f".{name}{PARTIAL}", f"another command is writing {self.what} in {self.folder}"
        with exclusive(self.folder / f".{name}.lock", self.error(busy)):
            shutil.rmtree(work, ignore_errors=True)  # left by a command that was killed
            try:
                (work / "new").mkdir(parents=True)
                yield work / "new"
                self._swap(work / "new", work / "old")
            finally:
                shutil.rmtree(work, ignore_errors=True)

    def _swap(self, new: Path, old: Path) -> None:
        """Every earlier file leaves before a new one comes, so not even a kill leaves parts of two results."""
        moves = [(file, old / file.relative_to(self.folder)) for file in self.earlier()]
        moves += [(file, self.folder / file.relative_to(new)) for file in reversed(self._matching(new))]
        done = []
        try:
            for source, target in moves:
                target.parent.mkdir(parents=True, exist_ok=True)
                done.append((source.replace(target), source))
        except BaseException:
            for moved, source in reversed(done):
                moved.replace(source)
            raise

    def _matching(self, folder: Path) -> dict[Path, Recognise]:
        return {file: recognise for pattern, recognise in self.files.items() for file in sorted(folder.glob(pattern))}


def json_with(*keys: str) -> Recognise:
    """Knows one of our JSON files by its keys."""
    return lambda file: isinstance(found := json.loads(file.read_bytes()), dict) and found.keys() >= {*keys}


def _is_replaceable(file: Path, recognise: Recognise) -> bool:
    with suppress(Exception):  # a stranger's file can make a reader fail in any way
        return file.is_file() and (not file.stat().st_size or recognise(file))
    return False
