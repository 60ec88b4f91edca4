"""The page of a probe. No AUROC is drawn without what it has to beat."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from harness.report.caveats import probe_warnings
from harness.report.contents import Contents
from harness.report.figures import BLUE, GREY, ORANGE, PALE, bars, rule, short, whiskers
from harness.report.pages.baselines import baselines_section
from harness.report.scores import Predictions
from harness.report.section import Chart, Link, Section, Table, Tone, provenance
from harness.studies.probes import load_analysis
from probing.intervals import wilson_interval
from probing.probe import Probe
from probing.report import Best, Report, Rival, SiteResult

VERDICTS: dict[str, tuple[Tone, str]] = {
    "signal": ("good", "The activations predict {}"),
    "no_signal": ("plain", "No sign that the activations predict {}"),
    "confounded": ("caution", "The probe predicts {}, but not detectably better than the baselines"),
}
CALIBRATION_BINS = 5


def probe_sections(name: str, folder: Path, contents: Contents) -> list[Section]:
    """The probe's page, and that of its black-box baselines if it has any."""
    scorer = contents.scorers[name]
    report = load_analysis(folder, scorer.probe)
    section = _probe_section(name, scorer.probe, report, scorer.predictions)
    links = [
        contents.traces_link(f"Its most confident mistakes in {run_name}", run, probe=name, order="mistakes")
        for run_name, run in contents.runs.items()
        if scorer.can_rank(run)
    ]
    if not (report and any(report.black_box.values())):
        lacking = "It has no black-box baseline: its data held no tokens, or it was saved without one."
        return [replace(section, links=links, notes=[*section.notes, lacking])]
    baselines = baselines_section(name, scorer.probe, report.black_box)
    links.insert(0, Link("Black-box baselines", baselines.address))
    return [replace(section, links=links), baselines]


def _probe_section(name: str, probe: Probe, report: Report | None, found: Predictions | None) -> Section:
    card, best = probe.card, probe.card.metrics
    tone, headline = VERDICTS[card.verdict]
    baseline, floor = best.baselines.strongest
    caption = "Held-out AUROC. The best of a sweep is too high, so quote the nested figure."
    rivals = {name: rival for name, rival in report.black_box.items() if rival} if report else {}
    bar_count = len(rivals) + len(best.baselines.scores) + 5
    against = partial(_against_baselines, best=best, rivals=rivals)
    charts = [Chart("Against the baselines", caption, against, max(3.2, 0.3 * bar_count))]
    notes, tables = probe_warnings(probe), []
    if report:
        site = next(site for site in report.sites if (site.layer, site.position) == probe.site)
        layers = len({site.layer for site in report.sites})
        caption = (
            "AUROC of each site's best probe, and (the strongest baseline). * marks a signal, and the box this probe."
        )
        charts.append(Chart("Layer by position", caption, partial(_map, report=report), max(3.2, 1 + 0.25 * layers)))
        caption = f"At {probe.site}. The band is two standard deviations of random draws."
        if "top_k" in report.settings.kinds:
            charts.append(Chart("K sweep", caption, partial(_k_sweep, site=site)))
        notes += filter(None, [str(report.related)])
        tables.append(_sites(report))
        tables.append(
            Table("Skipped sites", ("layer", "position", "why"), [list(dict(s).values()) for s in report.skipped])
        )
    else:
        notes.append("This probe was saved without its sweep, so it has no layer map or K sweep.")
    if best.by_turn:
        caption = "Refitted at each turn on the traces that go on, with 95% intervals."
        charts.append(Chart("AUROC by turn", caption, partial(_by_turn, best=best)))
    if found:
        caption = (
            "Held-out probabilities on this report's runs, with 95% intervals that take samples as independent. "
            "Cross-fitted samples helped to choose the site and the probe."
        )
        charts.append(Chart("Calibration", caption, partial(_calibration, found=found)))
    quoted = f"nested AUROC, 95% interval {best.nested.low:.2f} to {best.nested.high:.2f}" if best.nested else None
    return Section(
        kind="Probe",
        name=name,
        verdict=card.verdict,
        tone=tone,
        headline=headline.format(card.label),
        reason=card.reason + (f" The figure to quote is the nested AUROC, {best.nested}." if best.nested else ""),
        notes=notes,
        tiles={
            quoted or "AUROC, best of the sweep": f"{(best.nested or best).auroc:.2f}",
            f"strongest baseline: {baseline}": f"{floor:.2f}",
            f"{best.sparse_k} random dimensions": f"{best.random_auroc:.2f}",
            "positives / negatives": f"{best.counts.positives} / {best.counts.negatives}",
        },
        charts=charts,
        tables=[
            _recall(best),
            *tables,
            provenance(card.settings.model_dump(), {"data_hash": card.data_hash}, card.environment),
        ],
    )


def _recall(best: Best) -> Table:
    rows = [(f"{r.false_positives:.0%}", f"{r.recall:.2f}", f"{r.low:.2f} to {r.high:.2f}") for r in best.recall]
    return Table("Recall, nested", ("false positives", "recall", "95% interval"), rows)


def _sites(report: Report) -> Table:
    rows = [
        (
            *(s.positions, s.layer, s.name),
            *(f"{value:.3f}" for value in (s.auroc, s.random_auroc, s.baselines.strongest[1], s.p_value)),
            s.verdict,
        )
        for s in sorted(report.sites, key=lambda site: (site.position, site.layer))
    ]
    columns = ("position", "layer", "probe", "AUROC", "random-K", "baseline", "p, corrected", "verdict")
    return Table("Every site", columns, rows, folded=True)


def _against_baselines(axes: Axes, best: Best, rivals: Mapping[str, Rival]) -> None:
    estimates = {
        "probe, nested": best.nested,
        "probe, best of sweep": best,
        "within groups": best.within_group,
        "one group left out": best.across_groups,
    }
    own = {name: found.auroc for name, found in estimates.items() if found}
    floors = {f"black box: {name}": rival.auroc for name, rival in rivals.items()} | best.baselines.scores
    colours = [BLUE] * len(own) + [GREY] + [ORANGE] * len(floors)
    bars(axes, own | {"random dimensions": best.random_auroc} | floors, "{:.2f}", colours)
    axes.axvline(0.5, color=GREY, linewidth=0.8, linestyle=":", zorder=0)
    axes.set(xlim=(0, 1.1), xlabel="AUROC (chance is 0.5)")


def _map(axes: Axes, report: Report) -> None:
    layers, positions = sorted({s.layer for s in report.sites}), sorted({s.position for s in report.sites})
    grid = np.full((len(layers), len(positions)), np.nan)
    for site in report.sites:
        row, column = layers.index(site.layer), positions.index(site.position)
        grid[row, column] = site.auroc
        text = f"{site.auroc:.2f}{'*' * (site.verdict == 'signal')} ({site.baselines.strongest[1]:.2f})"
        ink = "white" if site.auroc > 0.8 else "black"
        axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", color=ink, fontsize=8.5)
    axes.pcolormesh(grid, cmap="Blues", vmin=0.5, vmax=1, edgecolors="white", linewidth=1.5)
    corner = positions.index(report.best.position), layers.index(report.best.layer)
    axes.add_patch(Rectangle(corner, 1, 1, fill=False, edgecolor=ORANGE, linewidth=2.2, clip_on=False))
    names = {site.position: site.positions for site in report.sites}
    axes.set_xticks(np.arange(len(positions)) + 0.5, [short(names[each]).replace(" = ", "\n= ") for each in positions])
    axes.set_yticks(np.arange(len(layers)) + 0.5, map(str, layers))
    axes.set_ylabel("layer")
    axes.spines[:].set_visible(False)


def _k_sweep(axes: Axes, site: SiteResult) -> None:
    cells = [cell for cell in site.cells if cell.kind == "top_k"]
    ks = [cell.k for cell in cells]
    mean, spread = np.array([(cell.random_auroc, 2 * cell.random_sd) for cell in cells]).T
    axes.plot(ks, [cell.auroc for cell in cells], "o-", color=BLUE, label="top K dimensions")
    if ridges := [cell.auroc for cell in site.cells if cell.kind == "ridge"]:
        axes.axhline(max(ridges), color=BLUE, linestyle="--", label="best ridge, on all dimensions")
    axes.fill_between(ks, (mean - spread).clip(0), (mean + spread).clip(max=1), color=PALE)
    axes.plot(ks, mean, "o-", color=GREY, label="random K dimensions")
    name, floor = site.baselines.strongest
    axes.axhline(floor, color=ORANGE, linestyle="--", label=f"baseline: {name}")
    rule(axes, 0.5)
    axes.set(xscale="log", xlabel="K", ylabel="AUROC")
    axes.set_xticks(ks, map(str, ks))
    axes.minorticks_off()


def _by_turn(axes: Axes, best: Best) -> None:
    turns = [each.turn for each in best.by_turn]
    whiskers(axes, turns, [(t.probe.auroc, t.probe.low, t.probe.high) for t in best.by_turn], label="probe")
    axes.plot(turns, [t.baselines.strongest[1] for t in best.by_turn], "s--", color=ORANGE, label="strongest baseline")
    rule(axes, 0.5)
    axes.set(xlabel="turn", ylabel="AUROC")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _calibration(axes: Axes, found: Predictions) -> None:
    axes.plot([0, 1], [0, 1], ":", color=GREY, linewidth=0.8)
    kinds = (("new instances", ~found.cross_fitted, BLUE), ("cross-fitted", found.cross_fitted, ORANGE))
    for name, among, colour in kinds:
        scores, labels = found.probabilities[among], found.labels[among]
        bins = np.minimum(scores * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
        if members := [bins == number for number in np.unique(bins)]:
            points = [(share := labels[m].mean(), *wilson_interval(share, m.sum())) for m in members]
            label = f"{name} ({len(labels)} samples)"
            whiskers(axes, [scores[m].mean() for m in members], points, color=colour, label=label)
    axes.set(xlabel="the probe's probability", ylabel="share positive")
