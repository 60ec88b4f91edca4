"""The warnings about a result's data, in words."""

from harness.runs.caveats import caveats_of
from harness.runs.store import Run
from probing.probe import Caveat, Probe

WARNINGS: dict[Caveat, str] = {
    "synthetic": "The questions are synthetic. These are not benchmark results.",
    "forced": "The replies were forced by a script, so the outcomes are not the model's.",
    "retokenised": "Replies came as text and were tokenised again. Another model may have written them.",
    "steered": "The traces were steered.",
    "unknown": "The run behind this is not at hand, so its data may be synthetic, forced or tokenised again.",
}


def run_warnings(run: Run) -> list[str]:
    return [WARNINGS[caveat] for caveat in caveats_of(run)]


def probe_warnings(probe: Probe) -> list[str]:
    """Of its training data. A probe of version 0.1.0 recorded none, so its runs are asked."""
    if (caveats := (origin := probe.card.origin).caveats) is None:
        found = [caveat for path in origin.datasets for caveat in caveats_of(Run(path))]
        caveats = tuple(dict.fromkeys(found)) if origin.datasets else ("unknown",)
    return [WARNINGS[caveat] for caveat in caveats]
