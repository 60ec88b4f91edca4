"""Commands for reading results: `report` and `show`."""

from pathlib import Path
from typing import Annotated

import typer
from pydantic import BaseModel

import harness
from harness.cli.common import RunArgument, command
from harness.report.settings import ReportSettings


@command()
def report(
    results: Annotated[
        list[Path],
        typer.Argument(metavar="RESULT...", help="What other commands wrote with --out, or folders of that."),
    ],
    settings: ReportSettings,
    out: Annotated[Path, typer.Option(metavar="FILE.html", help="New, or an earlier report.")] = Path("report.html"),
) -> BaseModel:
    """Write one offline HTML file with verdicts, figures and a trace browser."""
    return harness.write_report(results, out, settings)


@command(verbose=True)
def show(
    run: RunArgument,
    trace: Annotated[
        str | None, typer.Argument(help="A trace's id or its start, its id in its own file, or an instance's id.")
    ] = None,
) -> BaseModel:
    """Print a run's summary, or one of its traces. The run may still be going."""
    from harness.report.terminal import find_trace

    if trace is not None:
        return find_trace(harness.Run(run), trace)
    manifest = harness.Run(run).manifest
    if manifest.resample:
        return harness.summarize_resample(run)
    return harness.summarize_replay(run) if manifest.replay else harness.summarize(run)
