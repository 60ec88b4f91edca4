"""The page of a ledger, and one for each claim that it has judged."""

from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from harness.common.records import read_record
from harness.report.figures import BLUE, GREY, ORANGE, PALE, rule, short, whiskers
from harness.report.section import Chart, Section, Table, provenance
from harness.studies.claims.results import ClaimResult
from probing.claims.evidence import DoseEvidence, EraseEvidence, Evidence, ProbeMap, SkipEvidence
from probing.claims.history import read_history


def ledger_sections(name: str, folder: Path) -> list[Section]:
    history = read_history(folder)
    outcomes = [attempt.outcome for attempt in history.attempts]
    rows = [
        (number, a.name, a.outcome, a.level_sought, a.level, a.detail, a.model, a.time[:16].replace("T", " "))
        for number, a in enumerate(history.attempts, 1)
    ]
    columns = ("#", "claim", "outcome", "level sought", "granted", "detail", "model", "UTC")
    ledger = Section(
        kind="Ledger",
        name=name,
        verdict="intact",
        tone="plain",
        headline=f"{history.survived} of {history.correlational} correlational claims survived a causal test",
        reason="Every attempt is listed, passed or not. The ledger and its results match their hashes.",
        notes=[f"{note}." for note in history.notes],
        tiles={"attempts": len(outcomes)} | {outcome: outcomes.count(outcome) for outcome in outcomes},
        tables=[Table("Attempts", columns, rows)],
    )
    judged = [(number, a) for number, a in enumerate(history.attempts, 1) if a.outcome in ("passed", "failed")]
    return [ledger, *(_claim_section(f"{name} #{number} {a.name}", folder / a.files[0]) for number, a in judged)]


def _claim_section(name: str, file: Path) -> Section:
    result = read_record(ClaimResult, file, "the result of a claim")
    found, made = result.evidence, result.provenance
    rows = [
        (c.outcome, c.criterion, c.subject, f"{c.value:.4g}", f"{c.relation} {c.bound:.4g}", c.difference or "")
        for c in result.checks
    ]
    failed = ", ".join(dict.fromkeys(check.criterion for check in result.checks if not check.passed))
    return Section(
        kind="Claim",
        name=name,
        verdict="passed" if result.passed else "failed",
        tone="good" if result.passed else "caution",
        headline=f"The claim passed at level {result.level}" if result.passed else f"The claim failed on {failed}",
        reason=f"Its hypothesis: {result.claim.hypothesis}",
        notes=[f"Margins: {made.scored}."],
        tiles={
            "checks passed": f"{sum(check.passed for check in result.checks)} of {len(result.checks)}",
            "baseline margin": f"{found.baseline.mean:+.2f}",
            "baseline accuracy": f"{found.accuracy:.2f}",
            "pairs": len(found.groups),
        },
        charts=_charts(found),
        tables=[
            Table("Checks", ("result", "criterion", "measure", "found", "needs", "difference [95% interval]"), rows),
            provenance(made.model_dump(exclude={"environment"}), made.environment),
        ],
    )


def _charts(found: Evidence) -> list[Chart]:
    charts = []
    if found.probe_map:
        caption = "Held-out AUROC of telling good texts from bad ones."
        charts.append(Chart("Probe map", caption, partial(_probe_map, found=found.probe_map)))
    if found.skip:
        charts.append(Chart("Skipped layers", "Each point skips one set of layers.", partial(_skips, found=found.skip)))
    if found.erase:
        caption = "The margin lost when the direction is erased at one layer."
        charts.append(Chart("Erasure profile", caption, partial(_erasure, found=found.erase)))
    caption = "With 95% intervals. Random directions were tried at the two ends."
    return charts + [
        Chart(f"Dose curve, layer {dose.layer}", caption, partial(_doses, found=dose, baseline=found.baseline.mean))
        for dose in found.dose
    ]


def _probe_map(axes: Axes, found: ProbeMap) -> None:
    axes.plot(found.real, "o-", label="the model")
    axes.plot(found.twin, "o-", color=GREY, label="its untrained twin")
    rule(axes, 0.5)
    axes.set(xlabel="layer", ylabel="AUROC")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _skips(axes: Axes, found: SkipEvidence) -> None:
    groups = (("random sets", found.random, GREY), ("top", [found.top], BLUE), ("bottom", [found.bottom], ORANGE))
    for name, sets, colour in groups:
        label = name if sets is found.random else short(f"{name}: {', '.join(map(str, sets[0].layers))}")
        axes.scatter([each.nll_damage for each in sets], [each.damage for each in sets], color=colour, label=label)
    axes.set(xlabel="rise in loss on neutral text (nats a token)", ylabel="margin lost")


def _erasure(axes: Axes, found: EraseEvidence) -> None:
    random = np.array(found.random_damage)
    if random.size:
        axes.fill_between(found.layers, random.min(1), random.max(1), color=PALE, label="range of random directions")
    for profile in found.profiles:
        axes.plot(found.layers, profile.damage, "o-", markersize=3, label=short(f"{profile.method} {profile.source}"))
    rule(axes, 0)
    axes.set(xlabel="layer", ylabel="margin lost")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _doses(axes: Axes, found: DoseEvidence, baseline: float) -> None:
    for curve in found.curves:
        points = [(margin.mean, margin.low, margin.high) for margin in curve.margins]
        whiskers(axes, found.alphas, points, label=short(f"direction from {curve.source}"))
    ends = [found.alphas[0] + 0.08, found.alphas[-1] + 0.08] * len(found.random_changes)
    axes.scatter(ends, baseline + np.ravel(found.random_changes), 14, GREY, alpha=0.55, label="random directions")
    rule(axes, baseline)
    axes.set(xlabel="alpha (standard deviations)", ylabel="margin", xticks=found.alphas)
