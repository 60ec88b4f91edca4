"""The append-only record of claims and attempts.

Each line of `ledger.jsonl` holds an event and a hash that covers it and all before it, so an edited, removed or
reordered line shows. `head.json` counts the lines, so a lost end shows too. This guards against accidents and
second thoughts, not against someone who rewrites the whole folder.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal

from filelock import FileLock
from pydantic import Field, TypeAdapter

from probing.claims.margin_rule import AFTER_FIRST_TOKEN, MarginRule
from probing.errors import Refusal
from probing.files import atomic_file
from probing.settings import Record

FORMAT_VERSION = 1
Outcome = Literal["passed", "failed", "error", "interrupted"]


class Subject(Record):
    """The model that an attempt ran on, and how it was scored."""

    model: str
    weights: str
    dtype: str
    all_weights: str | None = None
    """A hash of every weight, where `weights` is of a sample. Attempts made with 0.1.0 have none."""
    margin_rule: MarginRule = AFTER_FIRST_TOKEN

    def has_weights_of(self, other: "Subject") -> bool:
        both = self.all_weights and other.all_weights
        return self.all_weights == other.all_weights if both else self.weights == other.weights

    def computes_as(self, other: "Subject") -> bool:
        return self.has_weights_of(other) and self.dtype == other.dtype

    def measures_as(self, other: "Subject") -> bool:
        """Whether a claim would get the same figures on both."""
        return self.computes_as(other) and self.margin_rule == other.margin_rule


class _Event(Record):
    time: str = Field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))


class Registered(_Event):
    event: Literal["registered"] = "registered"
    name: str
    hash: str
    claim: dict[str, Any]


class Refused(_Event):
    event: Literal["refused"] = "refused"
    name: str
    reason: str


class Started(_Event):
    event: Literal["started"] = "started"
    name: str
    subject: Subject
    seed: int
    bank: tuple[str, ...]
    """A hash of each of its texts."""


class Finished(_Event):
    event: Literal["finished"] = "finished"
    started: int
    """The line of the attempt's start, counted from 1."""
    outcome: Outcome
    detail: str = ""
    survived: bool | None = None
    layers: tuple[int, ...] = ()
    files: dict[str, str] = Field(default_factory=dict)
    """The result and any card, by path inside the ledger's folder, each with its SHA-256."""


class Imported(_Event):
    """The verdict of a probe's causal checks. It was not registered, so it earns no level."""

    event: Literal["imported"] = "imported"
    name: str
    model: str
    verdict: str
    probe: str | None
    """A hash of the probe's figures, which is the same in every verdict on it."""
    survived: bool | None
    files: dict[str, str]


Event = Annotated[Registered | Refused | Started | Finished | Imported, Field(discriminator="event")]
_EVENT: TypeAdapter[Event] = TypeAdapter(Event)


def judged_attempts(events: Sequence[Event]) -> dict[int, Started]:
    """The starts of those that passed or failed, by line."""
    lines = {event.started for event in events if isinstance(event, Finished) and event.outcome in ("passed", "failed")}
    return {line: event for line, event in enumerate(events, 1) if line in lines and isinstance(event, Started)}


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


class Ledger:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self._lines, self._head = self.folder / "ledger.jsonl", self.folder / "head.json"
        self._lock = FileLock(self.folder / ".lock")

    @property
    def exists(self) -> bool:
        return self._lines.exists() or self._head.exists()

    @contextmanager
    def locked(self) -> Iterator[list[Event]]:
        """The events so far. No one else appends until the block ends."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._lock:
            yield self.events()

    def events(self) -> list[Event]:
        return self._read()[0]

    def append(self, event: Event) -> int:
        """Returns the event's line number, once it is on the disk."""
        with self._lock:
            events, last, size = self._read()
            if not self.exists:
                self._write_head(0, last)
            values = event.model_dump(mode="json")
            link = _link(last, values)
            with self._lines.open("ab") as file:
                file.truncate(size)
                file.write(json.dumps({"hash": link, "event": values}).encode() + b"\n")
                file.flush()
                os.fsync(file.fileno())
            self._write_head(len(events) + 1, link)
        return len(events) + 1

    def check_files(self, files: dict[str, str]) -> None:
        for name, expected in files.items():
            path = self.folder / name
            # Git on Windows may have changed the line ends.
            if not path.is_file() or sha256(path.read_bytes().replace(b"\r\n", b"\n")) != expected:
                raise self._damaged(f"{name} is missing or was changed")

    def _read(self) -> tuple[list[Event], str, int]:
        """The events, the last hash, and the bytes that they take."""
        if not self.exists:
            return [], "", 0
        # The head first: a writer moves it last, so a reader without the lock never finds it ahead of the lines.
        count, head = self._read_head()
        content = self._lines.read_bytes() if self._lines.exists() else b""
        # What follows the last newline is an append that a crash cut short. The head never counted it.
        *lines, torn = content.split(b"\n")
        events, links = [], [""]
        for number, line in enumerate(lines, 1):
            try:
                entry = json.loads(line)
                links.append(_link(links[-1], entry["event"]))
                intact = links[-1] == entry["hash"]
                events.append(_EVENT.validate_python(entry["event"]))
            except (ValueError, KeyError, TypeError):
                intact = False
            if not intact:
                raise self._damaged(f"line {number} was changed, or a line before it removed")
        if links[count : count + 1] != [head]:
            raise self._damaged(f"its {len(lines)} whole lines do not hold the {count} that head.json records")
        return events, links[-1], len(content) - len(torn)

    def _read_head(self) -> tuple[int, str]:
        try:
            head = json.loads(self._head.read_bytes())
            version, count, link = head["format_version"], int(head["lines"]), head["hash"]
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            raise self._damaged("head.json is missing or unreadable") from None
        if version != FORMAT_VERSION:
            raise Refusal(f"the ledger in {self.folder} has format {version}; this rollprobe reads {FORMAT_VERSION}")
        return count, link

    def _write_head(self, count: int, link: str) -> None:
        with atomic_file(self._head) as file:
            file.write(json.dumps({"format_version": FORMAT_VERSION, "lines": count, "hash": link}).encode())

    def _damaged(self, problem: str) -> Refusal:
        return Refusal(f"the ledger in {self.folder} is damaged: {problem}. Restore the folder from a copy")


def _link(previous: str, values: Any) -> str:
    return sha256(json.dumps([previous, values], sort_keys=True).encode())
