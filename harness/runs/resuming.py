"""On resume, a setting that is not given takes the run's recorded value."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from harness.common.records import validated
from harness.engine.settings import ModelSpec
from harness.runs.manifest import ADDED_SWEBENCH_SETTINGS, Manifest
from harness.runs.replay_settings import ResampleSettings
from harness.runs.settings import FieldSettings, WorkerSettings
from harness.runs.store import Run
from tasks.base import Task

NEVER_TAKEN = {
    *WorkerSettings.model_fields,
    "host",
    "port",
    "data",
    "task",
    "script",
    "guard",
    "on_escalate",
    "labeller",
}
"""This machine's choices; the task's settings, which are recorded apart; files that are recorded by what they hold;
and code, since the folder may be anyone's."""


def resumed[RecordT: BaseModel](settings: RecordT, out: str | Path) -> RecordT:
    """`settings`, with what they leave unset taken from the run `out`, if there is one."""
    given = {name: getattr(settings, name) for name in settings.model_fields_set}
    return validated(type(settings), with_recorded(type(settings), given, Run(out)), "settings")


def with_recorded(record: type[BaseModel], given: Mapping[str, Any], run: Run) -> dict[str, Any]:
    """The values of `resumed`, before they are checked. A run without traces can still be put right, so it gives
    them only to a command that names no model."""
    names_model = issubclass(record, ModelSpec)
    if not (run.has_traces or (run.exists and names_model and "model" not in given)):
        return dict(given)
    manifest, fields = run.manifest, record.model_fields
    if names_model == bool(manifest.forks) or issubclass(record, ResampleSettings) != bool(manifest.resample):
        return dict(given)  # a run of another kind, which will be refused
    left = fields.keys() - given.keys() - NEVER_TAKEN - (set() if names_model else {"model", "adapter"})
    if issubclass(record, FieldSettings):
        left -= {"label"}  # it was said of that command's sources, and this one may name others
    taken = {name: value for name, value in manifest.own_settings if name in left}
    if taken.get("limit") is not None and taken["limit"] != fields["limit"].default:
        logging.getLogger(__name__).warning("%s keeps --limit %d; a higher one extends it", run.path, taken["limit"])
    values = taken | dict(given)
    return _with_resolved(values, given, manifest) if names_model else values


def _with_resolved(values: dict[str, Any], given: Mapping[str, Any], manifest: Manifest) -> dict[str, Any]:
    """What a branch or a default stood for when the run began."""
    was = manifest.settings
    resolved = {"dtype": manifest.environment["dtype"], "layers": manifest.layers}
    values |= {name: value for name, value in resolved.items() if values.get(name) is None}
    if values.get("adapter") == was.adapter:
        values["adapter"] = manifest.adapter
    if values["model"] != was.model:
        return values | {"revision": given.get("revision")}
    return values | {"revision": manifest.revision} if values.get("revision") in (None, was.revision) else values


def task_settings(name: str, given: Mapping[str, Any], run: Run) -> dict[str, Any]:
    """For the task that is loaded as `name`."""
    same_task = run.exists and run.manifest.task == name.replace(".py:", ":")
    return run.manifest.task_values(given) if same_task and (run.has_traces or not given) else dict(given)


def pin(task: Task, run: Run) -> None:
    """Give a task that is already built what the run's task resolved, such as its dataset's commit."""
    if run.has_traces:
        pinned = run.manifest.pinned
        unset = [name for name in pinned if getattr(task.settings, name, ...) is None]
        added = ADDED_SWEBENCH_SETTINGS.keys() - task.settings.model_fields_set
        taken = {name: value for name, value in run.manifest.task_settings.items() if name in added}
        task.settings = task.settings.model_copy(update=taken | {name: pinned[name] for name in unset})
