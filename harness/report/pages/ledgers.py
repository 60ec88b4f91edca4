"""The page of a ledger, and one for each claim that it has judged."""

from collections import Counter
from dataclasses import replace
from functools import partial
from math import isnan
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from harness.common.records import read_record
from harness.report.contents import Contents
from harness.report.figures import BLUE, GREY, ORANGE, PALE, rule, short, whiskers
from harness.report.pages.steering import VERDICTS, causal_section
from harness.report.section import Chart, Link, Section, Table, Tone, address, provenance
from harness.runs.store import Run
from harness.steering.causal.result import CausalResult
from harness.studies.claims.results import ClaimResult
from probing.claims.criteria import Check
from probing.claims.evidence import DoseEvidence, EraseEvidence, Evidence, ProbeMap, SkipEvidence
from probing.claims.history import Attempt, read_history
from probing.report import counted

TONES: dict[str, Tone] = {"passed": "good", "failed": "bad"}


def ledger_sections(name: str, folder: Path, contents: Contents) -> list[Section]:
    history, pages, rows = read_history(folder), list[Section](), []
    in_report = {source.name: CausalResult.load(source.folder) for source in contents.of_kind("causal")}
    for number, a in enumerate(history.attempts, 1):
        own, place, dtype = f"{name} #{number} {a.name}", None, a.dtype
        if a.outcome in TONES:
            pages.append(_claim_section(own, folder / a.files[0]))
            place = pages[-1].address
        elif a.outcome in VERDICTS:
            result = CausalResult.load(folder / a.files[0])
            if not (same := [other for other, theirs in in_report.items() if theirs == result]):
                # A ledger keeps the result without its arms, so this run does not exist.
                pages.append(causal_section(own, result, Run(folder / a.files[0]), contents))
            place, dtype = address("causal", name=same[0] if same else own), result.environment.get("dtype")
        level = "" if a.level_sought is None else f"{'none' if a.level is None else a.level} of {a.level_sought}"
        time = a.time[:16].replace("T", " ")
        rows.append((number, Link(a.name, place), a.outcome, level, a.model, dtype, a.detail, time))
    outcomes = Counter(attempt.outcome for attempt in history.attempts)
    columns = ("#", "claim", "outcome", "level granted", "model", "precision", "detail", "UTC")
    tested = outcomes["passed"] + outcomes["failed"]
    passes = f"Claims passed {outcomes['passed']} of {counted(tested, 'test')}" if tested else "No claim was judged"
    survival = f"{history.survived} of {counted(history.correlational, 'correlational claim')} survived a causal test"
    unsettled = "No causal test has settled a correlational claim, so there is no survival rate"
    ledger = Section(
        kind="Ledger",
        name=name,
        verdict="intact",
        tone="plain",
        headline=survival if history.correlational else passes,
        reason=f"{passes if history.correlational else unsettled}. Every attempt is listed, passed or not. "
        "The ledger and its results match their hashes.",
        notes=[f"{note}." for note in history.notes],
        tiles={"attempts": outcomes.total(), **outcomes},
        tables=[Table("Attempts", columns, rows, tones=[*map(_tone, history.attempts)])],
    )
    back = Link("The ledger", ledger.address)
    return [ledger, *(replace(page, links=[*page.links, back]) for page in pages)]


def _tone(attempt: Attempt) -> Tone:
    if attempt.outcome in VERDICTS:
        return "plain" if attempt.survived is None else "good" if attempt.survived else "bad"
    return TONES.get(attempt.outcome, "caution")


def _figure(value: float, format: str = ".4g") -> str:
    return "cannot be computed" if isnan(value) else f"{value:{format}}"


def _check_row(check: Check) -> tuple[object, ...]:
    needs = "its bound cannot be computed" if isnan(check.bound) else f"{check.relation} {_figure(check.bound)}"
    gap = check.difference
    difference = gap if gap and not isnan(gap.mean + gap.low + gap.high) else ""
    return check.outcome, check.criterion, check.subject, _figure(check.value), needs, difference


def _claim_section(name: str, file: Path) -> Section:
    result = read_record(ClaimResult, file, "the result of a claim")
    found, made = result.evidence, result.provenance
    checks = sorted(result.checks, key=lambda check: check.passed)
    columns = ("result", "criterion", "measure", "found", "needs", "difference [95% interval]")
    tones: list[Tone] = ["plain" if check.passed else "bad" for check in checks]
    failed = ", ".join(dict.fromkeys(check.criterion for check in result.checks if not check.passed))
    return Section(
        kind="Claim",
        name=name,
        verdict="passed" if result.passed else "failed",
        tone="good" if result.passed else "bad",
        headline=f"The claim passed at level {result.level}" if result.passed else f"The claim failed on {failed}",
        reason=f"Tested on {made.model} in {made.environment['dtype']}. Its hypothesis: {result.claim.hypothesis}",
        notes=[f"Margins: {made.scored}."],
        tiles={
            "checks passed": f"{sum(check.passed for check in result.checks)} of {len(result.checks)}",
            "baseline margin": _figure(found.baseline.mean, "+.2f"),
            "baseline accuracy": _figure(found.accuracy, ".2f"),
            "pairs": len(found.groups),
        },
        charts=_charts(found),
        tables=[
            Table("Checks, failures first", columns, [*map(_check_row, checks)], tones=tones),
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
