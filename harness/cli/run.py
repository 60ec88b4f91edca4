"""Commands that run the model: `run`, `capture` and `demo`."""

from pathlib import Path
from typing import Annotated

import typer

import harness
from harness.cli.common import JsonFlag, OutOption, print_result, print_summary, progress, with_settings
from harness.settings import CaptureSettings, RunSettings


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
