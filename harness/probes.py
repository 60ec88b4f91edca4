"""Saving the best probe of an analysis with all that later commands read beside it."""

from collections.abc import Sequence
from pathlib import Path

from harness.guard.canaries import anchored
from harness.report.analysis import save_analysis
from probing import ActivationDataset, Probe, Report, train_probe


def save_probe(dataset: ActivationDataset, report: Report, sources: Sequence[Path], out: str | Path) -> Probe:
    """Train the report's best probe, and save it with the report and with canaries from the dataset's `sources`."""
    probe = anchored(train_probe(dataset, report), dataset, sources)
    probe.save(Path(out))
    save_analysis(Path(out), report)
    return probe
