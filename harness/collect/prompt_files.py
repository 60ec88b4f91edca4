"""The rows of the files that `capture` and `assess` read."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from math import isclose
from os.path import commonpath, relpath
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, field_validator, model_validator

from agents.errors import UserError, located
from agents.normal_form import CHAT_FIELDS, Chat, read_chat
from agents.trace import Message
from harness.collect.fields import Fields, given_labels, missing_field, with_given
from harness.runs.label_files import INDEX_COLUMN, label_name, label_value, written_label
from harness.runs.settings import FieldSettings
from probing.dataset import LABEL_PREFIX
from tasks.rows import folded, raw_rows, validate_rows

EMPTY: tuple[Any, ...] = (None, "", [], {})
LONGEST_CELL = 200
"""A column with a longer text is no category, so it is of no use as a control."""


class Prompt(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, extra="allow")

    prompt: str | list[Any] | None = None
    messages: list[Any] | None = None
    conversations: list[Any] | None = None
    system: str | list[Any] | None = None
    tools: list[Any] | None = None

    @model_validator(mode="after")
    def _has_a_text(self) -> Self:
        if not any(map(str.strip, (str(getattr(self, name) or "") for name in CHAT_FIELDS[:3]))):
            raise ValueError("a row needs either `prompt` or `messages`")
        self.chat  # noqa: B018  (refuses a bad row as it is read)
        return self

    @cached_property
    def chat(self) -> Chat:
        return read_chat({name: getattr(self, name) for name in CHAT_FIELDS})

    @property
    def given(self) -> str | list[Message]:
        """Text, where that is all, since a model without a chat template takes it bare."""
        is_bare = self.chat.messages == [{"role": "user", "content": self.prompt}]
        return str(self.prompt) if is_bare else self.chat.messages


class LabelledPrompt(Prompt):
    label: bool | float | None = None
    group: str | None = None
    instance_id: str | None = None

    @field_validator("label", mode="before")
    @classmethod
    def _one_spelling(cls, label: Any) -> bool | float | None:
        return label_value(label)

    @field_validator("group", "instance_id")
    @classmethod
    def _trimmed(cls, name: str | None) -> str | None:
        return (name or "").strip() or None


class PromptRow(NamedTuple):
    source: str
    prompt: LabelledPrompt
    labels: dict[str, Any]
    columns: dict[str, str]
    unread: frozenset[str]


def read_prompts(files: Sequence[Path], settings: FieldSettings) -> list[PromptRow]:
    """The rows of the files in turn. From several, each row gets the column `file`."""
    if not files or len({file.resolve() for file in files}) < len(files):
        raise UserError("name at least one file of prompts, and each only once")
    fields, found = Fields(LabelledPrompt.model_fields, settings.column), list[PromptRow]()
    common = commonpath([file.absolute() for file in files])
    for file, given in zip(files, given_labels(settings.label, len(files)), strict=True):
        prompts = validate_rows(file, _renamed(file, fields, settings.column), LabelledPrompt, unique=None)
        _refuse_total(file, prompts)
        found += _sorted_out(
            file, prompts, given, settings.column, {"file": relpath(file, common)} if files[1:] else {}
        )
    fields.check_found()
    return found


def _renamed(file: Path, fields: Fields, columns: Mapping[str, str]) -> list[tuple[str, Any]]:
    rows, names = [], dict[str, Any]()
    for place, row in raw_rows(file, LabelledPrompt, columns.values()):
        if isinstance(row, dict):
            with located(f"{file}, {place}"):
                row = fields.renamed(row)
            names |= row
        rows.append((place, row))
    if names and names.keys().isdisjoint(CHAT_FIELDS[:3]):
        with located(str(file)):
            raise missing_field("prompt", names)
    return rows


def _refuse_total(file: Path, prompts: list[LabelledPrompt]) -> None:
    *others, last = prompts
    is_named = str(last.prompt).strip(" :").casefold() in ("total", "grand total", "sum")
    if is_named and others and isclose(last.label or 0, sum(each.label or 0 for each in others)):
        raise UserError(f"{file}: its last row, {last.prompt!r}, is the sum of the labels and no prompt; delete it")


def _sorted_out(
    file: Path, prompts: list[LabelledPrompt], given: dict[str, Any], asked: Collection[str], more: dict[str, str]
) -> Iterator[PromptRow]:
    """Each other column of the file is a label, or is kept for use as a control, or is left unread."""
    others = [{name: own for name, own in (each.model_extra or {}).items() if own not in EMPTY} for each in prompts]
    cells = [cell for row in others for cell in row.items()]
    no_labels = {name for name, value in cells if not _is_label(name, value)} - set(map(folded, asked))
    unfit = {name for name, value in cells if not _is_category(name, value)} & no_labels
    categories = no_labels - unfit
    for number, (prompt, row) in enumerate(zip(prompts, others, strict=True), 1):
        labels = {"label": prompt.label} if "label" in prompt.model_fields_set else {}
        kept = {folded(name): str(value).strip() for name, value in row.items() if name in categories}
        with located(source := f"{file}, prompt {number}"):
            labels |= {label_name(name): written_label(name, row[name]) for name in row if name not in no_labels}
            labels = with_given(labels, given)
        yield PromptRow(source, prompt, labels, more | kept, prompt.chat.unread | (row.keys() & unfit))


def _is_label(name: str, value: Any) -> bool:
    """Many datasets have a column such as `label_text`, which is none."""
    with suppress(ValueError):
        label_value(value)
        return name.startswith(LABEL_PREFIX)
    return False


def _is_category(name: str, value: Any) -> bool:
    return isinstance(value, str | int | float) and len(str(value)) <= LONGEST_CELL and not INDEX_COLUMN.fullmatch(name)
