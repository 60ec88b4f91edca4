"""What a stored trace says about the replay that made it."""

from typing import Literal

from agents.trace import Mark, Record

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

    @property
    def ended(self) -> bool:
        """Whether the arm was followed to an outcome."""
        return self.depth == "episode" and self.degenerate != "non_finite"
