"""What a report can be asked for."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from agents.trace import Record


class ReportSettings(Record):
    traces: int = Field(2000, ge=0, le=10_000, description="The most traces to show. Fewer get more text each.")
    compare: bool = Field(False, description="Add a page that compares each later run with the first one named.")
    figures: Path | None = Field(None, description="Also save every figure in this folder.")
    figure_format: Literal["svg", "pdf"] = Field("svg", description="Of the saved figures.")
