"""Harbor's Agent Trajectory Interchange Format."""

from dataclasses import replace
from itertools import takewhile
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from agents.errors import UserError
from agents.normal_form import Json, unread_keys
from harness.collect.imports.conversations import Conversation, at
from harness.common.records import validated
from harness.runs.atif import AGENT_NAME
from harness.runs.fences import FENCES

ROLES = {"system": "system", "user": "user", "agent": "assistant"}
COMPACTED = "end where the agent's history was replaced, since later replies no longer saw it"
REWRITTEN = (
    "Terminus has no tools: Harbor made these calls from the text that the model wrote, and did not keep that text. "
    'Run it with the trajectory_config {"raw_content": true}'
)


class _Part(BaseModel):
    model_config = ConfigDict(extra="allow")

    def unread(self, prefix: str) -> set[str]:
        return unread_keys(self.model_extra or {}, ["step_id"], prefix)


class _Call(BaseModel):
    tool_call_id: str
    function_name: str
    arguments: Json


class _Result(_Part):
    source_call_id: str | None = None
    content: str | list[Json] | None = None


class _Observation(BaseModel):
    results: list[_Result]


class _Step(_Part):
    source: Literal["system", "user", "agent"]
    message: str | list[Json]
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None
    observation: _Observation | None = None
    is_copied_context: bool | None = None
    extra: Json | None = None

    @property
    def results(self) -> list[_Result]:
        return self.observation.results if self.observation else []

    @property
    def keeps_history(self) -> bool:
        return at(self.extra, "context_management", "boundary") in (None, "append")


class _Agent(_Part):
    name: str
    tool_definitions: list[Json] | None = None


class _Trajectory(BaseModel):
    schema_version: str
    session_id: str | None = None
    trajectory_id: str | None = None
    continued_trajectory_ref: str | None = None
    agent: _Agent
    steps: list[_Step]
    extra: Json | None = None


def recognises(row: Json) -> bool:
    return str(row.get("schema_version")).startswith("ATIF-")


def read(row: Json) -> Conversation:
    trajectory = validated(_Trajectory, row, "not valid ATIF")
    agent, extra = trajectory.agent, trajectory.extra or {}
    if (ours := agent.name == AGENT_NAME) and "replay" in extra:
        raise UserError("it is an arm of a replay, and its text does not hold the steering")
    steps = list(takewhile(lambda step: step.keeps_history, trajectory.steps))
    messages: list[Any] = []
    unread = agent.unread("agent.")
    for step in steps:
        whole = at(step.extra, "message") if ours else None
        messages += [whole] if whole else _messages(step)
        unread |= step.unread("steps.") | unread_keys(step.extra or {}, ["message"] * ours, "steps.extra.")
        unread.update(*(result.unread("steps.observation.results.") for result in step.results))
    replies = [step for step in steps if step.source == "agent"]
    rewritten = agent.name.startswith("terminus") and not agent.tool_definitions and any(s.tool_calls for s in replies)
    one = Conversation.of(
        "atif",
        row | {"messages": messages, "tools": agent.tool_definitions or row.get("tools")},
        _Trajectory.model_fields,
        id=trajectory.trajectory_id or trajectory.session_id or "",
        examples=len(list(takewhile(lambda step: step.is_copied_context, replies))),
        fence=next((fence for fence in FENCES if fence == at(extra, "imported", "fence")), None),
        notes=(COMPACTED,) * (len(steps) < len(trajectory.steps) or bool(trajectory.continued_trajectory_ref)),
        refusal=REWRITTEN if rewritten else None,
    )
    return replace(one, unread=one.unread | unread).described(extra, "extra.")


def _messages(step: _Step) -> list[Json]:
    calls = {call.tool_call_id: call for call in step.tool_calls or ()}
    messages: list[Json] = [
        {
            "role": ROLES[step.source],
            "content": step.message,
            "reasoning_content": step.reasoning_content,
            "tool_calls": [
                {"id": call.tool_call_id, "name": call.function_name, "arguments": call.arguments}
                for call in step.tool_calls or ()
            ],
        }
    ]
    ids = [result.source_call_id for result in step.results]
    if not any(ids) and len(ids) == len(calls):
        ids = list(calls)
    for id, result in zip(ids, step.results, strict=True):
        if id in calls:
            name = calls[id].function_name
            messages.append({"role": "tool", "tool_call_id": id, "name": name, "content": result.content})
        elif result.content:
            messages.append({"role": "user", "content": result.content})
    return messages
