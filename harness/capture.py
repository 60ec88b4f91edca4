"""`rollprobe capture`: the last prompt token of plain labelled prompts, stored as ordinary traces."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from agents.codec import ChatCodec
from agents.conversation import normalised
from agents.errors import UserError
from agents.tools import Schema, bare_schema
from agents.trace import Mark, Message, Position, StopReason, Trace
from harness.checkpoints import Save
from harness.concurrency import Progress, silent, write
from harness.crew import Work, hired
from harness.jobs import failing_one_trace, process
from harness.manifest import Request, free_settings, recorded
from harness.recapture import force
from harness.records import digest
from harness.resume import begin, unfinished
from harness.settings import CaptureSettings
from harness.shards import in_shard
from harness.store import Activations, Run, StoredLabels, StoredTrace, trace_id
from harness.summary import Summary, summarize
from tasks.rows import read_rows

if TYPE_CHECKING:
    from harness.model import LoadedModel

WORDS = {"true": True, "yes": True, "false": False, "no": False, "": None}


def label_value(label: Any) -> bool | float | None:
    """A label as people write it in a file."""
    if isinstance(label, str):
        label = WORDS.get(label.strip().lower(), label)
    try:
        number = math.nan if label is None else float(label)
    except (TypeError, ValueError, OverflowError):
        number = math.inf
    if math.isinf(number):
        raise ValueError("a label is true/false, yes/no, a number, or empty")
    return None if math.isnan(number) else bool(number) if number in (0, 1) else number


class Prompt(BaseModel):
    """A row of a prompts file. Other columns are ignored."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    prompt: str | None = None
    messages: list[Message] | None = Field(None, min_length=1)
    tools: list[dict[str, Any]] | None = None

    @model_validator(mode="after")
    def _has_one_text(self) -> Self:
        if bool(self.prompt and self.prompt.strip()) == bool(self.messages):
            raise ValueError("a row needs either `prompt` or `messages`")
        if not all(m.keys() & {"content", "tool_calls"} for m in self.messages or ()):
            raise ValueError("each message needs `role` and `content`")
        as_messages(self.given)
        stored_tools(self.tools or ())
        return self

    @property
    def given(self) -> str | list[Message]:
        return self.messages or self.prompt or ""


class PromptRow(Prompt):
    label: bool | float | None
    group: str | None = None

    @field_validator("label", mode="before")
    @classmethod
    def _one_spelling(cls, label: Any) -> bool | float | None:
        return label_value(label)

    @field_validator("group")
    @classmethod
    def _trimmed(cls, group: str | None) -> str | None:
        return (group or "").strip() or None

    @property
    def instance_id(self) -> str:
        """The same for identical prompts, so that no fold is tested on a prompt it was trained on."""
        return digest(as_messages(self.given))


def capture_prompts(
    prompts: str | Path, out: str | Path, settings: CaptureSettings, progress: Progress = silent
) -> Summary:
    """Capture `last_prompt` for each row `{prompt or messages, label, group?, tools?}` of a file into the run `out`."""
    seen: Counter[str] = Counter()
    rows = {}
    for number, row in enumerate(read_rows(prompts, PromptRow)[: settings.limit], 1):
        attempt = seen[row.instance_id]
        rows[trace_id(row.instance_id, attempt)] = (number, attempt, row)
        seen[row.instance_id] += 1
    plan = {id: digest([row.label, row.group, row.tools]) for id, (_, _, row) in rows.items()}
    plan = in_shard(plan, settings.shard)
    request = Request(task=None, settings=recorded(settings), free=free_settings(settings), plan=plan)
    with Run.writing(out, create=True) as run:
        if ids := unfinished(run, request):
            from harness.model import load_codec

            codec = load_codec(settings)
            with hired(Captures(settings=settings), settings) as crew:
                # Every row is checked before any is computed; its tokens are not kept, so memory stays flat.
                for number, _, row in map(rows.__getitem__, ids):
                    try:
                        _check_length(prompt_trace(codec, row.given, row.tools or ()), crew.facts.max_context)
                    except UserError as error:
                        raise UserError(f"{prompts}, prompt {number}: {error}") from error
                begin(run, request, crew.facts, can_think=False)

                async def work(id: str) -> None:
                    _, attempt, row = rows[id]
                    trace = prompt_trace(codec, row.given, row.tools or ())
                    with failing_one_trace("rollout"):
                        activations = await crew.produce(trace.token_ids, id)
                    stored = StoredTrace(
                        id=id,
                        instance_id=row.instance_id,
                        attempt=attempt,
                        group=row.group,
                        trace=trace,
                        tools=stored_tools(row.tools or ()),
                    )
                    await write(run.add, stored, activations, StoredLabels(task={"label": row.label}))

                process(run, ids, work, 2 * crew.room, progress)
    return summarize(out)


@dataclass(kw_only=True)
class Captures(Work):
    settings: CaptureSettings

    def load(self, changes: Mapping[str, Any]) -> "LoadedModel":
        from harness.model import LoadedModel

        return LoadedModel.load(self.settings.model_copy(update=changes), capture_only=True)

    def room(self, model: "LoadedModel") -> int:
        return model.engine.max_sequences

    async def produce(self, model: "LoadedModel", order: Sequence[int], save: Save) -> Activations:
        return await force(model.engine, order, [len(order) - 1])


def prompt_trace(codec: ChatCodec, prompt: str | Sequence[Message], tools: Sequence[Schema] = ()) -> Trace:
    """A prompt rendered whole, marked at its last token. Without a chat template, text is taken as it is."""
    messages = as_messages(prompt)
    if isinstance(prompt, str) and not codec.tokenizer.chat_template:
        ids = codec.tokenizer.encode(prompt, split_special_tokens=True)
    else:
        ids = codec.opening(messages, tools)
    return Trace(
        messages=tuple(messages),
        token_ids=tuple(ids),
        turns=(),
        marks=(Mark(position=Position.LAST_PROMPT, turn=0, token_index=len(ids) - 1),),
        stop_reason=StopReason.PROMPT_ONLY,
    )


def as_messages(prompt: str | Sequence[Message]) -> list[Message]:
    return normalised([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)


def stored_tools(tools: Sequence[Schema]) -> tuple[dict[str, Any], ...]:
    """Schemas, bare or in OpenAI's wrapper, as a trace keeps them."""
    bare = [bare_schema(tool) for tool in tools]
    if not all(isinstance(tool, dict) and isinstance(tool.get("name"), str) for tool in bare):
        raise UserError("each tool must be a JSON schema with a `name`")
    return tuple(
        {"name": tool["name"], "description": tool.get("description", ""), "parameters": tool.get("parameters", {})}
        for tool in bare
    )


def check_fits(model: "LoadedModel", trace: Trace) -> Trace:
    _check_length(trace, model.engine.max_context)
    return trace


def _check_length(trace: Trace, max_context: int) -> None:
    if (count := len(trace.token_ids)) > max_context:
        raise UserError(f"it has {count} tokens, and the model takes at most {max_context}")
