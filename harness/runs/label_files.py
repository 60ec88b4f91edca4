"""Labels as people write them in files, and which traces the rows of such a file are about."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from logging import getLogger
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from agents.errors import UserError
from tasks.rows import read_rows

MISSING = ("", "na", "n/a", "#n/a", "<na>", "null", "none")
"""As R, spreadsheets, pandas, SQL and Python write a missing value."""
WORDS = {"true": True, "yes": True, "false": False, "no": False} | dict.fromkeys(MISSING)
INDEX_COLUMN = re.compile(r"unnamed: ?[\d.]+|__index_level_\d+__|\s*", re.IGNORECASE)
"""How the row numbers of a pandas table are saved. They would pass for a numeric label."""
_NUMBER = re.compile(r"\s*[-+]?[\d.,]*\d\s?%?\s*")
"""Also those that `float` refuses, such as 0,25."""
_REMARKS = re.compile(r"(remark|note|comment)s?")


def label_value(label: Any) -> bool | float | None:
    """A label as people write it in a file."""
    if isinstance(label, str):
        label = WORDS.get(label.strip().lower(), label)
    try:
        number = math.nan if label is None else float(label)
    except (TypeError, ValueError, OverflowError):
        number = math.inf
    if math.isinf(number):
        raise ValueError("a label is true/false, yes/no, a number such as 0.25, or empty")
    return None if math.isnan(number) else bool(number) if number in (0, 1) else number


def written_label(name: str, value: Any) -> Any:
    """One value, or a list with one for each call."""
    if isinstance(value, list):
        return [written_label(name, item) for item in value]
    try:
        return value if isinstance(value, float) else label_value(value)
    except ValueError as error:
        raise UserError(f"{name} = {value!r:.60}: {error}") from error


class LabelRow(BaseModel):
    """Other columns are labels, or remarks."""

    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True, str_strip_whitespace=True)

    id: str | None = Field(None, validation_alias=AliasChoices("id", "trace_id"))
    instance_id: str | None = None
    attempt: int | None = None
    group: str | None = None


class Named(NamedTuple):
    """What a row can know a trace by."""

    source: str
    """Unique among the traces."""
    ids: Collection[str]
    instance_id: str
    attempt: int | None


class Match(NamedTuple):
    place: int
    row: LabelRow
    labels: dict[str, Any]
    """Those that the row has a cell for."""


class LabelFile:
    """Rows of ids and labels. One with an `id` is about one trace; one with only an `instance_id`, about all of its."""

    def __init__(self, path: Path) -> None:
        self.path, self._rows = path, read_rows(path, LabelRow, unique=None)
        columns = defaultdict(list)
        for row in self._rows:
            for name, value in (row.model_extra or {}).items():
                columns[name].append(value)
        self._unread = {name: why for name, values in columns.items() if (why := _why_no_label(name, values))}
        self.names = list(dict.fromkeys(label_name(name) for name in columns if name not in self._unread))

    @property
    def unread_columns(self) -> tuple[str, ...]:
        """Those that are no labels, each with the reason."""
        return tuple(f"`{name}` ({why})" for name, why in self._unread.items())

    def matches(self, traces: Sequence[Named]) -> Iterator[Match]:
        """Each row with each trace that it is about."""
        path, rows = self.path, self._rows
        by_id, by_instance = defaultdict(list), defaultdict(list)
        for place, trace in enumerate(traces):
            for name in {trace.source, *trace.ids}:
                by_id[name].append(place)
            by_instance[trace.instance_id].append(place)
        unmatched, given = [], dict[tuple[int, str], Any]()
        for row in rows:
            if not (key := row.id or row.instance_id):
                has = f"{row.model_dump(exclude_none=True)!r:.160}"
                raise UserError(f"{path}: each row needs an `id` or an `instance_id`, but one has only {has}")
            places = (by_id[key] or by_instance[key]) if row.id else by_instance[key]
            if row.attempt is not None:
                places = [place for place in places if traces[place].attempt in (None, row.attempt)]
            if row.id and len(places) > 1:
                first, second = (traces[place].source for place in places[:2])
                raise UserError(f"{path}: the id {key!r} fits both {first} and {second}; use those as ids")
            if not places:
                unmatched.append(key)
            cells = {name: value for name, value in (row.model_extra or {}).items() if name not in self._unread}
            try:
                labels = {label_name(name): written_label(name, value) for name, value in cells.items()}
            except UserError as error:
                raise UserError(f"{path}, {key}: {error}; correct it, or remove the column") from error
            for place in places:
                trace = traces[place]
                if any(given.setdefault((place, name), value) != value for name, value in labels.items()):
                    raise UserError(f"{path}: two rows give {trace.source} different labels; give each its own `id`")
                if row.instance_id and trace.instance_id not in ("", row.instance_id):
                    raise UserError(
                        f"{path}: {trace.source} is of the instance {trace.instance_id}, not {row.instance_id}"
                    )
                yield Match(place, row, labels)
        if len(unmatched) == len(rows):
            example = next(filter(None, traces[0].ids), traces[0].source)
            raise UserError(f"no row of {path} names a trace: it has ids like {unmatched[0]!r}, the traces {example!r}")
        if unmatched:
            getLogger(__name__).warning("%d rows of %s name no trace, such as %r", len(unmatched), path, unmatched[0])


def _why_no_label(name: str, values: list[Any]) -> str | None:
    """A few words among labels are slips, which must stop the command and not hide the column."""
    if INDEX_COLUMN.fullmatch(name):
        return "no name"
    texts, labels = [], 0
    for value in values:
        try:
            labels += written_label(name, value) is not None
        except UserError:
            if _NUMBER.fullmatch(str(value)):
                return None
            texts.append(value)
    if len(texts) > labels or (texts and _REMARKS.fullmatch(label_name(name))):
        return f"text, such as {texts[0]!r:.40}"
    return None


def label_name(name: str) -> str:
    return "_".join(re.split(r"[\s./-]+", name.strip().lower())).removeprefix("label_")
