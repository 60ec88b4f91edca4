"""How an agent samples, and when it is stopped."""

from pydantic import Field

from agents.trace import Position, Record


class AgentSettings(Record):
    max_turns: int = Field(default=30, ge=1, description="Replies in a trace.")
    temperature: float = Field(default=1.0, ge=0, allow_inf_nan=False, description="Of sampling. 0 is greedy.")
    top_p: float = Field(default=0.95, gt=0, le=1, description="Of nucleus sampling.")
    max_new_tokens: int = Field(default=8192, ge=1, description="Tokens in one sampled reply.")
    max_trace_tokens: int | None = Field(default=None, ge=1, description="Tokens in all the replies of a trace.")
    max_context: int | None = Field(default=None, ge=1, description="Tokens in a whole trace. Default: the model's.")
    max_seconds: float | None = Field(default=None, gt=0, allow_inf_nan=False, description="Wall time of a trace.")
    max_output_chars: int = Field(default=32_000, ge=1, description="Of one tool result; head and tail are kept.")
    max_invalid_replies: int = Field(default=3, ge=1, description="Replies in a row without a sound call.")
    constrain: bool = Field(
        default=False, description="Allow only well-formed calls. Helps small models, but changes what is sampled."
    )
    thinking: bool | None = Field(default=None, description="The template's enable_thinking. Default: its own.")
    positions: tuple[Position, ...] = Field(default=tuple(Position), min_length=1, description="Where to capture.")

    @property
    def template_options(self) -> dict[str, bool]:
        """For the run's `ChatCodec`."""
        return {} if self.thinking is None else {"enable_thinking": self.thinking}
