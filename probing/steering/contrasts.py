"""The test at one size of dose: does the measure follow the sign of the push, more than for a random direction?

Whatever any push does, such as harm, is the same at -alpha and +alpha. It cancels in their difference, the swing.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil, copysign
from statistics import fmean
from typing import Literal

import numpy as np
from scipy import stats

from probing.intervals import prediction_reach
from probing.settings import Record
from probing.steering.doses import Comparison, Interval
from probing.steering.stages import look_level, next_look

FEWEST_INSTANCES = 6
MOST_INSTANCES = 10_000
MORE_CONTROLS = (20, 40, 80, 160, 320, 640, 1000)

Standing = Literal[
    "thin", "small", "matched", "open", "uncontrolled", "few_controls", "lopsided", "unfollowed", "specific"
]
MEANINGS: dict[Standing, str] = {
    "thin": "too little was measured",
    "small": "too small for a lever",
    "matched": "a random direction does as much",
    "open": "not settled on these traces",
    "uncontrolled": "not yet compared with random directions",
    "few_controls": "needs more random directions",
    "lopsided": "cannot be told from damage",
    "unfollowed": "the probability does not follow",
    "specific": "specific to the direction",
}


class Swing(Record):
    """The measure at the higher alpha less that at the lower. Where only one sign is usable, the other alpha is 0."""

    alphas: tuple[float, float]
    effect: Comparison
    traces: int
    controlled: int
    standing: Standing

    def __str__(self) -> str:
        low, high = self.alphas
        found = f"{self.effect.direction} on {self.traces} traces (random {self.effect.random_range() or 'unknown'})"
        return f"alpha {low:+g} to {high:+g}: {found}, {MEANINGS[self.standing]}"


@dataclass(frozen=True)
class Contrast:
    alphas: tuple[float, float]
    effect: Comparison
    sides: Sequence[Comparison]
    """Against the unsteered arms: the doses in `alphas`, and then any opposite one that is not usable."""
    traces: int
    controlled: int
    smallest: float
    """The least swing that matters."""
    sizes: int
    """How many sizes of dose could show a lever, and so share the error rate."""

    @property
    def doses(self) -> list[float]:
        return [alpha for alpha in self.alphas if alpha]

    @property
    def level(self) -> float:
        return look_level(self.traces) / self.sizes

    def record(self, standing: Standing) -> Swing:
        return Swing(
            alphas=self.alphas, effect=self.effect, traces=self.traces, controlled=self.controlled, standing=standing
        )

    @cached_property
    def standing(self) -> Standing:
        effect, is_controlled = self.effect.direction, self.controlled >= self.traces
        if effect.instances < FEWEST_INSTANCES or (is_controlled and len(self.effect.random) < 2):
            return "thin"
        if self.is_below(effect, self.smallest):
            return "small"
        if is_controlled and not self._beats_every_control and (self._is_like_controls or not self._is_noisy):
            return "matched"
        if abs(effect.mean) < max(effect.reach(self.level), self.smallest):
            return "open"
        if not is_controlled:
            return "uncontrolled"
        if self._beats_every_control and self._excess > self._random_reach(len(self.effect.random)):
            return self._sign()
        return "open" if self._is_noisy else "few_controls"

    def is_below(self, effect: Interval, bar: float, origin: float = 0.0) -> bool:
        """A null has to hold on both sides and at every size, so those need not share its error rate."""
        level, mean = 2 * look_level(self.traces), effect.mean - origin
        return all(side * mean + effect.reach(level, origin + side * bar) < bar for side in (-1, 1))

    @property
    def traces_needed(self) -> int:
        """To show the swing if it is large enough to matter, and else to rule that out."""
        effect, size = self.effect.direction, abs(self.effect.direction.mean)
        gap = size if size >= self.smallest else self.smallest - size
        estimate = ceil(min(self.traces * (effect.reach(self.level) / gap) ** 2, MOST_INSTANCES))
        return max(estimate, next_look(self.traces))

    @property
    def controls_needed(self) -> int | None:
        """With this many, either the interval leaves the direction out or one of them is expected to outdo it."""
        tried = len(self.effect.random)
        if self.controlled < self.traces or tried < 2 or not self._beats_every_control:
            return None
        if self._excess > self._random_reach(tried):
            return None
        chance = 2 * stats.norm.sf(self._excess / self._spread)
        enough = (n for n in MORE_CONTROLS if n > tried and (n * chance >= 1 or self._excess > self._random_reach(n)))
        return next(enough, None)

    @property
    def _is_paired(self) -> bool:
        """A random direction is as likely as its opposite, so random swings between -alpha and +alpha centre on 0."""
        return len(self.doses) == 2

    @property
    def _centre(self) -> float:
        return 0.0 if self._is_paired else float(np.mean(self.effect.random))

    @property
    def _excess(self) -> float:
        mean = self.effect.direction.mean
        return (mean - self._centre) * copysign(1, mean)

    @property
    def _spread(self) -> float:
        deviations = np.array(self.effect.random) - self._centre
        return float(np.sqrt(deviations @ deviations / (len(deviations) - (not self._is_paired))))

    @property
    def _beats_every_control(self) -> bool:
        return all(self._excess > abs(value - self._centre) for value in self.effect.random)

    @property
    def _is_noisy(self) -> bool:
        """Whether the random directions may differ mostly by the luck of these traces."""
        return self.effect.direction.reach() > self._spread

    @property
    def _is_like_controls(self) -> bool:
        """Whether its distance from their mean is surely under the bar, as when every push does the same harm."""
        return self.is_below(self.effect.direction, self.smallest, self._centre)

    def _random_reach(self, count: int) -> float:
        return self._spread * prediction_reach(count, self.level / 2, known_mean=self._is_paired)

    def _sign(self) -> Standing:
        """Damage that is worse on one side has a swing too. It shows as both signs pushing the same way."""
        if len(self.sides) < 2 or self.sides[1].direction.instances < FEWEST_INSTANCES:
            return "lopsided"
        # Up to what random pushes do, a change on both sides is the price of pushing at all.
        price = fmean(value for side in self.sides[: len(self.doses)] for value in side.random)
        origin = np.clip(np.mean([side.direction.mean for side in self.sides]), min(price, 0), max(price, 0))
        strong, weak = (side.direction for side in self.sides)
        if self._is_paired and abs(weak.mean - origin) > abs(strong.mean - origin):
            strong, weak = weak, strong
        push, way = abs(strong.mean - origin), copysign(1, strong.mean - origin)
        echo = way * (weak.mean - origin)
        if echo <= push / 4 and echo + weak.reach(towards=weak.mean + way) <= push / 2:
            return "specific"
        return "lopsided" if echo - weak.reach(towards=weak.mean - way) > push / 4 else "open"
