"""Commands on what is already stored: `audit`, `label`, `compare`, `grade`, `export`, `score` and `merge`."""

from pathlib import Path
from typing import Annotated

import typer
from pydantic import BaseModel

import harness
from agents.errors import UserError
from harness.cli.common import OutOption, Output, RunArgument, command, has_errors
from harness.collect.settings import AuditSettings
from harness.common.arguments import Progress
from harness.runs.settings import CompareSettings, ExportFormat, GradeSettings
from harness.studies.judge.settings import JudgeSettings


@command("Auditing", failed=lambda audit: not audit.sound)
def audit(run: RunArgument, settings: AuditSettings, progress: Progress) -> BaseModel:
    """Check a run's captures. Exits 1 if one is missing or unsound."""
    return harness.audit_run(run, settings, progress)


@command("Labelling", failed=lambda result: hasattr(result, "judge") and has_errors(result), verbose=True)
def label(
    progress: Progress,
    run: RunArgument,
    settings: JudgeSettings,
    source: Annotated[
        str | None, typer.Argument(help="A file of ids and labels; a scaffold's logs; or module:function.")
    ] = None,
) -> BaseModel:
    """Add labels to a run: from a file, from logs, from your function, or from a model's answers to --ask."""
    from harness.collect.serve.outcomes import is_scaffold_log

    if settings.ask and source:
        raise UserError("give either --ask, or a file or a function")
    if source and is_scaffold_log(Path(source)):
        return harness.label_from_logs(run, source, progress)
    return harness.judge_run(run, settings, progress) if settings.ask else harness.label_run(run, source, progress)


@command("Reading", verbose=True)
def compare(
    first: Annotated[Path, typer.Argument(metavar="RUN_A")],
    second: Annotated[Path, typer.Argument(metavar="RUN_B")],
    settings: CompareSettings,
    progress: Progress,
) -> BaseModel:
    """Pair two runs by instance, and say how B differs from A."""
    return harness.compare_runs(first, second, settings, progress)


@command("Grading", failed=has_errors, verbose=True)
def grade(run: RunArgument, settings: GradeSettings, progress: Progress) -> BaseModel:
    """Grade a run's submissions again, without the model."""
    return harness.grade_run(run, settings, progress=progress)


@command()
def export(
    run: RunArgument,
    out: Annotated[Path, typer.Option(metavar="PATH", help="A folder; for predictions, a file.")],
    format: Annotated[ExportFormat, typer.Option(case_sensitive=False, help="What to write.")] = ExportFormat.PARQUET,
    attempt: Annotated[int | None, typer.Option(metavar="N", help="For predictions: which attempt, from 0.")] = None,
) -> BaseModel:
    """Write a run as parquet, a predictions file or Harbor ATIF."""
    return harness.export_run(run, format, out, attempt)


@command()
def score(
    benchmark: Annotated[str, typer.Argument(help="hotpotqa")],
    data: Annotated[str, typer.Option(metavar="FILE", help="The questions with their answers.")],
    predictions: Annotated[Path, typer.Option(metavar="FILE", help="In the benchmark's own format.")],
) -> Output:
    """Score a predictions file as the official scorer does."""
    scores = harness.score_predictions(benchmark, data, predictions)
    return Output(scores, "\n".join(f"{name:<13} {value:.4f}" for name, value in scores.items()))


@command("Traces", failed=has_errors, verbose=True)
def merge(
    progress: Progress,
    shards: Annotated[list[Path], typer.Argument(help="Every run that one command made with --shard.")],
    out: OutOption,
) -> BaseModel:
    """Join the shards of a run, capture, import or replay into one run.

    The shards are left as they are. Exits 1 if a trace in them met an infrastructure error.
    """
    return harness.merge_runs(shards, out, progress)
