"""Prints a benchmark's results."""

from typing import Any

from harness.cli.common import print_json


def show(report: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(report)
        return
    for name, value in report.items():
        parts = value.items() if isinstance(value, dict) else [("", value)]
        for part, item in parts:
            print(f"{f'{name} {part}':<47} {f'{item:.4g}' if isinstance(item, float) else item}")
