"""The whole sweep that chose a probe, kept in the probe's folder."""

from pathlib import Path
from typing import Literal

from agents.trace import Record
from harness.records import read_record
from harness.store import write_json
from probing.probe import Probe
from probing.report import Report

ANALYSIS_FILE = "analysis.json"


class _Saved(Record):
    format_version: Literal[1] = 1
    report: Report


def save_analysis(folder: Path, report: Report) -> None:
    write_json(folder / ANALYSIS_FILE, _Saved(report=report).model_dump(mode="json"), indent=2)


def load_analysis(folder: Path, probe: Probe) -> Report | None:
    """None if there is none, or if it belongs to a probe that this one has replaced."""
    file = folder / ANALYSIS_FILE
    if not file.exists():
        return None
    report = read_record(_Saved, file, "the sweep of a probe").report
    return report if (report.best, report.settings) == (probe.card.metrics, probe.card.settings) else None
