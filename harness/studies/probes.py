"""A probe's folder as later commands read it: the probe, its canaries, and the sweep that chose it."""

from pathlib import Path
from typing import Literal

from agents.trace import Record
from harness.common.arguments import OneOrMorePaths
from harness.common.records import read_record, write_json
from harness.studies.guard.canaries import anchored
from probing import ActivationDataset, Probe, Report, train_probe
from probing.outputs import Destination, json_with
from probing.probe import probe_destination

ANALYSIS_FILE = "analysis.json"


class _Saved(Record):
    format_version: Literal[1] = 1
    report: Report


def save_probe(dataset: ActivationDataset, report: Report, sources: OneOrMorePaths, out: str | Path) -> Probe:
    """Train the report's best probe, and save it with the report and with canaries from the dataset's `sources`."""
    probe = anchored(train_probe(dataset, report), dataset, sources)
    with analysis_destination(out, probe.card.label).replacing() as stage:
        probe.save(stage)
        write_json(stage / ANALYSIS_FILE, _Saved(report=report).model_dump(mode="json"), indent=2)
    return probe


def analysis_destination(folder: str | Path, label: str) -> Destination:
    return probe_destination(folder, label).plus({ANALYSIS_FILE: json_with("format_version", "report")})


def load_analysis(folder: Path, probe: Probe) -> Report | None:
    """None if there is none, or if it belongs to a probe that this one has replaced."""
    file = folder / ANALYSIS_FILE
    if not file.exists():
        return None
    report = read_record(_Saved, file, "the sweep of a probe").report
    return report if (report.best, report.settings) == (probe.card.metrics, probe.card.settings) else None
