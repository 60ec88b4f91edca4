"""The default analysis: sweep, corrected test, baselines, and one verdict."""

import numpy as np

from probing.analysis import details
from probing.analysis.baselines import SMALLEST_GAIN, added_p_values, baselines, contributions
from probing.analysis.metrics import estimate
from probing.analysis.nested import NestedChoice
from probing.analysis.samples import LabelledRows
from probing.analysis.splits import sequential_p_value
from probing.analysis.sweep import Progress, SiteFits, Sweep
from probing.dataset import ActivationDataset, Site
from probing.report import Baselines, Best, Cell, OtherMethods, Report, SiteResult, SkippedSite, Verdict
from probing.settings import ProbeSettings

ALPHA = 0.05
GAP_BAR = 0.10


def analyse(
    dataset: ActivationDataset, settings: ProbeSettings, progress: Progress = lambda done, total: None
) -> Report:
    """Probe every site for a label. Raises `Refusal` if the data cannot support that."""
    rows = LabelledRows(dataset, settings)
    sweep = Sweep(rows, settings)
    nested, fits, others = NestedChoice(sweep), {}, {}
    total = len(sweep.samples) + settings.permutations
    for site, samples in sweep.samples.items():
        features = sweep.features(site)
        fits[site] = sweep.fit(site, features)
        nested.add(site, features)
        if settings.compare == "all":
            others[site] = details.other_methods(features, samples.labels, sweep.folds[site], sweep.ks)
        progress(len(fits), total)
    null = sweep.null_maxima(
        max(fit.z.max() for fit in fits.values()), lambda done, _: progress(len(fits) + done, total)
    )
    floors = {site: baselines(samples, sweep.folds[site]) for site, samples in sweep.samples.items()}
    cells = _cells(sweep, fits, null, floors)

    # The strongest probe that passes both tests, or failing that the strongest. Of equals, the smallest K.
    ranked = sorted(cells, key=lambda key: (-round(fits[key[0]].z[key[1]], 9), key[1]))
    place = next((i for i, key in enumerate(ranked) if cells[key].verdict == "signal"), 0)
    site, index = ranked[place]
    features, samples, folds, k = sweep.features(site), sweep.samples[site], sweep.folds[site], sweep.ks[index]
    if settings.compare == "best":
        others[site] = details.other_methods(features, samples.labels, folds, sweep.ks)
    logits, clusters = fits[site].logits[index], sweep.clusters(samples)
    in_groups = folds * len(rows.group_ids) + samples.groups
    grouped = len(np.unique(samples.groups)) > 1
    best = Best(
        **site._asdict(),
        **dict(cells[site, index]),
        counts=samples.counts,
        baselines=floors[site],
        interval=estimate(logits, samples.labels, folds, clusters, settings.seed),
        nested=nested.estimate(sorted(ranked[place:], key=lambda key: (key[1], key[0]))),
        within_group=estimate(logits, samples.labels, in_groups, clusters, settings.seed) if grouped else None,
        across_groups=details.across_groups(sweep, site, features, k),
        stability=details.stability(features, samples.labels, folds, k),
        by_turn=details.by_turn(sweep, site, k),
    )
    progress(total, total)
    return Report(
        verdict=best.verdict,
        reason=_reason(best, len(cells), passed_over=place),
        best=best,
        sites=tuple(_site_result(sweep, site, cells, floors[site], others.get(site)) for site in fits),
        skipped=tuple(
            SkippedSite(**site._asdict(), reason=why)
            for site, why in sweep.skipped.items()
            if not rows.per_call or (rows.values[dataset.rows_at(site)] >= 0).any()
        ),
        unlabelled_traces=rows.unlabelled_traces,
        permutations=len(null),
        settings=settings.model_copy(update={"label": rows.label, "pooling": rows.pooling}),
    )


def _cells(
    sweep: Sweep, fits: dict[Site, SiteFits], null: np.ndarray, floors: dict[Site, Baselines]
) -> dict[tuple[Site, int], Cell]:
    evidence, gains = np.zeros((len(fits), len(sweep.ks), len(sweep.rows.instance_ids))), {}
    for row, (site, fit) in zip(evidence, fits.items(), strict=True):
        samples = sweep.samples[site]
        row[:, np.unique(samples.instances)], gains[site] = contributions(fit.logits, samples, sweep.folds[site])
    added = added_p_values(evidence.reshape(-1, evidence.shape[-1]), sweep.settings.seed).reshape(evidence.shape[:2])
    cells = {}
    for added_p, (site, fit) in zip(added, fits.items(), strict=True):
        for index, k in enumerate(sweep.ks):
            p_value, random = sequential_p_value(null, fit.z[index]), fit.random_auroc[index]
            adds = not floors[site].informative or (added_p[index] <= ALPHA and gains[site][index] >= SMALLEST_GAIN)
            above_chance = p_value <= ALPHA and fit.z[index] > 0
            verdict: Verdict = ("signal" if adds else "confounded") if above_chance else "no_signal"
            gap = fit.auroc[index] - random.mean()
            cells[site, index] = Cell(
                k=k,
                auroc=fit.auroc[index],
                random_auroc=random.mean(),
                random_sd=random.std(),
                gap=gap,
                clears_gap_bar=bool(gap >= GAP_BAR),
                p_value=p_value,
                added_p_value=added_p[index],
                verdict=verdict,
            )
    return cells


def _site_result(
    sweep: Sweep, site: Site, cells: dict[tuple[Site, int], Cell], floor: Baselines, others: OtherMethods | None
) -> SiteResult:
    own = tuple(cells[site, index] for index in range(len(sweep.ks)))
    return SiteResult(
        **site._asdict(),
        **dict(max(own, key=lambda cell: (cell.verdict == "signal", cell.auroc))),
        counts=sweep.samples[site].counts,
        baselines=floor,
        unlabelled=sweep.rows.unlabelled(site),
        cells=own,
        other_methods=others,
    )


def _reason(best: Best, probes: int, passed_over: int) -> str:
    which = f"The best of {probes} probes"
    if passed_over:
        which = f"Of {probes} probes, the {passed_over} strongest add nothing detectable to the baselines. The next"
    found = f"{which} (layer {best.layer} {best.position}, K={best.k}, AUROC {best.auroc:.2f})"
    chance = f"the best on permuted labels (p = {best.p_value:.3g})"
    name, floor = best.baselines.strongest
    if best.verdict == "no_signal":
        return f"{found} does not beat {chance}."
    if best.verdict == "confounded":
        return f"{found} beats {chance}, but none adds detectably to the baselines ({name}: AUROC {floor:.2f})."
    if not best.baselines.informative:
        return f"{found} beats {chance}, and token position, turn count and group do not detectably predict the label."
    return (
        f"{found} beats {chance} and adds to the baselines ({name}: AUROC {floor:.2f}; p = {best.added_p_value:.3g})."
    )
