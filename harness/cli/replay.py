"""Commands that run stored traces again: `replay`, `causal`, `resample` and `explain`."""

from pathlib import Path
from typing import Annotated

import typer
from pydantic import BaseModel

import harness
from harness.cli.common import OutOption, RunArgument, command, has_errors
from harness.common.arguments import Progress
from harness.runs.replay_settings import ReplaySettings, ResampleSettings
from harness.steering.causal.settings import CausalSettings
from harness.steering.explain.settings import ExplainSettings


@command("Arms", failed=has_errors, resumes=".", verbose=True)
def replay(run: RunArgument, out: OutOption, settings: ReplaySettings, progress: Progress) -> BaseModel:
    """Fork a run's traces, steer them, and store the arms as a run.

    The same command resumes. Exits 1 if an arm met an infrastructure error.
    """
    return harness.replay_run(run, out, settings, progress=progress)


@command("Arms", resumes="replay", verbose=True)
def causal(
    run: RunArgument,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the result and its sweep. The same command resumes.")],
    settings: CausalSettings,
    progress: Progress,
) -> BaseModel:
    """Say whether a probe's direction is a lever, with controls."""
    return harness.run_causal(run, out, settings, progress=progress)


@command("Continuations", failed=has_errors, resumes=".")
def resample(run: RunArgument, out: OutOption, settings: ResampleSettings, progress: Progress) -> BaseModel:
    """Play fresh continuations from a turn, for the chance of success there.

    The same command resumes. Exits 1 if a continuation met an infrastructure error.
    """
    return harness.resample_run(run, out, settings, progress=progress)


@command("Traces")
def explain(
    run: RunArgument,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For tokens.parquet and explain.json.")],
    settings: ExplainSettings,
    progress: Progress,
) -> BaseModel:
    """Score every token of a run along a direction, and show what it stands for."""
    return harness.explain_direction(run, out, settings, progress)
