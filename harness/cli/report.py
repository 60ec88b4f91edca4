"""Commands for reading results: `report` and `show`."""

from pathlib import Path
from typing import Annotated

import typer

from harness.cli.common import JsonFlag, RunArgument, print_result, reporting_errors, with_settings
from harness.report.settings import ReportSettings

app = typer.Typer()


@app.command()
@reporting_errors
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
    from harness.report.writer import write_report

    print_result(write_report(results, out, settings), as_json)


@app.command()
@reporting_errors
def show(
    run: RunArgument,
    trace: Annotated[str | None, typer.Argument(help="A trace's id or its start, or an instance's id.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Print a run's summary, or one of its traces. The run may still be going."""
    from harness.report.terminal import find_trace
    from harness.store import Run
    from harness.summary import summarize

    if trace is not None:
        print_result(find_trace(Run(run), trace), as_json)
    elif Run(run).manifest.replay:
        from harness.replay.summary import summarize_replay

        print_result(summarize_replay(run), as_json)
    else:
        print_result(summarize(run), as_json)
