"""Commands that capture activations: `run`, `capture`, `import`, `recapture` and `demo`."""

from pathlib import Path
from typing import Annotated

import typer

import harness
from harness.cli.common import JsonFlag, OutOption, RunArgument, print_result, print_summary, progress, with_settings
from harness.collect.settings import RecaptureSettings
from harness.runs.settings import CaptureSettings, ImportSettings, RunSettings


@with_settings(RunSettings)
def run(
    name: Annotated[str, typer.Argument(metavar="TASK", help="hotpotqa, swebench-pro, or your own module:Class.")],
    out: OutOption,
    settings: RunSettings,
    as_json: JsonFlag = False,
) -> None:
    """Roll out an agent on a task, capturing activations.

    The same command resumes. Exits 1 if a trace met an infrastructure error.
    """
    with progress("Traces") as update:
        summary = harness.run_task(name, out, settings, update)
    print_summary(summary, as_json)


@with_settings(CaptureSettings)
def capture(
    prompts: Annotated[
        Path, typer.Argument(help="Rows of {prompt or messages, label, group?, tools?}: JSON(L), CSV, parquet.")
    ],
    out: OutOption,
    settings: CaptureSettings,
    as_json: JsonFlag = False,
) -> None:
    """Capture the last token of plain labelled prompts."""
    with progress("Prompts") as update:
        summary = harness.capture_prompts(prompts, out, settings, update)
    print_summary(summary, as_json)


def demo(out: OutOption = Path("runs/demo"), as_json: JsonFlag = False) -> None:
    """Roll out, probe and steer a small model on synthetic questions, and write a report."""
    with progress("Synthetic questions") as update:
        result = harness.run_demo(out, progress=update)
    print_result(result, as_json)
    if result.run.errors or not result.audit.sound:
        raise typer.Exit(1)


@with_settings(ImportSettings)
def import_(
    sources: Annotated[list[Path], typer.Argument(help="Files or folders: ATIF, mini-swe-agent or chat messages.")],
    out: OutOption,
    settings: ImportSettings,
    as_json: JsonFlag = False,
) -> None:
    """Capture activations for traces made elsewhere, and store them as a run."""
    with progress("Traces") as update:
        summary = harness.import_traces(sources, out, settings, update)
    print_summary(summary, as_json)


@with_settings(RecaptureSettings)
def recapture(run: RunArgument, settings: RecaptureSettings, as_json: JsonFlag = False) -> None:
    """Add layers or positions to a stored run. The same command resumes."""
    with progress("Traces") as update:
        summary = harness.recapture_run(run, settings, update)
    print_result(summary, as_json)
