"""The settings of `recapture` and `audit`."""

from typing import Self

from pydantic import Field, NonNegativeInt, model_validator

from agents.trace import Position
from harness.engine.settings import ReloadSettings
from harness.runs.settings import WorkerSettings


class RecaptureSettings(WorkerSettings, ReloadSettings):
    layers: tuple[NonNegativeInt, ...] = Field((), description="Blocks to add, from 0.")
    positions: tuple[Position, ...] = Field((), description="Positions to add.")

    @model_validator(mode="after")
    def _adds_something(self) -> Self:
        if not self.layers and not self.positions:
            raise ValueError("give --layers, --positions or both")
        return self


class AuditSettings(ReloadSettings):
    sample: int = Field(4, ge=0, description="Traces recomputed by a plain forward pass. 0 loads no weights.")
    seed: int = Field(0, description="Seed of the sample.")
