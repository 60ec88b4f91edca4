"""The settings of `pairs` and `claim test`."""

from pydantic import Field, NonNegativeInt

from harness.engine.options import EngineOptions
from harness.engine.spec import Dtype, LoadSettings, WeightSettings


class PairsSettings(WeightSettings):
    dtype: Dtype = Field("float32", description="bfloat16 moves a pair's margin by about 0.1.")
    limit: int | None = Field(None, ge=1, description="Use the first N pairs.")
    skip_layers: tuple[NonNegativeInt, ...] = Field((), description="Blocks to skip, counted from 0.")


class ClaimSettings(EngineOptions, LoadSettings):
    model: str | None = Field(None, min_length=1, description="Test on this model, and not the claim's own.")
    revision: str | None = Field(None, description="The hub branch, tag or commit.")
    dtype: Dtype | None = Field(None, description="Test at this precision, and not the claim's own.")
