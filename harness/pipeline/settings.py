"""The settings of `grade`."""

from typing import Any

from pydantic import Field

from agents.trace import Record


class GradeSettings(Record):
    task: dict[str, Any] = Field({}, description="A setting of the task that differs here, such as data. Repeatable.")
    only_missing: bool = Field(False, description="Leave traces that are already graded.")
    concurrency: int = Field(4, ge=1, le=1024, description="Submissions graded at once.")
