"""Commands on what is already stored: `audit`, `label`, `grade`, `export`, `score` and `merge`."""

from pathlib import Path
from typing import Annotated

import typer

import harness
from harness.cli.common import (
    JsonFlag,
    OutOption,
    RunArgument,
    print_json,
    print_result,
    print_summary,
    progress,
    with_settings,
)
from harness.collect.settings import AuditSettings
from harness.pipeline.settings import GradeSettings
from harness.runs.settings import ExportFormat


@with_settings(AuditSettings)
def audit(run: RunArgument, settings: AuditSettings, as_json: JsonFlag = False) -> None:
    """Check a run's captures. Exits 1 if one is missing or unsound."""
    with progress("Auditing") as update:
        result = harness.audit_run(run, settings, update)
    print_result(result, as_json)
    if not result.sound:
        raise typer.Exit(1)


def label(
    run: RunArgument,
    function: Annotated[str | None, typer.Argument(help="Your module:function, given each StoredTrace.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Add your own labels to a run, without the model."""
    with progress("Labelling") as update:
        summary = harness.label_run(run, function, update)
    print_result(summary, as_json)


@with_settings(GradeSettings)
def grade(run: RunArgument, settings: GradeSettings, as_json: JsonFlag = False) -> None:
    """Grade a run's submissions again, without the model."""
    with progress("Grading") as update:
        summary = harness.grade_run(run, settings, progress=update)
    print_summary(summary, as_json)


def export(
    run: RunArgument,
    out: Annotated[Path, typer.Option(metavar="PATH", help="A folder; for predictions, a file.")],
    format: Annotated[ExportFormat, typer.Option(case_sensitive=False, help="What to write.")] = ExportFormat.PARQUET,
    attempt: Annotated[int | None, typer.Option(metavar="N", help="For predictions: which attempt, from 0.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a run as parquet, a predictions file or Harbor ATIF."""
    print_result(harness.export_run(run, format, out, attempt), as_json)


def score(
    benchmark: Annotated[str, typer.Argument(help="hotpotqa")],
    data: Annotated[str, typer.Option(metavar="FILE", help="The questions with their answers.")],
    predictions: Annotated[Path, typer.Option(metavar="FILE", help="In the benchmark's own format.")],
    as_json: JsonFlag = False,
) -> None:
    """Score a predictions file as the official scorer does."""
    scores = harness.score_predictions(benchmark, data, predictions)
    if as_json:
        print_json(scores)
    else:
        print("\n".join(f"{name:<13} {value:.4f}" for name, value in scores.items()))


def merge(
    shards: Annotated[list[Path], typer.Argument(help="Every run that one command made with --shard.")],
    out: OutOption,
    as_json: JsonFlag = False,
) -> None:
    """Join the shards of a run, capture, import or replay into one run.

    The shards are left as they are. Exits 1 if a trace in them met an infrastructure error.
    """
    with progress("Traces") as update:
        summary = harness.merge_runs(shards, out, update)
    print_summary(summary, as_json)
