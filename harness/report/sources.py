"""Finding the results at or under the paths that a user names."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from agents.errors import UserError
from harness.runs.store import MANIFEST, PARTS
from harness.steering.causal.result import RESULT_FILE
from harness.studies.probes import ANALYSIS_FILE
from probing.probe import CARD_FILE, TENSOR_FILE

ResultKind = Literal["run", "probe", "causal", "ledger"]
MARKERS: dict[str, ResultKind] = {MANIFEST: "run", CARD_FILE: "probe", RESULT_FILE: "causal", "ledger.jsonl": "ledger"}
DEEPEST = 3


@dataclass(frozen=True)
class ResultFolder:
    kind: ResultKind
    folder: Path
    name: str
    """From the folder that was named downwards, and different for each folder."""


def find_sources(paths: Sequence[str | Path]) -> list[ResultFolder]:
    """Each result once: runs, then probes, causal results and ledgers."""
    found: dict[tuple[Path, ResultKind], ResultFolder] = {}
    for given in map(Path, paths):
        if not given.exists():
            raise UserError(f"{given} does not exist")
        top = (given.parent if given.name in (*MARKERS, TENSOR_FILE, ANALYSIS_FILE) else given).resolve()
        if not (inside := list(_walk(top, DEEPEST))):
            raise UserError(f"{given} holds no run, probe, causal result or ledger: none of {', '.join(MARKERS)}")
        for folder, kind in inside:
            name = folder.relative_to(top.parent).as_posix()
            if any(other.name == name and other.folder != folder for other in found.values()):
                name = f"{name} ({len(found) + 1})"
            found.setdefault((folder, kind), ResultFolder(kind, folder, name))
    if not found:
        raise UserError("name at least one run, probe, causal result or ledger")
    return sorted(found.values(), key=lambda source: list(MARKERS.values()).index(source.kind))


def _walk(folder: Path, depth: int) -> Iterator[tuple[Path, ResultKind]]:
    kinds = [kind for marker, kind in MARKERS.items() if (folder / marker).is_file()]
    yield from ((folder, kind) for kind in kinds)
    if depth and folder.is_dir():
        for child in sorted(folder.iterdir()):
            if child.is_dir() and not child.name.startswith(".") and not ("run" in kinds and child.name in PARTS):
                yield from _walk(child, depth - 1)
