"""Commands of the guard and the memory study."""

from pathlib import Path
from typing import Annotated

import typer

import harness
from agents.errors import UserError
from harness.cli.common import JsonFlag, print_json, print_result, printable, progress, with_settings
from harness.engine.spec import WeightSettings
from harness.studies.guard.settings import AssessSettings, GuardSettings
from harness.studies.memory.settings import MemoryStudySettings

Probes = Annotated[
    list[str],
    typer.Argument(metavar="PROBE...", help="Probes or guards: folders or hf://owner/name. The first decides."),
]


@with_settings(AssessSettings)
def assess(
    probes: Probes,
    prompts: Annotated[Path, typer.Option(metavar="FILE", help="Rows of {prompt or messages, tools?}.")],
    settings: AssessSettings,
    as_json: JsonFlag = False,
) -> None:
    """Say skip, escalate or proceed of each conversation. This detects only; it does not steer."""
    with progress("Prompts") as update:
        found = harness.assess_prompts(probes, prompts, settings, update)
    if as_json:
        print_json([assessment.model_dump() for assessment in found])
    else:
        for number, assessment in enumerate(found, 1):
            print(
                f"{number:>5}  {'-' if assessment.score is None else f'{assessment.score:.3f}':>5}  {assessment.action}"
            )
    if unscored := sum(assessment.score is None for assessment in found):
        typer.echo(
            f"{unscored} prompts have no score: the position that the probe reads does not occur in them.", err=True
        )


@with_settings(WeightSettings)
def refit(
    probes: Probes,
    out: Annotated[Path, typer.Option(metavar="GUARD", help="A new folder for the result.")],
    settings: WeightSettings,
    run: Annotated[
        list[str] | None, typer.Option(metavar="NAME=RUN", help="A probe's run, if not where it was. Repeatable.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Train probes again on their runs' tokens, as this model computes them here."""
    runs: dict[str, list[str]] = {}
    for pair in run or ():
        name, _, path = pair.partition("=")
        if not path:
            raise UserError(f"--run takes NAME=RUN, where NAME is the probe's label; got {pair!r}")
        runs.setdefault(name, []).append(path)
    with progress("Traces") as update:
        cards = {
            name: probe.card for name, probe in harness.refit_guard(probes, out, settings, runs, update).probes.items()
        }
    if as_json:
        print_json({name: card.model_dump(include={"verdict", "reason", "metrics"}) for name, card in cards.items()})
    else:
        print(printable("\n".join(f"{name}: {card.verdict}. {card.reason}" for name, card in cards.items())))
    typer.echo(f"Saved in {out}", err=True)


@with_settings(GuardSettings)
def guard(
    probes: Probes,
    settings: GuardSettings,
    run: Annotated[Path | None, typer.Option("--run", metavar="RUN", help="Give this run's held-out curve.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="GUARD", help="Save probes and thresholds here.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Join probes into a guard, and weigh tokens saved against successes lost."""
    print_result(harness.tune_guard(probes, run, out, settings), as_json)


@with_settings(MemoryStudySettings)
def memory_study(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The study's folder: new, empty, or one to resume.")],
    settings: MemoryStudySettings,
    as_json: JsonFlag = False,
) -> None:
    """Ask HotpotQA questions under four kinds of memory pool, and probe across and within them."""
    with progress("Prompts") as update:
        study = harness.run_memory_study(out, settings, update)
    print_result(study, as_json)
