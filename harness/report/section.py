"""What a page of the report is made of. Every string is plain text."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from matplotlib.axes import Axes

Tone = Literal["good", "caution", "plain"]


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    draw: Callable[[Axes], None]
    height: float = 3.2
    """Inches."""


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    folded: bool = False


@dataclass(frozen=True)
class Section:
    kind: str
    name: str
    verdict: str
    tone: Tone
    headline: str
    reason: str
    notes: Sequence[str] = ()
    """What a reader must know before quoting the result."""
    tiles: Mapping[str, object] = field(default_factory=dict)
    charts: Sequence[Chart] = ()
    tables: Sequence[Table] = ()


def provenance(*records: Mapping[str, Any]) -> Table:
    values = {name: value for record in records for name, value in record.items() if value not in (None, [], {}, ())}
    rows = [(name, value if isinstance(value, str) else json.dumps(value)) for name, value in values.items()]
    return Table("Provenance", ("setting", "value"), rows, folded=True)
