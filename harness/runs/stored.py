"""What a run keeps of each trace, besides its activations: for an arm of a replay, also how it was steered."""

from collections.abc import Collection
from typing import Literal, Self

from pydantic import Field, JsonValue

from agents.trace import Mark, Record, StopReason, Trace
from harness.common.secrets import ErrorText
from tasks.base import Explanation, Submission

LabelValue = bool | float | None
LabelSet = dict[str, LabelValue | tuple[LabelValue, ...]]
"""A tuple is a label of calls: one value for each action of the trace, in order."""
Columns = dict[str, str | bool | int | float | None]
Stage = Literal["rollout", "grading"]
MODEL_LABELLED = "_model_labelled"
"""Ends the name of a judge's label, so that every table, export and probe says where it came from."""
DIRECTION = "direction"
"""The arm that is under test. At alpha 0 it is the unsteered arm, which the controls share."""

Depth = Literal["logprobs", "turn", "episode"]
EditKind = Literal["add", "add_relative", "erase", "replace"]
Degeneracy = Literal["non_finite", "repetition", "malformed"]


def with_fork(marks: tuple[Mark, ...], fork: Mark, depth: Depth) -> tuple[Mark, ...]:
    """An arm that stops early may not reach the call that makes its fork a position, so it takes its parent's word."""
    if depth == "episode" or any((m.position, m.token_index) == (fork.position, fork.token_index) for m in marks):
        return marks
    return (fork.model_copy(update={"action": None}), *marks)


class Effect(Record):
    """Euclidean norms, averaged over the tokens that an edit changed."""

    tokens: int
    before: float
    after: float
    intended: float
    change: float
    """What was left of `intended` after rounding to the model's dtype."""


class Edit(Record):
    """An intervention as it was applied, on the output of block `layer` at the tokens `start:stop`."""

    kind: EditKind
    layer: int
    start: int
    stop: int | None
    amount: float
    row: int
    """Of the trace's tensor `steering`, which holds a vector and a centre in each row."""
    effect: Effect | None
    """None if the norms overflowed."""


class Scored(Record):
    """The log-probability of a whole string after the forced prefix."""

    text: str
    logprob: float
    unsteered: float
    tempered: float
    """Unsteered, at the temperature that best imitates the steering."""


class Reading(Record):
    prefix: str
    target: Scored
    controls: tuple[Scored, ...]
    logit_scale: float
    """One over the best-fitting temperature."""
    divergence: float
    """KL of the steered distribution from the unsteered one, summed along the target's tokens."""
    unexplained: float
    """The same from the tempered one."""
    likeliest: tuple[tuple[int, float], ...]
    """Ids and log-probabilities of the likeliest tokens after the prefix."""


class Mismatch(Record):
    """A recorded call that gave another result when it was run again to restore the environment."""

    turn: int
    action: int
    recorded: str
    found: str


class Replayed(Record):
    parent_id: str
    arm: str
    alpha: float
    depth: Depth
    fork: Mark
    """The first token steered. The arm keeps the captures from here on; earlier ones are the parent's."""
    edits: tuple[Edit, ...]
    reading: Reading | None
    choice: str | None
    """The tool named first after the fork, in its turn. Empty if none was; None if the replay stopped too soon."""
    degenerate: Degeneracy | None
    follows_parent: bool | None
    """Whether the tokens agree with the parent's as far as both go. None if the parent has none to compare."""
    mismatches: tuple[Mismatch, ...]
    knows_thinking: bool = True
    """Whether the template has reasoning at all, be it switched on or off."""
    stopped_by: Literal["max_reply_tokens", "max_calls"] | None = None

    @property
    def ended(self) -> bool:
        """Whether the arm was followed to an outcome."""
        return self.depth == "episode" and self.degenerate != "non_finite" and not self.stopped_by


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
    tools_listed: bool = True
    """False if the file had no schemas. The trace's tools are then only the names of its calls."""


class Exchange(Record):
    """The request that a served turn answered."""

    id: str
    """The response's."""
    call_ids: tuple[str, ...]
    history_hash: str
    """Of the tools and the messages, this reply included."""
    reasoning_hash: str
    content_hash: str
    seed: int
    sampling: dict[str, JsonValue]
    """The run's settings that the request replaced."""
    direction: str | None
    alpha: float | None
    """None where the direction was erased."""
    stopped: bool
    """The guard allows no further turn."""


class Served(Record):
    """How a trace came about through `serve`."""

    opening_hash: str
    retokenised: bool
    """Its opening holds replies that came as text. They are prompt, and no turns."""
    parent_id: str | None = None
    shared_turns: int = 0
    """Those that a retry or a branch has in common with its parent."""
    time: float = 0
    """Of its last reply, in Unix time."""
    exchanges: tuple[Exchange, ...] = ()
    """One for each turn."""


class StoredTrace(Record):
    id: str
    instance_id: str
    attempt: int = 0
    group: str | None = None
    columns: Columns | None = None
    """The instance's fields that its task names as controls."""
    trace: Trace
    tools: tuple[dict[str, JsonValue], ...] = ()
    has_user: bool = False
    """Whether the environment took replies without a call."""
    submission: Submission = Field(default_factory=dict)
    guard: tuple[GuardScore, ...] = ()
    edits: tuple[Edit, ...] = ()
    """The steering of its whole run. An arm's own is in `replay`."""
    replay: Replayed | None = None
    imported: ImportSource | None = None
    served: Served | None = None
    activations_sha256: str = ""
    """Filled in by the store."""

    @property
    def family(self) -> tuple[str, int, str]:
        """What a served trace has in common with its retries and branches."""
        return self.instance_id, self.attempt, self.served.opening_hash if self.served else self.id

    @property
    def all_edits(self) -> tuple[Edit, ...]:
        return self.edits + (self.replay.edits if self.replay else ())

    @property
    def ended(self) -> bool:
        """Whether it has an outcome. Nobody knows how a trace would have ended that a guard or a replay stopped."""
        return self.replay.ended if self.replay else self.trace.stop_reason is not StopReason.GUARD


class Judgement(Record):
    """A model's answer to a question about a trace."""

    question: str
    judge: str
    max_output_chars: int | None
    answer: bool | None
    rationale: str
    """Its whole reply."""


class StoredLabels(Record):
    """Labels kept by their source, so that recomputing one kind leaves the others."""

    trace: LabelSet = Field(default_factory=dict)
    task: LabelSet = Field(default_factory=dict)
    """Empty until the trace is graded."""
    grading: Explanation | None = None
    """Of `task`, if its grader gave one."""
    user: LabelSet = Field(default_factory=dict)
    judgements: dict[str, Judgement] = Field(default_factory=dict)
    """By the name of their label, which ends in `MODEL_LABELLED`."""
    replay: LabelSet = Field(default_factory=dict)
    columns: dict[str, str] = Field(default_factory=dict)
    """The other cells of a prompt's row, which a probe can name as controls."""
    ended: bool = True
    """False for a trace that a guard stopped or a replay did not follow to its end. It is never graded."""

    @property
    def merged(self) -> LabelSet:
        outcomes = self.task if self.ended else dict.fromkeys(("finished", "hit_turn_limit"))
        measured = self.trace | outcomes | self.replay | {name: own.answer for name, own in self.judgements.items()}
        return measured | self.giving_way_to(measured).user

    def giving_way_to(self, names: Collection[str]) -> Self:
        """With the user's labels of these names renamed to NAME_user, so that they shadow nothing."""
        user: LabelSet = {}
        for name, value in self.user.items():
            if name in names:
                while name in names or name in self.user:
                    name += "_user"
            user[name] = value
        return self if user.keys() == self.user.keys() else self.model_copy(update={"user": user})


class Failure(Record):
    """An infrastructure error. It is removed when a retry succeeds."""

    stage: Stage
    message: ErrorText
    traceback: ErrorText
