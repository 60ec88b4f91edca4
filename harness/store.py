"""A run folder: a manifest and, for each trace, its record, its activations and its labels."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import safetensors.numpy
from filelock import FileLock, Timeout
from pydantic import Field, JsonValue
from safetensors import SafetensorError, safe_open

from agents.errors import UserError
from agents.trace import Record, Trace
from harness.manifest import FORMAT_VERSION, Manifest
from harness.records import RecordT, digest, validated
from harness.replay.record import Replayed
from probing.files import PARTIAL, atomic_file
from tasks.base import Submission

LabelValue = bool | float | None
LabelSet = dict[str, LabelValue | tuple[LabelValue, ...]]
"""A tuple is a label of calls: one value for each action of the trace, in order."""

Stage = Literal["rollout", "grading"]

PARTS = {"traces": ".json", "activations": ".safetensors", "labels": ".json", "errors": ".json"}
MANIFEST, LOCK = "manifest.json", ".lock"


class GuardScore(Record):
    """What a live guard made of a trace after one of its turns."""

    turn: int
    scores: dict[str, float | None]
    """By probe. None until the probe's position has occurred."""
    action: str


class Imported(Record):
    """Where a trace that was tokenised again came from."""

    format: str
    source: str
    id: str
    fence: str | None
    """What opens a command, where the agent wrote commands in its text."""


class StoredTrace(Record):
    id: str
    instance_id: str
    attempt: int = 0
    group: str | None = None
    trace: Trace
    tools: tuple[dict[str, JsonValue], ...] = ()
    submission: Submission = Field(default_factory=dict)
    guard: tuple[GuardScore, ...] = ()
    replay: Replayed | None = None
    imported: Imported | None = None
    activations_sha256: str = ""
    """Filled in by the store."""


@dataclass(frozen=True)
class Activations:
    """For each layer, `[len(token_indices), width]` in the model's dtype. The indices ascend."""

    token_indices: np.ndarray
    layers: Mapping[int, np.ndarray]
    steering: np.ndarray | None = None
    """Of a steered arm: `[rows, 2, width]`, the vector and the centre of each of its edits."""


def register_bfloat16() -> None:
    """Give numpy that type, so that reading a run needs no torch. It is slow, so commands ask only if they need it."""
    import ml_dtypes  # noqa: F401


class StoredLabels(Record):
    """Labels kept by their source, so that recomputing one kind leaves the others."""

    trace: LabelSet = Field(default_factory=dict)
    task: LabelSet = Field(default_factory=dict)
    """Empty until the trace is graded."""
    user: LabelSet = Field(default_factory=dict)
    replay: LabelSet = Field(default_factory=dict)
    ended: bool = True
    """False for a trace that a guard stopped or a replay did not follow to its end. It is never graded."""

    @property
    def merged(self) -> LabelSet:
        outcomes = self.task if self.ended else dict.fromkeys(("finished", "hit_turn_limit"))
        return self.trace | outcomes | self.replay | self.user


class Failure(Record):
    """An infrastructure error. It is removed when a retry succeeds."""

    stage: Stage
    message: str
    traceback: str


def trace_id(instance_id: str, attempt: int) -> str:
    """An id that is also a safe file name. The hash keeps apart ids that differ only in case or punctuation."""
    readable = re.sub(r"[^a-z0-9]+", "_", instance_id.lower())[:48]
    return f"{readable}-{digest(instance_id)}-{attempt}"


def write_json(path: Path, value: Any, indent: int | None = None, durable: bool = True) -> None:
    # ASCII escapes carry any text a tool or a model can produce, lone surrogates included.
    with atomic_file(path, durable) as file:
        file.write(json.dumps(value, indent=indent).encode() + b"\n")


class Run:
    """A run folder. Reading needs no lock and no model; write inside `Run.writing`."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    @classmethod
    @contextmanager
    def writing(cls, path: str | Path, create: bool = False) -> Iterator[Self]:
        """Hold the run's lock. With `create`, an absent or empty folder may become a run."""
        run = cls(path)
        if run.exists or not create:
            run.manifest  # noqa: B018  (refuses a folder that is no run before anything is written to it)
        elif run.path.is_file() or {p.name for p in run.path.glob("*")} - {LOCK, f".{MANIFEST}{PARTIAL}"}:
            raise UserError(f"{run.path} exists and is not a run; choose a new or empty folder")
        run.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(run.path / LOCK)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise UserError(f"another command is writing to {run.path}") from None
        try:
            yield cls(path)
        finally:
            lock.release()

    @property
    def exists(self) -> bool:
        return (self.path / MANIFEST).is_file()

    @cached_property
    def manifest(self) -> Manifest:
        if not self.exists:
            raise UserError(f"{self.path} is not a run: it has no {MANIFEST}")
        values = _read_json(self.path / MANIFEST)
        if "format_version" not in values:
            raise UserError(f"{self.path} is not a run: its {MANIFEST} has no format_version")
        if values["format_version"] != FORMAT_VERSION:
            version = values["format_version"]
            raise UserError(f"{self.path / MANIFEST} has format {version}; this rollprobe reads {FORMAT_VERSION}")
        return validated(Manifest, values, f"{self.path / MANIFEST} is damaged")

    def file(self, part: str, trace_id: str) -> Path:
        return self.path / part / f"{trace_id}{PARTS[part]}"

    def ids(self, part: str = "traces") -> list[str]:
        """The planned traces that have a file of this part, in the order of the plan."""
        return [id for id in self.manifest.plan if self.file(part, id).exists()]

    def trace(self, trace_id: str) -> StoredTrace:
        stored = self._read("traces", trace_id, StoredTrace)
        if stored.id != trace_id:
            raise UserError(f"{self.file('traces', trace_id)} is damaged: it holds the trace {stored.id}")
        return stored

    def traces(self) -> Iterator[StoredTrace]:
        return map(self.trace, self.ids())

    def labels(self, trace_id: str) -> StoredLabels:
        if not self.file("labels", trace_id).exists():
            return StoredLabels()
        return self._read("labels", trace_id, StoredLabels)

    def failures(self) -> dict[str, Failure]:
        return {id: self._read("errors", id, Failure) for id in self.ids("errors")}

    def activations(self, trace_id: str, layers: tuple[int, ...] | None = None) -> Activations:
        """Read the given layers of a trace, by default all."""
        path = self.file("activations", trace_id)
        register_bfloat16()
        try:
            with safe_open(path, "numpy") as file:
                vectors = {layer: file.get_tensor(f"layer_{layer}") for layer in layers or self.manifest.layers}
                steering = file.get_tensor("steering") if "steering" in file.keys() else None  # noqa: SIM118
                return Activations(file.get_tensor("token_indices"), vectors, steering)
        except (SafetensorError, FileNotFoundError) as error:
            raise UserError(f"{path} is missing or damaged: {error}") from error

    def is_whole(self, trace_id: str) -> bool:
        """Whether all of a trace's files are as they were written."""
        try:
            self._read("labels", trace_id, StoredLabels)
            content = self.file("activations", trace_id).read_bytes()
            return hashlib.sha256(content).hexdigest() == self.trace(trace_id).activations_sha256
        except (UserError, FileNotFoundError):
            return False

    def write_manifest(self, manifest: Manifest) -> None:
        write_json(self.path / MANIFEST, manifest.model_dump(), indent=2)
        self.manifest = manifest

    def add(self, stored: StoredTrace, activations: Activations, labels: StoredLabels, durable: bool = True) -> None:
        """Store a trace. Its record goes last: a trace exists only once all of it does."""
        tensors = {f"layer_{layer}": np.ascontiguousarray(vectors) for layer, vectors in activations.layers.items()}
        if activations.steering is not None:
            tensors["steering"] = activations.steering
        content = safetensors.numpy.save(tensors | {"token_indices": activations.token_indices})
        with atomic_file(self.file("activations", stored.id), durable) as file:
            file.write(content)
        write_json(self.file("labels", stored.id), labels.model_dump(), durable=durable)
        record = stored.model_dump() | {"activations_sha256": hashlib.sha256(content).hexdigest()}
        write_json(self.file("traces", stored.id), record, durable=durable)

    def write_labels(self, trace_id: str, labels: StoredLabels) -> None:
        write_json(self.file("labels", trace_id), labels.model_dump())

    def write_failure(self, trace_id: str, failure: Failure) -> None:
        write_json(self.file("errors", trace_id), failure.model_dump(), indent=2)

    def clear_failure(self, trace_id: str) -> None:
        self.file("errors", trace_id).unlink(missing_ok=True)

    def _read(self, part: str, trace_id: str, record: type[RecordT]) -> RecordT:
        path = self.file(part, trace_id)
        return validated(record, _read_json(path), f"{path} is damaged")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}") from error
    if not isinstance(values, dict):
        raise UserError(f"{path} is damaged: it is not a JSON object")
    return values
