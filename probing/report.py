"""The results of an analysis, as records that serialise to the JSON of `rollprobe probe`."""

from collections import defaultdict
from collections.abc import Sequence
from textwrap import fill
from typing import Literal

from pydantic import Field

from probing.settings import KindName, ProbeSettings, Record

Verdict = Literal["signal", "no_signal", "confounded"]
Moment = Literal["first_prompt", "before_call", "under_way", "last_turn", "after_outcome"]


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


class Rival(Estimate):
    """A baseline that needs no activations, on the nested estimate's folds."""

    difference: float
    """The probe's nested AUROC less this one, on the same samples."""
    interval: tuple[float, float]
    """Of the difference."""
    samples: int

    def __str__(self) -> str:
        return f"{self.auroc:.2f}; difference {self.difference:+.2f} [{self.interval[0]:+.2f}, {self.interval[1]:+.2f}]"


class Recall(Record):
    """The share of positives found at a rate of false positives, with its 95% interval."""

    false_positives: float
    recall: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.recall:.2f} [{self.low:.2f}, {self.high:.2f}] at {self.false_positives:.0%}"


class Related(Record):
    """Counts of the instances that share a fold with another, by why."""

    equal_prompts: int = 0
    in_small_groups: int = 0
    near_copies: int = 0
    apart: int = 0
    """Related, yet not kept together: they are in different groups, or a cluster would have grown too large."""
    clusters: int = 0

    def __str__(self) -> str:
        names = {
            "equal_prompts": "with equal prompts",
            "in_small_groups": "in small groups",
            "near_copies": "near-copies",
        }
        if not (found := [f"{count} {names[name]}" for name, count in self if name in names and count]):
            return ""
        return f"Instances that share a fold: {', '.join(found)}. That leaves {self.clusters} independent sets."


class Baselines(Record):
    """Held-out AUROC without activations."""

    token_position: float
    turn_count: float
    group: float
    controls: dict[str, float] = Field(default_factory=dict)
    together: float
    informative: bool
    """Whether they predict the label better than they do permuted labels."""

    @property
    def scores(self) -> dict[str, float]:
        own = {"token position": self.token_position, "turn count": self.turn_count, "group": self.group}
        return own | self.controls | {"together": self.together}

    @property
    def strongest(self) -> tuple[str, float]:
        return max(self.scores.items(), key=lambda item: item[1])

    def __str__(self) -> str:
        return ", ".join(f"{name} {value:.3f}" for name, value in self.scores.items())


class Variant(Record):
    """One of the probes that a sweep fits at every site."""

    kind: KindName = "top_k"
    k: int
    """The dimensions that it reads."""
    penalty: float | None = None

    @property
    def name(self) -> str:
        return f"K={self.k}" if self.kind == "top_k" else f"{self.kind} {self.penalty:g}"


class Choice(Variant):
    layer: int
    position: str


class Cell(Variant):
    """One variant at one site. Both p-values are corrected for the whole sweep."""

    auroc: float
    random_k: int | None = None
    random_auroc: float
    random_sd: float
    gap: float
    clears_gap_bar: bool
    p_value: float
    added_auroc: float | None = None
    added_p_value: float
    """Against the hypothesis that the probe knows nothing of the label beyond the baselines."""
    verdict: Verdict

    @property
    def sparse_k(self) -> int:
        """The size of the random probes, and of the top-K set, that go with it. For ridge, the sweep's largest K."""
        return self.random_k or self.k


class OtherMethods(Record):
    l1: float
    pca: dict[int, float]


class SiteCell(Cell):
    layer: int
    position: str
    counts: Counts
    baselines: Baselines
    same_as: tuple[str, ...] = ()
    """Other positions whose tokens are all among this one's, and so were not probed again."""

    @property
    def positions(self) -> str:
        return " = ".join([self.position, *self.same_as])


class SiteResult(SiteCell):
    """A site's best cell, and all its cells."""

    unlabelled: int
    ended: int = 0
    """Traces left out of a test of foresight, because they end before or with what it reads."""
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
    read: Moment | None = None
    interval: Estimate | None
    nested: Estimate | None
    """The figure to quote: `auroc` is the best of many and so too high."""
    choices: tuple[Choice, ...] = ()
    """What each outer fold of `nested` chose."""
    recall: tuple[Recall, ...] = ()
    within_group: Estimate | None
    across_groups: Estimate | None
    stability: Stability
    by_turn: tuple[TurnResult, ...]


class Report(Record):
    verdict: Verdict
    reason: str
    best: Best
    black_box: dict[str, Rival | None] = Field({"text": None, "logprob": None})
    sites: tuple[SiteResult, ...]
    skipped: tuple[SkippedSite, ...]
    related: Related = Related()
    unlabelled_traces: int
    permutations: int
    settings: ProbeSettings

    def __str__(self) -> str:
        best, settings = self.best, self.settings
        lines = [
            wrapped(f"Verdict: {self.verdict}. {self.reason}"),
            "",
            f"Best: layer {best.layer} {best.positions}, {best.name}; {best.counts}",
            *_listed(self._facts()),
            "",
            f"Label {settings.label}, pooling {settings.pooling}, folds by {settings.split}, "
            f"{self.permutations} permutations.",
            *[f"Traces left out for a missing label: {self.unlabelled_traces}."] * bool(self.unlabelled_traces),
            *filter(None, [str(self.related)]),
            *self._left_out(),
        ]
        return "\n".join(lines)

    @property
    def verbose(self) -> str:
        """With every probe of the sweep."""
        best = self.best
        lines = [
            str(self),
            "",
            "AUROC of top-K probes (gap to random-K; * at least 0.10), and of ridge probes on all dimensions",
            *self._table(),
            "",
            *_listed(self._other_methods()),
        ]
        if best.by_turn:
            turns = [
                [str(turn.turn), _classes(turn.counts), str(turn.probe), f"{turn.baselines.strongest[1]:.3f}"]
                for turn in best.by_turn
            ]
            heading = "By turn, on traces that go on (with the best probe, so too high as well)"
            lines += ["", heading, *aligned([["turn", "+/-", "AUROC", "baseline"], *turns])]
        return "\n".join(lines)

    def _table(self) -> list[str]:
        rows = [["position", "layer", "+/-", *(f"{cell.name} " for cell in self.sites[0].cells), "baseline", "p"]]
        for site in sorted(self.sites, key=lambda site: (site.position, site.layer)):
            cells = map(_cell, site.cells)
            controls = [f"{site.baselines.strongest[1]:.2f}", f"{site.p_value:.3f}"]
            rows.append([site.positions, str(site.layer), _classes(site.counts), *cells, *controls])
        return aligned(rows, left=1)

    def _left_out(self) -> list[str]:
        ended = {site.position: site.ended for site in self.sites if site.ended}
        layers = defaultdict(list)
        for site in self.skipped:
            layers[site.position, site.reason].append(str(site.layer))
        return [
            *(f"Left out at {position}: {count} traces that have ended by then." for position, count in ended.items()),
            *(f"Skipped {position} at layer {', '.join(own)}: {why}." for (position, why), own in layers.items()),
        ]

    def _facts(self) -> dict[str, object]:
        best = self.best
        return {
            "AUROC, nested (quote this)": best.nested,
            "AUROC, best of the sweep": best.interval,
            "recall, by false positives": ", ".join(map(str, best.recall)) or None,
            "random-K": f"{best.random_auroc:.3f} (sd {best.random_sd:.3f}) at K={best.sparse_k}, gap {best.gap:+.3f}",
            "baselines": best.baselines,
            **{f"black box: {name}": rival or "not in the data" for name, rival in self.black_box.items()},
            "within groups": best.within_group,
            "one group left out": best.across_groups,
        }

    def _other_methods(self) -> dict[str, object]:
        best, stable = self.best, self.best.stability
        facts: dict[str, object] = {
            "dimensions": f"{len(stable.in_every_fold)} of the top {best.sparse_k} in every fold, "
            f"Jaccard {stable.jaccard:.2f}",
        }
        for site in self.sites:
            if other := site.other_methods:
                pca = ", ".join(f"PCA-{k} {value:.2f}" for k, value in other.pca.items())
                facts[f"layer {site.layer} {site.position}"] = f"L1 {other.l1:.2f}, {pca}"
        return facts


def _listed(facts: dict[str, object]) -> list[str]:
    return aligned([[f"  {name}", str(value)] for name, value in facts.items() if value is not None], left=2)


def wrapped(paragraph: str, width: int = 120) -> str:
    return fill(paragraph, width, break_long_words=False, break_on_hyphens=False)


def _cell(cell: Cell) -> str:
    gap = f" ({cell.gap:+.2f}){'*' if cell.clears_gap_bar else ' '}" if cell.kind == "top_k" else " "
    return f"{cell.auroc:.2f}{gap}"


def _classes(counts: Counts) -> str:
    return f"{counts.positives}/{counts.negatives}"


def aligned(rows: Sequence[Sequence[str]], left: int = 0) -> list[str]:
    """Lines of a table whose first `left` columns are text. Not cut to fit a terminal: that loses digits."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(text.ljust(widths[i]) if i < left else text.rjust(widths[i]) for i, text in enumerate(row)).rstrip()
        for row in rows
    ]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
