"""What a command found in its input and did not read. A run keeps it, so that every summary can say so."""

from collections import Counter
from collections.abc import Iterable, Mapping

from pydantic import Field

from agents.trace import Record

NAMES_SHOWN, FILES_SHOWN = 20, 3


class Unread(Record):
    fields: dict[str, int] = Field(default_factory=dict)
    """How many rows have something in each field that was not read."""
    files: dict[str, str] = Field(default_factory=dict)
    """Why each file was passed over."""
    notes: dict[str, int] = Field(default_factory=dict)
    """How many traces differ from their source in each way. A note goes on from "3 traces"."""

    @classmethod
    def of(cls, fields: Iterable[Iterable[str]], files: Mapping[str, str], notes: Iterable[str] = ()) -> "Unread":
        """`fields` has the unread ones of each row."""
        counts = Counter(name for row in fields for name in sorted(row))
        return cls(fields=dict(counts.most_common()), files=dict(files), notes=dict(Counter(notes)))

    @property
    def lines(self) -> list[str]:
        lines = [f"{count} traces {note}." for note, count in self.notes.items()]
        if names := [f"{name:.60} ({count})" for name, count in self.fields.items()]:
            more = f" and {len(names) - NAMES_SHOWN} more (--json lists all)" * (len(names) > NAMES_SHOWN)
            lines.append(f"Fields not read, and in how many rows: {', '.join(names[:NAMES_SHOWN])}{more}")
        if self.files:
            lines.append(
                f"{len(self.files)} files were passed over{' (--json lists all)' * (len(self.files) > FILES_SHOWN)}:"
            )
            lines += [f"  {file}: {why:.300}" for file, why in list(self.files.items())[:FILES_SHOWN]]
        return lines
