"""What steering did at each strength, beside random directions, with intervals over instances."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy import optimize, stats

from probing.intervals import clustered_interval, wilson_interval
from probing.settings import ROUNDING_LOSS, Record

EXTREME = 0.05


@dataclass(frozen=True)
class Arms:
    """Arrays are `[traces, directions, alphas]`, NaN where unknown. Direction 0 is tested; the others are random."""

    instances: np.ndarray
    labels: np.ndarray
    """Of each trace before steering: 1, 0 or NaN."""
    alphas: np.ndarray
    shifts: Mapping[str, np.ndarray]
    """Steered less unsteered, of a continuous quantity."""
    rates: Mapping[str, np.ndarray]
    """0 or 1."""
    changes: Mapping[str, np.ndarray]
    """Steered less unsteered, of a label."""
    norms: np.ndarray
    """With a last axis: before, after, the change intended, the change applied."""
    fits: np.ndarray
    """With a last axis: the logit scale, KL from the unsteered distribution, KL from the tempered one."""
    bases: Mapping[str, np.ndarray]
    """By trace, the unsteered value of each label and of the target's `probability`."""

    def values(self, name: str, alpha: float) -> np.ndarray:
        """`[traces, directions]` of a shift or a change. At alpha 0 they are all 0."""
        values = self.shifts[name] if name in self.shifts else self.changes[name]
        return values[:, :, list(self.alphas).index(alpha)] if alpha else np.zeros(values.shape[:2])

    def swing(self, name: str, low: float, high: float) -> "Comparison | None":
        """A shift or a change at the alpha `high`, less that at `low`."""
        kind = _kind(name, "shift" if name in self.shifts else "change")
        return _compare(self.values(name, high) - self.values(name, low), self.instances, kind)


class Interval(Record):
    """A mean over instances with its 95% interval, which one instance does not have."""

    mean: float
    low: float | None
    high: float | None
    error: float | None
    instances: int
    discordant: float | None = None
    """For a change between -1 and +1: its mean size, which is the share of binary pairs that disagree."""

    def __str__(self) -> str:
        return f"{self.mean:+.2f}" + ("" if self.low is None else f" [{self.low:+.2f}, {self.high:+.2f}]")

    @property
    def unsigned(self) -> str:
        """For a level, which is no change."""
        return str(self).replace("+", "")

    def reach(self, level: float = 0.05, towards: float = 0.0) -> float:
        """From the mean to the end of the two-sided interval at this level, on the side where `towards` lies."""
        if self.error is None:
            return np.inf
        if self.discordant is None:
            return float(stats.t.isf(level / 2, self.instances - 1) * self.error)
        return _score_reach(self.mean if towards > self.mean else -self.mean, self.discordant, self.instances, level)


class Comparison(Record):
    direction: Interval
    random: tuple[float, ...]
    """The mean of each random direction."""

    def random_range(self, format: str = "+.2f") -> str:
        """Empty where no random direction ran."""
        ends = (min(self.random), max(self.random)) if self.random else ()
        return " to ".join(dict.fromkeys(f"{end:{format}}" for end in ends))


class Norms(Record):
    before: float
    after: float
    intended: float
    change: float


class Temperature(Record):
    logit_scale: float
    """The median over traces of one over the best-fitting temperature."""
    divergence: float
    unexplained: float

    @property
    def explained(self) -> float:
        return 1 - self.unexplained / self.divergence if self.divergence > 1e-6 else 0.0


class Dose(Record):
    alpha: float
    norms: Norms | None
    applied: bool
    """False if rounding to the model's dtype spoilt the change. Such a dose says nothing about the direction."""
    measures: dict[str, Comparison]
    by_label: dict[str, dict[str, Interval]]
    """The direction's shifts among the traces whose label was `true`, and `false`."""
    temperature: Temperature | None


def doses(arms: Arms) -> tuple[Dose, ...]:
    return tuple(_dose(arms, column) for column in range(len(arms.alphas)))


def _dose(arms: Arms, column: int) -> Dose:
    measures = {}
    for kind, arrays in {"shift": arms.shifts, "rate": arms.rates, "change": arms.changes}.items():
        for name, values in arrays.items():
            if compared := _compare(values[:, :, column], arms.instances, _kind(name, kind)):
                measures[name] = compared
    by_label = {
        word: {
            name: found
            for name, values in arms.shifts.items()
            if (found := interval(values[among, 0, column], arms.instances[among], _kind(name, "shift")))
        }
        for word, label in (("true", 1), ("false", 0))
        if (among := arms.labels == label).any()
    }
    norms, fits = (rows[np.isfinite(rows).all(1)] for rows in (arms.norms[:, 0, column], arms.fits[:, 0, column]))
    spoilt = np.abs(norms[:, 3] - norms[:, 2]) > ROUNDING_LOSS * norms[:, 2]
    temperature = None
    if len(fits):
        _, divergence, unexplained = fits.mean(0)
        temperature = Temperature(logit_scale=np.median(fits[:, 0]), divergence=divergence, unexplained=unexplained)
    return Dose(
        alpha=arms.alphas[column],
        norms=Norms(**dict(zip(Norms.model_fields, norms.mean(0), strict=True))) if len(norms) else None,
        applied=bool(spoilt.sum() <= len(norms) / 10),
        measures=measures,
        by_label=by_label,
        temperature=temperature,
    )


def base_rates(arms: Arms) -> dict[str, Interval]:
    found = {}
    for name, values in arms.bases.items():
        is_share = not ((values < 0) | (values > 1)).any()
        if base := interval(values, arms.instances, _kind(name, "rate" if is_share else "shift")):
            found[name] = base.model_copy(update={"low": max(base.low, 0.0)}) if is_share and base.low else base
    return found


def extreme(rate: float, margin: float = EXTREME) -> str | None:
    """Whether a rate is so near 0 or 1 that it can move one way only."""
    return "floor" if 0 <= rate <= margin else "ceiling" if 1 - margin <= rate <= 1 else None


def _compare(values_TD: np.ndarray, instances_T: np.ndarray, kind: str) -> Comparison | None:
    own, others = interval(values_TD[:, 0], instances_T, kind), (_means(each, instances_T) for each in values_TD.T[1:])
    return Comparison(direction=own, random=tuple(means.mean() for means in others if len(means))) if own else None


def _means(values_T: np.ndarray, instances_T: np.ndarray) -> np.ndarray:
    """Of each instance that has a known value."""
    known = np.isfinite(values_T)
    owners = np.unique(instances_T[known], return_inverse=True)[1]
    return np.bincount(owners, values_T[known]) / np.bincount(owners)


def _kind(name: str, kind: str) -> str:
    return name if name == "probability" else kind


def interval(values_T: np.ndarray, instances_T: np.ndarray, kind: str) -> Interval | None:
    """Each instance counts once, however many traces it has. None if no value is known.

    A `shift` has Student's interval, a `rate` Wilson's, and a `change` of a label Tango's. The last two stay within
    what is possible, and do not take a few equal results for certainty. A label that moves by more than 1 is a shift.
    A `probability` is a shift that is cut off at -1 and +1.
    """
    if not len(means := _means(values_T, instances_T)):
        return None
    count, mean = len(means), float(means.mean())
    if count < 2:
        return Interval(mean=mean, low=None, high=None, error=None, instances=count)
    (low, high, error), discordant = clustered_interval(means, range(count)), None
    if kind == "rate":
        low, high = wilson_interval(mean, count)
    elif kind == "change" and np.nanmax(np.abs(values_T)) <= 1:
        discordant = float(np.abs(means).mean())
        low, high = (mean + side * _score_reach(side * mean, discordant, count, 0.05) for side in (-1, 1))
    elif kind == "probability":
        low, high = max(low, -1), min(high, 1)
    return Interval(mean=mean, low=low, high=high, error=error, instances=count, discordant=discordant)


def _score_reach(mean: float, discordant: float, count: int, level: float) -> float:
    """How far above the mean Tango's score interval for paired proportions ends. Against zero it is McNemar's test.

    A fractional change counts as that share of a whole one, which can only overstate its variance.
    """
    fell, z = (discordant - mean) / 2, stats.norm.isf(level / 2)

    def excess(change: float) -> float:
        linear = (2 - mean) * change - discordant
        likeliest_fall = (np.sqrt(max(linear**2 + 8 * fell * change * (1 - change), 0)) - linear) / 4
        return change - mean - z * np.sqrt(max(2 * likeliest_fall + change * (1 - change), 0) / count)

    # Where all pairs are alike the mean itself is a root, so the search starts just past it.
    start = mean + 1e-6
    return (optimize.brentq(excess, start, 1) if start < 1 else 1) - mean


def specific_shift(relative: np.ndarray, by_temperature: np.ndarray) -> np.ndarray:
    """The part of a control-normalised shift that a change of temperature would not have made as well.

    Controls cancel a change of temperature only if they are as likely as the target, and a likely target has no such
    controls. The correction may shrink a shift to zero, but never enlarges or reverses it.
    """
    return np.clip(relative - by_temperature, np.minimum(relative, 0), np.maximum(relative, 0))
