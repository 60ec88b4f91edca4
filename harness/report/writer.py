"""`rollprobe report`: from folders of results to one HTML file, and figure files on request."""

import hashlib
import json
import re
from base64 import b64encode
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from agents.errors import UserError
from agents.trace import Record
from harness.common.arguments import OneOrMorePaths, as_list
from harness.report.figures import inline_svg, render
from harness.report.ledgers import ledger_sections
from harness.report.probes import probe_section
from harness.report.runs import run_section
from harness.report.section import Section
from harness.report.settings import ReportSettings
from harness.report.sources import ResultFolder, find_sources
from harness.report.steering import causal_section, replay_section
from harness.report.traces import Browser
from harness.runs.manifest import Kind
from harness.runs.store import Run
from harness.steering.causal.experiment import SWEEP_FOLDER
from harness.steering.causal.result import CausalResult
from harness.studies.probes import load_analysis
from probing.files import atomic_file
from probing.outputs import Destination
from probing.probe import Probe

TEXT_BUDGET = 30_000_000
"""Characters, shared equally by the traces shown."""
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
    """Write one offline page for the runs, probes, causal results and ledgers at or under `paths`."""
    settings, out = settings or ReportSettings(), Path(out)
    (destination := _destination(out)).earlier()
    sources = find_sources(as_list(paths))
    runs = {source.name: Run(source.folder) for source in sources if source.kind == "run"}
    probes = {source.name: Probe.load(source.folder) for source in sources if source.kind == "probe"}
    sections = list(_sections(sources, runs, probes))
    limits = _shares([len(run.ids()) for run in runs.values()], settings.traces)
    browsers = [
        Browser(name, run, limit, probes, list(runs.values()))
        for (name, run), limit in zip(runs.items(), limits, strict=True)
        if limit
    ]
    with destination.replacing() as stage, atomic_file(stage / out.resolve().name) as file:
        # A lone surrogate becomes its JSON escape.
        file.writelines(part.encode(errors="backslashreplace") for part in _page(sections, browsers))
    return WrittenReport(
        path=str(out.resolve()),
        sections=tuple(section.name for section in sections),
        traces=sum(limits),
        figures=_save_figures(sections, settings),
    )


def _destination(out: Path) -> Destination:
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise UserError(f"the report is one file, whose name ends in .html; {out} is not")
    return Destination.of_file(out, "a report", _is_report, UserError)


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return SIGNATURE in file.read(500)


def _sections(sources: Sequence[ResultFolder], runs: dict[str, Run], probes: dict[str, Probe]) -> Iterator[Section]:
    sweeps = {source.folder / SWEEP_FOLDER for source in sources if source.kind == "causal"}
    for source in sources:
        name, folder = source.name, source.folder
        if source.kind == "probe":
            yield probe_section(name, probes[name], load_analysis(folder, probes[name]), list(runs.values()))
        elif source.kind == "causal":
            yield causal_section(name, CausalResult.load(folder), Run(folder / SWEEP_FOLDER))
        elif source.kind == "ledger":
            yield from ledger_sections(name, folder)
        elif folder not in sweeps:
            yield (replay_section if runs[name].manifest.kind is Kind.REPLAY else run_section)(name, runs[name])


def _shares(sizes: Sequence[int], total: int) -> list[int]:
    """Equal shares of `total`; what a small run leaves goes to the larger ones."""
    shares = [0] * len(sizes)
    for done, index in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        shares[index] = min(sizes[index], (total - sum(shares)) // (len(sizes) - done))
    return shares


def _page(sections: Sequence[Section], browsers: Sequence[Browser]) -> Iterator[str]:
    template, style, script = (
        (files(__package__) / "page" / name).read_text(encoding="utf-8")
        for name in ("page.html", "page.css", "page.js")
    )
    runs: list[dict[str, Any]] = [browser.description | {"rows": []} for browser in browsers]
    count = sum(len(browser.ids) for browser in browsers)

    def details() -> Iterator[tuple[str, dict[str, Any]]]:
        """One at a time, so that memory stays flat. The rows are complete when the template comes to them."""
        for number, (browser, run) in enumerate(zip(browsers, runs, strict=True)):
            for index, (row, detail) in enumerate(browser.entries(TEXT_BUDGET // count)):
                run["rows"].append(row)
                yield f"{number}-{index}", detail

    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"svg": lambda chart: Markup(inline_svg(chart)), "data": _script_data, "hash": _hash}
    return environment.from_string(template).generate(
        sections=sections,
        runs=runs,
        count=count,
        details=details(),
        browse={browser.name: number for number, browser in enumerate(browsers)},
        style=Markup(style),
        script=Markup(script),
        version=version("rollprobe"),
    )


def _script_data(value: Any) -> Markup:
    """JSON that cannot end its script element."""
    return Markup(json.dumps(value, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c"))


def _hash(source: str) -> str:
    return f"sha256-{b64encode(hashlib.sha256(source.encode()).digest()).decode()}"


def _save_figures(sections: Sequence[Section], settings: ReportSettings) -> tuple[str, ...]:
    charts = {}
    for number, section in enumerate(sections, 1):
        for place, chart in enumerate(section.charts, 1):
            name = re.sub(r"[^a-z0-9]+", "-", f"{section.name[-60:]} {chart.title[:60]}".lower()).strip("-")
            charts[f"{number}.{place}-{name}.{settings.figure_format}"] = chart
    if settings.figures is None or not charts:
        return ()
    drawn = dict.fromkeys(charts, lambda file: b"Matplotlib" in file.read_bytes())
    with Destination(settings.figures, "a figure", drawn, UserError).replacing() as stage:
        for name, chart in charts.items():
            (stage / name).write_bytes(render(chart, settings.figure_format))
    return tuple(str(settings.figures / name) for name in charts)
