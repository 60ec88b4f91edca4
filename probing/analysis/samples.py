"""From a dataset's rows to labelled samples, in an order that does not depend on the order of the rows."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from probing.dataset import LABEL_PREFIX, ActivationDataset, Site
from probing.errors import Refusal
from probing.probe import pooled
from probing.report import Counts
from probing.settings import Pooling, ProbeSettings

_MOST_GROUPS = 1000
_LARGEST_VALUE = 1e15  # Squares must stay finite in float32.


@dataclass(frozen=True)
class Samples:
    """The samples of one site, sorted by instance and trace. Ids are numbered in sorted order over the dataset."""

    rows: np.ndarray
    """Dataset rows; sample `i` pools `rows[starts[i]:starts[i + 1]]`."""
    starts: np.ndarray
    labels: np.ndarray
    instances: np.ndarray
    traces: np.ndarray
    groups: np.ndarray
    tokens: np.ndarray
    """`[measures, N]`: where in its trace each sample lies, by what was known when it was taken."""
    turns: np.ndarray
    """`[measures, N]`: the same in turns."""

    def pool(self, vectors: np.ndarray) -> np.ndarray:
        """Samples `[N, width]` from the vectors of `rows`."""
        if len(self.starts) == len(self.rows):
            return vectors
        return np.stack([pooled(part, "mean") for part in np.split(vectors, self.starts[1:])])

    @property
    def counts(self) -> Counts:
        positives, instances = int(self.labels.sum()), len(np.unique(self.instances))
        return Counts(positives=positives, negatives=len(self.labels) - positives, instances=instances)

    def shortage(self, folds: int) -> str | None:
        """Why there is too little here to cross-validate, if there is."""
        each = max(4, folds)
        positive, negative = (len(np.unique(self.instances[side])) for side in (self.labels, ~self.labels))
        if min(positive, negative) >= each and self.counts.instances >= 2 * each:
            return None
        return (
            f"{self.counts}, of which {positive} hold a positive and {negative} a negative; "
            f"{folds} folds need {2 * each} instances, and each class in {each} of them"
        )


class LabelledRows:
    """A dataset seen through one label."""

    def __init__(self, dataset: ActivationDataset, settings: ProbeSettings) -> None:
        self.dataset, rows = dataset, dataset.rows
        self.label = _label_name(dataset, settings.label)
        self.values = _binary(rows[LABEL_PREFIX + self.label], self.label, settings.threshold)
        self.instance_ids, self.instances = _numbered(rows["instance_id"])
        self.group_ids, self.groups = _numbered(rows["group"].fill_null(""))
        memberships = np.unique(self.instances * len(self.group_ids) + self.groups)
        # True of repositories; false of conditions, which each instance occurs in several of.
        self.groups_hold_instances = len(memberships) == len(self.instance_ids)
        if (shared := (np.bincount(memberships % len(self.group_ids)) > 1).sum()) > _MOST_GROUPS:
            raise Refusal(f"{shared} groups hold several instances, and the group baseline takes {_MOST_GROUPS}.")
        names, by_name = _numbered(rows["trace_id"])
        self.traces = np.unique(self.instances * len(names) + by_name, return_inverse=True)[1]
        self.turns, self.tokens = rows["turn"].to_numpy(), rows["token_index"].to_numpy()
        self.last_turn, self.last_token = self._per_trace_max(self.turns), self._per_trace_max(self.tokens)
        highest = self._per_trace_max(self.values)
        self.per_call = bool((self.values != highest[self.traces]).any())
        self.pooling: Pooling = "each" if self.per_call else settings.pooling
        self.up_to_turn = settings.up_to_turn
        self.unlabelled_traces = int((highest < 0).sum())

    def _per_trace_max(self, values: np.ndarray) -> np.ndarray:
        highest = np.full(self.traces.max() + 1, -1)
        np.maximum.at(highest, self.traces, values)
        return highest

    def unlabelled(self, site: Site) -> int:
        """How many samples the site loses to missing labels."""
        rows = self.dataset.rows_at(site)
        missing = rows[self.values[rows] < 0]
        return len(missing if self.pooling == "each" else np.unique(self.traces[missing]))

    def samples(self, site: Site, at_turn: int | None = None, instances: np.ndarray | None = None) -> Samples:
        """The site's labelled samples. With `at_turn`, those of the traces still running then, as known then."""
        horizon = self.up_to_turn if at_turn is None else at_turn
        rows = self.dataset.rows_at(site)
        rows = rows[self.values[rows] >= 0]
        if instances is not None:
            rows = rows[np.isin(self.instances[rows], instances)]
        if horizon is not None:
            rows = rows[self.turns[rows] <= horizon]
        if at_turn is not None:
            reached = self.turns[rows] if self.pooling == "each" else self.last_turn[self.traces[rows]]
            rows = rows[reached >= at_turn]
        rows = rows[np.lexsort((self.turns[rows], self.tokens[rows], self.traces[rows]))]
        opens = np.diff(self.traces[rows], prepend=-1) != 0
        if (repeated := ~opens & (np.diff(self.tokens[rows], prepend=-1) == 0)).any():
            raise Refusal(f"{repeated.sum()} rows at {site} repeat a token, first in {self._trace(rows[repeated][0])}.")

        if self.pooling in ("first", "last"):
            rows = rows[opens if self.pooling == "first" else np.roll(opens, -1)]
        starts = np.flatnonzero(opens) if self.pooling == "mean" else np.arange(len(rows))
        sizes = np.diff(starts, append=len(rows))
        first, last = rows[starts], rows[starts + sizes - 1]
        traces = self.traces[first]
        tokens = [np.add.reduceat(self.tokens[rows], starts) / sizes, self.tokens[first], self.tokens[last]]
        turns = [self.turns[last] + 1, sizes]
        # A baseline may know what the probe could: how the trace ended only if the sample reaches its end.
        if self.pooling in ("mean", "last"):
            turns.append(np.minimum(self.last_turn[traces], np.inf if horizon is None else horizon) + 1)
            if horizon is None:
                tokens.append(self.last_token[traces])
        labels, instances, groups = self.values[first] == 1, self.instances[first], self.groups[first]
        return Samples(rows, starts, labels, instances, traces, groups, np.array(tokens), np.array(turns, float))

    def vectors(self, site: Site, rows: np.ndarray) -> np.ndarray:
        vectors = self.dataset.vectors(rows)
        if vectors.shape[1] != self.dataset.width:
            raise Refusal(f"The dataset mixes vectors of widths {self.dataset.width} and {vectors.shape[1]} ({site}).")
        if (bad := ~(np.maximum(vectors.max(1), -vectors.min(1)) < _LARGEST_VALUE)).any():
            raise Refusal(
                f"{bad.sum()} of {len(rows)} vectors at {site} hold NaN, infinite or overflowing values, "
                f"first in {self._trace(rows[bad][0])}."
            )
        return vectors

    def _trace(self, row: int) -> str:
        return f"trace {self.dataset.rows['trace_id'][row].as_py()!r}"


def _numbered(column: pa.ChunkedArray) -> tuple[list[str], np.ndarray]:
    names = column.unique().sort()
    return names.to_pylist(), pc.index_in(column, names).to_numpy().astype(np.int64)


def _label_name(dataset: ActivationDataset, name: str | None) -> str:
    if not len(dataset.rows) or not dataset.labels:
        raise Refusal(f"Nothing to probe: the dataset has {len(dataset.rows)} rows and {len(dataset.labels)} labels.")
    if name is None and len(dataset.labels) == 1:
        return dataset.labels[0]
    if name is None or name not in dataset.labels:
        problem = "Name a label" if name is None else f"There is no label {name!r}"
        raise Refusal(f"{problem}. The choices: {', '.join(dataset.labels)}.")
    return name


def _binary(column: pa.ChunkedArray, name: str, threshold: float | None) -> np.ndarray:
    """1, 0, or -1 where the label is missing."""
    try:
        if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
            text = pc.utf8_trim_whitespace(column)
            column = pc.if_else(pc.equal(text, ""), None, text).cast(pa.bool_() if threshold is None else pa.float64())
        values = column.cast(pa.float64()).to_numpy()
    except pa.ArrowException as error:
        raise Refusal(f"The label {name!r} must be true or false, or a number: {error}") from error
    missing = np.isnan(values)
    if missing.all():
        raise Refusal(f"The label {name!r} is missing in all {len(values)} rows.")
    distinct = np.unique(values[~missing])
    if threshold is None and not np.isin(distinct, (0, 1)).all():
        raise Refusal(
            f"The label {name!r} has {len(distinct)} values from {distinct[0]:g} to {distinct[-1]:g}, not only 0 and 1."
            " Say where positives begin with --threshold."
        )
    return np.where(missing, -1, values >= (1 if threshold is None else threshold))
