"""The settings of `import` and `recapture`."""

from pathlib import Path
from typing import Self

from pydantic import Field, NonNegativeInt, model_validator

from agents.trace import Position
from harness.engine.options import EngineOptions
from harness.settings import MAY_DIFFER, CaptureSettings, LoadSettings, ModelSettings


class ImportSettings(ModelSettings):
    thinking: bool | None = CaptureSettings.model_fields["thinking"]  # type: ignore[assignment]
    positions: tuple[Position, ...] = Field(tuple(Position), min_length=1, description="Where to capture.")
    limit: int | None = Field(None, ge=1, description="Use the first N traces.", json_schema_extra=MAY_DIFFER)
    labels: Path | None = Field(
        None, description="Rows of an `id` or `instance_id`, labels, and maybe a `group`.", json_schema_extra=MAY_DIFFER
    )
    # The tools are part of each trace's hash, so their file may move.
    tools: Path | None = Field(
        None, description="JSON schemas of the tools, for traces that list none.", json_schema_extra=MAY_DIFFER
    )
    skip_unusable: bool = Field(
        False,
        description="Leave out, and list, traces that are too long or that the template refuses.",
        json_schema_extra=MAY_DIFFER,
    )


class RecaptureSettings(EngineOptions, LoadSettings):
    layers: tuple[NonNegativeInt, ...] = Field((), description="Blocks to add, from 0.")
    positions: tuple[Position, ...] = Field((), description="Positions to add.")
    model: str | None = Field(None, description="Where the run's model is now, if it has moved.")

    @model_validator(mode="after")
    def _adds_something(self) -> Self:
        if not self.layers and not self.positions:
            raise ValueError("give --layers, --positions or both")
        return self
