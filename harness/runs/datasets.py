"""Runs as datasets for probing."""

from collections.abc import Mapping, Sequence
from logging import getLogger
from pathlib import Path

import numpy as np
import pyarrow as pa

from agents.errors import UserError
from harness.common.arguments import OneOrMorePaths, as_paths
from harness.runs.labels import LabelShapes, label_at
from harness.runs.manifest import Kind
from harness.runs.store import Run
from harness.runs.stored import LabelValue
from probing.dataset import COLUMNS, LABEL_PREFIX, ActivationDataset

ACTIVATIONS_FILE, TRACES_FILE = "activations.parquet", "traces.parquet"


def load_dataset(paths: OneOrMorePaths) -> ActivationDataset:
    """Open runs, exported folders or activations.parquet files as one dataset. Vectors are read a site at a time."""
    sources = as_paths(paths)
    if not sources or len({source.resolve() for source in sources}) < len(sources):
        raise UserError("name at least one dataset, and each only once")
    return ActivationDataset.merge([_open(source) for source in sources])


def _open(path: Path) -> ActivationDataset:
    if (run := Run(path)).exists:
        if run.manifest.kind is Kind.REPLAY:
            getLogger(__name__).warning("%s is a replay, so a probe may find the steering itself in its vectors", path)
        return run_dataset(run)
    file = path / ACTIVATIONS_FILE if path.is_dir() else path
    if not file.is_file():
        raise UserError(f"{path} is neither a run nor an exported {ACTIVATIONS_FILE}")
    return ActivationDataset.read_parquet(file)


def run_dataset(run: Run, ids: Sequence[str] = ()) -> ActivationDataset:
    """One row for each mark of each trace at each layer. By default, of all traces."""
    ids, layers, width = ids or run.ids(), run.manifest.layers, run.manifest.width
    marks, labels, owners = [], [], []
    for number, stored in enumerate(map(run.trace, ids)):
        merged = run.labels(stored.id).merged
        for mark in stored.trace.marks:
            place = (mark.turn, mark.position.value, mark.token_index)
            marks.append((stored.id, stored.instance_id, stored.group, *place, run.manifest.retokenised))
            labels.append({name: label_at(value, stored.trace, mark) for name, value in merged.items()})
            owners.append(number)
    if not marks:
        raise UserError(f"{run.path} holds no activations")
    columns = dict(zip([name for name in COLUMNS if name != "layer"], zip(*marks, strict=True), strict=True))
    table = pa.table(columns | label_columns(labels))
    rows = pa.concat_tables(table.append_column("layer", pa.repeat(layer, len(table))) for layer in layers)
    owner, token_index = np.array(owners), table["token_index"].to_numpy()

    def read(numbers: np.ndarray) -> np.ndarray:
        vectors = np.empty((len(numbers), width), np.float32)
        layer_numbers, mark_numbers = np.divmod(numbers, len(table))
        # Rows ascend, so those of one trace and layer are neighbours and each file is opened once.
        starts = np.flatnonzero(np.diff(layer_numbers * len(ids) + owner[mark_numbers], prepend=-1))
        for start, end in zip(starts, [*starts[1:], len(numbers)], strict=False):
            id, layer = ids[owner[mark_numbers[start]]], layers[layer_numbers[start]]
            vectors[start:end] = run.vectors(id, layer, token_index[mark_numbers[start:end]])
        return vectors

    return ActivationDataset(rows, read, width, run.manifest.environment)


def label_columns(rows: Sequence[Mapping[str, LabelValue | tuple[LabelValue, ...]]]) -> dict[str, pa.Array]:
    """A `label_<name>` column for every label of any row: boolean if all its values are, else float."""
    columns = {}
    LabelShapes(rows)
    for name in sorted({name for row in rows for name in row}):
        values = [row.get(name) for row in rows]
        flat = (item for value in values for item in (value if isinstance(value, tuple) else (value,)))
        kind = pa.float64() if any(isinstance(item, float) for item in flat) else pa.bool_()
        if any(isinstance(value, tuple) for value in values):
            column = pa.array(values, pa.list_(pa.float64())).cast(pa.list_(kind))
        else:
            column = pa.array(values, pa.float64()).cast(kind)
        columns[LABEL_PREFIX + name] = column
    return columns
