"""What a run was asked to do and what it ran on, and whether a command may add to it."""

from collections.abc import Mapping
from enum import StrEnum
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field, SerializeAsAny, ValidationInfo, field_validator

from agents.errors import UserError
from agents.trace import Call, Position, Record
from harness.common.plugins import load_task, task_name
from harness.common.records import as_json, free_field, validated
from harness.engine.settings import EngineOptions, LoadSettings, ModelSpec, ReloadSettings
from harness.runs.plan import PlannedTrace, in_shard
from harness.runs.replay_settings import ReplaySettings
from harness.runs.settings import CaptureSettings, ImportSettings, RunSettings, ShardSettings
from probing.changes import differences
from tasks.base import Task

FORMAT_VERSION = 1
DATA_KEYWORDS = ("synthetic", "hub")
"""Values of `data` that are no path, even beside a folder of that name."""


class Kind(StrEnum):
    ROLLOUTS = "rollouts"
    PROMPTS = "plain prompts"
    IMPORTED = "imported traces"
    REPLAY = "a replay"


class RecordedRunSettings(RunSettings):
    """The script and the guard are recorded by what they hold, so that their files may move but not change."""

    script: tuple[Call, ...] | None = None  # type: ignore[assignment]


class RecordedReplaySettings(ReplaySettings):
    """With what the replay found before it began."""

    layer: tuple[int, ...]
    position: Position
    run: str = free_field(..., "The run that is replayed.")
    skipped: int = free_field(..., "Traces that lack the position.")
    vectors: str
    """A hash of the directions."""


_SETTINGS: dict[Kind, type[Record]] = {
    Kind.ROLLOUTS: RecordedRunSettings,
    Kind.PROMPTS: CaptureSettings,
    Kind.IMPORTED: ImportSettings,
}


def _origin(task: str | None, retokenised: bool) -> Kind:
    return Kind.ROLLOUTS if task else Kind.IMPORTED if retokenised else Kind.PROMPTS


class LeftOut(Record):
    """A trace that could not be imported."""

    hash: str
    reason: str


class RunRequest(Record):
    """The part of a manifest that is known before the model loads."""

    task: str | None
    retokenised: bool = False
    """The traces came as text, so their tokens need not be those that were sampled."""
    left_out: dict[str, LeftOut] = Field(default_factory=dict)
    settings: SerializeAsAny[RecordedRunSettings | ImportSettings | CaptureSettings]
    """Of the command that first made the traces. To load their model, use `Manifest.model_spec`."""
    task_settings: dict[str, Any] = Field(default_factory=dict)
    replay: RecordedReplaySettings | None = None
    free: tuple[str, ...] = ()
    """Settings that cannot change a trace, and so may differ on resume. A task's are written `task.NAME`."""
    plan: dict[str, str]
    """The id of every trace wanted, with a hash of its input."""

    @field_validator("settings", mode="before")
    @classmethod
    def _typed_by_origin(cls, settings: Any, info: ValidationInfo) -> Any:
        return _SETTINGS[_origin(info.data.get("task"), info.data.get("retokenised", False))].model_validate(settings)

    @classmethod
    def of(
        cls, settings: ShardSettings, plan: Mapping[str, PlannedTrace], task: Task | None = None, **contents: Any
    ) -> Self:
        """The settings' shard of `plan`. `contents` are recorded in the place of the settings that name their files."""
        fields = {
            "task": task and task_name(task),
            "retokenised": isinstance(settings, ImportSettings),
            "settings": recorded(settings) | contents,
            "task_settings": recorded(task.settings) if task else {},
            "free": _free(settings) + (_free(task.settings, "task.") if task else ()),
        }
        return cls.model_validate(fields | {"plan": in_shard(plan, settings)})

    def replayed(self, settings: RecordedReplaySettings, plan: Mapping[str, PlannedTrace]) -> "RunRequest":
        """A replay of this run's traces."""
        kept = {name: getattr(self, name) for name in ("task", "retokenised", "settings", "task_settings")}
        free = self.free + _free(settings, "replay.")
        return RunRequest(**kept, replay=settings, free=free, plan=in_shard(plan, settings))

    @property
    def kind(self) -> Kind:
        return Kind.REPLAY if self.replay else self.origin

    @property
    def origin(self) -> Kind:
        """The kind of the run; for a replay, of the run that it replays."""
        return _origin(self.task, self.retokenised)

    @property
    def own_settings(self) -> ShardSettings:
        """Of the command that wrote this folder."""
        return self.replay or self.settings

    @property
    def agent(self) -> str | None:
        return self.settings.agent if isinstance(self.settings, RunSettings) else None

    @property
    def forced(self) -> bool:
        """Whether a script wrote the replies."""
        return self.agent not in (None, "model") and not (self.replay and self.replay.take_over)

    @property
    def positions(self) -> tuple[Position, ...]:
        """Those captured. A replay of a run without a task captures at all, whatever that run did."""
        if self.kind is Kind.REPLAY and self.origin is not Kind.ROLLOUTS:
            return tuple(Position)
        chosen = self.settings.positions if isinstance(self.settings, RunSettings | ImportSettings) else None
        return chosen or (Position.LAST_PROMPT,)

    def named_settings(self) -> dict[str, Any]:
        """All of them as JSON, under the names that `free` uses."""
        replay = as_json(self.replay) if self.replay else {}
        parts = {"": as_json(self.settings), "task.": self.task_settings, "replay.": replay}
        return {prefix + name: value for prefix, part in parts.items() for name, value in part.items()}

    def fixed(self) -> dict[str, Any]:
        """The settings that all traces of a run share. An older run's `free` lacks the settings added since."""
        free = {*self.free, *_free(self.settings), *(_free(self.replay, "replay.") if self.replay else ())}
        return {name: value for name, value in self.named_settings().items() if name not in free}

    def conflicts(self, other: "Manifest") -> list[str]:
        """Why these traces do not belong in one run with those of `other`."""
        was, now = ("a replay of " * (r.kind is Kind.REPLAY) + (r.task or r.origin) for r in (other, self))
        return [f"it holds {was}, not {now}"] if was != now else differences(other.fixed(), self.fixed())

    def changes_from(self, earlier: "Manifest") -> list[str]:
        """Why this is neither `earlier` nor an extension of it. Empty if it is."""
        if changes := self.conflicts(earlier):
            return changes
        if dropped := [id for id in earlier.plan if id not in self.plan]:
            changes.append(
                f"{len(dropped)} of its {len(earlier.plan)} traces are no longer asked for, such as {dropped[0]} "
                "(--limit and --attempts can only grow, and the data must keep its rows)"
            )
        if edited := [id for id, hashed in earlier.plan.items() if self.plan.get(id, hashed) != hashed]:
            changes.append(f"the data or the prompt of {len(edited)} traces has changed, such as {edited[0]}")
        return changes

    def load_task(self, changes: Mapping[str, Any] | None = None) -> Task:
        """Build the run's task again. Settings that cannot change results, such as deferred grading, start afresh."""
        if self.task is None:
            raise UserError(f"a run of {self.origin} has no task")
        kept = {name: value for name, value in self.task_settings.items() if f"task.{name}" not in self.free}
        return load_task(self.task, kept | dict(changes or {}))


class Manifest(RunRequest):
    format_version: int = FORMAT_VERSION
    rollprobe_version: str = Field(default_factory=lambda: version("rollprobe"))
    revision: str | None
    layers: tuple[int, ...]
    width: int
    can_think: bool
    """Whether the model was free to reason. If not, the thinking labels are undefined."""
    environment: dict[str, Any]

    def conflicts(self, other: "Manifest") -> list[str]:
        was, now = (manifest.model_dump(include={"layers", "width", "environment"}) for manifest in (other, self))
        return super().conflicts(other) or differences(was, now)

    def model_spec(self, here: ReloadSettings, **changes: Any) -> ModelSpec:
        """What loads the run's model again. The folder may be anyone's, so it only says which model that is."""
        found = {"model": here.model} if here.model else {"model": self.settings.model, "revision": self.revision}
        made_with = {"dtype": self.environment["dtype"], "layers": self.layers, "thinking": self.settings.thinking}
        chosen = here.model_dump(include={*EngineOptions.model_fields, *LoadSettings.model_fields})
        given = {name: value for name, value in changes.items() if value is not None}
        return validated(ModelSpec, found | made_with | chosen | given, "the run's model")


def recorded(settings: BaseModel) -> dict[str, Any]:
    """Settings as JSON, with paths made absolute so that the run can be used from any folder."""
    return as_json(settings) | {name: str(Path(value).resolve()) for name, value in settings if _is_path(name, value)}


def _is_path(name: str, value: Any) -> bool:
    if name in ("data", "model") and isinstance(value, str):
        return value not in DATA_KEYWORDS and Path(value).exists()
    return isinstance(value, Path)


def _free(settings: BaseModel, prefix: str = "") -> tuple[str, ...]:
    """The fields declared with `affects_results: False`, as a `free_field` is."""
    extras = {name: field.json_schema_extra for name, field in type(settings).model_fields.items()}
    return tuple(prefix + n for n, e in extras.items() if isinstance(e, dict) and e.get("affects_results") is False)
