"""What makes a run's traces other than a model's own replies to real questions."""

from harness.runs.manifest import Kind
from harness.runs.store import Run
from probing.probe import Caveat


def caveats_of(run: Run) -> tuple[Caveat, ...]:
    """`unknown` if there is no run at its path."""
    if not run.exists:
        return ("unknown",)
    manifest = run.manifest
    is_served = manifest.origin is Kind.SERVED
    holds: dict[Caveat, bool] = {
        "synthetic": manifest.task_settings.get("data") == "synthetic",
        "forced": manifest.forced,
        "retokenised": any(map(manifest.is_retokenised, run.traces())) if is_served else manifest.retokenised,
        "steered": manifest.is_steered,
    }
    return tuple(caveat for caveat in holds if holds[caveat])
