"""The page of a probe's black-box baselines: was it worth opening the model?"""

from collections.abc import Mapping
from functools import partial

from matplotlib.axes import Axes

from harness.report.caveats import probe_warnings
from harness.report.figures import differences
from harness.report.section import Chart, Link, Section, Table, Tone, address, holding
from probing.analysis.black_box import LOGPROB, TEXT
from probing.probe import Probe
from probing.report import Rival

WORDS = {TEXT: "the text alone", LOGPROB: "the model's own confidence"}


def baselines_section(name: str, probe: Probe, black_box: Mapping[str, Rival | None]) -> Section:
    """At least one of `black_box` must be known."""
    card, rivals = probe.card, {WORDS.get(key, key): rival for key, rival in black_box.items() if rival}
    hardest = min(rivals, key=lambda key: (rivals[key].interval[1] >= 0, rivals[key].interval[0]))
    rival, (tone, verdict, headline) = rivals[hardest], _answer(probe, hardest, rivals)
    low, high = rival.interval
    absent = " or ".join(WORDS.get(key, key) for key, rival in black_box.items() if not rival)
    notes = {
        f"The probe's own verdict is {card.verdict.replace('_', ' ')}.": card.verdict != "signal",
        f"The data gave no baseline from {absent}.": absent,
    }
    rows = [
        (key, f"{r.auroc:.2f}", f"{r.difference:+.2f}", "{:+.2f} to {:+.2f}".format(*r.interval), r.samples)
        for key, r in rivals.items()
    ]
    caption = "With 95% intervals. Each baseline has the probe's folds, and knows the tokens up to where it read."
    return Section(
        kind="Baselines",
        name=name,
        verdict=verdict,
        tone=tone,
        headline=headline,
        reason=f"A black-box baseline needs no activations. From {hardest}, the AUROC is {rival.auroc:.2f}. On the "
        f"same samples the probe's lead is {rival.difference:+.2f} (95% interval {low:+.2f} to {high:+.2f}).",
        notes=[*probe_warnings(probe), *holding(notes)],
        links=[Link("The probe", address("probe", name=name))],
        tiles=({"nested AUROC of the probe": f"{nested.auroc:.2f}"} if (nested := card.metrics.nested) else {})
        | {f"AUROC of {key}": f"{r.auroc:.2f}" for key, r in rivals.items()},
        charts=[Chart("The probe's lead", caption, partial(_leads, rivals=rivals), 1 + 0.4 * len(rivals))],
        tables=[
            Table(
                "Without opening the model", ("baseline", "AUROC", "the probe's lead", "95% interval", "samples"), rows
            )
        ],
    )


def _answer(probe: Probe, hardest: str, rivals: Mapping[str, Rival]) -> tuple[Tone, str, str]:
    (low, high), label = rivals[hardest].interval, probe.card.label
    if low > 0:
        tone: Tone = "good" if probe.card.verdict == "signal" else "plain"
        return tone, "probe ahead", f"The probe predicts {label} better than {' and than '.join(rivals)}"
    if high < 0:
        return "caution", "probe behind", f"The probe predicts {label} worse than {hardest}"
    unbeaten = " or ".join(name for name, rival in rivals.items() if rival.interval[0] <= 0)
    return "plain", "no lead shown", f"The probe is not shown to predict {label} better than {unbeaten}"


def _leads(axes: Axes, rivals: Mapping[str, Rival]) -> None:
    differences(axes, {name: (rival.difference, *rival.interval) for name, rival in rivals.items()})
    axes.set_xlabel("the probe's AUROC less the baseline's")
