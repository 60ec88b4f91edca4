"""Which model to load, and how."""

from typing import Any, Literal

from pydantic import Field, NonNegativeInt, field_validator

from agents.trace import Record
from harness.common.records import MAY_DIFFER
from harness.engine.options import EngineOptions

Dtype = Literal["float32", "bfloat16", "float16"]


class LoadSettings(Record):
    """The choices of whoever runs a command. They are never taken from a stored run."""

    # The manifest's environment, not this name, says whether two devices are the same.
    device: str | None = Field(
        None,
        description="cpu, cuda, cuda:N, or all to spread one model over every GPU. Default: a GPU if there is one.",
        json_schema_extra=MAY_DIFFER,
    )
    trust_remote_code: bool = Field(False, description="Let the model's own code run.", json_schema_extra=MAY_DIFFER)


class ReloadSettings(LoadSettings):
    """For a command that loads a stored run's model again."""

    model: str | None = Field(
        None, description="Where the run's model is now, if it has moved.", json_schema_extra=MAY_DIFFER
    )


class WeightSettings(EngineOptions, LoadSettings):
    model: str = Field(min_length=1, description="A hub name or a folder. Required.")
    revision: str | None = Field(None, description="The hub branch, tag or commit.")
    dtype: Dtype | None = Field(
        None, description="Default: the checkpoint's, or float32 on a CPU that lacks instructions for that."
    )


class ModelSpec(WeightSettings):
    """All that loading a model takes. A stored run gives its own by `Manifest.model_spec`."""

    layers: tuple[NonNegativeInt, ...] | None = Field(
        None, min_length=1, description="Blocks whose output is captured, from 0. Default: five across the depth."
    )
    thinking: bool | None = Field(None, description="The template's enable_thinking. Default: its own.")

    @staticmethod
    def of(settings: WeightSettings, **changes: Any) -> "ModelSpec":
        """The part of a command's settings that is about the model."""
        return ModelSpec(**settings.model_dump(include=set(ModelSpec.model_fields)) | changes)

    @field_validator("layers")
    @classmethod
    def _ascending(cls, layers: tuple[int, ...] | None) -> tuple[int, ...] | None:
        return layers and tuple(sorted(set(layers)))
