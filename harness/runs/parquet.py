"""A run as two parquet tables: its activations and its traces."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from agents.errors import UserError
from harness.runs.chances import CHANCE, continuations
from harness.runs.datasets import ACTIVATIONS_FILE, TRACES_FILE, label_columns, run_dataset
from harness.runs.store import Run
from probing.dataset import METADATA_KEY
from probing.files import atomic_file
from probing.outputs import Destination, Recognise

TRACE_COLUMNS = {
    "trace_id": pa.string(),
    "instance_id": pa.string(),
    "attempt": pa.int64(),
    "group": pa.string(),
    "token_ids": pa.list_(pa.int64()),
    "stop_reason": pa.string(),
    "turns": pa.int64(),
    "retokenised": pa.bool_(),
}
REPLAY_COLUMNS = {"parent_id": pa.string(), "alpha": pa.float64(), "arm": pa.string()}
GRADING_COLUMNS = {"reason": pa.string(), "failing_tests": pa.list_(pa.string()), "log": pa.string()}
CONFIDENCE_COLUMNS = dict.fromkeys(("logprobs", "entropies"), pa.list_(pa.float32()))
TRACES_PER_ROW_GROUP = 64


def write_tables(run: Run, ids: list[str], out: Path) -> None:
    """Both hold the traces `ids`, though the run may be gaining more."""
    files: dict[str, Recognise] = {
        ACTIVATIONS_FILE: lambda file: METADATA_KEY in pq.read_schema(file).metadata,
        TRACES_FILE: lambda file: pq.read_schema(file).names[: len(TRACE_COLUMNS)] == list(TRACE_COLUMNS),
    }
    with Destination(out, "a parquet export", files, UserError).replacing() as stage:
        given = dict.fromkeys(name for id in ids for name in run.labels(id).columns)
        run_dataset(run, ids, columns=given).write_parquet(stage / ACTIVATIONS_FILE)
        _write_traces(run, ids, stage / TRACES_FILE)


def _write_traces(run: Run, ids: list[str], path: Path) -> None:
    held = [run.labels(id) for id in ids]
    chances = {id: {CHANCE: own.chance} for own in continuations(run).values() for id in own.ids}
    labels = label_columns([each.merged | chances.get(id, {}) for id, each in zip(ids, held, strict=True)])
    gradings = [each.grading for each in held]
    of_grading = GRADING_COLUMNS if any(gradings) else {}
    of_replay = REPLAY_COLUMNS if run.manifest.forks else {}
    of_labels = {name: column.type for name, column in labels.items()}
    explaining = {f"grading_{name}": kind for name, kind in of_grading.items()}
    schema = pa.schema(TRACE_COLUMNS | of_replay | of_labels | CONFIDENCE_COLUMNS | explaining)
    with atomic_file(path) as file, pq.ParquetWriter(file, schema) as writer:
        for start in range(0, len(ids), TRACES_PER_ROW_GROUP):
            part = slice(start, start + TRACES_PER_ROW_GROUP)
            traces = [run.trace(id) for id in ids[part]]
            rows = [
                (s.id, s.instance_id, s.attempt, s.group, s.trace.token_ids, s.trace.stop_reason, len(s.trace.turns))
                for s in traces
            ]
            replays = ([getattr(s.replay, name) for s in traces] for name in of_replay)
            retokenised = list(map(run.manifest.is_retokenised, traces))
            columns = [*zip(*rows, strict=True), retokenised, *replays, *(column[part] for column in labels.values())]
            confidences = [run.confidence(id) for id in ids[part]]
            columns += [[found and getattr(found, name) for found in confidences] for name in CONFIDENCE_COLUMNS]
            columns += [[found and getattr(found, name) for found in gradings[part]] for name in of_grading]
            writer.write_table(pa.table(dict(zip(schema.names, columns, strict=True)), schema))
