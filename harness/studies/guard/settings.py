"""The settings of `assess` and `guard`."""

from pydantic import Field

from harness.engine.spec import WeightSettings
from harness.runs.settings import Thresholds


class AssessSettings(Thresholds, WeightSettings):
    thinking: bool | None = Field(
        None, description="The template's enable_thinking. Default: as each probe's run had it."
    )
    example_replies: int | None = Field(
        None, ge=0, description="Leading replies that are worked examples. Default: those that the probe's run had."
    )


class GuardSettings(Thresholds):
    precision: float | None = Field(
        None, gt=0, le=1, description="Choose the thresholds from --run for this precision."
    )
    predicts_failure: bool | None = Field(None, description="The deciding label is true of bad traces.")
