"""`rollprobe capture`: the last prompt token of plain labelled prompts, stored as ordinary traces."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from agents.codec import ChatCodec
from agents.conversation import opening_ids
from agents.errors import UserError, located
from agents.normal_form import Chat, normalised, read_chat
from agents.schemas import normal_tools
from agents.tools import Schema, bare_schema
from agents.trace import Mark, Message, Position, StopReason, Trace
from harness.common.arguments import Progress, silent
from harness.common.records import digest
from harness.engine.settings import ModelSpec
from harness.pipeline.forcing import Forcing
from harness.pipeline.producer import Producer, collect_run
from harness.pipeline.work import Produced, WorkerPool
from harness.runs.label_files import label_value
from harness.runs.manifest import Manifest, RunRequest
from harness.runs.plan import PlannedTrace, trace_id
from harness.runs.resuming import resumed
from harness.runs.settings import CaptureSettings
from harness.runs.stored import LabelSet, StoredTrace
from harness.runs.summary import Summary
from tasks.rows import read_rows


class Prompt(BaseModel):
    """A row of a prompts file. Other columns are ignored."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    prompt: str | None = None
    messages: list[Message] | None = Field(None, min_length=1)
    system: str | list[Any] | None = None
    tools: list[Any] | None = None

    @model_validator(mode="after")
    def _has_one_text(self) -> Self:
        if bool(self.prompt and self.prompt.strip()) == bool(self.messages):
            raise ValueError("a row needs either `prompt` or `messages`")
        self.chat  # noqa: B018  (refuses a bad row as it is read)
        return self

    @cached_property
    def chat(self) -> Chat:
        return read_chat(dict(self), known=type(self).model_fields)

    @property
    def given(self) -> str | list[Message]:
        """Text, where that is all, since a model without a chat template takes it bare."""
        return self.prompt if self.prompt and not self.messages and len(self.chat.messages) == 1 else self.chat.messages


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
    return collect_run(out, Prompts(prompts, resumed(settings, out)), progress)


class Prompts(Producer[StoredTrace]):
    def __init__(self, file: str | Path, settings: CaptureSettings) -> None:
        seen: Counter[str] = Counter()
        self._file, self._rows, plan = file, {}, {}
        for number, row in enumerate(read_rows(file, PromptRow)[: settings.limit], 1):
            id = trace_id(instance := row.instance_id, seen[instance])
            self._rows[id] = (number, seen[instance], row)
            plan[id] = PlannedTrace(instance, digest([row.label, row.group, row.tools and row.chat.tools]))
            seen[instance] += 1
        super().__init__(RunRequest.of(settings, plan), Forcing(spec=ModelSpec.of(settings)), settings)

    def admit(self, ids: Sequence[str], workers: WorkerPool[StoredTrace, Produced]) -> Manifest:
        self._codec = workers.codec
        # The tokens are not kept, so memory stays flat.
        for number, _, row in map(self._rows.__getitem__, ids):
            with located(f"{self._file}, prompt {number}"):
                check_fits(prompt_trace(self._codec, row.given, row.chat.tools), workers.info.max_context)
        return super().admit(ids, workers)

    def order(self, id: str) -> StoredTrace:
        _, attempt, row = self._rows[id]
        trace, tools = prompt_trace(self._codec, row.given, row.chat.tools), stored_tools(row.chat.tools)
        return StoredTrace(
            id=id, instance_id=row.instance_id, attempt=attempt, group=row.group, trace=trace, tools=tools
        )

    def given_labels(self, stored: StoredTrace) -> LabelSet:
        return {"label": self._rows[stored.id][2].label}


def prompt_trace(codec: ChatCodec, prompt: str | Sequence[Message], tools: Sequence[Schema] = ()) -> Trace:
    """A prompt rendered whole, marked at its last token. Without a chat template, text is taken as it is."""
    messages = as_messages(prompt)
    if isinstance(prompt, str) and not codec.tokenizer.chat_template:
        ids = codec.tokenizer.encode(prompt, split_special_tokens=True)
    else:
        ids = opening_ids(codec, messages, normal_tools(tools))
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
    bare = map(bare_schema, normal_tools(tools))
    return tuple(
        {"name": tool["name"], "description": tool.get("description", ""), "parameters": tool.get("parameters", {})}
        for tool in bare
    )


def check_fits(trace: Trace, max_context: int) -> Trace:
    if (count := len(trace.token_ids)) > max_context:
        raise UserError(f"it has {count} tokens, and the model takes at most {max_context}")
    return trace
