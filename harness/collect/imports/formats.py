"""ATIF, mini-swe-agent and OpenAI-style records, each read as one conversation."""

from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from agents.errors import UserError
from agents.normal_form import normalised
from harness.common.records import validated
from harness.runs.marks import FENCES
from probing.dataset import LABEL_PREFIX

Json = dict[str, Any]
ATIF_ROLES = {"system": "system", "user": "user", "agent": "assistant"}
MINI_UNFINISHED = ("LimitsExceeded", "TimeExceeded", "RepeatedFormatError")
"""Exits that are the agent's outcome. Any other but `Submitted` is an exception, which says nothing about it."""
MINI_BASH = {
    "name": "bash",
    "description": "Execute a bash command",
    "parameters": {
        "type": "object",
        "properties": {"command": {"type": "string", "description": "The bash command to execute"}},
        "required": ["command"],
    },
}
"""The one tool of mini-swe-agent 2, which its files leave out. The wording is part of the prompt."""


class Document(BaseModel):
    """A record of any of the formats. Its other fields are kept as they came."""

    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True, str_strip_whitespace=True)

    id: str | None = None
    instance_id: str | None = None
    group: str | None = None
    attempt: int | None = Field(None, ge=0)
    examples: int = Field(0, ge=0)
    label: Any = None
    labels: Json | None = None
    messages: list[Any] | None = None
    tools: list[Any] | None = None


@dataclass(frozen=True)
class Conversation:
    format: str
    source: str
    messages: list[Json]
    tools: list[Json]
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


class _Call(BaseModel):
    tool_call_id: str
    function_name: str
    arguments: Json


class _Result(BaseModel):
    source_call_id: str | None = None
    content: str | list[Json] | None = None


class _Observation(BaseModel):
    results: list[_Result]


class _Step(BaseModel):
    source: Literal["system", "user", "agent"]
    message: str | list[Json]
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None
    observation: _Observation | None = None
    is_copied_context: bool | None = None
    extra: Json | None = None


class _Agent(BaseModel):
    name: str
    tool_definitions: list[Json] | None = None


class _Trajectory(BaseModel):
    session_id: str | None = None
    trajectory_id: str | None = None
    agent: _Agent
    steps: list[_Step]
    extra: Json | None = None


def is_trace(document: Document) -> bool:
    return document.messages is not None or _is_atif(document)


def conversation_of(document: Document, source: str) -> Conversation:
    rest = document.model_extra or {}
    if _is_atif(document):
        return _atif(validated(_Trajectory, rest, "not valid ATIF"), source)
    if document.messages is None:
        raise UserError("neither ATIF (`schema_version` and `steps`) nor a record with `messages`")
    said = [message for message in document.messages if _at(message, "role") != "exit"]
    conversation = _identified(
        Conversation("messages", source, normalised(said), document.tools or [], examples=document.examples),
        document,
    )
    named = str(rest.get("trajectory_format")).startswith("mini-swe-agent")
    if named or source.endswith(".traj.json"):
        return _mini(conversation, rest.get("info"), said)
    return conversation


def _is_atif(document: Document) -> bool:
    return str((document.model_extra or {}).get("schema_version")).startswith("ATIF-")


def _at(value: Any, *keys: str) -> Any:
    """A nested field of free-form JSON, or None."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _identified(conversation: Conversation, document: Document) -> Conversation:
    rest = (document.model_extra or {}).items()
    labels = {name.removeprefix(LABEL_PREFIX): value for name, value in rest if name.startswith(LABEL_PREFIX)}
    labels |= document.model_dump(include={"label"}, exclude_unset=True) | (document.labels or {})
    return replace(
        conversation,
        id=document.id or conversation.id,
        instance_id=document.instance_id or "",
        group=document.group or None,
        attempt=document.attempt,
        labels=labels,
    )


def _atif(trajectory: _Trajectory, source: str) -> Conversation:
    ours, extra = trajectory.agent.name == "rollprobe", trajectory.extra or {}
    if ours and "replay" in extra:
        raise UserError("it is an arm of a replay, and its text does not hold the steering")
    messages: list[Any] = []
    for step in trajectory.steps:
        whole = _at(step.extra, "message") if ours else None
        messages += [whole] if whole else _atif_messages(step)
    replies = (step for step in trajectory.steps if step.source == "agent")
    conversation = Conversation(
        "atif",
        source,
        normalised(messages),
        trajectory.agent.tool_definitions or [],
        id=trajectory.trajectory_id or trajectory.session_id or "",
        examples=len(list(takewhile(lambda step: step.is_copied_context, replies))),
        fence=next((fence for fence in FENCES if fence == _at(extra, "imported", "fence")), None),
    )
    return _identified(conversation, validated(Document, extra, "its `extra`"))


def _atif_messages(step: _Step) -> list[Json]:
    calls = {call.tool_call_id: call for call in step.tool_calls or ()}
    messages: list[Json] = [
        {
            "role": ATIF_ROLES[step.source],
            "content": step.message,
            "reasoning_content": step.reasoning_content,
            "tool_calls": [
                {"id": call.tool_call_id, "name": call.function_name, "arguments": call.arguments}
                for call in step.tool_calls or ()
            ],
        }
    ]
    results = step.observation.results if step.observation else []
    ids = [result.source_call_id for result in results]
    if not any(ids) and len(ids) == len(calls):
        ids = list(calls)
    for id, result in zip(ids, results, strict=True):
        if id in calls:
            name = calls[id].function_name
            messages.append({"role": "tool", "tool_call_id": id, "name": name, "content": result.content})
        elif result.content:
            messages.append({"role": "user", "content": result.content})
    return messages


def _mini(conversation: Conversation, info: Any, said: list[Json]) -> Conversation:
    tools, fence = conversation.tools, None
    if any("tool_calls" in message for message in conversation.messages):
        tools = tools or [MINI_BASH]
    else:
        opening = takewhile(lambda message: message["role"] != "assistant", conversation.messages)
        pattern = _at(info, "config", "model", "action_regex") or _at(info, "config", "agent", "action_regex")
        described = str(pattern or [message["content"] for message in opening])
        fence = next((fence for fence in FENCES if fence in described), None)
    codes = {str(m["tool_call_id"]): _at(m, "extra", "returncode") for m in said if m.get("tool_call_id")}
    return replace(
        conversation,
        format="mini-swe-agent",
        tools=tools,
        fence=fence,
        labels=_mini_outcome(info) | conversation.labels,
        succeeded={id: code == 0 for id, code in codes.items() if code is not None},
    )


def _mini_outcome(info: Any) -> Json:
    status = _at(info, "exit_status")
    if status != "Submitted" and status not in MINI_UNFINISHED:
        return {}
    at_limit: bool | None = False
    if status == "LimitsExceeded":
        # The same exit stands for the limit on cost.
        limit, calls = _at(info, "config", "agent", "step_limit"), _at(info, "model_stats", "api_calls")
        at_limit = 0 < limit <= calls if isinstance(limit, int) and isinstance(calls, int) else None
    return {"finished": status == "Submitted", "hit_turn_limit": at_limit}
