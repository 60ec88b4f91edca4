"""Commands that force known tokens through the model: `import` and `recapture`."""

from pathlib import Path
from typing import Annotated

import typer

from harness.cli.common import (
    JsonFlag,
    OutOption,
    RunArgument,
    print_result,
    print_summary,
    progress,
    reporting_errors,
    with_settings,
)
from harness.imports.settings import ImportSettings, RecaptureSettings

app = typer.Typer()


@app.command("import")
@reporting_errors
@with_settings(ImportSettings)
def import_(
    sources: Annotated[list[Path], typer.Argument(help="Files or folders: ATIF, mini-swe-agent or chat messages.")],
    out: OutOption,
    settings: ImportSettings,
    as_json: JsonFlag = False,
) -> None:
    """Capture activations for traces made elsewhere, and store them as a run."""
    from harness.imports.runner import import_traces

    with progress("Traces") as update:
        summary = import_traces(sources, out, settings, update)
    print_summary(summary, as_json)


@app.command()
@reporting_errors
@with_settings(RecaptureSettings)
def recapture(run: RunArgument, settings: RecaptureSettings, as_json: JsonFlag = False) -> None:
    """Add layers or positions to a stored run. The same command resumes."""
    from harness.imports.recapture import recapture_run

    with progress("Traces") as update:
        summary = recapture_run(run, settings, update)
    print_result(summary, as_json)
