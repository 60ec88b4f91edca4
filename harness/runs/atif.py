"""A trace in Harbor's Agent Trajectory Interchange Format."""

import json
from typing import Any

from agents.trace import Message, Turn
from harness.runs.manifest import Manifest
from harness.runs.stored import StoredLabels, StoredTrace

SCHEMA_VERSION, AGENT_NAME = "ATIF-v1.6", "rollprobe"
SOURCES = {"system": "system", "assistant": "agent"}


def trajectory(manifest: Manifest, stored: StoredTrace, labels: StoredLabels) -> dict[str, Any]:
    """The opening messages, then one agent step a turn. What ATIF has no field for goes under `extra`."""
    trace = stored.trace
    steps = [_opening_step(message) for message in trace.messages]
    for number, turn in enumerate(trace.turns):
        steps.append(_agent_step(number, turn, trace.token_ids))
        if turn.feedback:
            steps.append({"source": "user", "message": turn.feedback})
    tools = stored.tools if not stored.imported or stored.imported.tools_listed else ()
    return {
        "schema_version": SCHEMA_VERSION,
        "session_id": stored.id,
        "agent": {
            "name": AGENT_NAME,
            "version": manifest.rollprobe_version,
            "model_name": manifest.settings.model,
            "tool_definitions": [{"type": "function", "function": schema} for schema in tools],
            "extra": {"agent": manifest.agent},
        },
        "steps": [{"step_id": number} | step for number, step in enumerate(steps, 1)],
        "final_metrics": {
            "total_prompt_tokens": sum(turn.start for turn in trace.turns),
            "total_completion_tokens": sum(turn.end - turn.start for turn in trace.turns),
            "total_steps": len(steps),
        },
        "extra": stored.model_dump(include={"instance_id", "attempt", "group"})
        | {"stop_reason": trace.stop_reason, "labels": labels.merged, "retokenised": manifest.is_retokenised(stored)}
        | ({"grading": labels.grading.model_dump()} if labels.grading else {})
        | ({"imported": stored.imported.model_dump()} if stored.imported else {})
        | ({"replay": stored.replay.model_dump(mode="json")} if stored.replay else {}),
    }


def _opening_step(message: Message) -> dict[str, Any]:
    content = message.get("content") or ""
    step = {
        "source": SOURCES.get(str(message["role"]), "user"),
        "message": content if isinstance(content, str) else json.dumps(content),
    }
    if message["role"] not in ("assistant", "tool"):
        return step
    # A reply or a result in the opening is part of a worked example, not something the model did.
    return step | {"is_copied_context": True, "extra": {"message": message}}


def _agent_step(number: int, turn: Turn, token_ids: tuple[int, ...]) -> dict[str, Any]:
    actions = {f"call_{number}_{index}": action for index, action in enumerate(turn.actions)}
    calls = [
        {"tool_call_id": id, "function_name": action.call.name, "arguments": action.call.arguments}
        for id, action in actions.items()
    ]
    results = [{"source_call_id": id, "content": a.result.output} for id, a in actions.items() if a.result]
    step = {
        "source": "agent",
        "message": turn.content,
        "reasoning_content": turn.reasoning,
        "tool_calls": calls or None,
        "observation": {"results": results} if results else None,
        "metrics": {
            "prompt_tokens": turn.start,
            "completion_tokens": turn.end - turn.start,
            "completion_token_ids": token_ids[turn.start : turn.end],
        },
        "extra": {"error": turn.error, "truncated": turn.truncated},
    }
    return {key: value for key, value in step.items() if value is not None}
