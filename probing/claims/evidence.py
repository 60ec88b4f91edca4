"""What the experiments of one attempt measured. A value that is undefined is NaN, and null in JSON."""

import math
from collections.abc import Sequence
from typing import Annotated, Self

import numpy as np
from pydantic import BeforeValidator, ConfigDict

from probing.intervals import clustered_interval
from probing.settings import Record

Value = Annotated[float, BeforeValidator(lambda x: x if x is not None and math.isfinite(x) else math.nan)]
Values = tuple[Value, ...]
ALPHAS = (-2, -1, 0, 1, 2)


class Measured(Record):
    model_config = ConfigDict(allow_inf_nan=True)


class Mean(Measured):
    """A mean over pairs, with a 95% interval that takes each group of pairs as one draw."""

    mean: Value
    low: Value
    high: Value

    @classmethod
    def of(cls, values_P: np.ndarray, groups_P: Sequence[int] | Sequence[str]) -> Self:
        low, high, _ = clustered_interval(values_P, groups_P)
        return cls(mean=values_P.mean(), low=low, high=high)

    def __str__(self) -> str:
        return f"{self.mean:+.3f}" + ("" if math.isnan(self.low) else f" [{self.low:+.3f}, {self.high:+.3f}]")


class ProbeMap(Measured):
    """By layer, the held-out AUROC of telling good texts from bad ones."""

    real: Values
    twin: Values
    selectivity: Values


class SkippedSet(Measured):
    layers: tuple[int, ...]
    damage: Value
    nll_damage: Value
    specificity: Value
    """Undefined unless the neutral text got worse."""


class SkipEvidence(Measured):
    nll: Value
    """Of the unchanged model, per token of neutral text."""
    top: SkippedSet
    bottom: SkippedSet
    random: tuple[SkippedSet, ...]


class Profile(Measured):
    """By scanned layer, the margin lost when one estimate of the direction is erased there."""

    method: str
    source: str
    damage: Values
    specific: Values
    """Less the mean damage of random directions."""
    specific_by_pair: tuple[Values, ...]


class EraseEvidence(Measured):
    layers: tuple[int, ...]
    profiles: tuple[Profile, ...]
    random_damage: tuple[Values, ...]
    """By layer and draw."""


class Curve(Measured):
    source: str
    sigma: Value
    margins: tuple[Mean, ...]
    """One for each alpha."""


class DoseEvidence(Measured):
    layer: int
    alphas: tuple[int, ...] = ALPHAS
    curves: tuple[Curve, ...]
    random_changes: tuple[Values, ...]
    """By draw, the change of the margin at the lowest and the highest alpha, with the largest sigma of the curves."""


class Evidence(Measured):
    block_count: int
    groups: tuple[int, ...]
    """Of each pair of the bank."""
    estimation_pairs: int
    baseline: Mean
    accuracy: Value
    least_applied: Value
    """Over all conditions, the smallest share of the intended change that rounding left."""
    probe_map: ProbeMap | None = None
    skip: SkipEvidence | None = None
    erase: EraseEvidence | None = None
    dose: tuple[DoseEvidence, ...] = ()
