"""The settings of commands that write runs. A field is a flag, a key of `--config`, and part of the manifest."""

import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, FiniteFloat, field_validator, model_validator

from agents.settings import AgentSettings, SamplingSettings
from agents.trace import TOKEN_POSITIONS, Position, Record
from harness.common.records import free_field
from harness.engine.settings import EngineOptions, LoadSettings, ModelSpec
from probing.numbers import NumbersOrAll
from probing.settings import DirectionKind

Alpha = Annotated[FiniteFloat, Field(ge=-1e30, le=1e30)]
Unit = Literal["absolute", "sigma", "norm"]


class ExportFormat(StrEnum):
    PARQUET = "parquet"
    PREDICTIONS = "predictions"
    ATIF = "atif"


class WorkerSettings(EngineOptions, LoadSettings):
    workers: int = free_field(1, "Engines. Several run on Ray: here, or at RAY_ADDRESS.", ge=1, le=4096)
    gpus_per_worker: int = free_field(1, "With --workers: spread each model over this many GPUs.", ge=1)

    @model_validator(mode="after")
    def _ray_chooses_the_gpus(self) -> Self:
        if self.gpus_per_worker > 1 and (self.workers == 1 or self.device == "cpu"):
            raise ValueError("--gpus-per-worker needs --workers and GPUs; for one engine, use --device all")
        if self.workers > 1 and self.device not in (None, "cpu", "cuda"):
            raise ValueError("with --workers, --device is cpu or cuda; --gpus-per-worker spreads a large model")
        return self


class ShardSettings(WorkerSettings):
    shard: str | None = free_field(None, "I/N: only part I, from 0, of N. `merge` joins the parts.")

    @field_validator("shard")
    @classmethod
    def _one_of_several(cls, shard: str | None) -> str | None:
        parts = re.fullmatch(r"(\d{1,6})/(\d{1,6})", shard or "")
        if shard is not None and not (parts and int(parts[1]) < int(parts[2])):
            raise ValueError("a shard is I/N with I from 0 to N-1, such as 0/4")
        return shard

    @property
    def shard_numbers(self) -> tuple[int, int]:
        index, count = map(int, (self.shard or "0/1").split("/"))
        return index, count


class FieldSettings(Record):
    # Each trace's hash covers what was read, and labels may change.
    column: dict[str, str] = free_field({}, "FIELD=NAME: read FIELD from the column NAME. Repeatable.")
    label: dict[str, Any] = free_field({}, "NAME=VALUE: a label of every row. As 0,1: one for each source. Repeatable.")


class CaptureSettings(FieldSettings, ShardSettings, ModelSpec):
    limit: int | None = free_field(None, "Use the first N rows.", ge=1)


class Thresholds(Record):
    skip_below: float | None = Field(None, ge=0, le=1, description="Default: the guard's own, 0.20 for a probe.")
    escalate_below: float | None = Field(None, ge=0, le=1, description="Default: the guard's own, 0.50 for a probe.")


def changed_flag(settings: Record, part: type[Record]) -> str | None:
    """The flag of the first field of `part` that does not have its default."""
    names = (name for name, field in part.model_fields.items() if getattr(settings, name) != field.default)
    return next((f"--{name.replace('_', '-')}" for name in names), None)


class LiveGuardSettings(Thresholds):
    guard: str | None = Field(
        None, description="Score each turn with this probe or guard: a folder or hf://owner/name."
    )
    guard_mode: Literal["record", "stop"] = Field(
        "record", description="With stop, a skip ends the trace. That needs a tuned guard, or --skip-below."
    )
    on_escalate: str | None = Field(None, description="module:function, called on an escalate. It may end the trace.")

    @model_validator(mode="after")
    def _options_go_with_a_guard(self) -> Self:
        if not self.guard and (given := changed_flag(self, LiveGuardSettings)):
            raise ValueError(f"{given} needs a --guard")
        return self


class DirectionSettings(Record):
    # Vectors are compared on resume, so their files may move.
    probe: Path | None = free_field(None, "A probe's folder, for its direction.")
    direction: Path | None = free_field(None, "A file with one vector: safetensors, .npy or .pt.")
    kind: DirectionKind | None = Field(None, description="Which of a probe's directions. Default: its weights.")

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.direction and (self.probe or self.kind):
            raise ValueError("--direction goes with neither --probe nor --kind")
        return self


class RunSteeringSettings(DirectionSettings):
    steer_layer: NumbersOrAll | None = Field(
        None, description="The blocks whose output is steered: 11,23 or 8-20 or all. Default: the direction's own."
    )
    alpha: Alpha | None = Field(None, description="Add this much of the direction, from the first prompt's end on.")
    unit: Unit = Field("absolute", description="What alpha counts.")
    erase: bool = Field(False, description="Erase the direction, and add nothing.")
    random_direction: int | None = Field(
        None, ge=1, description="As a control, steer by as much along the N-th random direction instead."
    )

    @model_validator(mode="after")
    def _options_go_with_a_direction(self) -> Self:
        if not self.has_direction and (given := changed_flag(self, RunSteeringSettings)):
            raise ValueError(f"{given} needs --probe or --direction")
        if self.erase and (self.alpha is not None or self.unit != "absolute"):
            raise ValueError("--erase takes neither --alpha nor --unit")
        return self

    @property
    def has_direction(self) -> bool:
        return bool(self.probe or self.direction)


class RunSettings(ShardSettings, RunSteeringSettings, LiveGuardSettings, AgentSettings, ModelSpec):
    data: str | None = free_field(None, "The task's data. Short for --task data=PATH.")
    task: dict[str, Any] = free_field({}, "A setting of the task. Repeatable.")
    limit: int | None = free_field(None, "Use the first N instances.", ge=1)
    attempts: int = free_field(1, "Traces for each instance.", ge=1, le=10_000)
    seed: int = Field(0, description="Seed of sampling.")
    agent: Literal["model", "oracle", "noop", "scripted"] = Field("model", description="Who writes the replies.")
    script: Path | None = Field(None, description="For --agent scripted: a JSON list of calls, one a turn.")

    @model_validator(mode="after")
    def _script_goes_with_scripted(self) -> Self:
        if (self.agent == "scripted") != (self.script is not None):
            raise ValueError("--agent scripted and --script go together")
        return self

    @model_validator(mode="after")
    def _direction_has_a_use(self) -> Self:
        if self.has_direction and self.alpha is None and not self.erase:
            raise ValueError("to steer, give --alpha or --erase; to score each turn with a probe, give it as --guard")
        return self

    @property
    def task_settings(self) -> dict[str, Any]:
        return self.task if self.data is None else self.task | {"data": self.data}


class ServeSettings(RunSteeringSettings, LiveGuardSettings, SamplingSettings, ModelSpec):
    """Those of sampling and of steering hold for requests that give none."""

    directions: dict[str, Path] = free_field({}, "NAME=PATH of a further probe or direction for requests. Repeatable.")
    seed: int = Field(0, description="Seed of sampling.")
    host: str = free_field("127.0.0.1", "Any address but loopback needs a key in ROLLPROBE_API_KEY.", min_length=1)
    port: int = free_field(8000, "0 takes a free one.", ge=0, le=65535)
    max_requests: int = free_field(1024, "Requests in progress. Further ones get the status 429.", ge=1)
    max_idle: int = free_field(1024, "Conversations whose state may wait in memory for a next request.", ge=0)

    @model_validator(mode="after")
    def _default_has_a_direction(self) -> Self:
        if (self.alpha is not None or self.erase) and not (self.probe or self.direction):
            raise ValueError("--alpha and --erase need --probe or --direction; requests choose among --directions")
        return self

    @property
    def has_direction(self) -> bool:
        return super().has_direction or bool(self.directions)


class ImportSettings(CaptureSettings):
    positions: tuple[Position, ...] = Field(TOKEN_POSITIONS, min_length=1, description="Where to capture.")
    limit: int | None = free_field(None, "Use the first N traces.", ge=1)
    labels: Path | None = free_field(None, "Rows of an `id` or `instance_id`, labels, and maybe a `group`.")
    # The tools are part of each trace's hash, so their file may move.
    tools: Path | None = free_field(None, "JSON schemas of the tools, for traces that list none.")
    skip_unusable: bool = free_field(True, "Leave out, and list, traces that are broken or too long. Otherwise stop.")


class GradeSettings(Record):
    task: dict[str, Any] = Field({}, description="A setting of the task that differs here, such as data. Repeatable.")
    only_missing: bool = Field(False, description="Leave traces that are already graded.")
    concurrency: int = Field(4, ge=1, le=1024, description="Submissions graded at once.")


class CompareSettings(Record):
    save_direction: Path | None = Field(None, description="Save B's mean vector less A's in this safetensors file.")
    layer: int | None = Field(None, ge=0, description="Of that direction.")
    position: Position | None = Field(None, description="Default: reply_mean if both have it, else last_prompt.")

    @model_validator(mode="after")
    def _site_goes_with_a_direction(self) -> Self:
        if not self.save_direction and (given := changed_flag(self, CompareSettings)):
            raise ValueError(f"{given} needs --save-direction")
        return self
