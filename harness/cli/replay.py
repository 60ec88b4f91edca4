"""Commands that steer stored traces: `replay` and `causal`."""

from pathlib import Path
from typing import Annotated

import typer

from harness.causal.settings import CausalSettings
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
from harness.replay.settings import ReplaySettings

app = typer.Typer()


@app.command()
@reporting_errors
@with_settings(ReplaySettings)
def replay(run: RunArgument, out: OutOption, settings: ReplaySettings, as_json: JsonFlag = False) -> None:
    """Fork a run's traces, steer them, and store the arms as a run.

    The same command resumes. Exits 1 if an arm met an infrastructure error.
    """
    from harness.replay.runner import replay_run

    with progress("Arms") as update:
        summary = replay_run(run, out, settings, progress=update)
    print_summary(summary, as_json)


@app.command()
@reporting_errors
@with_settings(CausalSettings)
def causal(
    run: RunArgument,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the result and its sweep. The same command resumes.")],
    settings: CausalSettings,
    as_json: JsonFlag = False,
) -> None:
    """Say whether a probe's direction is a lever, with controls."""
    from harness.causal.runner import run_causal

    with progress("Arms") as update:
        result = run_causal(run, out, settings, progress=update)
    print_result(result, as_json)
