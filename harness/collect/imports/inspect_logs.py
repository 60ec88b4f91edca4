"""Inspect's logs, through its own reader. Each epoch of a sample is a row."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from typing import Any

from agents.errors import UserError, describe
from agents.normal_form import Json
from harness.collect.imports.atif import COMPACTED
from harness.collect.imports.conversations import Conversation, at, by_call, outcome_labels
from harness.runs.label_files import label_name

GRADES = {"C": True, "I": False, "P": 0.5, "N": False}
"""Correct, incorrect, partial and no answer."""
RETOOLED = "list from the start some tools that the model was offered only in some turns"
FAILED = "ended in an error or were invalidated, so their scores are no labels"
_SAMPLE = "inspect_sample"


def is_log(document: Any) -> bool:
    return isinstance(at(document, "eval"), dict) and "task" in document["eval"] and "status" in document


def rows(source: Path | str) -> Iterator[tuple[str, Json]]:
    """Of an `.eval` file, or of a JSON log's text. Each comes after its place in the log."""
    if not find_spec("inspect_ai"):
        raise UserError('reading it needs Inspect: pip install ".[inspect]"')
    from inspect_ai.log import read_eval_log, read_eval_log_samples

    try:
        if isinstance(source, Path):
            log = read_eval_log(source.resolve(), header_only=True, format="eval")
            samples: Iterable[Any] = read_eval_log_samples(
                source.resolve(), False, resolve_attachments=True, format="eval"
            )
        else:
            log = read_eval_log(io.BytesIO(source.encode()), resolve_attachments=True, format="json")
            samples = log.samples or ()
        for sample in samples:
            # Samples are numbered within a task, so two tasks have the same ids.
            named = {"id": sample.id, "instance_id": f"{log.eval.task}/{sample.id}", "attempt": sample.epoch - 1}
            kept = {name: getattr(sample, name) for name in ("target", "metadata", "store", "limit")}
            yield f"sample {sample.id}, epoch {sample.epoch}", named | kept | {_SAMPLE: sample}
    except Exception as error:
        raise UserError(f"Inspect cannot read it as a log: {' '.join(describe(error).split()):.200}") from error


def recognises(row: Json) -> bool:
    return hasattr(row.get(_SAMPLE), "events")


def read(row: Json) -> Conversation:
    sample = row[_SAMPLE]
    ids = {message.id for message in sample.messages} - {None}
    asked = [event for event in sample.events if event.event == "model"]
    # Scorers and helpers ask models too. Old logs have no ids to tell them apart by.
    own = [event for event in asked if _reply_id(event) in ids] or asked[:1]
    later = _after_compaction(sample.events)
    messages = list(takewhile(lambda message: message.id not in later, sample.messages))
    offers = [event.tools for event in own if _reply_id(event) not in later]
    tools = {tool.name: tool.model_dump(exclude={"options"}, exclude_none=True) for offer in offers for tool in offer}
    replies = [message for message in messages if message.role == "assistant"]
    failed = bool(sample.error or sample.invalidation)
    labels, unusable = outcome_labels({} if failed else _scores(sample))
    notes = {
        COMPACTED: len(messages) < len(sample.messages),
        RETOOLED: any(len(offer) < len(tools) for offer in offers),
        FAILED: failed,
    }
    one = Conversation.of(
        "inspect",
        row | {"messages": [_message(message) for message in messages], "tools": [*tools.values()] or row.get("tools")},
        [_SAMPLE],
        examples=len(list(takewhile(lambda reply: reply.source == "input", replies))),
        labels=labels,
        succeeded=by_call((result.tool_call_id, not result.error) for result in messages if result.role == "tool"),
        notes=tuple(note for note, holds in notes.items() if holds),
    )
    return replace(one, unread=one.unread | {f"scores.{name}" for name in unusable})


def _reply_id(event: Any) -> str | None:
    return event.output.choices[0].message.id if event.output.choices else None


def _after_compaction(events: list[Any]) -> set[str]:
    """The ids of the replies that were written with a shortened history."""
    first = next((place for place, event in enumerate(events) if event.event == "compaction"), len(events))
    return {id for event in events[first:] if event.event == "model" and (id := _reply_id(event))}


def _scores(sample: Any) -> Json:
    found = {}
    for scorer, score in (sample.scores or {}).items():
        parts = score.value.items() if isinstance(score.value, dict) else [("", score.value)]
        for part, value in parts:
            name = label_name(f"{scorer}_{part}" if part else scorer)
            found[name] = GRADES.get(value, value) if isinstance(value, str) else value
    return found


def _message(message: Any) -> Json:
    content = message.content if isinstance(message.content, str) else [_block(part) for part in message.content]
    said = {"role": message.role, "content": content, "metadata": message.metadata}
    if message.role == "tool":
        said |= {"tool_call_id": message.tool_call_id, "name": message.function}
        # As Inspect words an error for an OpenAI-compatible server.
        return said | ({"content": f"Error: {message.error.message}"} if message.error else {})
    # Inspect keeps no text of arguments that it could not parse, so a lone brace stands for them.
    calls = [
        {"id": call.id, "name": call.function, "arguments": "{" if call.parse_error else call.arguments}
        for call in getattr(message, "tool_calls", None) or ()
    ]
    return said | {"tool_calls": calls}


def _block(part: Any) -> Json:
    if part.type == "text":
        return {"type": "text", "text": part.text}
    if part.type != "reasoning":
        return {"type": f"{part.type} of Inspect"}
    if part.redacted:
        return {"type": "redacted_thinking", "data": part.reasoning, "summary": part.summary}
    return {"type": "thinking", "thinking": part.reasoning, "summary": part.summary}
