"""The page that compares two runs, paired by instance."""

from collections.abc import Mapping
from functools import partial

from matplotlib.axes import Axes

from agents.errors import UserError
from harness.report.caveats import run_warnings
from harness.report.contents import Contents
from harness.report.figures import differences
from harness.report.section import Chart, Section, Table, holding
from harness.report.turns import as_text
from harness.runs.chances import success_label
from harness.runs.comparison import Difference, compare_runs
from probing.report import counted

MOST_DRAWN = 20


def comparison_sections(contents: Contents) -> list[Section]:
    """Each later run against the first."""
    names = [name for name, run in contents.runs.items() if not run.manifest.forks]
    if len(names) < 2:
        raise UserError("--compare needs two runs that are no replays or resamplings; name the baseline first")
    return [_comparison_section(names[0], name, contents) for name in names[1:]]


def _comparison_section(first: str, second: str, contents: Contents) -> Section:
    a, b = contents.runs[first], contents.runs[second]
    found = compare_runs(a.path, b.path)
    labels = {name: row for name, row in found.labels.items() if row.instances}
    rows = labels | {name: row for name, row in found.measures.items() if row.instances}
    main = next((name for name in (success_label(a), success_label(b)) if name in labels), None)
    reason = f"A is {first} and B is {second}. They are paired on {counted(found.instances, 'instance')}."
    verdict, headline, tiles = "no outcome", "The runs have no main label in common", {}
    if main:
        row = labels[main]
        verdict, headline = _answer(main, row, first, second)
        reason += f" {main} is {_number(row.a)} in A and {_number(row.b)} in B."
        lead = f"B less A, 95% interval {_interval(row)}" if row.interval else "B less A"
        tiles = {f"{main} in A": _number(row.a), f"{main} in B": _number(row.b), lead: _number(row.difference, "+")}
    others = ", ".join(name for name, row in rows.items() if name != main and row.is_clear)
    unpaired = ", ".join(name for name in found.labels if name not in labels)
    notes = {
        f"Other intervals that leave out 0, with no allowance for looking at {len(rows)} measures: {others}.": others,
        f"The data or the prompt of {counted(found.changed_inputs, 'instance')} differs.": found.changed_inputs,
    }
    for side, run, only, absent in zip("AB", (a, b), (found.only_a, found.only_b), found.absent, strict=True):
        notes |= {f"{side}: {warning}": True for warning in run_warnings(run)}
        notes[f"Left out: {counted(len(only), 'instance')} that only {side} has."] = bool(only)
        notes[f"{side} lacks {counted(absent, 'planned trace')}, which may bias the rest."] = absent
    shares = {name: row for name, row in labels.items() if 0 <= (row.a or 0) <= 1 and 0 <= (row.b or 0) <= 1}
    drawn = dict(sorted(shares.items(), key=lambda item: item[0] != main)[:MOST_DRAWN])
    caption = "Of the labels between 0 and 1, with 95% intervals. Each instance counts once."
    chart = Chart("B less A", caption, partial(_differences, rows=drawn), 1 + 0.28 * len(drawn))
    measured = [
        (name, _number(r.a), _number(r.b), _number(r.difference, "+"), _interval(r), r.instances)
        for name, r in rows.items()
    ]
    shifts = [(s.layer, f"{s.distance:.3g}", f"{s.relative:.3g}", _number(s.shared)) for s in found.activations]
    return Section(
        kind="Comparison",
        name=f"{second} against {first}",
        verdict=verdict,
        tone="plain",
        headline=headline,
        reason=reason + f" No instance has these in both runs: {unpaired}." * bool(unpaired),
        notes=holding(notes),
        links=[contents.traces_link("Traces of A", a), contents.traces_link("Traces of B", b)],
        tiles=tiles | {"instances": f"{found.instances:,}"},
        charts=[chart] if drawn else [],
        tables=[
            Table(
                "Settings that differ",
                ("setting", "A", "B"),
                [(name, *map(as_text, values)) for name, values in found.settings.items()],
            ),
            Table("Every measure", ("measure", "A", "B", "B less A", "95% interval", "instances"), measured),
            Table(
                f"Activations of the {counted(found.same_tokens, 'pair')} of traces with the same tokens",
                ("layer", "mean distance", "over the norm in A", "share in one direction"),
                shifts,
            ),
        ],
    )


def _answer(label: str, row: Difference, first: str, second: str) -> tuple[str, str]:
    if not row.is_clear:
        return "no difference shown", f"{label} is not shown to differ between {first} and {second}"
    way = "higher" if (difference := row.difference or 0) > 0 else "lower"
    return f"B {way}", f"{label} is {_number(abs(difference))} {way} in {second} than in {first}"


def _number(value: float | None, sign: str = "") -> str:
    return "" if value is None else f"{value:{sign}.{3 if abs(value) < 10 else 1}f}"


def _interval(row: Difference) -> str:
    return " to ".join(_number(end, "+") for end in row.interval or ())


def _differences(axes: Axes, rows: Mapping[str, Difference]) -> None:
    differences(axes, {name: (row.difference, *(row.interval or (None, None))) for name, row in rows.items()})
    axes.set_xlabel("mean in B less mean in A")
