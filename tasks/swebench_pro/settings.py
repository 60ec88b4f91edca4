"""What a user can choose about a SWE-bench Pro run."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from agents.trace import Record
from tasks.sandbox.daemon import MIN_CPUS

HUB = "hub"
FREE: dict[str, Any] = {"affects_results": False}


def _split(value: object) -> object:
    return [name.strip() for name in value.split(",") if name.strip()] if isinstance(value, str) else value


Names = Annotated[tuple[str, ...], BeforeValidator(_split)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class SWEBenchSettings(Record):
    data: str | None = None
    """A folder of V2 tasks, a file of v1 rows, or "hub" for v1 from the hub. None is the embedded tasks."""
    revision: str | None = None
    """With "hub": a branch, tag or commit."""
    clone: Path | None = None
    """A clone of scaleapi/SWE-bench_Pro-os, for v1's grading scripts."""

    hard: bool = False
    ids: Names = ()
    repos: Names = ()
    languages: Names = ()
    sample: int | None = Field(None, gt=0)
    sample_seed: int = 0

    image: str | None = None
    """Replaces every instance's image."""
    cpus: float | None = Field(None, ge=MIN_CPUS, allow_inf_nan=False)
    memory_mb: int | None = Field(None, ge=16)
    command_seconds: Positive = Field(120, le=86_400)
    grader_network: bool = True
    """Whether the grader gets a network where the task allows it one."""

    defer_grading: bool = Field(False, json_schema_extra=FREE)
    remove_images: bool = Field(False, json_schema_extra=FREE)
    cache: Path | None = Field(None, json_schema_extra=FREE)
    """Where passed gold checks are noted."""
