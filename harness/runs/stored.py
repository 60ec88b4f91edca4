"""What a run keeps of each trace, besides its activations."""

from typing import Literal

from pydantic import Field, JsonValue

from agents.trace import Record, StopReason, Trace
from harness.runs.arm import Replayed
from tasks.base import Submission

LabelValue = bool | float | None
LabelSet = dict[str, LabelValue | tuple[LabelValue, ...]]
"""A tuple is a label of calls: one value for each action of the trace, in order."""
Stage = Literal["rollout", "grading"]


class GuardScore(Record):
    """What a live guard made of a trace after one of its turns."""

    turn: int
    scores: dict[str, float | None]
    """By probe. None until the probe's position has occurred."""
    action: str


class ImportSource(Record):
    """Where a trace that was tokenised again came from."""

    format: str
    source: str
    id: str
    fence: str | None
    """What opens a command, where the agent wrote commands in its text."""


class StoredTrace(Record):
    id: str
    instance_id: str
    attempt: int = 0
    group: str | None = None
    trace: Trace
    tools: tuple[dict[str, JsonValue], ...] = ()
    submission: Submission = Field(default_factory=dict)
    guard: tuple[GuardScore, ...] = ()
    replay: Replayed | None = None
    imported: ImportSource | None = None
    activations_sha256: str = ""
    """Filled in by the store."""

    @property
    def ended(self) -> bool:
        """Whether it has an outcome. Nobody knows how a trace would have ended that a guard or a replay stopped."""
        return self.replay.ended if self.replay else self.trace.stop_reason is not StopReason.GUARD


class StoredLabels(Record):
    """Labels kept by their source, so that recomputing one kind leaves the others."""

    trace: LabelSet = Field(default_factory=dict)
    task: LabelSet = Field(default_factory=dict)
    """Empty until the trace is graded."""
    user: LabelSet = Field(default_factory=dict)
    replay: LabelSet = Field(default_factory=dict)
    ended: bool = True
    """False for a trace that a guard stopped or a replay did not follow to its end. It is never graded."""

    @property
    def merged(self) -> LabelSet:
        outcomes = self.task if self.ended else dict.fromkeys(("finished", "hit_turn_limit"))
        return self.trace | outcomes | self.replay | self.user


class Failure(Record):
    """An infrastructure error. It is removed when a retry succeeds."""

    stage: Stage
    message: str
    traceback: str
