"""`rollprobe report`: from folders of results to one HTML file, and figure files on request."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from agents.errors import UserError
from agents.trace import Record
from harness.common.arguments import OneOrMorePaths, as_list
from harness.report.contents import Contents
from harness.report.document import document
from harness.report.figures import render
from harness.report.pages.comparisons import comparison_sections
from harness.report.pages.directions import explain_section
from harness.report.pages.guards import guard_section
from harness.report.pages.ledgers import ledger_sections
from harness.report.pages.probes import probe_sections
from harness.report.pages.resamples import resample_section
from harness.report.pages.runs import run_section
from harness.report.pages.steering import causal_section, replay_section
from harness.report.section import Section
from harness.report.settings import ReportSettings
from harness.report.sources import find_sources
from harness.report.traces import Browser
from harness.runs.store import Run
from harness.steering.causal.experiment import SWEEP_FOLDER
from harness.steering.causal.result import CausalResult
from probing.files import atomic_file
from probing.outputs import Destination

SIGNATURE = b'<meta name="generator" content="rollprobe'


class WrittenReport(Record):
    path: str
    sections: tuple[str, ...]
    traces: int
    figures: tuple[str, ...]

    def __str__(self) -> str:
        figures = f"Saved {len(self.figures)} figures in {Path(self.figures[0]).parent}\n" if self.figures else ""
        return f"{figures}Report: {self.path}"


def write_report(paths: OneOrMorePaths, out: str | Path, settings: ReportSettings | None = None) -> WrittenReport:
    """Write one offline page for the results at or under `paths`."""
    settings, out = settings or ReportSettings(), Path(out)
    (destination := _destination(out)).earlier()
    contents = Contents(find_sources(as_list(paths)), settings.traces)
    sections = [*(comparison_sections(contents) if settings.compare else ()), *_sections(contents)]
    browsers = [Browser(name, contents) for name in contents.shown]
    with destination.replacing() as stage, atomic_file(stage / out.resolve().name) as file:
        # A lone surrogate becomes its JSON escape.
        file.writelines(part.encode(errors="backslashreplace") for part in document(sections, browsers))
    return WrittenReport(
        path=str(out.resolve()),
        sections=tuple(section.name for section in sections),
        traces=sum(map(len, contents.shown.values())),
        figures=_save_figures(sections, settings),
    )


def _destination(out: Path) -> Destination:
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise UserError(f"the report is one file, whose name ends in .html; {out} is not")
    return Destination.of_file(out, "a report", _is_report, UserError)


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return SIGNATURE in file.read(500)


def _sections(contents: Contents) -> Iterator[Section]:
    sweeps = {source.folder / SWEEP_FOLDER for source in contents.of_kind("causal")}
    for source in contents.sources:
        name, folder = source.name, source.folder
        match source.kind:
            case "run" if folder not in sweeps:
                yield _run_page(name, contents.runs[name], contents)
            case "probe":
                yield from probe_sections(name, folder, contents)
            case "causal":
                yield causal_section(name, CausalResult.load(folder), Run(folder / SWEEP_FOLDER), contents)
            case "explain":
                yield explain_section(name, folder, contents)
            case "guard":
                yield guard_section(name, folder, contents)
            case "ledger":
                yield from ledger_sections(name, folder, contents)


def _run_page(name: str, run: Run, contents: Contents) -> Section:
    if run.manifest.forks:
        return (replay_section if run.manifest.replay else resample_section)(name, run, contents)
    return run_section(name, run, [contents.traces_link("Browse the traces", run)])


def _save_figures(sections: Sequence[Section], settings: ReportSettings) -> tuple[str, ...]:
    charts = {}
    for number, section in enumerate(sections, 1):
        for place, chart in enumerate(section.charts, 1):
            charts[f"{number}.{place}-{chart.file_name(section.name)}.{settings.figure_format}"] = chart, section.name
    if settings.figures is None or not charts:
        return ()
    drawn = dict.fromkeys(charts, lambda file: b"Matplotlib" in file.read_bytes())
    with Destination(settings.figures, "a figure", drawn, UserError).replacing() as stage:
        for name, (chart, source) in charts.items():
            (stage / name).write_bytes(render(chart, source, settings.figure_format))
    return tuple(str(settings.figures / name) for name in charts)
