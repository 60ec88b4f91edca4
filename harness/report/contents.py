"""What one report holds, so that its pages can find and link one another."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from harness.report.scores import Scorer, Stored
from harness.report.section import Link, address
from harness.report.sources import ResultFolder, ResultKind
from harness.runs.plan import arm_ids
from harness.runs.store import Run
from harness.runs.stored import StoredTrace
from probing.probe import Probe


class Contents:
    def __init__(self, sources: Sequence[ResultFolder], most_traces: int) -> None:
        self.sources = sources
        self.runs = {source.name: Run(source.folder) for source in self.of_kind("run")}
        ids = [run.ids() for run in self.runs.values()]
        limits = _shares([len(own) for own in ids], most_traces)
        self.shown = {name: own[:limit] for name, own, limit in zip(self.runs, ids, limits, strict=True) if limit}
        """By run, the ids of the traces in the browser."""
        self._by_folder = {run.path: run for run in self.runs.values()}
        for origin in [Path(run.manifest.forks.run) for run in self.runs.values() if run.manifest.forks]:
            if (run := Run(origin)).exists:
                self._by_folder.setdefault(origin, run)
        self._read = lru_cache(8)(Run.trace)
        reachable = list(self._by_folder.values())
        self.scorers = {source.name: Scorer(Probe.load(source.folder), reachable) for source in self.of_kind("probe")}

    def of_kind(self, kind: ResultKind) -> list[ResultFolder]:
        return [source for source in self.sources if source.kind == kind]

    def name_of(self, folder: str | Path) -> str | None:
        return next((source.name for source in self.sources if source.folder == Path(folder)), None)

    def called(self, path: str | Path) -> str:
        """A result's name in the report, or else the end of its path."""
        return self.name_of(path) or Path(*Path(path).parts[-2:]).as_posix()

    def probe_link(self, text: str, folder: str | Path | None) -> Link:
        name = self.name_of(folder) if folder else None
        return Link(text, address("probe", name=name) if name in self.scorers else None)

    def traces_link(self, text: str, run: Run | None, trace: str | None = None, **state: object) -> Link:
        """To the browser, on this run or on one trace of it."""
        shown = self.shown.get(name := (run and self.name_of(run.path)) or "")
        if not shown or (trace and trace not in shown):
            return Link(text, None)
        return Link(text, address("traces", run=name, **state, **({"trace": trace} if trace else {})))

    def parent_of(self, run: Run, stored: StoredTrace) -> Stored | None:
        """Looked for among the report's runs, and where it was. Runs share ids, so its tokens must match too."""
        if (replayed := stored.replay) is None or run.manifest.forks is None:
            return None
        origin = Path(run.manifest.forks.run)
        for home in sorted(self._by_folder.values(), key=lambda r: (not self.name_of(r.path), r.path != origin)):
            if home.file("traces", replayed.parent_id).exists():
                parent = self._read(home, replayed.parent_id)
                if [stored.id] == arm_ids(parent.id, parent.trace.token_ids, [(replayed.arm, replayed.alpha)]):
                    return home, parent
        return None


def _shares(sizes: Sequence[int], total: int) -> list[int]:
    """Equal shares of `total`; what a small run leaves goes to the larger ones."""
    shares = [0] * len(sizes)
    for done, index in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        shares[index] = min(sizes[index], (total - sum(shares)) // (len(sizes) - done))
    return shares
