"""Commands of the guard and the memory study."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from pydantic import BaseModel

import harness
from agents.errors import UserError
from harness.cli.common import Output, command
from harness.cli.progress import say
from harness.common.arguments import Progress
from harness.engine.settings import WeightSettings
from harness.studies.settings import AssessSettings, GuardSettings, MemoryStudySettings

Probes = Annotated[
    list[str],
    typer.Argument(metavar="PROBE...", help="Probes or guards: folders or hf://owner/name. The first decides."),
]


@command("Prompts")
def assess(
    probes: Probes,
    prompts: Annotated[Path, typer.Option(metavar="FILE", help="Rows of {prompt or messages, tools?}.")],
    settings: AssessSettings,
    progress: Progress,
) -> Output:
    """Say skip, escalate or proceed of each conversation. This detects only; it does not steer."""
    found = harness.assess_prompts(probes, prompts, settings, progress)
    if unscored := sum(assessment.score is None for assessment in found):
        say(f"{unscored} prompts have no score: the position that the probe reads does not occur in them.", sys.stderr)
    lines = (f"{n:>5}  {'-' if a.score is None else f'{a.score:.3f}':>5}  {a.action}" for n, a in enumerate(found, 1))
    return Output([assessment.model_dump() for assessment in found], "\n".join(lines))


@command("Traces")
def refit(
    probes: Probes,
    out: Annotated[Path, typer.Option(metavar="GUARD", help="A new folder for the result.")],
    settings: WeightSettings,
    progress: Progress,
    run: Annotated[
        list[str] | None, typer.Option(metavar="NAME=RUN", help="A probe's run, if not where it was. Repeatable.")
    ] = None,
) -> Output:
    """Train probes again on their runs' tokens, as this model computes them here."""
    runs: dict[str, list[str]] = {}
    for pair in run or ():
        name, _, path = pair.partition("=")
        if not path:
            raise UserError(f"--run takes NAME=RUN, where NAME is the probe's label; got {pair!r}")
        runs.setdefault(name, []).append(path)
    refitted = harness.refit_guard(probes, out, settings, runs, progress).probes
    say(f"Saved in {out}", sys.stderr)
    cards = {name: probe.card.model_dump(include={"verdict", "reason", "metrics"}) for name, probe in refitted.items()}
    return Output(cards, "\n".join(f"{name}: {card['verdict']}. {card['reason']}" for name, card in cards.items()))


@command(verbose=True)
def guard(
    probes: Probes,
    settings: GuardSettings,
    run: Annotated[
        Path | None, typer.Option("--run", metavar="RUN", help="Tune on this run, or try a tuned guard on it.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="GUARD", help="Save probes and thresholds here.")] = None,
) -> BaseModel:
    """Tune a guard to stop few successes, and say how many tokens it saves."""
    return harness.tune_guard(probes, run, out, settings)


@command("Prompts", resumes="pool", verbose=True)
def memory_study(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The study's folder: new, empty, or one to resume.")],
    settings: MemoryStudySettings,
    progress: Progress,
) -> BaseModel:
    """Ask HotpotQA questions under four kinds of memory pool, and probe across and within them."""
    return harness.run_memory_study(out, settings, progress)
