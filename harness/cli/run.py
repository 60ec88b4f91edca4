"""Commands that capture activations: `run` and its `check`, `capture`, `import`, `serve`, `recapture` and `demo`."""

import sys
import threading
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Annotated

import typer
from pydantic import BaseModel

import harness
from harness.cli.common import OutOption, RunArgument, command, has_errors
from harness.cli.progress import say
from harness.collect.settings import CheckSettings, RecaptureSettings
from harness.common.arguments import Progress
from harness.runs.settings import CaptureSettings, ImportSettings, RunSettings, ServeSettings

TaskArgument = Annotated[str, typer.Argument(metavar="TASK", help="hotpotqa, swebench-pro, or your own module:Class.")]


@command(failed=lambda check: not check.ok)
def check(
    name: TaskArgument,
    settings: CheckSettings,
    out: Annotated[Path, typer.Option(metavar="RUN", help="Where the run would go. Nothing is written.")] = Path(),
) -> BaseModel:
    """Say whether a run would work here, and what it would take.

    It takes the flags of `run`, and loads no weights. Exits 1 if a check fails.
    """
    with redirect_stdout(sys.stderr):
        return harness.check_run(name, settings, out)


@command("Traces", failed=has_errors, resumes=".", verbose=True)
def run(
    name: TaskArgument,
    out: OutOption,
    settings: RunSettings,
    progress: Progress,
) -> BaseModel:
    """Roll out an agent on a task, capturing activations.

    The same command resumes. Exits 1 if a trace met an infrastructure error.
    """
    return harness.run_task(name, out, settings, progress)


@command("Prompts", failed=has_errors, resumes=".", verbose=True)
def capture(
    prompts: Annotated[
        list[Path], typer.Argument(help="Rows of a prompt or messages, and maybe a label: JSON(L), CSV, parquet.")
    ],
    out: OutOption,
    settings: CaptureSettings,
    progress: Progress,
) -> BaseModel:
    """Capture the last token of plain prompts."""
    return harness.capture_prompts(prompts, out, settings, progress)


@command("Traces", failed=lambda demo: demo.run.errors or not demo.audit.sound)
def demo(progress: Progress, out: OutOption = Path("runs/demo")) -> BaseModel:
    """Run a small study on a CPU: roll out an agent, probe it, steer it."""
    return harness.run_demo(out, progress=progress)


@command("Traces", failed=has_errors, resumes=".", verbose=True)
def import_(
    sources: Annotated[
        list[Path],
        typer.Argument(help="Files or folders: chat messages, ATIF, Harbor jobs, Inspect, SWE-agent, mini-swe-agent."),
    ],
    out: OutOption,
    settings: ImportSettings,
    progress: Progress,
) -> BaseModel:
    """Capture activations for traces made elsewhere, and store them as a run."""
    return harness.import_traces(sources, out, settings, progress)


@command(resumes=".", verbose=True)
def serve(out: OutOption, settings: ServeSettings) -> BaseModel:
    """Be the OpenAI-compatible endpoint of any agent scaffold, and store its conversations as a run.

    Ctrl-C stops it. The same command goes on with the conversations.
    """
    with redirect_stdout(sys.stderr), harness.serving(out, settings) as url, suppress(KeyboardInterrupt):
        say(f"Serving {settings.model} at {url}", sys.stderr)
        threading.Event().wait()
    return harness.summarize(out)


@command("Traces")
def recapture(run: RunArgument, settings: RecaptureSettings, progress: Progress) -> BaseModel:
    """Add layers or positions to a stored run. The same command resumes."""
    return harness.recapture_run(run, settings, progress)
