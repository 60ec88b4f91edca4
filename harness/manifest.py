"""What a run was asked to do and what it ran on, and whether a command may add to it."""

from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from agents.trace import Record
from harness.engine.options import EngineOptions
from harness.records import as_json, validated
from harness.settings import CaptureSettings, RunSettings
from probing.changes import differences

FORMAT_VERSION = 1
DATA_KEYWORDS = ("synthetic", "hub")
"""Values of `data` that are no path, even beside a folder of that name."""
RECAPTURING = ".recapture"
"""The folder of a run in which `recapture` builds its files."""


class LeftOut(Record):
    """A trace that could not be imported."""

    hash: str
    reason: str


class Request(Record):
    """The part of a manifest that is known before the model loads."""

    task: str | None
    """None for plain prompts and imported traces."""
    retokenised: bool = False
    """The traces came as text, so their tokens need not be those that were sampled."""
    left_out: dict[str, LeftOut] = Field(default_factory=dict)
    settings: dict[str, Any]
    task_settings: dict[str, Any] = Field(default_factory=dict)
    replay: dict[str, Any] | None = None
    """The settings of a replay. The others are then those of the run that it replays."""
    free: tuple[str, ...] = ()
    """Settings that cannot change a trace, and so may differ on resume. A task's are written `task.NAME`."""
    plan: dict[str, str]
    """The id of every trace wanted, with a hash of its input."""

    def fixed(self) -> dict[str, Any]:
        """The settings that all traces of a run share."""
        named = self.settings | {f"task.{name}": value for name, value in self.task_settings.items()}
        named |= {f"replay.{name}": value for name, value in (self.replay or {}).items()}
        return {name: value for name, value in named.items() if name not in self.free}

    def changes_from(self, earlier: "Request") -> list[str]:
        """Why this request is neither `earlier` nor an extension of it. Empty if it is."""
        if self.retokenised != earlier.retokenised:
            return [f"its traces are {'not ' * self.retokenised}imported"]
        if self.task != earlier.task:
            return [f"the task was {earlier.task or 'plain prompts'}, now {self.task or 'plain prompts'}"]
        if (self.replay is None) != (earlier.replay is None):
            return [f"it is {'not ' * (earlier.replay is None)}a replay"]
        if changes := differences(earlier.fixed(), self.fixed()):
            return changes
        if dropped := [id for id in earlier.plan if id not in self.plan]:
            changes.append(
                f"{len(dropped)} of its {len(earlier.plan)} traces are no longer asked for, such as {dropped[0]} "
                "(--limit and --attempts can only grow, and the data must keep its rows)"
            )
        if edited := [id for id, was in earlier.plan.items() if self.plan.get(id, was) != was]:
            changes.append(f"the data or the prompt of {len(edited)} traces has changed, such as {edited[0]}")
        return changes


class Manifest(Request):
    format_version: int = FORMAT_VERSION
    rollprobe_version: str = Field(default_factory=lambda: version("rollprobe"))
    revision: str | None
    layers: tuple[int, ...]
    width: int
    can_think: bool
    """Whether the model was free to reason. If not, the thinking labels are undefined."""
    environment: dict[str, Any]


def stored_settings(
    manifest: Manifest, here: Mapping[str, Any], model: str | None = None, dtype: str | None = None
) -> RunSettings | CaptureSettings:
    """Settings that load a run's model again, with `model` if it has moved.

    `here` has at least the device and whose code to trust, which are the reader's choice and never the folder's.
    """
    alone = {"workers": 1, "gpus_per_worker": 1, "shard": None}
    values = manifest.settings | alone | dict(here) | {"dtype": dtype or manifest.environment["dtype"]}
    values |= {"model": model, "revision": None} if model else {"revision": manifest.revision}
    if manifest.task is None:
        if manifest.retokenised:
            values = {name: value for name, value in values.items() if name in CaptureSettings.model_fields}
        return validated(CaptureSettings, values, "the run's settings")
    return validated(RunSettings, values | {"agent": "model", "script": None}, "the run's settings")


def recorded(settings: BaseModel) -> dict[str, Any]:
    """Settings as JSON, with paths made absolute so that the run can be used from any folder."""
    return as_json(settings) | {name: str(Path(value).resolve()) for name, value in settings if _is_path(name, value)}


def _is_path(name: str, value: Any) -> bool:
    if name in ("data", "model") and isinstance(value, str):
        return value not in DATA_KEYWORDS and Path(value).exists()
    return isinstance(value, Path)


def free_settings(settings: BaseModel, prefix: str = "") -> tuple[str, ...]:
    """The fields declared with `affects_results: False`, and the engine's options."""
    speed = EngineOptions.model_fields if isinstance(settings, EngineOptions) else {}
    return tuple(
        prefix + name
        for name, field in type(settings).model_fields.items()
        if name in speed
        or (isinstance(field.json_schema_extra, dict) and field.json_schema_extra.get("affects_results") is False)
    )
