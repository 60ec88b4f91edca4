"""What a page of the report is made of. Every string is plain text."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import urlencode

from matplotlib.axes import Axes

Tone = Literal["good", "caution", "bad", "plain"]


def address(page: str, **state: object) -> str:
    """Of a page in the report. It names things and never counts them, so it holds when the report is written again."""
    return f"#{page.lower()}?{urlencode(state, safe='/', errors='replace')}"


@dataclass(frozen=True)
class Link:
    text: str
    address: str | None
    """None if the report lacks the page."""


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    draw: Callable[[Axes], None]
    height: float = 3.2
    """Inches, less the title."""

    def file_name(self, source: str) -> str:
        return re.sub(r"[^a-z0-9]+", "-", f"{source[-60:]} {self.title[:60]}".lower()).strip("-")


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    """A cell may be a `Link`."""
    folded: bool = False
    tones: Sequence[Tone] = ()
    """One for each row."""


@dataclass(frozen=True)
class Section:
    kind: str
    name: str
    verdict: str
    tone: Tone
    headline: str
    """The answer, in a plain sentence."""
    reason: str
    points: Sequence[str] = ()
    """The figures behind the headline, for the page and not for the overview."""
    notes: Sequence[str] = ()
    """What a reader must know before quoting the result."""
    links: Sequence[Link] = ()
    tiles: Mapping[str, object] = field(default_factory=dict)
    charts: Sequence[Chart] = ()
    tables: Sequence[Table] = ()
    coloured: Mapping[str, Any] | None = None
    """Text with a score for each token, for the page's script to draw."""

    @property
    def address(self) -> str:
        return address(self.kind, name=self.name)


def provenance(*records: Mapping[str, Any]) -> Table:
    values = {name: value for record in records for name, value in record.items() if value not in (None, [], {}, ())}
    rows = [(name, value if isinstance(value, str) else json.dumps(value)) for name, value in values.items()]
    return Table("Provenance", ("setting", "value"), rows, folded=True)


def holding(notes: Mapping[str, object]) -> list[str]:
    """Those whose value is true."""
    return [text for text, holds in notes.items() if holds]
