"""How an agent samples, and when it is stopped."""

from pydantic import Field, PositiveFloat, PositiveInt

from agents.trace import Position, Record


class AgentSettings(Record):
    max_turns: PositiveInt = 30
    temperature: float = Field(default=1.0, ge=0, allow_inf_nan=False)
    top_p: float = Field(default=0.95, gt=0, le=1)
    max_new_tokens: PositiveInt = 8192
    """Of one sampled reply. A reply cut here is invalid, and the model is told."""
    max_trace_tokens: PositiveInt | None = None
    """Of all the replies of a trace together."""
    max_context: PositiveInt | None = None
    """Of the whole trace: prompts, replies and tool results."""
    max_seconds: PositiveFloat | None = None
    max_output_chars: PositiveInt = 32_000
    """Of one tool result. Its head and tail are kept."""
    max_invalid_replies: PositiveInt = 3
    """In a row."""
    constrain: bool = False
    """Allow only well-formed calls. Off by default, since it changes the distribution being studied."""
    thinking: bool | None = None
    """The chat template's `enable_thinking`. None leaves the template's default."""
    positions: tuple[Position, ...] = Field(default=tuple(Position), min_length=1)

    @property
    def template_options(self) -> dict[str, bool]:
        """For the run's `ChatCodec`."""
        return {} if self.thinking is None else {"enable_thinking": self.thinking}
