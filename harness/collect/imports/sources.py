"""From files and folders to conversations that know their instance, group, attempt and labels."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, takewhile
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from agents.errors import UserError, located
from agents.schemas import normal_tools
from harness.collect.fields import given_labels, with_given
from harness.collect.imports import mini_swe_agent
from harness.collect.imports.conversations import Conversation
from harness.collect.imports.transcribe import UNLISTED, unlisted_tools
from harness.collect.imports.walk import Walk
from harness.common.records import digest
from harness.runs.label_files import LabelFile, Named
from harness.runs.plan import trace_id
from harness.runs.settings import ImportSettings
from harness.runs.unread import Unread
from tasks.rows import read_rows

REASONS_SHOWN = 10


class _Schema(BaseModel):
    model_config = ConfigDict(extra="allow")


@dataclass(frozen=True)
class Sources:
    conversations: dict[str, Conversation]
    """By trace id, in the order of the files."""
    unusable: dict[str, str]
    """What is wrong with each of the others, by its file and row."""
    unread: Unread
    unread_columns: tuple[str, ...]
    """Of the file of labels."""


def read_conversations(sources: Sequence[Path], settings: ImportSettings) -> Sources:
    with located("--tools"):
        tools = normal_tools(
            [tool.model_dump() for tool in read_rows(settings.tools, _Schema)] if settings.tools else []
        )
    walk, found = Walk(settings.column, tools, filter(None, (settings.labels, settings.tools))), []
    for source, given in zip(sources, given_labels(settings.label, len(sources)), strict=True):
        for one, _ in walk.through(source):
            if one.refusal:
                walk.unusable[one.source] = one.refusal
                continue
            with located(one.source):
                found.append(replace(one, labels=with_given(one.labels, given)))
    walk.fields.check_found()
    if not found:
        named = ", ".join(map(str, sources))
        raise UserError(
            f"no trace can be read from {named}:{listed(walk.unusable | walk.passed_over) or ' it is empty'}"
        )
    if side := LabelFile(settings.labels) if settings.labels else None:
        found = _with_side_file(found, side)
    found = _grouped(found)[: settings.limit]
    notes = (note for one in found for note in one.notes + (UNLISTED,) * bool(unlisted_tools(one)))
    unread = Unread.of((one.unread for one in found), walk.passed_over, notes)
    return Sources(_numbered(found), walk.unusable, unread, side.unread_columns if side else ())


def listed(reasons: Mapping[str, str]) -> str:
    """The first few, each on a line after its source."""
    return "".join(f"\n  {source}: {reason}" for source, reason in list(reasons.items())[:REASONS_SHOWN])


def _with_side_file(found: list[Conversation], file: LabelFile) -> list[Conversation]:
    matches = file.matches([Named(one.source, [one.id], one.instance_id, one.attempt) for one in found])
    found = list(found)
    for place, row, labels in matches:
        one = found[place]
        instance, group = row.instance_id or one.instance_id, row.group or one.group
        # An empty cell is a missing label, so it withdraws what an earlier import of this file stored.
        labels = dict.fromkeys(file.names) | one.labels | labels
        found[place] = replace(one, instance_id=instance, group=group, labels=labels)
    return found


def _grouped(found: list[Conversation]) -> list[Conversation]:
    """Traces that name no instance share one with those that were asked the same, so that folds keep them together."""
    asked = [_question(one) for one in found]
    named = {question: one.instance_id for question, one in zip(asked, found, strict=True) if one.instance_id}
    instances = [one.instance_id or named.get(question, question) for question, one in zip(asked, found, strict=True)]
    groups: dict[str, str] = {}
    for instance, one in zip(instances, found, strict=True):
        if one.group and groups.setdefault(instance, one.group) != one.group:
            raise UserError(f"{one.source}: its instance is in the groups {one.group!r} and {groups[instance]!r}")
    return [replace(one, instance_id=id, group=groups.get(id)) for id, one in zip(instances, found, strict=True)]


def _question(one: Conversation) -> str:
    """Without the system prompt, which may hold a date or differ between agents."""
    replies = count(1)
    opening = takewhile(lambda m: m["role"] != "assistant" or next(replies) <= one.examples, one.messages)
    asked = [message["content"] for message in opening if message["role"] == "user"]
    # An agent's complaint about a first reply that it then dropped is no part of the question.
    return digest(asked[:1] if one.format == mini_swe_agent.FORMAT else asked)


def _numbered(found: list[Conversation]) -> dict[str, Conversation]:
    attempts: dict[str, Iterator[int]] = defaultdict(count)
    numbered: dict[str, Conversation] = {}
    for one in found:
        attempt = one.attempt
        while attempt is None or trace_id(one.instance_id, attempt) in numbered:
            attempt = next(attempts[one.instance_id])
        numbered[trace_id(one.instance_id, attempt)] = replace(one, attempt=attempt)
    return numbered
