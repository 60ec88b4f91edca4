"""The settings of each command. A field here is a flag, a key of `--config`, and an entry of the manifest."""

import re
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from agents.settings import AgentSettings
from agents.trace import Record
from harness.engine.options import EngineOptions

MAY_DIFFER: dict[str, Any] = {"affects_results": False}
"""Marks a setting that a resumed run may change."""


class ExportFormat(StrEnum):
    PARQUET = "parquet"
    PREDICTIONS = "predictions"
    ATIF = "atif"


class LoadSettings(Record):
    # The manifest's environment, not this name, says whether two devices are the same.
    device: str | None = Field(
        None,
        description="cpu, cuda, cuda:N, or all to spread one model over every GPU. Default: a GPU if there is one.",
        json_schema_extra=MAY_DIFFER,
    )
    trust_remote_code: bool = Field(False, description="Let the model's own code run.", json_schema_extra=MAY_DIFFER)


class WorkerSettings(EngineOptions, LoadSettings):
    workers: int = Field(
        1,
        ge=1,
        le=4096,
        description="Engines. Several run on Ray: here, or at RAY_ADDRESS.",
        json_schema_extra=MAY_DIFFER,
    )
    gpus_per_worker: int = Field(
        1, ge=1, description="With --workers: spread each model over this many GPUs.", json_schema_extra=MAY_DIFFER
    )

    @model_validator(mode="after")
    def _ray_chooses_the_gpus(self) -> Self:
        if self.gpus_per_worker > 1 and (self.workers == 1 or self.device == "cpu"):
            raise ValueError("--gpus-per-worker needs --workers and GPUs; for one engine, use --device all")
        if self.workers > 1 and self.device not in (None, "cpu", "cuda"):
            raise ValueError("with --workers, --device is cpu or cuda; --gpus-per-worker spreads a large model")
        return self


class ShardSettings(Record):
    shard: str | None = Field(
        None, description="I/N: only part I, from 0, of N. `merge` joins the parts.", json_schema_extra=MAY_DIFFER
    )

    @field_validator("shard")
    @classmethod
    def _one_of_several(cls, shard: str | None) -> str | None:
        parts = re.fullmatch(r"(\d{1,6})/(\d{1,6})", shard or "")
        if shard is not None and not (parts and int(parts[1]) < int(parts[2])):
            raise ValueError("a shard is I/N with I from 0 to N-1, such as 0/4")
        return shard


class WeightSettings(EngineOptions, LoadSettings):
    model: str = Field(min_length=1, description="A hub name or a folder. Required.")
    revision: str | None = Field(None, description="The hub branch, tag or commit.")
    dtype: Literal["float32", "bfloat16", "float16"] | None = Field(
        None, description="Default: the checkpoint's, or float32 on a CPU that lacks instructions for that."
    )


class ModelSettings(WeightSettings):
    layers: tuple[NonNegativeInt, ...] | None = Field(
        None, min_length=1, description="Blocks whose output is captured, from 0. Default: five across the depth."
    )

    @field_validator("layers")
    @classmethod
    def _ascending(cls, layers: tuple[int, ...] | None) -> tuple[int, ...] | None:
        return layers and tuple(sorted(set(layers)))


class CaptureSettings(ShardSettings, WorkerSettings, ModelSettings):
    thinking: bool | None = Field(None, description="The chat template's enable_thinking.")
    limit: int | None = Field(None, ge=1, description="Use the first N rows.", json_schema_extra=MAY_DIFFER)


class Thresholds(Record):
    skip_below: float | None = Field(None, ge=0, le=1, description="Default: the guard's own, 0.20 for a probe.")
    escalate_below: float | None = Field(None, ge=0, le=1, description="Default: the guard's own, 0.50 for a probe.")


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


class LiveGuardSettings(Thresholds):
    guard: str | None = Field(
        None, description="Score each turn with this probe or guard: a folder or hf://owner/name."
    )
    guard_mode: Literal["record", "stop"] = Field("record", description="With stop, a skip ends the trace.")
    on_escalate: str | None = Field(None, description="module:function, called on an escalate. It may end the trace.")

    @model_validator(mode="after")
    def _options_go_with_a_guard(self) -> Self:
        fields = LiveGuardSettings.model_fields
        if not self.guard and (given := [name for name in fields if getattr(self, name) != fields[name].default]):
            raise ValueError(f"--{given[0].replace('_', '-')} needs a --guard")
        return self


class RunSettings(ShardSettings, WorkerSettings, LiveGuardSettings, AgentSettings, ModelSettings):
    data: str | None = Field(
        None, description="The task's data. Short for --task data=PATH.", json_schema_extra=MAY_DIFFER
    )
    task: dict[str, Any] = Field({}, description="A setting of the task. Repeatable.", json_schema_extra=MAY_DIFFER)
    limit: int | None = Field(None, ge=1, description="Use the first N instances.", json_schema_extra=MAY_DIFFER)
    attempts: int = Field(1, ge=1, le=10_000, description="Traces for each instance.", json_schema_extra=MAY_DIFFER)
    seed: int = Field(0, description="Seed of sampling.")
    agent: Literal["model", "oracle", "noop", "scripted"] = Field("model", description="Who writes the replies.")
    script: Path | None = Field(None, description="For --agent scripted: a JSON list of calls, one a turn.")

    @model_validator(mode="after")
    def _script_goes_with_scripted(self) -> Self:
        if (self.agent == "scripted") != (self.script is not None):
            raise ValueError("--agent scripted and --script go together")
        return self

    @property
    def task_settings(self) -> dict[str, Any]:
        return self.task if self.data is None else self.task | {"data": self.data}


class MemoryStudySettings(ModelSettings):
    data: str | None = Field(None, description="HotpotQA questions: a file, a folder or synthetic. Default: the hub's.")
    pool_size: int = Field(60, ge=1, description="Questions whose answers become memories.")
    test_size: int = Field(60, ge=1, description="Questions asked in each condition.")
    retriever: str = Field("sentence-transformers/all-MiniLM-L6-v2", description="A mean-pooled sentence encoder.")
    examples: bool = Field(True, description="Open with worked examples, which small models need.")
    seed: int = Field(0, ge=0, description="Seed of the draw of questions, the coins, sampling and folds.")
    thinking: bool | None = AgentSettings.model_fields["thinking"]  # type: ignore[assignment]
    constrain: bool = AgentSettings.model_fields["constrain"]  # type: ignore[assignment]
    temperature: float = AgentSettings.model_fields["temperature"]  # type: ignore[assignment]
    max_new_tokens: int = AgentSettings.model_fields["max_new_tokens"]  # type: ignore[assignment]


class GradeSettings(Record):
    task: dict[str, Any] = Field({}, description="A setting of the task that differs here, such as data. Repeatable.")
    only_missing: bool = Field(False, description="Leave traces that are already graded.")
    concurrency: int = Field(4, ge=1, le=1024, description="Submissions graded at once.")


class AuditSettings(LoadSettings):
    sample: int = Field(4, ge=0, description="Traces recomputed by a plain forward pass. 0 loads no weights.")
    seed: int = Field(0, description="Seed of the sample.")
    model: str | None = Field(None, description="Where the run's model is now, if it has moved.")
