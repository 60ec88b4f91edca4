"""Commands for reading results: `report` and `show`."""

from pathlib import Path
from typing import Annotated

import typer

import harness
from harness.cli.common import JsonFlag, RunArgument, print_result, with_settings
from harness.report.settings import ReportSettings
from harness.runs.manifest import Kind


@with_settings(ReportSettings)
def report(
    results: Annotated[
        list[Path],
        typer.Argument(metavar="RESULT...", help="Runs, probes, causal results, ledgers, or folders of them."),
    ],
    settings: ReportSettings,
    out: Annotated[Path, typer.Option(metavar="FILE.html", help="New, or an earlier report.")] = Path("report.html"),
    as_json: JsonFlag = False,
) -> None:
    """Write one offline HTML file with verdicts, figures and a trace browser."""
    print_result(harness.write_report(results, out, settings), as_json)


def show(
    run: RunArgument,
    trace: Annotated[str | None, typer.Argument(help="A trace's id or its start, or an instance's id.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Print a run's summary, or one of its traces. The run may still be going."""
    from harness.report.terminal import find_trace

    if trace is not None:
        print_result(find_trace(harness.Run(run), trace), as_json)
    elif harness.Run(run).manifest.kind is Kind.REPLAY:
        print_result(harness.summarize_replay(run), as_json)
    else:
        print_result(harness.summarize(run), as_json)
