"""A Harbor trial: a folder with the agent's files in `agent/`, and beside that its task and rewards."""

from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel

from harness.collect.imports import mini_swe_agent, swe_agent
from harness.collect.imports.conversations import Conversation, outcome_labels
from harness.collect.imports.files import JSON_SUFFIXES
from harness.common.records import read_record
from harness.runs.label_files import label_name

AGENT, RESULT, TRAJECTORY = "agent", "result.json", "trajectory.json"
AGENTS_OWN_FAULTS = ("AgentTimeoutError", "ContextLengthExceededError", "OutputLengthExceededError")
"""For results that do not say whether their exception spoils the reward."""
SPOILED = "are of trials that an exception ended, so their rewards are no labels"


class _Policy(BaseModel):
    has_valid_reward: bool


class _Exception(BaseModel):
    exception_type: str
    policy: _Policy | None = None

    @property
    def spoils_reward(self) -> bool:
        return not (self.policy.has_valid_reward if self.policy else self.exception_type in AGENTS_OWN_FAULTS)


class _Verified(BaseModel):
    rewards: dict[str, float] | None = None


class _Result(BaseModel):
    task_name: str = ""
    verifier_result: _Verified | None = None
    exception_info: _Exception | None = None


def is_trial(folder: Path) -> bool:
    """Two signs of three, since one that was killed has no result, and git keeps no empty folder."""
    return sum((folder / name).exists() for name in (AGENT, RESULT, "trial.log")) >= 2


def candidates(trial: Path, files: list[Path]) -> list[Path]:
    """The files that may hold its trace, Harbor's own first. Helpers and continuations are `trajectory.*.json`."""
    own = [file for file in files if file.parent == trial / AGENT and file.suffix in JSON_SUFFIXES]
    if (converted := trial / AGENT / TRAJECTORY) not in own:
        return [file for file in own if not file.name.startswith("trajectory.")]
    return [converted, *(file for file in own if file.name.endswith(f".{TRAJECTORY}"))]


def is_agents_own(one: Conversation) -> bool:
    """Such a file has the text that the model wrote, which Harbor's conversion may not."""
    return one.format in (mini_swe_agent.FORMAT, swe_agent.FORMAT)


def in_trial(one: Conversation, trial: Path) -> Conversation:
    """With the trial's name as its id, its task as its instance, and its rewards as labels."""
    file = trial / RESULT
    result = read_record(_Result, file, "a Harbor trial's result") if file.is_file() else _Result()
    rewards = (result.verifier_result or _Verified()).rewards or {}
    labels, _ = outcome_labels({label_name(name): value for name, value in rewards.items()})
    spoiled = bool(labels and result.exception_info and result.exception_info.spoils_reward)
    return replace(
        one,
        id=trial.resolve().name,
        instance_id=result.task_name or one.instance_id,
        labels=one.labels | (dict.fromkeys(labels) if spoiled else labels),
        notes=one.notes + (SPOILED,) * spoiled,
    )
