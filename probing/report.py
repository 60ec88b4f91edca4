"""The results of an analysis, as records that serialise to the JSON of `rollprobe probe`."""

from collections.abc import Sequence
from typing import Literal

from probing.settings import ProbeSettings, Record

Verdict = Literal["signal", "no_signal", "confounded"]


class Counts(Record):
    positives: int
    negatives: int
    instances: int

    def __str__(self) -> str:
        total = self.positives + self.negatives
        classes = f"{self.positives} positives and {self.negatives} negatives"
        return f"{classes} in {total} samples of {self.instances} instances"


class Estimate(Record):
    """AUROC with its 95% interval."""

    auroc: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.auroc:.3f} [{self.low:.2f}, {self.high:.2f}]"


class Baselines(Record):
    """Held-out AUROC without activations."""

    token_position: float
    turn_count: float
    group: float
    together: float
    informative: bool
    """Whether any is more than a standard error above chance."""

    @property
    def scores(self) -> dict[str, float]:
        return {name.replace("_", " "): value for name, value in self if name != "informative"}

    @property
    def strongest(self) -> tuple[str, float]:
        return max(self.scores.items(), key=lambda item: item[1])

    def __str__(self) -> str:
        return ", ".join(f"{name} {value:.3f}" for name, value in self.scores.items())


class Cell(Record):
    """The top-K probe for one site and K. Both p-values are corrected for the whole sweep."""

    k: int
    auroc: float
    random_auroc: float
    random_sd: float
    gap: float
    clears_gap_bar: bool
    p_value: float
    added_p_value: float
    """Against the hypothesis that the probe knows nothing of the label beyond the baselines."""
    verdict: Verdict


class OtherMethods(Record):
    l1: float
    pca: dict[int, float]


class SiteCell(Cell):
    layer: int
    position: str
    counts: Counts
    baselines: Baselines


class SiteResult(SiteCell):
    """A site's best cell, and all its cells."""

    unlabelled: int
    cells: tuple[Cell, ...]
    other_methods: OtherMethods | None


class SkippedSite(Record):
    layer: int
    position: str
    reason: str


class Stability(Record):
    jaccard: float
    """Mean overlap of the dimensions that two folds chose."""
    in_every_fold: tuple[int, ...]


class TurnResult(Record):
    turn: int
    counts: Counts
    probe: Estimate
    baselines: Baselines


class Best(SiteCell):
    interval: Estimate | None
    nested: Estimate | None
    """The figure to quote: `auroc` is the best of many and so too high."""
    within_group: Estimate | None
    across_groups: Estimate | None
    stability: Stability
    by_turn: tuple[TurnResult, ...]


class Report(Record):
    verdict: Verdict
    reason: str
    best: Best
    sites: tuple[SiteResult, ...]
    skipped: tuple[SkippedSite, ...]
    unlabelled_traces: int
    permutations: int
    settings: ProbeSettings

    def __str__(self) -> str:
        best, settings = self.best, self.settings
        lines = [
            f"Label {settings.label}, pooling {settings.pooling}, folds by {settings.split}, "
            f"{self.permutations} permutations. Traces left out for a missing label: {self.unlabelled_traces}.",
            "",
            "Top-K AUROC (gap to random-K; * at least 0.10)",
            *self._table(),
            *(f"Skipped layer {site.layer} {site.position}: {site.reason}." for site in self.skipped),
            "",
            f"Best: layer {best.layer} {best.position}, K={best.k}; {best.counts}",
            *aligned(self._facts(), left=2),
        ]
        if best.by_turn:
            turns = [
                [str(turn.turn), _classes(turn.counts), str(turn.probe), f"{turn.baselines.strongest[1]:.3f}"]
                for turn in best.by_turn
            ]
            heading = "By turn, on traces still running (at the best site and K, so too high as well)"
            lines += ["", heading, *aligned([["turn", "+/-", "AUROC", "baseline"], *turns])]
        return "\n".join([*lines, "", f"Verdict: {self.verdict}. {self.reason}"])

    def _table(self) -> list[str]:
        rows = [["position", "layer", "+/-", *(f"K={cell.k} " for cell in self.sites[0].cells), "baseline", "p"]]
        for site in sorted(self.sites, key=lambda site: (site.position, site.layer)):
            cells = [f"{c.auroc:.2f} ({c.gap:+.2f}){'*' if c.clears_gap_bar else ' '}" for c in site.cells]
            controls = [f"{site.baselines.strongest[1]:.2f}", f"{site.p_value:.3f}"]
            rows.append([site.position, str(site.layer), _classes(site.counts), *cells, *controls])
        return aligned(rows, left=1)

    def _facts(self) -> list[list[str]]:
        best, stable = self.best, self.best.stability
        facts = {
            "AUROC, best of the sweep": best.interval,
            "AUROC, nested (quote this)": best.nested,
            "random-K": f"{best.random_auroc:.3f} (sd {best.random_sd:.3f}), gap {best.gap:+.3f}",
            "baselines": best.baselines,
            "within groups": best.within_group,
            "one group left out": best.across_groups,
            "dimensions": f"{len(stable.in_every_fold)} of {best.k} in every fold, Jaccard {stable.jaccard:.2f}",
        }
        for site in self.sites:
            if other := site.other_methods:
                pca = ", ".join(f"PCA-{k} {value:.2f}" for k, value in other.pca.items())
                facts[f"layer {site.layer} {site.position}"] = f"L1 {other.l1:.2f}, {pca}"
        return [[f"  {name}", str(value)] for name, value in facts.items() if value is not None]


def _classes(counts: Counts) -> str:
    return f"{counts.positives}/{counts.negatives}"


def aligned(rows: Sequence[Sequence[str]], left: int = 0) -> list[str]:
    """Lines of a table whose first `left` columns are text. Not cut to fit a terminal: that loses digits."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(text.ljust(widths[i]) if i < left else text.rjust(widths[i]) for i, text in enumerate(row)).rstrip()
        for row in rows
    ]
