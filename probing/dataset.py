"""Captured vectors with their labels: the metadata in memory, the vectors read one site at a time."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import ArrayLike

from probing.changes import environment_changes
from probing.errors import Refusal
from probing.files import atomic_file

FORMAT_VERSION = 1
LABEL_PREFIX = "label_"
COLUMNS = {
    "trace_id": pa.string(),
    "instance_id": pa.string(),
    "group": pa.string(),
    "turn": pa.int64(),
    "position": pa.string(),
    "token_index": pa.int64(),
    "layer": pa.int64(),
    "retokenised": pa.bool_(),
}
TOOL = "tool"
"""The column that names the tool of each call, at `pre_tool`."""
LARGEST_VALUE = 1e15  # Squares must stay finite in float32.
METADATA_KEY = b"rollprobe"
_VALUES_PER_BATCH = 4_000_000

Reader = Callable[[np.ndarray], np.ndarray]
"""Ascending row numbers, all of one site, to their vectors `[rows, width]`."""


class Site(NamedTuple):
    layer: int
    position: str

    def __str__(self) -> str:
        return f"layer {self.layer} {self.position}"


class TraceTokens(NamedTuple):
    """A trace as it can be known without activations. The arrays have one entry for each token."""

    ids: Sequence[int] | np.ndarray
    logprobs: np.ndarray | None = None
    """NaN where the token was not sampled."""
    entropies: np.ndarray | None = None
    """Of the distribution that the token was drawn from."""
    prompt_length: int | None = None
    """Of the first prompt. If unknown, it is taken to end at the trace's first captured token."""


TokenReader = Callable[[Collection[str]], Iterable[tuple[str, TraceTokens]]]
"""From the ids of traces to each with its tokens, in any order. Traces whose tokens are unknown are passed over."""


@dataclass(frozen=True, eq=False)
class ActivationDataset:
    """One row per captured vector.

    `rows` has the columns of `COLUMNS` and any number of `label_<name>` columns, null where the label is undefined.
    `group` may be null too. `retokenised` is true of traces that came as text, and null or left out if unknown.
    `environment` is JSON that says what produced the vectors (model, dtype, kernels): datasets merge only if theirs
    are equal, so it should hold nothing else. Any other column of text, numbers or booleans can serve as a control,
    and those named in `controls` do by default.
    """

    rows: pa.Table
    read: Reader
    width: int
    environment: Mapping[str, Any]
    merged_from: Mapping[str, tuple[int, str]] = field(default_factory=dict)
    controls: tuple[str, ...] = ()
    tokens: TokenReader = lambda trace_ids: ()

    def __post_init__(self) -> None:
        given = {"retokenised": pa.nulls(len(self.rows))} | {name: self.rows[name] for name in self.rows.column_names}
        if absent := [name for name in COLUMNS if name not in given]:
            raise Refusal(f"The dataset lacks the columns {', '.join(absent)}; it has {self.rows.column_names}.")
        columns = {name: _typed(given[name], name) for name in COLUMNS}
        others = {name: column for name, column in given.items() if name not in COLUMNS and _is_kept(name, column.type)}
        object.__setattr__(self, "rows", pa.table(columns | others))

    @classmethod
    def from_arrays(
        cls,
        columns: Mapping[str, Any],
        vectors: ArrayLike,
        environment: Mapping[str, Any] | None = None,
        controls: Sequence[str] = (),
        tokens: Mapping[str, TraceTokens] | None = None,
    ) -> Self:
        """A dataset held in memory: `vectors[i]` belongs to row `i` of `columns`, and `tokens` are by trace id."""
        rows, array = pa.table(dict(columns)), np.asarray(vectors)
        if array.ndim != 2 or len(array) != len(rows):
            raise Refusal(f"{len(rows)} rows need vectors of shape ({len(rows)}, width), not {array.shape}.")
        known = {str(id): found for id, found in (tokens or {}).items()}

        def read_tokens(trace_ids: Collection[str]) -> Iterator[tuple[str, TraceTokens]]:
            return ((id, known[id]) for id in trace_ids if id in known)

        return cls(rows, array.__getitem__, array.shape[1], environment or {}, {}, tuple(controls), read_tokens)

    def __repr__(self) -> str:
        labels = [name.removeprefix(LABEL_PREFIX) for name in self.rows.column_names if name.startswith(LABEL_PREFIX)]
        size = f"{len(self.rows)} vectors of width {self.width} at {len(self.sites)} sites"
        return f"<ActivationDataset: {size}; labels {labels}>"

    @property
    def sites(self) -> list[Site]:
        pairs = self.rows.group_by(["layer", "position"]).aggregate([])
        return sorted(Site(**pair) for pair in pairs.to_pylist())

    @property
    def labels(self) -> list[str]:
        names = self.rows.column_names
        return sorted(name.removeprefix(LABEL_PREFIX) for name in names if name.startswith(LABEL_PREFIX))

    def column(self, name: str) -> pa.ChunkedArray:
        """The label of this name, or else the column."""
        names = self.rows.column_names
        if found := next((each for each in (LABEL_PREFIX + name, name) if each in names), None):
            return self.rows[found]
        choices = [each.removeprefix(LABEL_PREFIX) for each in names if each not in COLUMNS]
        raise Refusal(f"There is no label or column {name!r}. The choices: {', '.join(choices)}.")

    def source_of(self, trace_id: str) -> tuple[int, str]:
        """The number of the merged part that a trace came from, and its id there."""
        return self.merged_from.get(trace_id, (0, trace_id))

    def rows_at(self, site: Site) -> np.ndarray:
        """The row numbers of a site, ascending."""
        here = pc.and_(pc.equal(self.rows["layer"], site.layer), pc.equal(self.rows["position"], site.position))
        return np.flatnonzero(here.to_numpy())

    def vectors(self, row_numbers: np.ndarray) -> np.ndarray:
        """The float32 vectors of some rows of one site, in the order asked for."""
        ascending, back = np.unique(row_numbers, return_inverse=True)
        vectors = np.asarray(self.read(ascending), dtype=np.float32)
        return vectors if np.array_equal(ascending, row_numbers) else vectors[back]

    def write_parquet(self, path: str | Path) -> None:
        """Write activations.parquet atomically. No row group spans two sites, so a site can be read alone."""
        header = json.dumps(
            {"format_version": FORMAT_VERSION, "environment": dict(self.environment), "controls": self.controls}
        )
        column = pa.field("activation", pa.list_(pa.float32(), self.width))
        schema = self.rows.schema.insert(len(COLUMNS), column).with_metadata({METADATA_KEY: header})
        step = max(1, _VALUES_PER_BATCH // self.width)
        with (
            atomic_file(Path(path), durable=False) as file,
            pq.ParquetWriter(file, schema, use_dictionary=self.rows.column_names) as writer,
        ):
            for site in self.sites:
                numbers = self.rows_at(site)
                for chunk in np.split(numbers, range(step, len(numbers), step)):
                    vectors = pa.FixedSizeListArray.from_arrays(self.vectors(chunk).ravel(), self.width)
                    writer.write_table(self.rows.take(chunk).add_column(len(COLUMNS), column, vectors))

    @classmethod
    def read_parquet(cls, path: str | Path) -> Self:
        """Open activations.parquet, in any row order, without reading its vectors."""
        try:
            file = pq.ParquetFile(path)
            names = file.schema_arrow.names
            rows = file.read([column.name for column in file.schema_arrow if _is_kept(column.name, column.type)])
            header = json.loads((file.schema_arrow.metadata or {}).get(METADATA_KEY, b"{}"))
        except (OSError, ValueError, pa.ArrowException) as error:
            raise Refusal(f"{path} cannot be read as parquet: {error}") from error
        if header.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
            raise Refusal(f"{path} has format {header['format_version']}; this version reads {FORMAT_VERSION}.")
        if "activation" not in names:
            raise Refusal(f"{path} has no `activation` column; it has {', '.join(names)}.")
        if not len(rows):
            raise Refusal(f"{path} has no rows.")
        vectors = _ParquetVectors(path, file)
        return cls(rows, vectors, vectors.width, header.get("environment", {}), {}, tuple(header.get("controls", ())))

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        """Several datasets as one. Attempts at an instance keep its id, so they stay in one fold."""
        first = parts[0]
        if len(parts) == 1:
            return first
        for part in parts[1:]:
            if part.width != first.width:
                raise Refusal(f"Datasets of widths {first.width} and {part.width} cannot be merged.")
            if changes := environment_changes(first.environment, part.environment):
                raise Refusal(f"Datasets from different models or environments cannot be merged: {'; '.join(changes)}.")
        tables = [
            # Two runs may give the same id to different traces.
            part.rows.set_column(0, "trace_id", pc.binary_join_element_wise(part.rows["trace_id"], str(number), "@"))
            for number, part in enumerate(parts)
        ]
        try:
            rows = pa.concat_tables(tables, promote_options="permissive")
        except pa.ArrowException as error:
            raise Refusal(f"A label or column has different types in the datasets: {error}") from error
        starts = np.cumsum([0, *map(len, tables)])

        def read(numbers: np.ndarray) -> np.ndarray:
            shares = zip(parts, np.split(numbers, np.searchsorted(numbers, starts[1:-1])), starts[:-1], strict=True)
            return np.concatenate([part.read(share - start) for part, share, start in shares if len(share)])

        merged_from = {
            new: (number, old)
            for number, (part, table) in enumerate(zip(parts, tables, strict=True))
            for new, old in zip(*(t["trace_id"].unique().to_pylist() for t in (table, part.rows)), strict=True)
        }

        def read_tokens(trace_ids: Collection[str]) -> Iterator[tuple[str, TraceTokens]]:
            wanted: dict[int, dict[str, str]] = defaultdict(dict)
            for id in trace_ids:
                number, own = merged_from[id]
                wanted[number][own] = id
            for number, names in wanted.items():
                yield from ((names[own], found) for own, found in parts[number].tokens(names))

        controls = tuple(dict.fromkeys(name for part in parts for name in part.controls))
        return cls(rows, read, first.width, first.environment, merged_from, controls, read_tokens)


def _is_kept(name: str, kind: pa.DataType) -> bool:
    return name in COLUMNS or name.startswith(LABEL_PREFIX) or not (pa.types.is_nested(kind) or name == "activation")


def _typed(column: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
    if column.null_count and name not in ("group", "retokenised"):
        raise Refusal(f"The column {name} is empty in {column.null_count} of {len(column)} rows.")
    try:
        return column.cast(COLUMNS[name])
    except pa.ArrowException as error:
        raise Refusal(f"The column {name} must hold {COLUMNS[name]} values: {error}") from error


class _ParquetVectors:
    """Reads only the row groups that hold the rows asked for, a bounded batch at a time."""

    def __init__(self, path: str | Path, file: pq.ParquetFile) -> None:
        self.path, self.file = path, file
        self.starts = np.cumsum([0] + [file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)])
        first = next(file.iter_batches(1, columns=["activation"]))[0][0].as_py()
        if not isinstance(first, list) or not first:
            raise Refusal(f"{path}: `activation` must hold lists of numbers, but its first row is {first!r:.40}.")
        self.width = len(first)

    def __call__(self, numbers: np.ndarray) -> np.ndarray:
        vectors = np.empty((len(numbers), self.width), np.float32)
        step = max(1, _VALUES_PER_BATCH // self.width)
        try:
            for group in np.unique(np.searchsorted(self.starts, numbers, side="right") - 1):
                start = self.starts[group]
                for batch in self.file.iter_batches(step, row_groups=[group], columns=["activation"]):
                    low, high = np.searchsorted(numbers, [start, start + len(batch)])
                    vectors[low:high] = self._matrix(batch[0].take(numbers[low:high] - start))
                    start += len(batch)
        except (OSError, pa.ArrowException) as error:
            raise Refusal(f"{self.path} is damaged: {error}") from error
        return vectors

    def _matrix(self, lists: pa.Array) -> np.ndarray:
        widths = set(pc.list_value_length(lists).fill_null(0).unique().to_pylist()) | {self.width}
        if len(widths) > 1:
            raise Refusal(f"{self.path} mixes vectors of widths {sorted(widths)}.")
        return lists.flatten().cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False).reshape(-1, self.width)
