"""The page of a run: outcomes, stop reasons, errors and provenance."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from harness.report.caveats import WARNINGS, run_warnings
from harness.report.figures import BLUE, ORANGE, PALE, bars, short
from harness.report.section import Chart, Link, Section, Table, provenance
from harness.report.turns import uncoloured
from harness.runs.chances import success_label
from harness.runs.manifest import Kind, Manifest
from harness.runs.store import Run
from harness.runs.summary import LabelCounts, summarize
from probing.report import counted

MOST_BARS = 20
MOST_ERRORS = 50


def run_section(name: str, run: Run, links: Sequence[Link] = ()) -> Section:
    summary, manifest = summarize(run.path), run.manifest
    notes = [summary.steering or note if note == WARNINGS["steered"] else note for note in run_warnings(run)]
    if summary.ungraded:
        notes.append(f"{summary.ungraded} traces are not graded yet.")
    if summary.errors:
        notes.append(f"{len(summary.errors)} traces met an infrastructure error. They count as no outcome.")
    if summary.turn_limit:
        notes.append(str(summary.turn_limit))
    binary = dict([item for item in summary.labels.items() if item[1].true is not None and item[1].known][:MOST_BARS])
    charts = []
    if binary:
        caption = "Of the true-or-false labels. A missing value is neither."
        charts.append(Chart("Label balance", caption, partial(_balance, labels=binary), 1.1 + 0.35 * len(binary)))
    if stops := summary.stop_reasons:
        charts.append(Chart("Stop reasons", "Why traces ended.", partial(_stops, stops=stops), 1.1 + 0.35 * len(stops)))
    labels = [
        (label, "call" if c.per_call else "trace", "" if c.mean is None else f"{c.mean:.3f}", c.known, c.missing)
        for label, c in summary.labels.items()
    ]
    graded, source = _graded(run), "imported conversations" if manifest.kind is Kind.IMPORTED else manifest.origin
    if summary.served:
        notes += summary.served.notes
    complete = summary.traces == summary.planned and not summary.errors and not summary.ungraded
    main = success_label(run)
    outcome = _outcome(main, summary.labels.get(main or ""))
    held = f"The run holds {summary.traces:,} of {summary.planned:,} traces of {summary.task or source}"
    others = [f"{n}: {c.true} of {c.known}." for n, c in binary.items() if n in graded and n != main]
    return Section(
        kind="Run",
        name=name,
        verdict="complete" if complete else "incomplete",
        tone="plain" if complete else "caution",
        headline=outcome or held,
        reason=" ".join([f"{held}."] * bool(outcome) + [f"Model: {summary.model}.", *others]),
        links=links,
        notes=notes,
        tiles={
            "traces": f"{summary.traces:,}",
            "turns": f"{summary.replies.total:,}",
            "tokens in replies": f"{summary.reply_tokens:,}",
            "infrastructure errors": len(summary.errors),
            **(summary.throughput.rates if summary.throughput else {}),
        },
        charts=charts,
        tables=[
            Table("Labels", ("label", "one for each", "mean", "known", "missing"), labels),
            Table("Grading", ("reason", "traces"), list(summary.gradings.items())),
            errors_table(summary.errors),
            run_provenance(manifest),
        ],
    )


def _outcome(label: str | None, counts: LabelCounts | None) -> str | None:
    if not (counts and counts.known and counts.true is not None):
        return None
    return f"{label} is true of {counts.true:,} of {counted(counts.known, 'trace')} ({counts.true / counts.known:.0%})"


def errors_table(errors: dict[str, str]) -> Table:
    rows = [(count, uncoloured(text)[:1000]) for text, count in Counter(errors.values()).most_common(MOST_ERRORS)]
    return Table("Infrastructure errors", ("traces", "error"), rows)


def run_provenance(manifest: Manifest) -> Table:
    own = manifest.model_dump(include={"rollprobe_version", "revision", "layers", "width"})
    return provenance({"model": manifest.settings.model}, manifest.named_settings(), own, manifest.environment)


def _graded(run: Run) -> set[str]:
    """The labels that the task's grader gives."""
    return set(next(filter(None, (run.labels(id).task for id in run.manifest.plan)), {}))


def _balance(axes: Axes, labels: dict[str, LabelCounts]) -> None:
    for row, counts in enumerate(labels.values()):
        left = 0.0
        for part, colour in (("true", BLUE), ("false", ORANGE), ("missing", PALE)):
            count = getattr(counts, part)
            share = count / (counts.known + counts.missing)
            axes.barh(row, share, 0.65, left, color=colour, label=None if row or part == "missing" else part)
            if share > 0.07:
                ink = "black" if part == "missing" else "white"
                text = f"{count} missing" if part == "missing" and share > 0.3 else str(count)
                axes.text(left + share / 2, row, text, ha="center", va="center", color=ink)
            left += share
    axes.set_yticks(range(len(labels)), [short(name) + " (calls)" * c.per_call for name, c in labels.items()])
    axes.set_xlim(0, 1)
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter(PercentFormatter(1))


def _stops(axes: Axes, stops: dict[str, int]) -> None:
    bars(axes, stops, "{:.0f}")
    axes.set_xlabel("traces")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
