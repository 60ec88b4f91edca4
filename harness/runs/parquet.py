"""A run as two parquet tables: its activations and its traces."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from harness.runs.datasets import ACTIVATIONS_FILE, label_columns, run_dataset
from harness.runs.manifest import Kind
from harness.runs.store import Run
from probing.files import atomic_file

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
TRACES_PER_ROW_GROUP = 64


def write_tables(run: Run, out: Path) -> None:
    dataset, ids = run_dataset(run), run.ids()
    out.mkdir(parents=True, exist_ok=True)
    dataset.write_parquet(out / ACTIVATIONS_FILE)
    labels = label_columns([run.labels(id).merged for id in ids])
    of_replay = REPLAY_COLUMNS if run.manifest.kind is Kind.REPLAY else {}
    schema = pa.schema(TRACE_COLUMNS | of_replay | {name: column.type for name, column in labels.items()})
    with atomic_file(out / "traces.parquet") as file, pq.ParquetWriter(file, schema) as writer:
        for start in range(0, len(ids), TRACES_PER_ROW_GROUP):
            part = slice(start, start + TRACES_PER_ROW_GROUP)
            traces = [run.trace(id) for id in ids[part]]
            rows = [
                (s.id, s.instance_id, s.attempt, s.group, s.trace.token_ids, s.trace.stop_reason, len(s.trace.turns))
                for s in traces
            ]
            replays = ([getattr(s.replay, name) for s in traces] for name in of_replay)
            retokenised = [run.manifest.retokenised] * len(rows)
            columns = [*zip(*rows, strict=True), retokenised, *replays, *(column[part] for column in labels.values())]
            writer.write_table(pa.table(dict(zip(schema.names, columns, strict=True)), schema))
