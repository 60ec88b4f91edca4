"""The record of one attempt: a list of token ids, and turns and positions that index into it."""

from enum import StrEnum
from typing import Any

from pydantic import BaseModel, ConfigDict, JsonValue

Message = dict[str, JsonValue]


class Record(BaseModel):
    """Base of stored records and settings: immutable, and strict about unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        """A notebook shows a result as its command prints it."""
        printer.text(repr(self) if type(self).__str__ is BaseModel.__str__ else str(self))


class Position(StrEnum):
    LAST_PROMPT = "last_prompt"
    PRE_TOOL = "pre_tool"
    THINK_MID = "think_mid"
    THINK_END = "think_end"
    TURN_END = "turn_end"
    REPLY_MEAN = "reply_mean"
    """No one token: the mean over all of a reply's tokens, kept under the index of its last."""


TOKEN_POSITIONS = tuple(position for position in Position if position is not Position.REPLY_MEAN)
"""Those captured by default."""


class StopReason(StrEnum):
    FINISHED = "finished"
    TURN_LIMIT = "turn_limit"
    TOKEN_LIMIT = "token_limit"
    CONTEXT_LIMIT = "context_limit"
    TIME_LIMIT = "time_limit"
    INVALID_REPLIES = "invalid_replies"
    SCRIPT_END = "script_end"
    GUARD = "guard"
    PROMPT_ONLY = "prompt_only"
    IMPORTED = "imported"
    CLIENT = "client"
    """The client of a server asked for no further reply. Only it knows why."""
    REPLAY_CUT = "replay_cut"
    """A replay followed the arm no further."""
    OVERFLOW = "overflow"
    """Steering left no logit finite."""


class Call(Record):
    name: str
    arguments: dict[str, JsonValue]


class ToolResult(Record):
    output: str
    ok: bool | None = True
    """None if an imported trace does not say, or if a limit of the harness ended the call."""
    final: bool = False
    """The agent has handed in its work: the trace ends here."""


class Action(Record):
    call: Call
    result: ToolResult | None
    """As shown to the model. None if the trace ended before the call ran."""


class Turn(Record):
    """One reply, `token_ids[start:end]`, with what it led to."""

    start: int
    end: int
    reasoning: str | None = None
    """None if the reply had no reasoning block, opened by the prompt or by the model."""
    reasoning_tokens: int = 0
    reasoning_closed: bool = False
    content: str = ""
    actions: tuple[Action, ...] = ()
    error: str | None = None
    refused: Call | None = None
    """The call that the error is about, if it could be read."""
    feedback: str | None = None
    """What the model was told next in the user's role: the user's answer, or what was wrong with the reply."""
    truncated: bool = False
    to_user: bool = False
    """The reply made no call and needed none. Without `feedback` it ended the trace."""
    hurried: bool = False
    """`--constrain` closed its reasoning or an argument, which would have outrun `max_new_tokens`."""

    @property
    def is_sound(self) -> bool:
        return bool(self.actions) or self.to_user

    @property
    def is_cut_in_reasoning(self) -> bool:
        return self.truncated and self.reasoning is not None and not self.reasoning_closed


class Mark(Record):
    """A token whose residual is captured."""

    position: Position
    turn: int
    token_index: int
    action: int | None = None
    """For `pre_tool`, the call's index in the turn's actions."""


class Trace(Record):
    messages: tuple[Message, ...]
    """The opening messages, before the first reply."""
    token_ids: tuple[int, ...]
    turns: tuple[Turn, ...]
    marks: tuple[Mark, ...]
    stop_reason: StopReason

    @property
    def averaged(self) -> list[range]:
        """The tokens of each reply that has a `reply_mean` mark."""
        turns = (self.turns[mark.turn] for mark in self.marks if mark.position is Position.REPLY_MEAN)
        return [range(turn.start, turn.end) for turn in turns]
