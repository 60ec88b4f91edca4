"""`rollprobe capture`: the last prompt token of plain prompts, stored as ordinary traces."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from agents.codec import ChatCodec
from agents.conversation import opening_ids
from agents.errors import UserError, located
from agents.normal_form import normalised
from agents.schemas import normal_tools
from agents.tools import Schema, bare_schema
from agents.trace import Mark, Message, Position, StopReason, Trace
from harness.collect.prompt_files import PromptRow, read_prompts
from harness.common.arguments import OneOrMorePaths, Progress, as_paths, silent
from harness.common.records import digest
from harness.engine.settings import ModelSpec
from harness.pipeline.forcing import Forcing
from harness.pipeline.producer import Producer, collect_run
from harness.pipeline.work import Produced, WorkerPool
from harness.runs.labels import checked_labels
from harness.runs.manifest import Manifest, RunRequest
from harness.runs.plan import PlannedTrace, trace_id
from harness.runs.resuming import resumed
from harness.runs.settings import CaptureSettings
from harness.runs.stored import LabelSet, StoredTrace
from harness.runs.summary import Summary
from harness.runs.unread import Unread


def capture_prompts(
    prompts: OneOrMorePaths, out: str | Path, settings: CaptureSettings, progress: Progress = silent
) -> Summary:
    """Capture `last_prompt` for each row `{prompt or messages, label?, group?}` of some files into the run `out`."""
    return collect_run(out, Prompts(as_paths(prompts), resumed(settings, out)), progress)


class Prompts(Producer[StoredTrace]):
    def __init__(self, files: Sequence[Path], settings: CaptureSettings) -> None:
        rows, seen = read_prompts(files, settings)[: settings.limit], Counter[str]()
        self._rows: dict[str, tuple[str, int, PromptRow]] = {}
        plan, notes = {}, []
        for row in rows:
            prompt, messages = row.prompt, row.prompt.chat.messages
            # So that no fold is tested on a prompt that it was trained on, with the same answer or another.
            instance = prompt.instance_id or digest(messages[:-1] if _is_answered(messages) else messages)
            id = trace_id(instance, seen[instance])
            self._rows[id] = (instance, seen[instance], row)
            text = [messages] * (instance != digest(messages))
            plan[id] = PlannedTrace(
                instance, digest([prompt.label, prompt.group, prompt.tools and prompt.chat.tools, *text])
            )
            notes += ["end with an answer, and are captured at its last token"] * _is_answered(messages)
            seen[instance] += 1
        unread = Unread.of((row.unread for row in rows), {}, notes)
        request = RunRequest.of(settings, plan).model_copy(update={"unread": unread})
        super().__init__(request, Forcing(spec=ModelSpec.of(settings)), settings)

    def admit(self, ids: Sequence[str], workers: WorkerPool[StoredTrace, Produced]) -> Manifest:
        self._codec = workers.codec
        # The tokens are not kept, so memory stays flat.
        for id in ids:
            with located((row := self._rows[id][2]).source):
                checked_labels(row.labels, check_fits(self.order(id).trace, workers.info.max_context))
        return super().admit(ids, workers)

    def order(self, id: str) -> StoredTrace:
        instance, attempt, (_, prompt, *_) = self._rows[id]
        trace, tools = prompt_trace(self._codec, prompt.given, prompt.chat.tools), stored_tools(prompt.chat.tools)
        return StoredTrace(id=id, instance_id=instance, attempt=attempt, group=prompt.group, trace=trace, tools=tools)

    def given_labels(self, stored: StoredTrace) -> LabelSet:
        return checked_labels(self._rows[stored.id][2].labels, stored.trace)

    def given_columns(self, stored: StoredTrace) -> dict[str, str]:
        return self._rows[stored.id][2].columns


def prompt_trace(codec: ChatCodec, prompt: str | Sequence[Message], tools: Sequence[Schema] = ()) -> Trace:
    """A prompt rendered whole, marked at its last token. Without a chat template, text is taken as it is.

    Where the assistant has the last message, that is the last token of its answer.
    """
    messages = as_messages(prompt)
    if isinstance(prompt, str) and not codec.tokenizer.chat_template:
        ids = codec.tokenizer.encode(prompt, split_special_tokens=True)
    elif not _is_answered(messages):
        ids = opening_ids(codec, messages, normal_tools(tools))
    elif str(messages[-1]["content"]).strip() or "tool_calls" in messages[-1]:
        ids = codec.through_last_reply(opening_ids(codec, messages, normal_tools(tools)))
    else:
        raise UserError("its last message is an empty answer; remove that to capture the end of the prompt")
    return Trace(
        messages=tuple(messages),
        token_ids=tuple(ids),
        turns=(),
        marks=(Mark(position=Position.LAST_PROMPT, turn=0, token_index=len(ids) - 1),),
        stop_reason=StopReason.PROMPT_ONLY,
    )


def _is_answered(messages: Sequence[Message]) -> bool:
    return messages[-1]["role"] == "assistant"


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
