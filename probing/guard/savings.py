"""What stopping traces below a threshold would have saved and lost, and thresholds for a target precision."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from probing.errors import Refusal
from probing.intervals import wilson_interval
from probing.settings import Record

THRESHOLDS = np.arange(101) / 100
FEWEST_TRACES = 5


@dataclass(frozen=True)
class ScoredTrace:
    """A finished trace, at each moment when a guard could have stopped it."""

    scores: Sequence[float | None]
    tokens_left: Sequence[int]
    """Generated after that moment."""
    tokens: int
    success: bool


class Share(Record):
    """`hits` of `of` traces, with a 95% Wilson interval that takes traces as independent."""

    hits: int
    of: int
    low: float
    high: float

    def reaches(self, target: float) -> bool:
        return self.of >= FEWEST_TRACES and self.hits / self.of >= target

    def __str__(self) -> str:
        return f"{self.hits}/{self.of} [{self.low:.2f}, {self.high:.2f}]" if self.of else "-"


class Point(Record):
    threshold: float
    tokens_saved: float
    """Of all generated tokens."""
    successes_lost: float
    """Of all successes. Stopping traces blindly at their start loses the same share as it saves."""
    stopped_failures: Share
    """The precision of stopping."""
    kept_successes: Share
    """The precision of proceeding."""


def savings_curve(traces: Sequence[ScoredTrace]) -> tuple[Point, ...]:
    """A point for each threshold. A trace stops at its first score below the threshold."""
    success = np.array([trace.success for trace in traces], bool)
    if success.all() or not success.any():
        raise Refusal(f"A curve needs successes and failures; {success.sum()} of {len(success)} traces succeed.")
    stopped, saved = np.zeros((len(traces), len(THRESHOLDS)), bool), np.zeros(len(THRESHOLDS))
    for row, trace in zip(stopped, traces, strict=True):
        lowest = np.minimum.accumulate([np.inf if score is None else score for score in trace.scores])
        moments = np.searchsorted(-lowest, -THRESHOLDS, side="right")
        row[:] = moments < len(lowest)
        saved += np.array([*trace.tokens_left, 0])[moments]
    total = max(sum(trace.tokens for trace in traces), 1)
    return tuple(
        Point(
            threshold=threshold,
            tokens_saved=tokens / total,
            successes_lost=success[gone].sum() / success.sum(),
            stopped_failures=_share(~success[gone]),
            kept_successes=_share(success[~gone]),
        )
        for threshold, tokens, gone in zip(THRESHOLDS, saved, stopped.T, strict=True)
    )


def thresholds_for(curve: Sequence[Point], precision: float) -> tuple[float, float]:
    """The highest `skip_below` whose stopped traces fail, and the lowest `escalate_below` whose kept ones succeed,
    that often. Where none does, the first is 0 (never skip) and the second 1 (always escalate)."""
    skip = max((point.threshold for point in curve if point.stopped_failures.reaches(precision)), default=0.0)
    proceed = min((point.threshold for point in curve if point.kept_successes.reaches(precision)), default=1.0)
    # Where both hold over a range, its lower end keeps both promises and stops fewer traces.
    if proceed < skip:
        skip = max(
            (p.threshold for p in curve if p.threshold <= proceed and p.stopped_failures.reaches(precision)),
            default=0.0,
        )
    return skip, proceed


def shortfalls(curve: Sequence[Point], precision: float) -> list[str]:
    """Why the thresholds for this precision skip nothing, or let nothing proceed."""
    notes = []
    if not any(point.stopped_failures.reaches(precision) for point in curve):
        notes.append(f"no threshold stops at precision {precision}, so nothing is skipped")
    elif thresholds_for(curve, precision)[0] == 0:
        notes.append(
            f"proceeding reaches precision {precision} at a lower threshold than stopping, so nothing is skipped"
        )
    if not any(point.kept_successes.reaches(precision) for point in curve):
        notes.append(f"no threshold proceeds at precision {precision}, so the rest is escalated")
    return notes


def _share(hits_N: np.ndarray) -> Share:
    hits, count = int(hits_N.sum()), len(hits_N)
    low, high = wilson_interval(hits / max(count, 1), count)
    return Share(hits=hits, of=count, low=low, high=high)
