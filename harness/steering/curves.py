"""What a resampled run says: each trace's chance of success by turn, and where a failed one was lost."""

from collections import defaultdict
from pathlib import Path
from typing import Self

from scipy.stats import hypergeom

from agents.errors import UserError
from agents.trace import Record
from harness.runs.chances import Continuations, continuations, success_label
from harness.runs.store import Run
from harness.runs.summary import error_lines, errors_of
from probing.intervals import wilson_interval

CURVES_SHOWN = 10
LEVEL = 0.05


class Chance(Record):
    turn: int
    successes: int
    graded: int
    """Continuations that have the label."""
    chance: float | None
    interval: tuple[float, float]

    @classmethod
    def of(cls, turn: int, played: Continuations) -> Self:
        interval = wilson_interval(played.chance or 0, len(played.outcomes))
        graded = len(played.outcomes)
        return cls(turn=turn, successes=sum(played.outcomes), graded=graded, chance=played.chance, interval=interval)

    def __str__(self) -> str:
        chance = "   -" if self.chance is None else f"{self.chance:.2f}"
        low, high = self.interval
        return f"turn {self.turn:<3} {chance} [{low:.2f}, {high:.2f}]  {self.successes} of {self.graded}"


class Fall(Record):
    """The largest fall of a failed trace's chance. It happened in the turns `first` to `last`."""

    first: int
    last: int
    before: float
    after: float
    p_value: float
    """Of Fisher's one-sided test, times the number of places where it could have fallen."""

    @property
    def is_clear(self) -> bool:
        return self.p_value < LEVEL

    def __str__(self) -> str:
        where = f"turn {self.first}" if self.first == self.last else f"turns {self.first} to {self.last}"
        fall = f"{self.before:.2f} to {self.after:.2f}"
        if self.is_clear:
            return f"Lost in {where}: the chance fell from {fall}."
        return f"The largest fall is in {where}, from {fall}. It may be noise: raise --attempts."


class Curve(Record):
    trace_id: str
    outcome: bool | None
    """The trace's own, if its run is still where it was."""
    chances: tuple[Chance, ...]
    lost: Fall | None

    def __str__(self) -> str:
        outcome = {True: " succeeded", False: " failed", None: ""}[self.outcome]
        lines = [f"{self.trace_id}{outcome}", *(f"  {chance}" for chance in self.chances)]
        if self.outcome is False and len(self.chances) > 1:
            lines.append(f"  {self.lost or 'No continuation succeeded, so there is no turn that lost it.'}")
        return "\n".join(lines)


class ResampleSummary(Record):
    run: str
    label: str | None
    planned: int
    continuations: int
    unlabelled: int
    """Continuations without the label. They are in no chance."""
    mismatched: int
    """Continuations whose environment gave another result for a recorded call, and so may start from another state."""
    skipped: int
    """Traces that lack the turn."""
    curves: tuple[Curve, ...]
    errors: dict[str, str]

    def __str__(self) -> str:
        lines = [f"{self.run}: {self.continuations} of {self.planned} continuations of {len(self.curves)} traces"]
        lines.append(f"The chance of {self.label or 'success'} from the start of a turn, with its 95% interval:")
        shown = sorted(self.curves, key=lambda curve: not (curve.lost and curve.lost.is_clear))[:CURVES_SHOWN]
        lines += map(str, shown)
        notes = {
            "more traces are in --json": len(self.curves) - len(shown),
            "traces have no such turn, and are left out": self.skipped,
            f"continuations have no {self.label or 'true-or-false label'}, and count neither way": self.unlabelled,
            "continuations got another result for a recorded call, so their start may differ": self.mismatched,
        }
        return "\n".join([*lines, *(f"{n} {text}." for text, n in notes.items() if n), *error_lines(self.errors)])


def summarize_resample(path: str | Path, parents: str | Path | None = None) -> ResampleSummary:
    """The chance of success of each resampled trace at each of its turns. `parents` is their run, if it has moved."""
    run = Run(path)
    if (settings := run.manifest.resample) is None:
        raise UserError(f"{path} is not a resampled run")
    label, source, played = success_label(run), Run(parents or settings.run), continuations(run)
    by_parent = defaultdict(list)
    for (parent_id, turn), own in played.items():
        by_parent[parent_id].append(Chance.of(turn, own))
    curves = []
    for id, chances in by_parent.items():
        outcome = source.labels(id).merged.get(label or "")
        lost = largest_fall(chances, len(source.trace(id).trace.turns)) if outcome is False else None
        known = outcome if isinstance(outcome, bool) else None
        curves.append(Curve(trace_id=id, outcome=known, chances=tuple(chances), lost=lost))
    count = sum(len(own.ids) for own in played.values())
    return ResampleSummary(
        run=str(path),
        label=label,
        planned=len(run.manifest.plan),
        continuations=count,
        unlabelled=count - sum(len(own.outcomes) for own in played.values()),
        mismatched=sum(own.mismatched for own in played.values()),
        skipped=settings.skipped,
        curves=tuple(curves),
        errors=errors_of(run),
    )


def largest_fall(chances: list[Chance], turns: int) -> Fall | None:
    """Of a trace that failed after so many turns, when its chance was 0. None if it never had one."""
    if not any(each.successes for each in chances):
        return None
    points = [(each.turn, each.successes, each.graded) for each in chances if each.graded]
    falls = []
    for (turn, won, played), (later, then_won, then_played) in zip(
        points, [*points[1:], (turns, 0, points[-1][2])], strict=True
    ):
        tail = hypergeom.sf(won - 1, played + then_played, won + then_won, played)
        before, after, p_value = won / played, then_won / then_played, min(float(tail) * len(points), 1)
        falls.append(Fall(first=turn, last=later - 1, before=before, after=after, p_value=p_value))
    return max(falls, key=lambda fall: fall.before - fall.after)
