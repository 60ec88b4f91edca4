"""What every format is read into, and the fields that name and label a trace in any of them."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from agents.errors import UserError
from agents.normal_form import Json, read_chat, unread_keys
from agents.schemas import from_json_text
from harness.common.records import validated
from harness.runs.label_files import written_label
from probing.dataset import LABEL_PREFIX

OUTCOMES = ("resolved", "reward")
"""Fields that are labels by their name alone."""


_Name = Annotated[
    str | None, BeforeValidator(lambda name: int(name) if isinstance(name, float) and name.is_integer() else name)
]
"""pandas writes 12 as 12.0 in a column that has a gap."""


class _About(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True)

    id: _Name = None
    instance_id: _Name = None
    group: _Name = None
    attempt: int | None = Field(None, ge=0)
    examples: int | None = Field(None, ge=0)
    labels: Annotated[Json | None, BeforeValidator(from_json_text)] = None


FIELDS = ("messages", "conversations", "system", "tools", *_About.model_fields, "label", *OUTCOMES)
"""Those that `--column` can fill."""


@dataclass(frozen=True)
class Conversation:
    format: str
    messages: list[Json]
    tools: list[Json]
    unread: frozenset[str]
    source: str = ""
    id: str = ""
    instance_id: str = ""
    group: str | None = None
    attempt: int | None = None
    labels: Json = field(default_factory=dict)
    examples: int = 0
    fence: str | None = None
    """What opens a command, where the agent writes commands in its text."""
    succeeded: dict[str, bool] = field(default_factory=dict)
    """By call id, where the record says so."""
    notes: tuple[str, ...] = ()
    """How it differs from what the model saw, as `Unread.notes`."""
    refusal: str | None = None
    """Why its text cannot stand for what the model wrote. Its labels still hold."""

    @classmethod
    def of(cls, format: str, row: Mapping[str, Any], known: Collection[str] = (), **more: Any) -> Self:
        """From a row with `messages`. `known` are the row's other fields that the format's reader has used."""
        chat = read_chat(row, known)
        return cls(format, chat.messages, chat.tools, chat.unread, **more)

    def described(self, row: Mapping[str, Any], prefix: str = "") -> Self:
        """With the ids and labels that a row states, which win over those that its format implies."""
        about = validated(_About, row, f"its `{prefix.rstrip('.')}`" if prefix else "a field is wrong")
        stated = {name: row[name] for name in row if name == "label" or name.startswith(LABEL_PREFIX)}
        outcomes, unusable = outcome_labels({name: row[name] for name in OUTCOMES if name in row})
        labels = {name.removeprefix(LABEL_PREFIX): value for name, value in stated.items()} | (about.labels or {})
        read = {*_About.model_fields, *stated, *OUTCOMES}
        # The row's own other fields are in `unread` already, less those that its format knows.
        unread = self.unread | unread_keys(row, read, prefix) if prefix else self.unread - read
        return replace(
            self,
            **{name: value for name, value in about if value not in (None, "") and name != "labels"},
            labels=self.labels | outcomes | {name: written_label(name, value) for name, value in labels.items()},
            unread=unread | {prefix + name for name in unusable},
        )


def outcome_labels(scores: Mapping[str, Any]) -> tuple[Json, set[str]]:
    """A scaffold's scores as labels, where 0.0 and 1.0 are false and true, and as unread fields those that are none."""
    labels = {}
    for name, value in scores.items():
        with suppress(UserError):
            if not isinstance(value, list):
                labels[name] = written_label(name, bool(value) if value in (0, 1) else value)
    return labels, {f"{name} where it is no number, true or false" for name in scores.keys() - labels.keys()}


def by_call(outcomes: Iterable[tuple[str, bool]]) -> dict[str, bool]:
    """Some servers give the same id in every turn. If its calls fared differently, it says nothing."""
    found = set(outcomes)
    return {id: ok for id, ok in found if (id, not ok) not in found}


def at(value: Any, *keys: str) -> Any:
    """A nested field of free-form JSON, or None."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
