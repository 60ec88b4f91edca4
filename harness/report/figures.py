"""Drawing a chart, as SVG for the page and as a file for a paper."""

import io
import re
import warnings
from collections.abc import Mapping, Sequence
from textwrap import wrap
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.text import Text

from harness.report.section import Chart

BLUE, ORANGE, GREEN, PURPLE, GREY, PALE = "#2563b0", "#d9730d", "#1a8a6a", "#9a55b5", "#7b8494", "#dde1e8"
WIDTH_INCHES = 5.4
TITLE_INCHES, TITLE_CHARS = 0.5, 50
LONGEST_LABEL = 28
STYLE: dict[str, Any] = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
    "font.size": 9.5,
    "font.sans-serif": ["DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.prop_cycle": cycler(color=[BLUE, ORANGE, GREEN, PURPLE]),
    "lines.markersize": 4.5,
}


def render(chart: Chart, source: str, format: str) -> bytes:
    """With its title and the name of its result, so that it can stand alone."""
    # From the defaults, so that a user's matplotlibrc cannot hand a label to TeX.
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # A browser has more fonts than matplotlib.
        figure = Figure((WIDTH_INCHES, chart.height + TITLE_INCHES), layout="constrained")
        axes = figure.subplots()
        chart.draw(axes)
        if axes.get_legend_handles_labels()[0]:
            figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=8.5)
        for text in figure.findobj(Text):
            text.set_text(_drawable(text.get_text()))
        title = [_drawable(line) for line in (*wrap(chart.title, TITLE_CHARS)[:2], source[-TITLE_CHARS:])]
        figure.suptitle("\n".join(title[:-1]), x=0.01, ha="left", fontsize=11, fontweight="bold")
        axes.set_title(title[-1], loc="right", fontsize=8, color=GREY)
        figure.savefig(file := io.BytesIO(), format=format)
    return file.getvalue()


def inline_svg(chart: Chart, source: str) -> str:
    """Without the prologue, and without the style element that the page's policy forbids."""
    svg = render(chart, source, "svg").decode()
    return re.sub(r"<(style|metadata)\b.*?</\1>", "", svg[svg.index("<svg") :], flags=re.DOTALL)


def short(label: str) -> str:
    return _drawable(label if len(label) <= LONGEST_LABEL else f"{label[: LONGEST_LABEL - 1]}…")


def _drawable(text: str) -> str:
    return "".join(char if char.isprintable() else " " for char in text)


def whiskers(axes: Axes, xs: Sequence[float], points: Sequence[tuple[float, Any, Any]], **style: Any) -> None:
    """A line through (value, low, high) points. An interval may be None, and need not hold its value."""
    values, lows, highs = np.array(points, float).reshape(-1, 3).T
    (line,) = axes.plot(xs, values, "o-", **style)
    axes.vlines(xs, lows, highs, color=line.get_color(), linewidth=1.2)


def bars(axes: Axes, values: Mapping[str, float], text: str, colours: str | Sequence[str] = BLUE) -> None:
    drawn = axes.barh(range(len(values)), list(values.values()), 0.6, color=colours)
    axes.bar_label(drawn, fmt=text, padding=3)
    axes.set_yticks(range(len(values)), map(short, values))
    axes.set_ylim(len(values) - 0.3, -0.7)
    axes.margins(x=0.15)


def differences(axes: Axes, points: Mapping[str, Sequence[float | None]]) -> None:
    """One row for each (value, low, high), against a line at 0. An interval may be None."""
    values, lows, highs = np.array(list(points.values()), float).T
    axes.axvline(0, color=GREY, linewidth=0.8, linestyle=":")
    axes.hlines(range(len(points)), lows, highs, color=BLUE, linewidth=1.2)
    axes.plot(values, range(len(points)), "o", color=BLUE)
    axes.set_yticks(range(len(points)), map(short, points))
    axes.set_ylim(len(points) - 0.3, -0.7)


def rule(axes: Axes, level: float) -> None:
    axes.axhline(level, color=GREY, linewidth=0.8, linestyle=":")
