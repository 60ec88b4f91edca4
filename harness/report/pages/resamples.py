"""The page of a resampled run: each trace's chance of success by turn, and where a failed one was lost."""

from collections.abc import Sequence
from functools import partial
from textwrap import shorten

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from agents.trace import Trace
from harness.report.caveats import run_warnings
from harness.report.contents import Contents
from harness.report.figures import GREY, ORANGE, whiskers
from harness.report.pages.runs import errors_table, run_provenance
from harness.report.section import Chart, Section, Table, holding
from harness.report.tokens import question
from harness.runs.store import Run
from harness.steering.curves import CURVES_SHOWN, Curve, Fall, summarize_resample
from probing.report import counted

OUTCOMES = {True: "succeeded", False: "failed", None: "unknown"}
QUESTION_CHARS = 150


def resample_section(name: str, run: Run, contents: Contents) -> Section:
    first = next(run.traces(), None)
    home = parent[0] if first and (parent := contents.parent_of(run, first)) else None
    found = summarize_resample(run.path, home.path if home else None)
    label, curves = found.label or "success", sorted(found.curves, key=lambda curve: not _clear_fall(curve))
    drawn = [curve for curve in curves if any(chance.graded for chance in curve.chances)][:CURVES_SHOWN]
    notes = {
        "The run that was resampled is not at hand, so the traces' own outcomes are unknown. Add it to the report.": (
            first and not home
        ),
        "Each failed trace is tested apart, so about 1 in 20 may show a fall by luck.": (
            sum(curve.outcome is False for curve in curves) > 1 and any(map(_clear_fall, curves))
        ),
        f"{len(drawn)} of {len(curves)} traces are drawn. The table has all.": len(drawn) < len(curves),
        f"Left out for want of the turn: {counted(found.skipped, 'trace')}.": found.skipped,
        f"Without {label}, so counted neither way: {counted(found.unlabelled, 'continuation')}.": found.unlabelled,
        f"In {counted(found.mismatched, 'continuation')} a recorded call gave another result, so the start may "
        "differ.": found.mismatched,
        f"{counted(len(found.errors), 'continuation')} met an infrastructure error.": found.errors,
    }
    rows = [
        (
            contents.traces_link(curve.trace_id, home, curve.trace_id),
            OUTCOMES[curve.outcome],
            _finding(curve),
            contents.traces_link(
                ", ".join(f"{c.successes}/{c.graded}" for c in curve.chances), run, search=curve.trace_id
            ),
        )
        for curve in curves
    ]
    is_complete = found.continuations == found.planned
    return Section(
        kind="Resample",
        name=name,
        verdict="complete" if is_complete else "incomplete",
        tone="plain" if is_complete else "caution",
        headline=_headline(curves),
        reason=f"The agent played on from the start of a turn, several times. The share of those continuations with "
        f"{label} is the trace's chance of success at that turn.",
        notes=[*run_warnings(run), *holding(notes)],
        links=[contents.traces_link("Browse the continuations", run)],
        tiles={"traces": len(curves), "continuations": f"{found.continuations:,} of {found.planned:,}"},
        charts=[_chart(curve, label, home.trace(curve.trace_id).trace if home else None) for curve in drawn],
        tables=[
            Table("Every trace", ("trace", "its outcome", "finding", "successes by turn"), rows),
            errors_table(found.errors),
            run_provenance(run.manifest),
        ],
    )


def _clear_fall(curve: Curve) -> Fall | None:
    return curve.lost if curve.lost and curve.lost.is_clear else None


def _headline(curves: Sequence[Curve]) -> str:
    failed, chances = [c for c in curves if c.outcome is False], [each for c in curves for each in c.chances]
    if not (graded := sum(chance.graded for chance in chances)):
        return "No continuation has an outcome"
    if not (falls := [fall for curve in failed if (fall := _clear_fall(curve))]):
        played = f"{sum(chance.successes for chance in chances):,} of {counted(graded, 'continuation')} succeeded"
        return played + ", and no failed trace is shown to be lost in a particular turn" * bool(failed)
    if len(failed) == 1:
        return str(falls[0]).removesuffix(".")
    return f"In {len(falls)} of {len(failed)} failed traces, the chance of success clearly fell at some point"


def _finding(curve: Curve) -> str:
    is_hopeless = any(c.graded for c in curve.chances) and not any(c.successes for c in curve.chances)
    return str(curve.lost or "No continuation succeeded." * is_hopeless)


def _chart(curve: Curve, label: str, trace: Trace | None) -> Chart:
    asked = shorten(question(trace), QUESTION_CHARS, placeholder="…") if trace else ""
    caption = f"{asked} Its own outcome: {OUTCOMES[curve.outcome]}. {_finding(curve)}"
    draw = partial(_curve, curve=curve, label=label, turns=len(trace.turns) if trace else 0)
    return Chart(f"Chance of success of {curve.trace_id}", caption, draw)


def _curve(axes: Axes, curve: Curve, label: str, turns: int) -> None:
    known = [each for each in curve.chances if each.graded]
    points = [(each.successes / each.graded, *each.interval) for each in known]
    whiskers(axes, [each.turn for each in known], points, label="continuations, 95% interval")
    if curve.outcome is not None and turns:
        ending = [known[-1].turn, turns], [points[-1][0], curve.outcome]
        axes.plot(*ending, "X--", color=GREY, markevery=[1], markersize=7, label="how the trace itself ended")
    if fall := _clear_fall(curve):
        axes.axvspan(fall.first, fall.last + 1, color=ORANGE, alpha=0.15, linewidth=0, label="where it was lost")
    axes.set(xlabel="start of turn", ylabel=f"chance of {label}", ylim=(-0.05, 1.05))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
