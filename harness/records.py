"""Checking values against a record, with errors that a user can act on."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from agents.errors import UserError

RecordT = TypeVar("RecordT", bound=BaseModel)


def validated(record: type[RecordT], values: Mapping[str, Any], source: str) -> RecordT:
    """Build `record`, or raise a `UserError` that names `source` and each wrong field."""
    try:
        return record.model_validate(values)
    except ValidationError as error:
        problems = [_problem(record, detail) for detail in error.errors()]
        raise UserError(f"{source}: {'; '.join(problems)}") from None


def _problem(record: type[BaseModel], detail: Mapping[str, Any]) -> str:
    field = ".".join(map(str, detail["loc"]))
    if detail["type"] == "missing":
        return f"{field} is required"
    if detail["type"] == "extra_forbidden":
        choices = get_close_matches(field, record.model_fields, 1) or list(record.model_fields)
        return f"unknown key {field} (expected {', '.join(choices) or 'none'})"
    message = detail["msg"].removeprefix("Value error, ")
    return f"{field} = {detail['input']!r:.80}: {message}" if field else message
