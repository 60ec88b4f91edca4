"""Judges evidence by a claim's criteria. NaN passes no comparison, so what cannot be computed fails."""

import math
import operator
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Literal

import numpy as np
from scipy.stats import rankdata

from probing.claims import spec
from probing.claims.evidence import DoseEvidence, EraseEvidence, Evidence, Mean, Measured, Profile, SkipEvidence, Value

PERCENTILE = 95
PERMUTATIONS = 9999
_RELATIONS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}
Relation = Literal[">", ">=", "<", "<="]
Comparison = tuple[str, float, Relation, float]


class Check(Measured):
    criterion: str
    """Its kind; or `baseline`, `applied` or `level`, which the gate adds."""
    subject: str
    value: Value
    relation: Relation
    bound: Value
    passed: bool

    def __str__(self) -> str:
        computed = not math.isnan(self.value + self.bound)
        found = f"{self.value:.4g}, needs {self.relation} {self.bound:.4g}" if computed else "cannot be computed"
        return f"{'pass' if self.passed else 'FAIL'}  {self.criterion}: {self.subject}: {found}"


def check(criterion: str, subject: str, value: float, relation: Relation, bound: float) -> Check:
    passed = math.isfinite(value + bound) and bool(_RELATIONS[relation](value, bound))
    return Check(criterion=criterion, subject=subject, value=value, relation=relation, bound=bound, passed=passed)


def judge(claim: spec.Claim, evidence: Evidence) -> list[Check]:
    """Every criterion is evaluated, whatever became of the others."""
    checks = [
        check("baseline", "lower end of the margin's 95% interval", evidence.baseline.low, ">", 0),
        check("applied", "least share of a change left after rounding", evidence.least_applied, ">=", 0.5),
    ]
    for criterion in claim.criteria:
        comparisons = list(_compare(claim, criterion, evidence)) or [("no evidence", math.nan, ">", 0)]
        checks += [check(criterion.kind, *comparison) for comparison in comparisons]
    return checks


def survived(checks: Sequence[Check]) -> bool | None:
    """Whether a probe's finding held up causally. None if none was tested, or the test could not have shown it."""
    tested = [each for each in checks if each.criterion in spec.CORRELATIONAL]
    sound = all(each.passed for each in checks if each.criterion in ("baseline", "applied"))
    if not tested or not sound:
        return None
    computed = [each.passed for each in tested if not math.isnan(each.value + each.bound)]
    # One clear failure settles it, whatever else could not be computed.
    return None if all(computed) and len(computed) < len(tested) else all(computed)


def spearman(first: Sequence[float], second: Sequence[float], seed: int) -> tuple[float, float]:
    """The rank correlation, and the share of permutations that reach it. NaN for a flat or very short profile."""
    one, other = (rankdata(values) - (len(values) + 1) / 2 for values in (first, second))
    if len(one) < 3 or not (scale := np.sqrt((one @ one) * (other @ other))) > 0:
        return math.nan, math.nan
    shuffled = np.random.default_rng([seed, 2]).permuted(np.tile(one, (PERMUTATIONS, 1)), axis=1)
    return one @ other / scale, ((shuffled @ other >= one @ other).sum() + 1) / (PERMUTATIONS + 1)


def _compare(claim: spec.Claim, criterion: spec.Criterion, evidence: Evidence) -> Iterator[Comparison]:
    if isinstance(criterion, spec.SkipCriterion):
        if evidence.skip:
            yield from _skip(criterion, evidence.skip)
    elif isinstance(criterion, spec.DoseCriterion | spec.RandomChange):
        for dose in evidence.dose:
            yield from _dose(criterion, dose, evidence.baseline.mean)
    elif erase := evidence.erase:
        profiles = [profile for profile in erase.profiles if criterion.method in (None, profile.method)]
        if isinstance(criterion, spec.ProfileCriterion):
            yield from _profiles(criterion, profiles, erase, evidence, claim.seed)
        else:
            yield from _bands(criterion, profiles, erase, evidence, claim)


def _skip(criterion: spec.SkipCriterion, skip: SkipEvidence) -> Iterator[Comparison]:
    damages, ratios = [each.damage for each in skip.random], [each.specificity for each in skip.random]
    top, bottom = f"layers {list(skip.top.layers)}", f"layers {list(skip.bottom.layers)}"
    if criterion.kind == "bottom_layers_general":
        yield f"specificity of {bottom} against random sets' mean", skip.bottom.specificity, "<", float(np.mean(ratios))
        return
    yield f"damage of {top}", skip.top.damage, ">", 0
    if criterion.kind == "top_layers_specific":
        yield "its specificity against random sets' 95th percentile", skip.top.specificity, ">=", _percentile(ratios)
    else:
        yield "against random sets' 95th percentile", skip.top.damage, ">=", _percentile(damages)
        yield "against twice random sets' mean", skip.top.damage, ">=", 2 * float(np.mean(damages))


def _profiles(
    criterion: spec.ProfileCriterion, profiles: list[Profile], erase: EraseEvidence, evidence: Evidence, seed: int
) -> Iterator[Comparison]:
    if criterion.kind == "profile_replicates":
        for method in dict.fromkeys(profile.method for profile in profiles):
            curves = [profile.specific for profile in profiles if profile.method == method]
            rhos = [spearman(one, other, seed)[0] for one, other in combinations(curves, 2)]
            yield f"{method}, mean Spearman between sources", float(np.mean(rhos)), ">=", criterion.at_least
    elif evidence.probe_map:
        selectivity = [evidence.probe_map.selectivity[layer] for layer in erase.layers]
        for profile in profiles:
            rho, p_value = spearman(profile.specific, selectivity, seed)
            yield f"{profile.method} {profile.source}, Spearman with selectivity", rho, ">=", criterion.at_least
            yield f"{profile.method} {profile.source}, permutation p", p_value, "<", 0.05


def _bands(
    criterion: spec.BandDamage | spec.BandRatio,
    profiles: list[Profile],
    erase: EraseEvidence,
    evidence: Evidence,
    claim: spec.Claim,
) -> Iterator[Comparison]:
    def over(band: tuple[int, int], by_layer: Sequence[float] | Sequence[Sequence[float]]) -> np.ndarray:
        return np.asarray(by_layer)[np.isin(erase.layers, claim.layers(band, evidence.block_count))].mean(0)

    layers = claim.layers(criterion.band, evidence.block_count)
    random = _percentile(over(criterion.band, erase.random_damage))
    for profile in profiles:
        name = f"{profile.method} {profile.source}"
        specific = Mean.of(over(criterion.band, profile.specific_by_pair), evidence.groups)
        subject = f"{name}, specific damage in layers {layers[0]}-{layers[-1]}"
        if isinstance(criterion, spec.BandRatio):
            bound = criterion.at_least * float(over(criterion.other, profile.specific))
            yield f"{subject} against {criterion.at_least:g} times the other band's", specific.mean, ">=", bound
        else:
            yield (
                subject,
                specific.mean,
                ">=",
                criterion.at_least * (evidence.baseline.mean if criterion.relative else 1),
            )
        # However low a claim sets its bar, noise must not clear it.
        yield f"{name}, lower end of its 95% interval", specific.low, ">", 0
        damage = float(over(criterion.band, profile.damage))
        yield f"{name}, damage against random directions' 95th percentile", damage, ">", random


def _dose(
    criterion: spec.DoseCriterion | spec.RandomChange, dose: DoseEvidence, baseline: float
) -> Iterator[Comparison]:
    if isinstance(criterion, spec.RandomChange):
        change = _percentile(np.abs(dose.random_changes).max(1))
        yield f"layer {dose.layer}, random directions' 95th percentile", change, "<=", criterion.at_most * baseline
        return
    for curve in dose.curves:
        name, margins = f"layer {dose.layer} {curve.source}", [margin.mean for margin in curve.margins]
        if criterion.kind == "monotone":
            yield f"{name}, smallest rise between doses", float(np.diff(margins).min()), ">", 0
        else:
            yield f"{name}, margin at {dose.alphas[0]} sigma", margins[0], "<=", baseline / 2


def _percentile(values: Sequence[float] | np.ndarray) -> float:
    return float(np.percentile(values, PERCENTILE))
