"""The HTML of a report: its pages, the browser's data, and the style and script that it carries."""

import hashlib
import json
from base64 import b64encode
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from harness.report.figures import inline_svg
from harness.report.section import Link, Section
from harness.report.traces import Browser

TEXT_BUDGET = 30_000_000
"""Characters, shared equally by the traces shown."""
SCRIPTS = ("elements.js", "controls.js", "trace.js", "list.js", "coloured.js", "routes.js")
"""Joined in this order into one script."""


def document(sections: Sequence[Section], browsers: Sequence[Browser]) -> Iterator[str]:
    template, style, *scripts = (
        (files(__package__) / "assets" / name).read_text(encoding="utf-8")
        for name in ("page.html", "page.css", *SCRIPTS)
    )
    runs: list[dict[str, Any]] = [browser.description | {"rows": []} for browser in browsers]
    count = sum(len(browser.ids) for browser in browsers)

    def details() -> Iterator[tuple[str, dict[str, Any]]]:
        """One at a time, so that memory stays flat. The rows are complete when the template comes to them."""
        for number, (browser, run) in enumerate(zip(browsers, runs, strict=True)):
            for index, (row, detail) in enumerate(browser.entries(TEXT_BUDGET // count)):
                run["rows"].append(row)
                yield f"{number}-{index}", detail

    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"svg": lambda *chart: Markup(inline_svg(*chart)), "data": _script_data, "hash": _hash}
    environment.tests["link"] = lambda cell: isinstance(cell, Link)
    return environment.from_string(template).generate(
        sections=sections,
        runs=runs,
        count=count,
        details=details(),
        style=Markup(style),
        script=Markup("\n".join(scripts)),
        version=version("rollprobe"),
    )


def _script_data(value: Any) -> Markup:
    """JSON that cannot end its script element."""
    return Markup(json.dumps(value, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c"))


def _hash(source: str) -> str:
    return f"sha256-{b64encode(hashlib.sha256(source.encode()).digest()).decode()}"
