"""`--column FIELD=NAME` and `--label NAME=VALUE`: rows whose fields have other names, or that lack their label."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from agents.errors import UserError, located
from harness.runs.label_files import label_name, written_label
from probing.dataset import LABEL_PREFIX
from tasks.rows import folded

Row = dict[str, Any]
COLUMNS_SHOWN = 30


class Fields:
    """The `fields` that a command reads, besides any `label_<name>`, and the `columns` that some are read from.

    Names match in any letter case, and `info.reward` names a field inside another.
    """

    def __init__(self, fields: Collection[str], columns: Mapping[str, str]) -> None:
        self._fields = fields
        self._columns = {folded(field): name.strip() for field, name in columns.items()}
        for field in self._columns:
            if field not in fields and not field.startswith(LABEL_PREFIX):
                raise UserError(f"--column {field}=...: the fields are {', '.join(fields)} and {LABEL_PREFIX}NAME")
        self._used: set[str] = set()
        self._seen: dict[str, None] = {}

    def renamed(self, row: Mapping[str, Any]) -> Row:
        """With each field under its own name. A column that `--column` displaces stays, under a name that says so."""
        self._seen |= dict.fromkeys(row)
        taken = {field: found for field, name in self._columns.items() if (found := _look_up(row, name))}
        self._used |= taken.keys()
        moved = {key for key, _ in taken.values()}
        renamed: Row = {}
        for key, value in row.items():
            if key in moved:
                continue
            name = folded(key) if folded(key) in self._fields else key
            name = f"{key} (replaced by --column)" if name in self._columns else name
            if name in renamed:
                raise UserError(f"the field {name!r} is given twice")
            renamed[name] = value
        return renamed | {field: value for field, (_, value) in taken.items()}

    def check_found(self) -> None:
        """Once all rows are `renamed`, refuse a `--column` that none of them has."""
        for field, name in self._columns.items():
            if self._seen and field not in self._used:
                raise UserError(f"--column {field}={name}: no row has that column; found {_listed(self._seen)}")


def missing_field(field: str, found: Iterable[str]) -> UserError:
    """The refusal of a row that lacks `field`, and has the columns `found`."""
    return UserError(f"there is no `{field}`; found {_listed(found)}. If one of these is it, add --column {field}=NAME")


def given_labels(labels: Mapping[str, Any], sources: int) -> list[dict[str, Any]]:
    """What `--label` gives the rows of each source: one value for all, or one for each, such as `0,1`."""
    given: list[dict[str, Any]] = [{} for _ in range(sources)]
    for name, text in labels.items():
        values = text if isinstance(text, list) else str(text).split(",")
        if len(values) not in (1, sources):
            raise UserError(f"--label {name}={text}: give one value, or one for each of the {sources} sources")
        with located("--label"):
            for own, value in zip(given, values * sources, strict=False):
                own[label_name(name)] = written_label(name, value)
    return given


def with_given(own: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A row's labels with those of `--label`, which may not contradict them."""
    for name, value in given.items():
        if own.get(name) not in (None, value):
            raise UserError(f"its {name} is {own[name]}, but --label says {value}")
    return {**own, **given}


def _look_up(row: Mapping[str, Any], name: str) -> tuple[str | None, Any] | None:
    """The row's key, unless the value is from inside another, and the value."""
    keys = {folded(key): key for key in row}
    if (key := name if name in row else keys.get(folded(name))) is not None:
        return key, row[key]
    outer, _, inner = name.partition(".")
    within = row.get(keys.get(folded(outer), outer))
    found = _look_up(within, inner) if inner and isinstance(within, dict) else None
    return found and (None, found[1])


def _listed(names: Iterable[str]) -> str:
    shown = [f"`{name:.60}`" for name in names]
    return ", ".join(shown[:COLUMNS_SHOWN]) + " and more" * (len(shown) > COLUMNS_SHOWN) or "no field"
