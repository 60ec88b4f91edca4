"""The settings of `replay`, `causal` and `resample`. Sampling, limits and the model come from the run."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from agents.trace import Position
from harness.common.records import free_field
from harness.engine.settings import Dtype, ReloadSettings
from harness.runs.settings import Alpha, DirectionSettings, ShardSettings, Unit, WorkerSettings
from harness.runs.stored import Depth
from probing.numbers import Numbers, NumbersOrAll
from probing.settings import DirectionKind

CONTROL_STRINGS = 5
Text = Annotated[str, Field(min_length=1)]
Steer = Literal["once", "continuous", "every_turn"]


class SteeringSettings(DirectionSettings, WorkerSettings, ReloadSettings):
    """What both commands take."""

    kind: Literal[DirectionKind, "random_dense", "random_sparse"] | None = Field(  # type: ignore[assignment]
        None, description="Which of a probe's directions, or a random one. Default: the probe's weights."
    )
    layer: Numbers | None = Field(
        None, min_length=1, description="The blocks whose output is steered. Default: the probe's."
    )
    position: Position | None = Field(None, description="Where to fork. Default: the probe's.")
    turn: int | None = Field(None, ge=0, description="Fork in this turn, from 0. Default: any.")
    occurrence: int = Field(0, description="Fork at this occurrence of the position, from 0; -1 is the last.")
    target: Text | None = Field(
        None, description="The string to score. Default: the tool `finish`, else the likeliest next word."
    )
    control_strings: tuple[Text, ...] = Field(
        (), description="At least 5 strings to compare the target with. Default: tokens about as likely as it."
    )
    prefix: str | None = Field(
        None, description="Text forced before the target. Default: the opening of a call, if the target is a tool."
    )
    max_reply_tokens: int | None = Field(
        None, ge=1, description="Give up on an arm, as broken and without an outcome, once a reply is this long."
    )
    max_calls: int | None = Field(
        None, ge=1, description="At depth episode: stop an arm after the turn with this many calls from the fork."
    )
    temperature: float | None = Field(None, ge=0, allow_inf_nan=False, description="0 is greedy. Default: the run's.")
    seed: int = Field(0, ge=0, description="Seed of the random directions. Sampling keeps each trace's own noise.")
    dtype: Dtype | None = Field(None, description="Default: the run's.")
    task: dict[str, Any] = free_field({}, "A setting of the task that differs here. Repeatable.")

    @field_validator("alpha", mode="before", check_fields=False)
    @classmethod
    def _one_is_a_list(cls, value: Any) -> Any:
        return (value,) if isinstance(value, int | float) else value

    @field_validator("alpha", check_fields=False)
    @classmethod
    def _ascending(cls, values: tuple[float, ...] | None) -> tuple[float, ...] | None:
        return values and tuple(sorted(set(values)))

    @field_validator("position")
    @classmethod
    def _one_token(cls, position: Position | None) -> Position | None:
        if position is Position.REPLY_MEAN:
            raise ValueError("it is no one token, so nothing can be forked there")
        return position

    @model_validator(mode="after")
    def _enough_control_strings(self) -> Self:
        if self.control_strings and len(set(self.control_strings) - {self.target}) < CONTROL_STRINGS:
            raise ValueError(f"--control-strings needs {CONTROL_STRINGS} different strings besides the target")
        return self


class ReplaySettings(ShardSettings, SteeringSettings):
    alpha: tuple[Alpha, ...] = free_field((), "Strengths. The unsteered arm is always run.")
    unit: Unit = Field("absolute", description="What alpha counts.")
    erase: bool = Field(False, description="Erase the direction around the site's mean, and add nothing.")
    patch: str | None = Field(None, description="Put this trace's activation in the place of each one's own.")
    steer: Steer = Field("once", description="At the fork, at every token from it, or at each such position.")
    depth: Depth = Field("episode", description="How far each arm is followed.")
    max_new_tokens: int | None = Field(None, ge=1, description="At depth turn: tokens drawn after the fork.")
    controls: int = free_field(3, "Random directions.", ge=1, le=1000)
    score: bool = Field(False, description="Score the target at any depth, as naming one does.")
    take_over: bool = Field(False, description="Let the model write the replies of a scripted trace from the fork.")
    limit: int | None = free_field(None, "Replay N traces.", ge=1)

    @model_validator(mode="after")
    def _one_intervention(self) -> Self:
        if bool(self.alpha) + self.erase + bool(self.patch) != 1:
            raise ValueError("give one of --alpha, --erase and --patch")
        if self.patch and (self.steer == "continuous" or self.direction or self.kind):
            raise ValueError("--patch puts a whole vector at one position: it takes no direction, and no `continuous`")
        if self.max_new_tokens and self.depth != "turn":
            raise ValueError("--max-new-tokens goes with --depth turn")
        return self

    @property
    def scores(self) -> bool:
        """Whether each arm gets a reading of log-probabilities."""
        return bool(self.score or self.target or self.control_strings or self.prefix) or self.depth == "logprobs"


class ResampleSettings(ShardSettings, ReloadSettings):
    trace: tuple[Text, ...] = free_field((), "Ids of traces or of their instances. Default: all.")
    turn: NumbersOrAll = free_field(..., "Keep the tokens up to this turn's prompt, from 0: 3 or 2-5 or all. Required.")
    attempts: int = free_field(8, "Continuations from each turn.", ge=1, le=10_000)
    limit: int | None = free_field(None, "Resample N traces.", ge=1)
    label: Text | None = free_field(None, "The label that is a success. Default: the task's main one.")
    temperature: float | None = Field(None, ge=0, allow_inf_nan=False, description="Default: the run's.")
    seed: int = Field(0, description="Seed of the continuations' noise.")
    task: dict[str, Any] = free_field({}, "A setting of the task that differs here. Repeatable.")
