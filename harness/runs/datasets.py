"""Runs as datasets for probing."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from logging import getLogger
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from agents.errors import UserError
from harness.common.arguments import OneOrMorePaths, as_paths
from harness.runs.chances import CHANCE, continuations
from harness.runs.columns import ByInstance, default_columns, named_columns
from harness.runs.labels import LabelShapes, label_at
from harness.runs.manifest import Kind
from harness.runs.store import Run
from harness.runs.stored import LabelValue
from probing.dataset import COLUMNS, LABEL_PREFIX, TOOL, ActivationDataset, TraceTokens
from tasks.rows import folded

ACTIVATIONS_FILE, TRACES_FILE = "activations.parquet", "traces.parquet"


def load_dataset(paths: OneOrMorePaths, columns: Collection[str] = ()) -> ActivationDataset:
    """Open runs, exported folders or activations.parquet files as one dataset. Vectors are read a site at a time.

    `columns` names fields of the task's instances, or columns of a prompts file, to add to the default controls.
    """
    sources = as_paths(paths)
    if not sources or len({source.resolve() for source in sources}) < len(sources):
        raise UserError("name at least one dataset, and each only once")
    return ActivationDataset.merge([_open(source, columns) for source in sources])


def _open(path: Path, columns: Collection[str]) -> ActivationDataset:
    if (run := Run(path)).exists:
        if run.manifest.kind is Kind.REPLAY or run.manifest.is_steered:
            what = "a replay" if run.manifest.replay else "steered"
            getLogger(__name__).warning("%s is %s, so a probe may find the steering itself in its vectors", path, what)
        if note := run.open_note:
            getLogger(__name__).warning(note)
        return run_dataset(run, columns=columns)
    file = path / ACTIVATIONS_FILE if path.is_dir() else path
    if not file.is_file():
        raise UserError(f"{path} is neither a run nor an exported {ACTIVATIONS_FILE}")
    dataset, traces = ActivationDataset.read_parquet(file), file.with_name(TRACES_FILE)
    return replace(dataset, tokens=partial(_exported_tokens, traces)) if traces.is_file() else dataset


def _exported_tokens(path: Path, trace_ids: Collection[str]) -> Iterator[tuple[str, TraceTokens]]:
    missing = set(trace_ids)
    try:
        file = pq.ParquetFile(path)
        more = [name for name in ("logprobs", "entropies") if name in file.schema_arrow.names]
        for batch in file.iter_batches(64, columns=["trace_id", "token_ids", *more]):
            for row, id in enumerate(batch["trace_id"].to_pylist()):
                if id in missing:
                    missing.remove(id)
                    lists = (batch[name][row].values for name in ("token_ids", *more))
                    ids, *rest = (None if own is None else own.to_numpy(zero_copy_only=False) for own in lists)
                    yield id, TraceTokens(np.asarray(ids), **dict(zip(more, rest, strict=True)))
    except (OSError, KeyError, pa.ArrowException) as error:
        raise UserError(f"the traces' tokens cannot be read from {path}: {error}") from error
    if missing:
        raise UserError(f"{path} lacks the trace {min(missing)}, so it is not from the same export as the activations")


def _stored_tokens(run: Run, trace_ids: Collection[str]) -> Iterator[tuple[str, TraceTokens]]:
    for id in trace_ids:
        trace, confidence = run.trace(id).trace, run.confidence(id)
        logprobs, entropies = (confidence.logprobs, confidence.entropies) if confidence else (None, None)
        yield id, TraceTokens(trace.token_ids, logprobs, entropies, trace.turns[0].start if trace.turns else None)


def run_dataset(run: Run, ids: Sequence[str] = (), columns: Collection[str] | None = None) -> ActivationDataset:
    """One row for each mark of each trace at each layer. By default, of all traces.

    It has the task's controls only if `columns` is given, since finding those can mean loading the task's data.
    """
    ids, layers, width = ids or run.ids(), run.manifest.layers, run.manifest.width
    marks, labels, owners, tools, recorded, given = [], [], [], [], {}, {}
    # The continuations of a fork have the same vector there, so one stands for all.
    chances = {own.ids[0]: own.chance for own in continuations(run).values()}
    for number, stored in enumerate(map(run.trace, ids)):
        held, turns = run.labels(stored.id), stored.trace.turns
        merged, recorded[stored.instance_id] = held.merged, stored.columns
        given[stored.id] = {name: held.columns.get(folded(name)) for name in columns or ()}
        for mark in stored.trace.marks:
            place = (mark.turn, mark.position.value, mark.token_index)
            marks.append((stored.id, stored.instance_id, stored.group, *place, run.manifest.is_retokenised(stored)))
            labels.append({name: label_at(value, stored.trace, mark) for name, value in merged.items()})
            if stored.id in chances and stored.replay and mark == stored.replay.fork:
                labels[-1][CHANCE] = chances[stored.id]
            owners.append(number)
            tools.append(None if mark.action is None else turns[mark.turn].actions[mark.action].call.name)
    if not marks:
        raise UserError(f"{run.path} holds no activations")
    places = dict(zip([name for name in COLUMNS if name != "layer"], zip(*marks, strict=True), strict=True))
    controls = _instance_columns(
        {} if columns is None else default_columns(run.manifest, recorded), places["instance_id"]
    )
    known = label_columns(labels) | controls | ({TOOL: pa.array(tools)} if any(tools) else {})
    unknown = [name for name in columns or () if {name, LABEL_PREFIX + name}.isdisjoint([*COLUMNS, *known])]
    known |= _instance_columns(
        {id: {name: own[name] for name in unknown} for id, own in given.items()}, places["trace_id"]
    )
    table = pa.table(places | known | _instance_columns(named_columns(run.manifest, unknown), places["instance_id"]))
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

    tokens = partial(_stored_tokens, run)
    return ActivationDataset(rows, read, width, run.manifest.environment, controls=tuple(controls), tokens=tokens)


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


def _instance_columns(by_instance: ByInstance, instance_ids: Sequence[str]) -> dict[str, pa.Array]:
    """A row for each of `instance_ids`. A column holds numbers if all its values are, and otherwise text."""
    rows, arrays = [by_instance.get(id, {}) for id in instance_ids], {}
    for name in dict.fromkeys(name for row in rows for name, value in row.items() if value is not None):
        values = [row.get(name) for row in rows]
        kind = str if any(isinstance(value, str) for value in values) else float
        taken = name in (*COLUMNS, TOOL, "activation") or name.startswith(LABEL_PREFIX)
        arrays["instance_" * taken + name] = pa.array([None if value is None else kind(value) for value in values])
    return arrays
