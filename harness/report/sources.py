"""Finding the results at or under the paths that a user names, and naming them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from agents.errors import UserError
from harness.runs.store import MANIFEST, PARTS
from harness.steering.causal.result import RESULT_FILE as CAUSAL_FILE
from harness.steering.explain.result import RESULT_FILE as EXPLAIN_FILE, TOKENS_FILE
from harness.studies.probes import ANALYSIS_FILE
from probing.guard.gate import GUARD_FILE, SAVINGS_FILE
from probing.probe import CARD_FILE, TENSOR_FILE

ResultKind = Literal["run", "probe", "causal", "explain", "guard", "ledger"]
MARKERS: dict[str, ResultKind] = {
    MANIFEST: "run",
    CARD_FILE: "probe",
    CAUSAL_FILE: "causal",
    EXPLAIN_FILE: "explain",
    GUARD_FILE: "guard",
    "ledger.jsonl": "ledger",
}
FILES = (*MARKERS, TENSOR_FILE, ANALYSIS_FILE, TOKENS_FILE, SAVINGS_FILE)
"""Each stands for its folder."""
KINDS = "run, probe, causal result, explained direction, guard or ledger"
DEEPEST = 3


@dataclass(frozen=True)
class ResultFolder:
    kind: ResultKind
    folder: Path
    name: str
    """Its path from the folder that was named, with as many parents as tell it from the others."""


def find_sources(paths: Sequence[str | Path]) -> list[ResultFolder]:
    """Each result once: by kind in the order of `MARKERS`, and then as they were named."""
    found: dict[tuple[Path, ResultKind], None] = {}
    tops: dict[Path, Path] = {}
    for given in map(Path, paths):
        if not given.exists():
            raise UserError(f"{given} does not exist")
        top = (given.parent if given.name in FILES else given).resolve()
        if not (inside := list(_walk(top, DEEPEST))):
            raise UserError(f"{given} holds no {KINDS}: none of {', '.join(MARKERS)}")
        found |= dict.fromkeys(inside)
        tops = {folder: top for folder, _ in inside} | tops
    if not found:
        raise UserError(f"name at least one {KINDS}")
    names = _names(tops)
    sources = (ResultFolder(kind, folder, names[folder]) for folder, kind in found)
    return sorted(sources, key=lambda source: list(MARKERS.values()).index(source.kind))


def _names(tops: Mapping[Path, Path]) -> dict[Path, str]:
    """`tops` has the path that each folder was found under. The names under one such path grow together."""
    bases = {top: top.parent for top in tops.values()}
    while True:
        names = {folder: folder.relative_to(bases[top]).as_posix() for folder, top in tops.items()}
        uses = Counter(names.values())
        if not (clashing := {tops[folder] for folder, name in names.items() if uses[name] > 1}):
            return names
        bases |= {top: bases[top].parent for top in clashing}


def _walk(folder: Path, depth: int) -> Iterator[tuple[Path, ResultKind]]:
    kinds = [kind for marker, kind in MARKERS.items() if (folder / marker).is_file()]
    yield from ((folder, kind) for kind in kinds)
    if depth and folder.is_dir():
        for child in sorted(folder.iterdir()):
            if child.is_dir() and not child.name.startswith(".") and not ("run" in kinds and child.name in PARTS):
                yield from _walk(child, depth - 1)
