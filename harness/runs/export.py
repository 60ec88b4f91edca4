"""A run in the formats that other tools read."""

from pathlib import Path

from agents.errors import UserError
from agents.trace import Record
from harness.common.records import write_json
from harness.runs.atif import trajectory
from harness.runs.settings import ExportFormat, RunSettings
from harness.runs.store import MANIFEST, PARTS, Run
from tasks.base import Task


class Export(Record):
    out: str
    traces: int
    absent: int
    """Traces that the run plans but does not hold; for predictions, also those that a guard stopped."""

    def __str__(self) -> str:
        absent = f"; {self.absent} traces of the run are not finished" if self.absent else ""
        return f"Exported {self.traces} traces to {self.out}{absent}"


def export_run(
    path: str | Path, format: str, out: str | Path, attempt: int | None = None, task: Task | None = None
) -> Export:
    """Write a run as `parquet` (a folder), `atif` (a folder) or `predictions` (the benchmark's own file).

    A predictions file has room for one answer an instance, so a run of several attempts needs `attempt`. `task` is
    needed only where the run's task cannot be imported by name.
    """
    run, out = Run(path), Path(out)
    if format not in list(ExportFormat):
        raise UserError(f"unknown format {format!r}: choose {', '.join(ExportFormat)}")
    if attempt is not None and format != ExportFormat.PREDICTIONS:
        raise UserError("an attempt can be chosen only for the format predictions")
    if not (ids := run.ids()):
        raise UserError(f"{run.path} holds no traces")
    if format == ExportFormat.PREDICTIONS:
        run.refuse_replay("and a predictions file holds one answer an instance, not one for each arm; use parquet")
    _check_destination(run, out, is_file=format == ExportFormat.PREDICTIONS)
    count, absent = len(ids), len(run.manifest.plan) - len(ids)
    if format == ExportFormat.PARQUET:
        from harness.runs.parquet import write_tables  # the other formats start sooner without pyarrow

        write_tables(run, out)
    elif format == ExportFormat.ATIF:
        _write_atif(run, ids, out)
    else:
        count = _write_predictions(run, task or run.manifest.load_task(), attempt, out)
        absent += sum(not run.labels(id).ended for id in ids)
    return Export(out=str(out), traces=count, absent=absent)


def _check_destination(run: Run, out: Path, is_file: bool) -> None:
    if out.exists() and out.is_dir() == is_file:
        found, wanted = ("folder", "file") if is_file else ("file", "folder")
        raise UserError(f"{out} is a {found}, and this format is written as a {wanted}")
    target = out.resolve()
    for inner in (target, *target.parents):
        if inner.name in (MANIFEST, *PARTS) and Run(inner.parent).exists:
            raise UserError(f"{out} is part of the run {inner.parent}; export somewhere else")
    if str(target) in run.manifest.task_settings.values():
        raise UserError(f"{out} is this run's data; export somewhere else")


def _write_atif(run: Run, ids: list[str], out: Path) -> None:
    if others := {file.stem for file in out.glob("*.json")} - set(ids):
        raise UserError(f"{out} holds other JSON files, such as {min(others)}.json; choose an empty folder")
    for stored in map(run.trace, ids):
        write_json(out / f"{stored.id}.json", trajectory(run.manifest, stored, run.labels(stored.id).merged))


def _write_predictions(run: Run, task: Task, attempt: int | None, out: Path) -> int:
    if not isinstance(settings := run.manifest.settings, RunSettings):
        raise UserError(f"a run of {run.manifest.origin} has no task, and so no predictions")
    attempts = settings.attempts
    if attempt is None and attempts > 1:
        raise UserError(f"the run has {attempts} attempts an instance; choose --attempt 0 to {attempts - 1}")
    # What a guard cut short was never handed in, and a scorer would count it as a wrong answer.
    ended = (stored for stored in run.traces() if run.labels(stored.id).ended)
    submissions = {s.instance_id: s.submission for s in ended if s.attempt == (attempt or 0)}
    if not submissions:
        raise UserError(f"the run has no finished trace of attempt {attempt or 0}; attempts count from 0")
    write_json(out, task.predictions(submissions))
    return len(submissions)
