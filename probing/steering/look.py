"""One look at a sweep: its usable doses, the test at each size of dose, and the arms that it still wants."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from probing.dataset import LABEL_PREFIX
from probing.steering.contrasts import Contrast, Standing
from probing.steering.doses import Arms, Dose, doses
from probing.steering.stages import Plan, Share, next_look

MODERATE = 0.5
"""The largest alpha that can show a lever."""
SMALLEST_SHIFT = 0.1
"""Nats."""
SMALLEST_PROBABILITY = 0.05
SMALLEST_OUTCOME = 0.2
BREAKAGE = 0.2
"""The rise in degenerate output past which a dose counts as breaking the model."""
EXPLAINED = 0.7
BREAKAGE_TRACES = 48
"""A dose that may or may not break the output is followed this far."""


def mean_of(dose: Dose, name: str) -> float:
    return dose.measures[name].direction.mean if name in dose.measures else 0.0


def is_intact(dose: Dose) -> bool:
    return dose.applied and mean_of(dose, "degenerate") <= BREAKAGE


class Look:
    """Whatever lacks arms to decide adds them to `wanted`, with `control` or `extend`."""

    def __init__(self, arms: Arms, plan: Plan, outcome: str | None, decision: str) -> None:
        self.arms, self.plan, self.outcome, self.decision = arms, plan, outcome, decision
        self.name, self.subject = outcome or "specific", (outcome or "the target").removeprefix(LABEL_PREFIX)
        self.doses = sorted(doses(arms), key=lambda dose: abs(dose.alpha))
        self.by_alpha = {dose.alpha: dose for dose in self.doses}
        self.moderate = [dose for dose in self.doses if abs(dose.alpha) <= MODERATE]
        self.usable = list(filter(is_intact, self.moderate))
        self.contrasts = list(self.contrasts_of(self.usable))
        self.wanted: list[Share] = []

    def contrasts_of(self, chosen: Sequence[Dose]) -> Iterator[Contrast]:
        sizes = max(len({abs(dose.alpha) for dose in self.moderate}), 1)
        for size in sorted({abs(dose.alpha) for dose in chosen}):
            own = [dose.alpha for dose in chosen if abs(dose.alpha) == size and self.name in dose.measures]
            low, high = min([0.0, *own]), max([0.0, *own])
            if own and (effect := self.arms.swing(self.name, low, high)):
                sides = [self.by_alpha.get(alpha) for alpha in (own[0], -own[0])]
                yield Contrast(
                    alphas=(low, high),
                    effect=effect,
                    sides=[side.measures[self.name] for side in sides if side and self.name in side.measures],
                    traces=min(self.plan[alpha].traces for alpha in own),
                    controlled=min(self.plan[alpha].controlled for alpha in own),
                    smallest=SMALLEST_OUTCOME if self.outcome else SMALLEST_SHIFT,
                    sizes=sizes,
                )

    def control(self, alphas: Iterable[float], traces: int) -> None:
        self.wanted += [Share(alpha=alpha, traces=traces, controlled=traces) for alpha in alphas]

    def extend(self, alphas: Iterable[float], traces: int) -> None:
        self.wanted += [Share(alpha=alpha, traces=next_look(traces)) for alpha in alphas]

    def follow_doubtful_breakage(self) -> None:
        """A few broken replies at the first look must not lose the one dose that could show a lever."""
        for dose in self.moderate:
            doubtful = dose.applied and not is_intact(dose) and self.plan[dose.alpha].traces < BREAKAGE_TRACES
            if doubtful and (dose.measures["degenerate"].direction.low or 0) <= BREAKAGE:
                self.extend([dose.alpha], self.plan[dose.alpha].traces)

    def standing(self, contrast: Contrast) -> Standing:
        """A shift of the target counts only if it is no change of temperature, and its probability follows."""
        standing = contrast.standing
        if self.outcome or standing in ("thin", "small", "matched"):
            return standing
        moved = self.arms.swing("probability", *contrast.alphas)
        assert moved, "a reading has both"
        follows = moved.direction.mean * np.sign(contrast.effect.direction.mean) >= SMALLEST_PROBABILITY
        if standing == "specific" and follows:
            return standing
        if all(self.is_temperature(self.by_alpha[alpha]) for alpha in contrast.doses):
            return "small"
        if contrast.is_below(moved.direction, SMALLEST_PROBABILITY):
            return "unfollowed" if standing == "specific" else "small"
        return "open" if standing == "specific" else standing

    def is_temperature(self, dose: Dose) -> bool:
        if dose.temperature is None or dose.temperature.explained < EXPLAINED:
            return False
        left = dose.measures["specific"].direction
        return abs(left.mean) + left.reach() <= max(abs(mean_of(dose, "target")) / 3, SMALLEST_SHIFT)

    def those(self, contrasts: Sequence[Contrast], *standings: Standing) -> list[Contrast]:
        """The largest swing first."""
        chosen = [contrast for contrast in contrasts if self.standing(contrast) in standings]
        return sorted(chosen, key=lambda contrast: -abs(contrast.effect.direction.mean))

    def describe(self, contrast: Contrast) -> str:
        (low, high), effect = contrast.alphas, contrast.effect
        step, random = f"going from alpha {low:+g} to {high:+g}", ""
        if effect.random and contrast.controlled >= contrast.traces:
            random = f" (random directions: {effect.random_range()})"
        if self.outcome:
            return (
                f"{step} changes {self.subject} by {effect.direction} on {effect.direction.instances} instances{random}"
            )
        moved = self.arms.swing("probability", low, high)
        return (
            f"{step} shifts the target by {effect.direction} nats beyond its controls and any change of "
            f"temperature{random}, and its probability by {moved.direction.mean if moved else 0:+.2f}"
        )

    def rests_on(self, contrast: Contrast) -> float:
        """Of its doses, the one that moved the measure most."""
        return max(contrast.doses, key=lambda alpha: (abs(mean_of(self.by_alpha[alpha], self.name)), alpha))
