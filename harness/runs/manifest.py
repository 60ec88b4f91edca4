"""What a run was asked to do and what it ran on, and whether a command may add to it."""

from collections.abc import Mapping
from enum import StrEnum
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field, SerializeAsAny, ValidationInfo, field_validator

from agents.errors import UserError
from agents.settings import SamplingSettings
from agents.trace import TOKEN_POSITIONS, Call, Position, Record
from harness.common.contents import contents_hash
from harness.common.plugins import load_task, task_name
from harness.common.records import as_json, free_field, validated
from harness.engine.settings import EngineOptions, LoadSettings, ModelSpec, ReloadSettings
from harness.runs.plan import PlannedTrace, in_shard
from harness.runs.replay_settings import ReplaySettings, ResampleSettings
from harness.runs.settings import CaptureSettings, ImportSettings, RunSettings, ServeSettings, ShardSettings
from harness.runs.stored import StoredTrace
from harness.runs.unread import Unread
from probing.changes import differences, environment_changes
from probing.steering.stages import Share
from tasks.base import Task

FORMAT_VERSION = 1
DATA_KEYWORDS = ("synthetic", "hub")
"""Values of `data` that are no path, even beside a folder of that name."""

SWEBENCH_SETTINGS = {"command_seconds", "grader_network", "remove_images"}
"""These tell SWE-bench Pro's runs, also those of a subclass."""
ADDED_SWEBENCH_SETTINGS: dict[str, Any] = {"max_command_seconds": None}
"""For each, the value that goes on with a run which was stored without it."""


class Kind(StrEnum):
    ROLLOUTS = "rollouts"
    PROMPTS = "plain prompts"
    IMPORTED = "imported traces"
    SERVED = "served conversations"
    REPLAY = "a replay"
    RESAMPLE = "a resampling"


class RecordedRunSettings(RunSettings):
    """The script and the guard are recorded by what they hold, so that their files may move but not change."""

    script: tuple[Call, ...] | None = None  # type: ignore[assignment]
    vectors: str | None = None
    """A hash of the direction that steers the run."""


class RecordedServeSettings(ServeSettings):
    vectors: str | None = None
    """A hash of the directions that requests can choose."""


class RecordedReplaySettings(ReplaySettings):
    """With what the replay found before it began."""

    layer: tuple[int, ...]
    position: Position
    run: str = free_field(..., "The run that is replayed.")
    skipped: int = free_field(..., "Traces that lack the position.")
    vectors: str
    """A hash of the directions."""
    shares: tuple[Share, ...] = free_field((), "The traces of each dose. Default: all.")
    label: str | None = free_field(None, "The --label of `causal`.")
    labeller: str | None = free_field(None, "The --labeller of `causal`.")


class RecordedResampleSettings(ResampleSettings):
    run: str = free_field(..., "The run that is resampled.")
    skipped: int = free_field(..., "Traces that lack the turn.")


_SETTINGS: dict[Kind, type[Record]] = {
    Kind.ROLLOUTS: RecordedRunSettings,
    Kind.PROMPTS: CaptureSettings,
    Kind.IMPORTED: ImportSettings,
    Kind.SERVED: RecordedServeSettings,
}


def _origin(task: str | None, retokenised: bool, served: bool) -> Kind:
    return Kind.ROLLOUTS if task else Kind.IMPORTED if retokenised else Kind.SERVED if served else Kind.PROMPTS


class LeftOut(Record):
    """A trace that could not be imported."""

    hash: str
    reason: str


class RunRequest(Record):
    """The part of a manifest that is known before the model loads."""

    task: str | None
    main_label: str | None = None
    """The task's, if it names one. Read it through `success_label`."""
    retokenised: bool = False
    """The traces came as text, so their tokens need not be those that were sampled."""
    served: bool = False
    """The plan is then of the traces that are stored, and grows with them."""
    left_out: dict[str, LeftOut] = Field(default_factory=dict)
    unread: Unread = Unread()
    settings: SerializeAsAny[RecordedRunSettings | ImportSettings | CaptureSettings | RecordedServeSettings]
    """Of the command that first made the traces. To load their model, use `Manifest.model_spec`."""
    task_settings: dict[str, Any] = Field(default_factory=dict)
    pinned: dict[str, Any] = Field(default_factory=dict)
    """What settings of the task stood for, such as the commit of a dataset's branch."""
    contents: dict[str, str] = Field(default_factory=dict)
    """For each setting of the task that is a path, a hash of what was there."""
    replay: RecordedReplaySettings | None = None
    resample: RecordedResampleSettings | None = None
    free: tuple[str, ...] = ()
    """Settings that cannot change a trace, and so may differ on resume. A task's are written `task.NAME`."""
    plan: dict[str, str]
    """The id of every trace wanted, with a hash of its input."""

    @field_validator("settings", mode="before")
    @classmethod
    def _typed_by_origin(cls, settings: Any, info: ValidationInfo) -> Any:
        kind = _SETTINGS[
            _origin(info.data.get("task"), *(info.data.get(name, False) for name in ("retokenised", "served")))
        ]
        typed = kind.model_validate(settings)
        if "scaffold" in typed.model_fields_set:
            return typed
        # Stored by 0.1.0. What it did not write stays unset, which `unwritten` reads.
        return kind.model_construct(typed.model_fields_set, **dict(typed) | {"scaffold": 1})

    @field_validator("task_settings")
    @classmethod
    def _with_added(cls, values: dict[str, Any]) -> dict[str, Any]:
        return ADDED_SWEBENCH_SETTINGS | values if values.keys() >= SWEBENCH_SETTINGS else values

    @classmethod
    def of(
        cls,
        settings: ShardSettings | ServeSettings,
        plan: Mapping[str, PlannedTrace],
        task: Task | None = None,
        **contents: Any,
    ) -> Self:
        """The settings' shard of `plan`. `contents` are recorded in the place of the settings that name their files."""
        fields = {
            "task": task and task_name(task),
            "main_label": task and task.main_label,
            "retokenised": isinstance(settings, ImportSettings),
            "served": isinstance(settings, ServeSettings),
            "settings": recorded(settings) | contents,
            "task_settings": recorded(task.settings) if task else {},
            "pinned": task.pinned() if task else {},
            "contents": _contents(task.settings) if task else {},
            "free": _free(settings) + (_free(task.settings, "task.") if task else ()),
        }
        return cls.model_validate(
            fields | {"plan": in_shard(plan, settings) if isinstance(settings, ShardSettings) else {}}
        )

    def forked(
        self, settings: RecordedReplaySettings | RecordedResampleSettings, plan: Mapping[str, PlannedTrace]
    ) -> "RunRequest":
        """A replay or a resampling of this run's traces."""
        kept = {name: getattr(self, name) for name in ("task", "retokenised", "served", "settings", "task_settings")}
        part = "replay" if isinstance(settings, RecordedReplaySettings) else "resample"
        kept |= {"main_label": self.main_label, "pinned": self.pinned, "contents": self.contents, part: settings}
        return RunRequest(**kept, free=self.free + _free(settings, f"{part}."), plan=in_shard(plan, settings))

    @property
    def forks(self) -> RecordedReplaySettings | RecordedResampleSettings | None:
        """The settings of the command that forked these traces from another run's."""
        return self.replay or self.resample

    @property
    def kind(self) -> Kind:
        return Kind.REPLAY if self.replay else Kind.RESAMPLE if self.resample else self.origin

    @property
    def origin(self) -> Kind:
        """The kind of the run; for forks, of the run that they come from."""
        return _origin(self.task, self.retokenised, self.served)

    @property
    def own_settings(self) -> ShardSettings | ServeSettings:
        """Of the command that wrote this folder."""
        return self.forks or self.settings

    @property
    def agent(self) -> str | None:
        return self.settings.agent if isinstance(self.settings, RunSettings) else None

    @property
    def forced(self) -> bool:
        """Whether a script wrote the replies."""
        return self.agent not in (None, "model") and not (self.resample or (self.replay and self.replay.take_over))

    @property
    def is_steered(self) -> bool:
        """As a whole, or as its requests chose. A replay steers each arm in its own way."""
        if isinstance(self.settings, ServeSettings):
            return self.settings.has_direction
        return isinstance(self.settings, RunSettings) and bool(self.settings.alpha or self.settings.erase)

    @property
    def positions(self) -> tuple[Position, ...]:
        """Those captured. A replay of a run without a task captures at all, whatever that run did."""
        if self.kind is Kind.REPLAY and self.origin is not Kind.ROLLOUTS:
            return TOKEN_POSITIONS
        chosen = self.settings.positions if isinstance(self.settings, SamplingSettings | ImportSettings) else None
        chosen = chosen or (Position.LAST_PROMPT,)
        if self.replay:  # an arm may begin in the middle of a reply
            return tuple(position for position in chosen if position is not Position.REPLY_MEAN)
        return tuple(dict.fromkeys((Position.LAST_PROMPT, *chosen))) if self.resample else chosen

    def _parts(self) -> dict[str, BaseModel]:
        """The records of settings, by the prefix of their names."""
        parts = {"": self.settings, "replay.": self.replay, "resample.": self.resample}
        return {prefix: part for prefix, part in parts.items() if part}

    def named_settings(self) -> dict[str, Any]:
        """All of them as JSON, under the names that `free` uses."""
        parts = {"": {}, "task.": self.task_settings} | {
            prefix: as_json(part) for prefix, part in self._parts().items()
        }
        return {prefix + name: value for prefix, part in parts.items() for name, value in part.items()}

    def fixed(self) -> dict[str, Any]:
        """The settings that all traces of a run share. An older run's `free` lacks the settings added since."""
        free = {*self.free, *(name for prefix, part in self._parts().items() for name in _free(part, prefix))}
        return {name: value for name, value in self.named_settings().items() if name not in free}

    def unwritten(self) -> set[str]:
        """The settings that were added after this was stored."""
        parts = self._parts().items()
        return {
            prefix + name for prefix, part in parts for name in type(part).model_fields.keys() - part.model_fields_set
        }

    def conflicts(self, other: "Manifest") -> list[str]:
        """Why these traces do not belong in one run with those of `other`. Contents count, and names do not."""
        was, now = (f"{r.kind} of " * bool(r.forks) + (r.task or r.origin) for r in (other, self))
        if was != now:
            return [f"it holds {was}, not {now}"]
        earlier, own = other.fixed(), self.fixed()
        # The environment's hashes stand for the model, and the plan's for what a pinned setting gave.
        alike = {"model", "revision", "adapter", *(f"task.{name}" for name in (*other.pinned, *self.pinned))}
        alike |= {f"task.{name}" for name in self.contents if self._only_moved(name, other)}
        alike |= {"date"} & other.unwritten()  # Only its tokens tell, once a tokenizer is loaded.
        resolved = {"dtype": other.environment["dtype"], "layers": list(other.layers)}
        # In a replay these two are the parent's, and its own are in its environment.
        alike |= {name for name, value in resolved.items() if own[name] in (None, value) or self.forks}
        earlier, own = ({name: part[name] for name in part if name not in alike} for part in (earlier, own))
        return differences(earlier, own)

    def _only_moved(self, name: str, other: "Manifest") -> bool:
        if name in other.contents:
            return other.contents[name] == self.contents[name]
        # An older run has no hash. If its file is gone, the hashes of its instances are all there is to go by.
        was = other.task_settings.get(name)
        if not (isinstance(was, str) and Path(was).is_absolute()):
            return False
        return not Path(was).exists() or contents_hash(Path(was)) == self.contents[name]

    def names_another_model(self, other: "Manifest") -> bool:
        """If so, only loading it can tell whether it is the same."""
        now, was = self.settings, other.settings
        same_base = now.model == was.model and now.revision in (was.revision, other.revision)
        return not (same_base and now.adapter in (was.adapter, other.adapter))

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
        return load_task(self.task, self.task_values(changes or {}))

    def task_values(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The task's settings, with those `given` in their place. A branch that is given again keeps its commit."""
        kept = {name: value for name, value in self.task_settings.items() if f"task.{name}" not in self.free}
        values = kept | dict(given)
        return values | {name: value for name, value in self.pinned.items() if values.get(name) == kept.get(name)}


class Manifest(RunRequest):
    format_version: int = FORMAT_VERSION
    rollprobe_version: str = Field(default_factory=lambda: version("rollprobe"))
    revision: str | None
    adapter: str | None = None
    """An absolute folder, or a hub name with its commit."""
    layers: tuple[int, ...]
    width: int
    can_think: bool
    """Whether the model was free to reason. If not, the thinking labels are undefined."""
    environment: dict[str, Any]

    def conflicts(self, other: "Manifest") -> list[str]:
        was, now = (manifest.model_dump(include={"layers", "width"}) for manifest in (other, self))
        changes = differences(was, now) + environment_changes(other.environment, self.environment, "environment.")
        return super().conflicts(other) or changes

    def is_retokenised(self, stored: StoredTrace) -> bool:
        return stored.served.retokenised if stored.served else self.retokenised

    def with_paths_of(self, request: RunRequest) -> Self:
        """With the task's files where a request that resumes it has them now, so that later commands find them."""
        paths = {name: request.task_settings[name] for name in request.contents}
        if self.task_settings.items() >= paths.items():
            return self
        return self.model_copy(update={"task_settings": self.task_settings | paths, "contents": request.contents})

    def model_spec(self, here: ReloadSettings, **changes: Any) -> ModelSpec:
        """What loads the run's model again. The folder may be anyone's, so it only says which model that is."""
        found = {"model": here.model} if here.model else {"model": self.settings.model, "revision": self.revision}
        made_with = {"dtype": self.environment["dtype"], "layers": self.layers, **self.settings.chat_values()}
        made_with["adapter"] = here.adapter or self.adapter
        chosen = here.model_dump(include={*EngineOptions.model_fields, *LoadSettings.model_fields})
        given = {name: value for name, value in changes.items() if value is not None}
        return validated(ModelSpec, found | made_with | chosen | given, "the run's model")


def recorded(settings: BaseModel) -> dict[str, Any]:
    """Settings as JSON, with paths made absolute so that the run can be used from any folder."""
    return as_json(settings) | {name: str(Path(value).resolve()) for name, value in settings if _is_path(name, value)}


def _contents(settings: BaseModel) -> dict[str, str]:
    paths = {name: value for name, value in settings if _is_path(name, value) and name not in _free(settings)}
    return {name: contents_hash(Path(value).resolve()) for name, value in paths.items()}


def _is_path(name: str, value: Any) -> bool:
    if name in ("data", "model", "adapter") and isinstance(value, str):
        return value not in DATA_KEYWORDS and Path(value).exists()
    return isinstance(value, Path)


def _free(settings: BaseModel, prefix: str = "") -> tuple[str, ...]:
    """The fields declared with `affects_results: False`, as a `free_field` is."""
    extras = {name: field.json_schema_extra for name, field in type(settings).model_fields.items()}
    return tuple(prefix + n for n, e in extras.items() if isinstance(e, dict) and e.get("affects_results") is False)
