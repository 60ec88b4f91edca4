"""The chance of success at each fork of a resampled run. It is worked out on reading, so it follows any regrading."""

from collections import defaultdict
from dataclasses import dataclass, field

from harness.runs.manifest import SWEBENCH_SETTINGS
from harness.runs.store import Run

CHANCE = "chance"


@dataclass
class Continuations:
    """Of one trace from one turn."""

    ids: list[str] = field(default_factory=list)
    outcomes: list[bool] = field(default_factory=list)
    """Of those that have the label."""
    mismatched: int = 0
    """Those whose environment answered otherwise while it was brought back."""

    @property
    def chance(self) -> float | None:
        return sum(self.outcomes) / len(self.outcomes) if self.outcomes else None


def success_label(run: Run) -> str | None:
    """The one that was named, or the task's main one, or else the grader's first that is true or false."""
    manifest = run.manifest
    if named := (manifest.resample and manifest.resample.label) or manifest.main_label:
        return named
    if manifest.task_settings.keys() >= SWEBENCH_SETTINGS:
        return "resolved"  # A run of 0.1.0 names no main label.
    return next((name for id in run.ids() for name, value in run.labels(id).task.items() if type(value) is bool), None)


def continuations(run: Run) -> dict[tuple[str, int], Continuations]:
    """By parent and turn. Empty for a run of another kind."""
    if not run.manifest.resample:
        return {}
    found: dict[tuple[str, int], Continuations] = defaultdict(Continuations)
    label = success_label(run)
    for stored in run.traces():
        if replayed := stored.replay:
            own = found[replayed.parent_id, replayed.fork.turn]
            own.ids.append(stored.id)
            own.mismatched += bool(replayed.mismatches)
            if isinstance(outcome := run.labels(stored.id).merged.get(label or ""), bool):
                own.outcomes.append(outcome)
    return dict(found)
