"""The rows of one file, whatever holds them. A row that cannot be read does not hide the others."""

import io
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict
from pydantic_core import from_json

from agents.errors import UserError
from agents.normal_form import Json
from harness.collect.imports import inspect_logs
from tasks.rows import numbered, read_rows

JSON_LINES = (".jsonl", ".ndjson")
JSON_SUFFIXES = (".json", ".traj", *JSON_LINES)
SUFFIXES = (*JSON_SUFFIXES, ".eval", ".parquet", ".csv", ".tsv")
"""Of the files that are opened in a folder."""

Rows = Iterator[tuple[str, Json | UserError]]
"""Each after its place in the file, which is empty for the only one."""


class _TableRow(BaseModel):
    model_config = ConfigDict(extra="allow")

    messages: Any = None
    """Named, since the reader of tables chooses the separator that gives it a known column."""


def rows_of(path: Path) -> Rows:
    try:
        with path.open("rb") as file:
            start = file.read(4)
        if start.startswith(b"PK\x03\x04"):
            return inspect_logs.rows(path)
        text = "" if start == b"PAR1" else path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError("not UTF-8 text; save the file as UTF-8") from None
    except OSError as error:
        raise UserError(f"cannot read it: {error.strerror}") from error
    if path.suffix.lower() in JSON_SUFFIXES or text.lstrip()[:1] in ("[", "{"):
        values = _json_values(text, path.suffix.lower() in JSON_LINES)
    else:
        values = list(numbered(row.model_dump(exclude_unset=True) for row in read_rows(path, _TableRow, unique=None)))
    if len(values) == 1 and inspect_logs.is_log(values[0][1]):
        return inspect_logs.rows(text)
    if values and all(_is_message(value) or isinstance(value, UserError) for _, value in values):
        said = [value for _, value in values]
        broken = next(((place, value) for place, value in values if isinstance(value, UserError)), None)
        values = [broken or ("", said)] if any(map(_is_message, said)) else values
    return ((place * (len(values) > 1), _as_row(value)) for place, value in values)


def _json_values(text: str, has_lines: bool) -> list[tuple[str, Any]]:
    if not isinstance(whole := _parsed(text), UserError):
        return list(numbered(whole if isinstance(whole, list) else [whole]))
    # Not splitlines, which also breaks at characters that JSON strings may hold, such as U+2028.
    lines = [(place, line) for place, line in numbered(io.StringIO(text)) if line.strip()]
    if lines and not (has_lines or isinstance(_parsed(lines[0][1]), dict | list)):
        raise whole
    return [(place, _parsed(line)) for place, line in lines]


def _parsed(text: str) -> Any:
    try:
        return from_json(text)
    except ValueError as error:
        return UserError(f"not valid JSON: {error}")


def _is_message(value: Any) -> bool:
    return (
        isinstance(value, dict) and "messages" not in value and ("role" in value or value.keys() >= {"from", "value"})
    )


def _as_row(value: Any) -> Json | UserError:
    if isinstance(value, dict):
        # NaN is how pandas writes an empty cell.
        return {key: None if isinstance(item, float) and math.isnan(item) else item for key, item in value.items()}
    if isinstance(value, list) and any(map(_is_message, value)):
        return {"messages": value}
    return value if isinstance(value, UserError) else {}
