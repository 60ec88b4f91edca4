"""Commands that steer stored traces: `replay` and `causal`."""

from pathlib import Path
from typing import Annotated

import typer

import harness
from harness.cli.common import JsonFlag, OutOption, RunArgument, print_result, print_summary, progress, with_settings
from harness.runs.replay_settings import ReplaySettings
from harness.steering.causal.settings import CausalSettings


@with_settings(ReplaySettings)
def replay(run: RunArgument, out: OutOption, settings: ReplaySettings, as_json: JsonFlag = False) -> None:
    """Fork a run's traces, steer them, and store the arms as a run.

    The same command resumes. Exits 1 if an arm met an infrastructure error.
    """
    with progress("Arms") as update:
        summary = harness.replay_run(run, out, settings, progress=update)
    print_summary(summary, as_json)


@with_settings(CausalSettings)
def causal(
    run: RunArgument,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the result and its sweep. The same command resumes.")],
    settings: CausalSettings,
    as_json: JsonFlag = False,
) -> None:
    """Say whether a probe's direction is a lever, with controls."""
    with progress("Arms") as update:
        result = harness.run_causal(run, out, settings, progress=update)
    print_result(result, as_json)
