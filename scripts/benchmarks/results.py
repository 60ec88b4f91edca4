"""Prints a benchmark's results."""

import json
from typing import Any


def show(report: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(report, indent=2))
        return
    for name, value in report.items():
        parts = value.items() if isinstance(value, dict) else [("", value)]
        for part, item in parts:
            print(f"{f'{name} {part}':<47} {f'{item:.4g}' if isinstance(item, float) else item}")
