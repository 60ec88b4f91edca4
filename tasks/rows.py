"""The reader of every file of rows: a JSON array, JSON Lines, CSV or parquet. Also of TOML."""

import csv
import io
import math
import re
import tomllib
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, BaseModel, ValidationError
from pydantic_core import from_json

from agents.errors import UserError

MAX_FILE_BYTES = 2**31 - 1
"""HotpotQA's training file, the largest in real use, is a quarter of this. JSON may nest 200 deep."""
MAX_TOML_BYTES = 2**20
TITLE_ROWS = 10
"""How far down a header is looked for, to name a title above it."""
_QUOTING = 'check its quotes: the text "Hi" there is written as """Hi"" there"'

Located = Iterator[tuple[str, Any]]
"""Raw rows, each after its place in the file, such as "row 3"."""


def read_rows[Row: BaseModel](path: str | Path, model: type[Row], *, unique: str | None = "id") -> list[Row]:
    """Read a file into one `model` a row, or raise a UserError that gives the file, the row and the field.

    Column names match in any letter case. Blank rows are skipped, and an empty CSV cell is an absent value unless
    the field is required. Two rows may not have the same value of the field `unique`, if the model has it.
    """
    return validate_rows(path, raw_rows(Path(path), model), model, unique=unique)


def raw_rows(path: Path, model: type[BaseModel], columns: Iterable[str] = ()) -> Located:
    """A file's rows before any check. A header is known by the fields of `model`, or by these other `columns`."""
    data, suffix = _read_bytes(path), path.suffix.lower()
    if data.startswith(b"PAR1") or suffix == ".parquet":
        return _parquet_rows(path, data)
    text = _decode(path, data)
    if suffix in (".json", ".jsonl") or (suffix not in (".csv", ".tsv") and text.lstrip()[:1] in ("[", "{")):
        return _json_rows(path, text)
    return _csv_rows(path, text, model, {folded(name): (name, False) for name in columns} | _fields(model))


def read_document[Row: BaseModel](path: str | Path, model: type[Row]) -> Row:
    """Read a file that holds one JSON object."""
    path = Path(path)
    return _validate(str(path), _parse_json(str(path), _decode(path, _read_bytes(path))), model, _fields(model))


def read_toml(path: str | Path) -> dict[str, Any]:
    path = Path(path)
    try:
        return tomllib.loads(_decode(path, _read_bytes(path, MAX_TOML_BYTES, "1 MiB")))
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}") from error
    except RecursionError:
        raise UserError(f"{path} is nested too deeply") from None


def validate_rows[Row: BaseModel](
    source: str | Path, rows: Iterable[tuple[str, Any]], model: type[Row], *, unique: str | None = "id"
) -> list[Row]:
    """The checks of `read_rows`, for (place, row) pairs that come from elsewhere."""
    fields = _fields(model)
    records: list[Row] = []
    places: dict[object, str] = {}
    for place, row in rows:
        records.append(_validate(f"{source}, {place}", row, model, fields))
        key = getattr(records[-1], unique, None) if unique else None
        if key is not None and places.setdefault(key, place) != place:
            raise UserError(f"{source}, {place}: duplicate {unique} {key!r}, also in {places[key]}")
    if not records:
        raise UserError(f"{source} has no rows")
    return records


def _fields(model: type[BaseModel]) -> dict[str, tuple[str, bool]]:
    """Each accepted column name, case folded, with its exact spelling and whether it is required."""
    fields = {}
    for name, field in model.model_fields.items():
        alias = field.validation_alias
        for spelling in alias.choices if isinstance(alias, AliasChoices) else [alias or name]:
            fields[folded(str(spelling))] = (str(spelling), field.is_required())
    return fields


def folded(name: str) -> str:
    """A column's name in the spelling in which names are compared."""
    return name.strip().casefold().replace(" ", "_").replace("-", "_")


def _validate[Row: BaseModel](where: str, row: Any, model: type[Row], fields: Mapping[str, tuple[str, bool]]) -> Row:
    if not isinstance(row, dict):
        raise UserError(f"{where}: expected an object with named fields, found {type(row).__name__}")
    values: dict[str, Any] = {}
    for key, value in row.items():
        name = fields[folded(key)][0] if folded(key) in fields else key
        if name in values:
            raise UserError(f"{where}: field {name!r} is given twice")
        # NaN is how pandas writes an empty cell, and a field of text would take it as the word "nan".
        values[name] = None if isinstance(value, float) and math.isnan(value) else value
    while True:
        try:
            return model.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        if problem["type"] in ("list_type", "tuple_type", "dict_type") and isinstance(values.get(field), str):
            # A table can hold a list or an object only as JSON text.
            values[field] = _parse_json(f"{where}, field {field!r}", values[field])
            continue
        if problem["type"] == "missing":
            raise UserError(f"{where}: field {field!r} is missing; the row has {_brief(list(row))}")
        reason = problem["msg"].removeprefix("Value error, ")
        if field:
            raise UserError(f"{where}, field {field!r}: {reason} (found {_brief(problem['input'])})")
        raise UserError(f"{where}: {reason}")


def _brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 160 else text[:160] + "..."


def _read_bytes(path: Path, limit: int = MAX_FILE_BYTES, spelled: str = "2 GiB; split it") -> bytes:
    try:
        if path.stat().st_size > limit:
            raise UserError(f"{path} is larger than the limit of {spelled}")
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error


def _decode(path: Path, data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from error


def _parse_json(where: str, text: str) -> Any:
    try:
        return from_json(text)
    except ValueError as error:
        raise UserError(f"{where}: not valid JSON: {error}") from error


def numbered(rows: Iterable[Any]) -> Located:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _json_rows(path: Path, text: str) -> Located:
    if text.lstrip().startswith("["):
        yield from numbered(_parse_json(str(path), text))
    elif text.lstrip().partition("\n")[0].strip() == "{":
        yield "row 1", _parse_json(str(path), text)
    else:
        # Not splitlines, which also breaks at characters that JSON strings may hold, such as U+2028.
        for number, line in enumerate(io.StringIO(text, newline=None), 1):
            if line.strip():
                yield f"row {number}", _parse_json(f"{path}, row {number}", line)


def _csv_rows(path: Path, text: str, model: type[BaseModel], fields: Mapping[str, tuple[str, bool]]) -> Located:
    csv.field_size_limit(MAX_FILE_BYTES)

    def top_rows(delimiter: str) -> list[tuple[int, list[str]]]:
        rows = enumerate(csv.reader(io.StringIO(text[:65536], newline=""), delimiter=delimiter), 1)
        return list(islice(((n, row) for n, row in rows if "".join(row).strip(",; \t")), TITLE_ROWS)) or [(0, [])]

    def fit(names: list[str]) -> tuple[int, int]:
        return sum(folded(name) in fields for name in names), len(names)

    text = re.sub(r"\Asep=.(?=[\r\n])", "", text)  # Excel's hint, which becomes a blank row.
    tops = {each: top_rows(each) for each in ("\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|")}
    delimiter = max(tops, key=lambda each: fit(tops[each][0][1]))
    if not fit(tops[delimiter][0][1])[0]:
        _refuse_title(path, tops.values(), fields)
    # A leading space is part of a value, unless the header shows that one follows every separator.
    spaced = {name[:1] for name in tops[delimiter][0][1][1:]} == {" "}
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    header: list[str] = []
    number = end = 0
    try:
        for number, cells in enumerate(reader, 1):
            start, end = end, lines.tell()
            if not "".join(cells).strip():
                continue
            if header:
                if delimiter == "\t":
                    _refuse_swallowed_rows(f"{path}, row {number}", text[start:end], len(header))
                yield f"row {number}", _csv_row(f"{path}, row {number}", header, cells, fields)
                continue
            header = [name.strip() for name in cells]
            if len(set(filter(None, header))) < len(list(filter(None, header))):
                raise UserError(f"{path}, row {number}: a column name is given twice in {_brief(header)}")
            if model.model_config.get("extra") == "allow":
                # As pandas names them, so that a reader of all columns can say that it left these out.
                header = [name or f"Unnamed: {at}" for at, name in enumerate(header)]
    except csv.Error as error:
        raise UserError(f"{path}, row {number + 1}: not valid CSV ({error}); {_QUOTING}") from error


def _refuse_title(path: Path, tops: Iterable[list[tuple[int, list[str]]]], fields: Collection[str]) -> None:
    """`tops` are the first rows as each separator splits them. The very first names no field."""
    for (first, title), *others in tops:
        for number, cells in others:
            if any(folded(cell) in fields for cell in cells) and sum(map(bool, cells)) >= sum(map(bool, title)):
                raise UserError(
                    f"{path}, row {first}: {_brief(next(filter(None, title)))} looks like a title above the header, "
                    f"which is in row {number}; delete the rows above the header"
                )


def _refuse_swallowed_rows(where: str, record: str, columns: int) -> None:
    """Many writers of TSV quote nothing, so a text that opens with a quote can run on to one in a later row."""
    lines = [line.split("\t") for line in re.split(r"[\r\n]+", record.strip("\r\n"))]
    whole = [min(columns, 2) <= len(cells) <= columns and bool(cells[0]) for cells in lines]
    if whole[0] and any(whole[1:]):
        raise UserError(
            f"{where}: a quote opens a cell that takes in {len(lines) - 1} more lines, which look like rows; "
            f"{_QUOTING}, or save the file as JSON Lines"
        )


def _csv_row(where: str, header: list[str], cells: list[str], fields: Mapping[str, tuple[str, bool]]) -> dict[str, str]:
    if "".join(cells[len(header) :]).strip():
        raise UserError(
            f"{where}: {len(cells)} cells under the header {_brief(header)}; "
            "the header must come first, and a cell that holds the separator must be quoted"
        )
    return {
        name: cell
        for name, cell in zip(header, cells, strict=False)
        if name and (cell.strip() or fields.get(folded(name), (name, False))[1])
    }


def _parquet_rows(path: Path, data: bytes) -> Located:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        batches = pq.ParquetFile(pa.BufferReader(data)).iter_batches(batch_size=1024)
        yield from numbered(row for batch in batches for row in batch.to_pylist())
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path}: not a readable parquet file: {error}") from error
