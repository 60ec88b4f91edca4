"""The pages of a replay and of a causal result. No effect is drawn without its random directions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from matplotlib.axes import Axes

from harness.report.caveats import run_warnings
from harness.report.contents import Contents
from harness.report.figures import BLUE, GREY, ORANGE, rule, short, whiskers
from harness.report.pages.runs import errors_table, run_provenance
from harness.report.section import Chart, Section, Table, Tone, holding, provenance
from harness.runs.store import Run
from harness.steering.causal.result import CausalResult
from harness.steering.effects import Change, damage, figures, headline, largest_changes
from harness.steering.measures import OUTCOME
from harness.steering.summary import ReplaySummary, summarize_replay
from probing.steering.contrasts import MEANINGS
from probing.steering.doses import Dose

VERDICTS: dict[str, tuple[Tone, str]] = {
    "lever": ("good", "The direction is a lever"),
    "softmax_temperature": ("plain", "The direction acts as a change of temperature"),
    "template_locked": ("plain", "Steering does not move this decision"),
    "amplitude_bound": ("plain", "It takes a large or damaging push to change behaviour"),
    "nonspecific": ("plain", "No effect is shown to be specific to the direction"),
    "inconclusive": ("caution", "A lever is neither shown nor ruled out"),
}
MEASURES = {
    "target": ("Target against controls", "shift in log-probability (nats)"),
    "specific": ("Shift beyond controls and temperature", "nats"),
    "probability": ("The target's probability", "change"),
    "diverged": ("Replies that changed", "share of traces"),
    "tool_flips": ("First tools that changed", "share of traces"),
    "degenerate": ("Broken output", "change in the share of traces"),
}
KINDS = {
    "probe": "the weights of",
    "top_k": "the top-K direction of",
    "l1": "the L1 direction of",
    "mean_difference": "the difference of class means of",
}
WHEN = {"once": "once, at {}", "continuous": "at every token from {}", "every_turn": "at each {}"}


def replay_section(name: str, run: Run, contents: Contents) -> Section:
    sweep, settings = summarize_replay(run.path), run.manifest.own_settings.model_dump()
    section = _sweep_section(name, sweep, settings, run, contents)
    changes, main = largest_changes(sweep.shown_doses), sweep.main_label
    points = figures(changes, main)
    advice = "A replay gives no verdict. The command causal tests whether an effect is specific to the direction."
    return replace(
        section,
        headline=headline(changes, main),
        points=points,
        notes=[*damage(changes), *section.notes, *[advice] * bool(points)],
        charts=_leading_with(main, section.charts),
        tables=[*section.tables, run_provenance(run.manifest)],
    )


def causal_section(name: str, result: CausalResult, sweep: Run, contents: Contents) -> Section:
    section = _sweep_section(name, result.sweep, result.settings, sweep, contents)
    (tone, answer), tiles = VERDICTS[result.verdict], dict(section.tiles)
    points = []
    if best := result.probe:
        points.append(
            f"The probe's AUROC is {best.auroc:.2f}, the best of its sweep. Random dimensions get "
            f"{best.random_auroc:.2f}, and the strongest baseline {best.baselines.strongest[1]:.2f}."
        )
    subject = result.label if result.outcome_measured else "the target"
    if base := result.base_rate:
        tiles[f"{subject}, unsteered"] = base.unsigned
    swings = [
        (f"{each.alphas[0]:+g} to {each.alphas[1]:+g}", each.effect.direction, each.traces, MEANINGS[each.standing])
        for each in result.swings
    ]
    tested = Table(f"Swings of {subject}", ("alpha", "swing [95% interval]", "traces", "finding"), swings)
    return replace(
        section,
        kind="Causal",
        verdict=result.verdict,
        tone=tone,
        headline=answer,
        reason=f"{result.reason} {section.reason}",
        points=points,
        notes=[*result.notes, *section.notes],
        tiles=tiles,
        charts=_leading_with(subject, section.charts),
        tables=[tested, *section.tables, provenance(result.settings, {"model": result.model}, result.environment)],
    )


def _leading_with(label: str | None, charts: Sequence[Chart]) -> list[Chart]:
    return sorted(charts, key=lambda chart: chart.title != f"Outcome: {label}")


def _changes_table(changes: dict[str, Change]) -> Table:
    rows = [
        (name, f"{change.alpha:+g}", change.compared.direction, change.compared.random_range())
        for name, change in changes.items()
        if change.mean
    ]
    columns = ("measure", "alpha", "direction [95% interval]", "random directions")
    return Table("The largest change of each measure that moved", columns, rows)


def _edit(sweep: ReplaySummary, settings: Mapping[str, Any], contents: Contents) -> str:
    """Along which direction, where, and how far the arms were followed."""
    kind, probe = settings.get("kind") or "probe", settings.get("probe")
    if patch := settings.get("patch"):
        what = f"the activation of the trace {patch}"
    elif kind not in KINDS:
        what = f"a {kind.replace('_', ' ')} direction"
    elif probe:
        what = f"{KINDS[kind]} the probe {contents.called(probe)}"
    else:
        what = f"the direction in {contents.called(settings.get('direction') or 'a file')}"
    verb = {"erase": "erased", "patch": "patched in"}.get(sweep.unit, "pushed along")
    site = f"at layer {', '.join(map(str, sweep.layers))}, {WHEN[sweep.steer].format(sweep.position)}"
    targets = f" The target: {', '.join(map(repr, list(sweep.targets)[:5]))}." if sweep.targets else ""
    return f"The replay {verb} {what}, {site}, to depth {sweep.depth}.{targets}"


def _sweep_section(
    name: str, sweep: ReplaySummary, settings: Mapping[str, Any], run: Run, contents: Contents
) -> Section:
    """All but the headline."""
    applied = sweep.shown_doses
    names = list(dict.fromkeys(name for dose in applied for name in dose.measures))
    controls = max((len(c.random) for dose in applied for c in dose.measures.values()), default=0)
    charts, still = [], [name for name in names if not any(_moved(dose, name) for dose in applied)]
    for measure in names:
        if measure not in still and (measure in MEASURES or measure.startswith(OUTCOME)):
            title, unit = MEASURES.get(measure, (f"Outcome: {measure.removeprefix(OUTCOME)}", "change"))
            draw = partial(_dose_curve, doses=applied, measure=measure, unit=unit, alpha_unit=sweep.unit)
            charts.append(Chart(title, _caption(sweep, measure), draw))
    rows = [
        (f"{dose.alpha:+g}", measure, c.direction, c.random_range())
        for dose in applied
        for measure, c in dose.measures.items()
    ]
    bases = [(measure, base.unsigned) for measure, base in sweep.base_rates.items()]
    shares = [(f"{share.alpha:+g}", share.traces, share.controlled) for share in sweep.shares]
    return Section(
        kind="Replay",
        name=name,
        verdict="no verdict" if sweep.traces == sweep.planned else "incomplete",
        tone="plain" if sweep.traces == sweep.planned else "caution",
        headline="",
        reason=_edit(sweep, settings, contents),
        notes=[*run_warnings(run), *_caveats(sweep, controls)],
        links=[
            contents.traces_link("Browse the arms", run),
            contents.traces_link(
                "Only those that departed", None if sweep.depth == "logprobs" else run, change="departed"
            ),
            contents.probe_link("The probe", settings.get("probe")),
        ],
        tiles={
            "traces forked": sweep.parents,
            "arms": f"{sweep.traces:,} of {sweep.planned:,}",
            "doses": len(sweep.doses),
            "random directions": controls,
        },
        charts=charts,
        tables=[
            _changes_table(largest_changes(applied)),
            Table("No mean change at any dose", ("measure",), [(name,) for name in still], folded=True),
            Table("Unsteered", ("measure", "mean [95% interval]"), bases, bool(charts)),
            Table("Traces of each dose", ("alpha", "direction", "random directions"), shares, True),
            Table(
                "Every dose", ("alpha", "measure", "direction [95% interval]", "random directions"), rows, bool(charts)
            ),
            errors_table(sweep.errors),
        ],
    )


def _caption(sweep: ReplaySummary, measure: str) -> str:
    base = f" ({sweep.base_rates[measure].mean:.2f})" if measure in sweep.base_rates else ""
    caption = f"Against the unsteered arms{base}, with 95% intervals over instances."
    if any(0 < share.controlled < share.traces for share in sweep.shares):
        caption += " At some doses the random directions had fewer traces, so they scatter more."
    return caption


def _moved(dose: Dose, measure: str) -> bool:
    compared = dose.measures.get(measure)
    return compared is not None and any((compared.direction.mean, *compared.random))


def _caveats(sweep: ReplaySummary, controls: int) -> list[str]:
    spoilt = ", ".join(f"{dose.alpha:+g}" for dose in sweep.doses if not dose.applied)
    caveats = {
        "No random direction was tried, so no effect here is shown to be specific.": sweep.doses and not controls,
        f"Rounding spoilt alpha {spoilt}, left out here. Use --dtype float32.": spoilt,
        "The replies are scripted, so steering cannot change them.": sweep.scripted and sweep.depth != "logprobs",
        f"{sweep.skipped} traces have no such position, and were left out.": sweep.skipped,
        f"{len(sweep.departures)} unsteered arms differ from their parents.": sweep.departures,
        f"Restoring the environment gave other results in {len(sweep.mismatches)} traces.": sweep.mismatches,
        f"{len(sweep.errors)} arms met an infrastructure error.": sweep.errors,
    }
    return holding(caveats) + sweep.notes


def _dose_curve(axes: Axes, doses: Sequence[Dose], measure: str, unit: str, alpha_unit: str) -> None:
    doses = [dose for dose in doses if measure in dose.measures]
    # Doses span orders of magnitude on both sides of zero, so they are spaced evenly.
    alphas = sorted({0.0, *(dose.alpha for dose in doses)})

    def curve(name: str, label: str, colour: str) -> None:
        effects = {dose.alpha: dose.measures[name].direction for dose in doses}
        points = [(e.mean, e.low, e.high) if (e := effects.get(alpha)) else (0, None, None) for alpha in alphas]
        whiskers(axes, range(len(alphas)), points, label=label, color=colour)

    curve(measure, "target" if measure == "target" else "direction", BLUE)
    if measure == "target":
        curve("controls", "control strings", ORANGE)
    if random := [
        (alphas.index(d.alpha) + 0.012 * len(alphas), value) for d in doses for value in d.measures[measure].random
    ]:
        xs, ys = zip(*random, strict=True)
        axes.scatter(xs, ys, 14, GREY, alpha=0.55, linewidths=0, label="random directions")
    rule(axes, 0)
    axes.set_xticks(range(len(alphas)), [f"{alpha:+g}" if alpha else "0" for alpha in alphas])
    axes.set(xlabel=f"alpha (unit: {short(alpha_unit)})", ylabel=unit)
