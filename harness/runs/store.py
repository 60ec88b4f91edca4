"""A run folder: a manifest and, for each trace, its record, its activations and its labels."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open

from agents.errors import UserError
from harness.common.records import as_json, validated, write_json
from harness.runs.activations import Activations, Confidence, register_bfloat16
from harness.runs.manifest import FORMAT_VERSION, Kind, Manifest, RunRequest
from harness.runs.plan import id_prefix
from harness.runs.stored import Failure, StoredLabels, StoredTrace
from probing.files import PARTIAL, atomic_file, exclusive

PARTS = {"traces": ".json", "activations": ".safetensors", "labels": ".json", "errors": ".json", "unfinished": ".turns"}
MANIFEST, LOCK, DAMAGED, OPEN = "manifest.json", ".lock", "damaged", "open"


class Run:
    """A run folder. Reading needs no lock and no model; write inside `Run.writing`."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @classmethod
    @contextmanager
    def writing(cls, path: str | Path, create: bool = False, may_be_open: bool = False) -> Iterator[Self]:
        """Hold the run's lock. With `create`, an absent or empty folder may become a run.

        Only a caller that stores a served run's open conversations first can say that it `may_be_open`.
        """
        run = cls(path)
        if run.exists or not create:
            run.manifest  # noqa: B018  (refuses a folder that is no run before anything is written to it)
        elif run.path.is_file() or {p.name for p in run.path.glob("*")} - {LOCK, f".{MANIFEST}{PARTIAL}"}:
            raise UserError(f"{run.path} exists and is not a run; choose a new or empty folder")
        with exclusive(run.path / LOCK, UserError(f"another command is writing to {run.path}")):
            if not may_be_open and (note := run.open_note):
                raise UserError(note)
            yield cls(path)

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

    @property
    def recapture_stage(self) -> "Run":
        """Where `recapture` builds its files. It exists only while one is under way or interrupted."""
        return Run(self.path / ".recapture")

    @property
    def open_files(self) -> list[Path]:
        """The journals of served conversations that have turns which are not stored yet."""
        return sorted((self.path / OPEN).glob("*.turns"))

    @property
    def open_note(self) -> str | None:
        if count := len(self.open_files):
            advice = f"stop its server, or if that was killed, run `rollprobe label {self.path}`"
            return f"{count} conversations of {self.path} have turns that are not stored yet: {advice}"
        return None

    def file(self, part: str, trace_id: str) -> Path:
        return self.path.joinpath(part, trace_id + PARTS[part])

    def ids(self, part: str = "traces") -> list[str]:
        """The planned traces that have a file of this part, in the order of the plan."""
        folder = self.path / part
        names = {file.name for file in folder.iterdir()} if folder.is_dir() else set()
        return [id for id in self.manifest.plan if id + PARTS[part] in names]

    def find(self, wanted: str) -> str:
        """The id of the one stored trace with this id, own or imported, this instance, or an id that starts so."""
        ids = self.ids()
        found = (
            [id for id in ids if id == wanted]
            or [id for id in ids if self.manifest.kind is Kind.IMPORTED and wanted in self._imported_as(id)]
            or [id for id in ids if id.startswith(id_prefix(wanted))]
            or [id for id in ids if id.startswith(wanted)]
        )
        if len(found) != 1:
            problem = f"{len(found)} traces match {wanted!r}" if found else f"no stored trace matches {wanted!r}"
            raise UserError(f"{problem} in {self.path}; try {', '.join((found or ids)[:5]) or 'again later'}")
        return found[0]

    def _imported_as(self, trace_id: str) -> tuple[str, ...]:
        with suppress(UserError):
            if imported := self.trace(trace_id).imported:
                return imported.id, imported.source
        return ()

    @property
    def has_traces(self) -> bool:
        return self.exists and bool(self.ids())

    def refuse_replay(self, advice: str) -> None:
        """A resampled run is refused too: its traces are forks like a replay's."""
        if self.exists and self.manifest.forks:
            raise UserError(f"{self.path} is {self.manifest.kind}, {advice}")

    def refuse_steered(self, advice: str) -> None:
        if self.exists and self.manifest.is_steered:
            raise UserError(f"{self.path} is steered, {advice}")

    def check_resumable(self, request: RunRequest) -> None:
        """A run without traces has nothing to disagree with, so its settings can still be put right."""
        if self.has_traces and (changes := request.changes_from(self.manifest)):
            listed = "".join(f"\n  {change}" for change in changes)
            raise UserError(f"{self.path} cannot be resumed, because:{listed}\nUndo that, or choose another --out.")

    def trace(self, trace_id: str) -> StoredTrace:
        stored = self._read("traces", trace_id, StoredTrace)
        if stored.id != trace_id:
            raise UserError(f"{self.file('traces', trace_id)} is damaged: it holds the trace {stored.id}")
        return stored

    def traces(self) -> Iterator[StoredTrace]:
        return map(self.trace, self.ids())

    def labels(self, trace_id: str) -> StoredLabels:
        with suppress(FileNotFoundError):
            return self._read("labels", trace_id, StoredLabels)
        return StoredLabels()

    def failure(self, trace_id: str) -> Failure | None:
        with suppress(FileNotFoundError):
            return self._read("errors", trace_id, Failure)
        return None

    def failures(self) -> dict[str, Failure]:
        return {id: failure for id in self.ids("errors") if (failure := self.failure(id))}

    def activations(self, trace_id: str, layers: tuple[int, ...] | None = None) -> Activations:
        """Read the given layers of a trace, by default all. Its confidence is read apart, by `confidence`."""
        register_bfloat16()
        with _tensors(path := self.file("activations", trace_id)) as file:
            vectors = {layer: file.get_tensor(f"layer_{layer}") for layer in layers or self.manifest.layers}
            steering = file.get_tensor("steering") if "steering" in file.keys() else None  # noqa: SIM118
            return Activations(file.get_tensor("token_indices"), vectors, steering, path)

    def steering(self, trace_id: str) -> np.ndarray | None:
        """`[rows, 2, width]`: the vector and the centre of each of the trace's edits. None if it was not steered."""
        return self.activations(trace_id, self.manifest.layers[:1]).steering

    def confidence(self, trace_id: str) -> Confidence | None:
        """The model's log-probability and entropy at each token that it sampled, or None if the trace has none."""
        with _tensors(self.file("activations", trace_id)) as file:
            if "logprobs" not in file.keys():  # noqa: SIM118
                return None
            return Confidence(file.get_tensor("logprobs"), file.get_tensor("entropies"))

    def vectors(self, trace_id: str, layer: int, token_indices: Sequence[int] | np.ndarray) -> np.ndarray:
        """Some tokens' vectors at one layer, in float32."""
        vectors = self.activations(trace_id, (layer,)).at(layer, token_indices)
        if vectors.shape[1:] != (self.manifest.width,):
            raise UserError(f"{self.file('activations', trace_id)} does not match its trace; see `rollprobe audit`")
        return vectors

    def matches_checksum(self, stored: StoredTrace) -> bool:
        content = self.file("activations", stored.id).read_bytes()
        return hashlib.sha256(content).hexdigest() == stored.activations_sha256

    def intact_trace(self, trace_id: str) -> StoredTrace | None:
        """The trace, if its record and its activations are as they were written."""
        with suppress(UserError, FileNotFoundError):
            return stored if self.matches_checksum(stored := self.trace(trace_id)) else None
        return None

    def intact_labels(self, trace_id: str) -> StoredLabels | None:
        with suppress(UserError, FileNotFoundError):
            return self._read("labels", trace_id, StoredLabels)
        return None

    def whole_trace(self, trace_id: str) -> StoredTrace:
        """The trace, after a check of all its files."""
        if not (self.intact_labels(trace_id) and (stored := self.intact_trace(trace_id))):
            raise UserError(f"{self.file('traces', trace_id)}, its labels or its activations are damaged")
        return stored

    def set_aside(self, trace_id: str, *parts: str) -> None:
        """Move damaged files out of the run's way, so that making them again destroys nothing."""
        for part in parts:
            if (file := self.file(part, trace_id)).exists():
                (folder := self.path / DAMAGED / part).mkdir(parents=True, exist_ok=True)
                file.replace(folder / file.name)

    def write_manifest(self, manifest: Manifest) -> None:
        write_json(self.path / MANIFEST, as_json(manifest), indent=2)
        self.manifest = manifest

    def add(self, stored: StoredTrace, activations: Activations, labels: StoredLabels, durable: bool = True) -> None:
        """Store a trace. Its record goes last: a trace exists only once all of it does."""
        tensors = {f"layer_{layer}": np.ascontiguousarray(vectors) for layer, vectors in activations.layers.items()}
        if activations.steering is not None:
            tensors["steering"] = activations.steering
        if confidence := activations.confidence:
            tensors |= {"logprobs": confidence.logprobs, "entropies": confidence.entropies}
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

    def remove(self, part: str, trace_id: str) -> None:
        self.file(part, trace_id).unlink(missing_ok=True)

    def _read[RecordT: BaseModel](self, part: str, trace_id: str, record: type[RecordT]) -> RecordT:
        path = self.file(part, trace_id)
        return validated(record, _read_json(path), f"{path} is damaged")


@contextmanager
def _tensors(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "numpy") as file:
            yield file
    except (SafetensorError, FileNotFoundError) as error:
        raise UserError(f"{path} is missing or damaged: {error}") from error


def _read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}") from error
    if not isinstance(values, dict):
        raise UserError(f"{path} is damaged: it is not a JSON object")
    return values
