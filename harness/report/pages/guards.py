"""The page of a guard: what stopping traces early saves, and what it loses."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from harness.common.records import read_record
from harness.report.caveats import probe_warnings
from harness.report.contents import Contents
from harness.report.figures import BLUE, GREY, ORANGE
from harness.report.section import Chart, Section, Table
from harness.studies.guard.tuning import Tuning
from probing.guard.gate import SAVINGS_FILE, Gate
from probing.guard.savings import Point, Savings
from probing.report import counted

ADVICE = "To measure it, run rollprobe guard with --run."


def guard_section(name: str, folder: Path, contents: Contents) -> Section:
    gate, file = Gate.load(folder), folder / SAVINGS_FILE
    policy, promise = gate.policy, gate.promise
    tuning = read_record(Tuning, file, "the curve of a guard") if file.exists() else Tuning(policy=policy)
    notes = [*probe_warnings(gate.deciding), *(f"{note[:1].upper()}{note[1:]}." for note in tuning.notes)]
    if (verdict := gate.deciding.card.verdict) != "signal" and not any(verdict in note for note in tuning.notes):
        notes.append(f"The verdict of its probe is {verdict.replace('_', ' ')}.")
    section = Section(
        kind="Guard",
        name=name,
        verdict="promise" if promise else "no promise",
        tone="plain" if promise else "caution",
        headline="What this guard saves and loses has not been measured",
        reason=f"It stops a trace once the chance of success, by the probe {policy.probes[0]}, is under "
        f"{policy.skip_below:.3g}. {promise.terms if promise else 'It promises nothing about the successes it stops.'}",
        notes=notes,
        links=[contents.probe_link("Its probe", folder / policy.probes[0])],
    )
    if not tuning.curve or tuning.policy != policy or gate.lapsed:
        changed = "The guard has changed since its curve was made. " * bool(tuning.curve)
        return replace(section, notes=[*notes, f"{changed}{ADVICE}"])
    section = _with_curve(section, tuning)
    if tuning.savings:
        return _with_savings(section, tuning, tuning.savings)
    near = min(tuning.curve, key=lambda point: abs(point.threshold - policy.skip_below))
    return replace(
        section,
        headline=f"At a threshold of {near.threshold:g}, the guard saves {near.tokens_saved:.0%} of the generated "
        f"tokens, and loses {near.successes_lost:.0%} of the successes",
        notes=[*notes, f"Version 0.1.0 made this curve, so these figures have no intervals. {ADVICE}"],
    )


def _with_savings(section: Section, tuning: Tuning, savings: Savings) -> Section:
    lost, (low, high) = savings.stopped_successes, savings.tokens_saved_interval
    run = f"{counted(tuning.traces, 'trace')} of {Path(tuning.run or '').name}"
    if tuning.tuned:
        how, loss = f"It was tuned on {run}, which chose how many are lost there. Quote the promise.", "successes lost"
    else:
        how, loss = (
            f"It was tried unchanged on {run}.",
            f"successes lost, 95% interval {lost.low:.0%} to {lost.high:.0%}",
        )
    return replace(
        section,
        headline=f"The guard saves {savings.tokens_saved:.0%} of the generated tokens, "
        f"and loses {lost.hits:,} of {lost.of:,} successes",
        reason=f"{section.reason} {how}",
        tiles={
            f"tokens saved, 95% interval {low:.0%} to {high:.0%}": f"{savings.tokens_saved:.0%}",
            loss: f"{savings.successes_lost:.0%}",
            "skip below": f"{tuning.policy.skip_below:.3g}",
            "escalate below": f"{tuning.policy.escalate_below:.3g}",
        },
    )


def _with_curve(section: Section, tuning: Tuning) -> Section:
    own = [tuning.savings] if tuning.savings else []
    points = sorted({point.threshold: point for point in (*tuning.curve[::10], *own)}.items())
    rows = [
        (f"{at:.3g}", f"{p.tokens_saved:.1%}", f"{p.successes_lost:.1%}", p.stopped_failures, p.kept_successes)
        for at, p in points
    ]
    return replace(
        section,
        charts=[
            Chart(
                "Tokens saved against successes lost",
                "Each threshold is one point. A guard is worth having only above the dotted line.",
                partial(_trade, curve=tuning.curve, own=tuning.savings),
            ),
            Chart(
                "By threshold",
                "Each trace is stopped at its first held-out score below the threshold.",
                partial(_by_threshold, curve=tuning.curve, own=tuning.policy.skip_below),
            ),
        ],
        tables=[
            Table(
                "Some thresholds",
                ("threshold", "tokens saved", "successes lost", "stopped that fail", "kept that succeed"),
                rows,
                tones=["caution" if at == tuning.policy.skip_below else "plain" for at, _ in points],
            )
        ],
    )


def _trade(axes: Axes, curve: Sequence[Point], own: Savings | None) -> None:
    axes.plot([0, 1], [0, 1], ":", color=GREY, label="stopping blindly")
    axes.plot([p.successes_lost for p in curve], [p.tokens_saved for p in curve], color=BLUE, label="any threshold")
    if own:
        axes.vlines(own.successes_lost, *own.tokens_saved_interval, color=ORANGE)
        axes.plot(own.successes_lost, own.tokens_saved, "o", color=ORANGE, label="this guard, 95% interval")
    axes.set(xlabel="successes lost", ylabel="tokens saved")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _by_threshold(axes: Axes, curve: Sequence[Point], own: float) -> None:
    thresholds = [point.threshold for point in curve]
    axes.plot(thresholds, [point.tokens_saved for point in curve], color=BLUE, label="tokens saved")
    axes.plot(thresholds, [point.successes_lost for point in curve], color=ORANGE, label="successes lost")
    axes.axvline(own, color=GREY, linestyle="--", label="this guard")
    axes.set(xlabel="threshold", ylabel="share")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
