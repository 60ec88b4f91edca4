"""From a sweep of doses, with alpha in residual norms, to a verdict on a direction."""

from collections.abc import Sequence
from math import ceil
from typing import Literal

from probing.doses import Dose
from probing.settings import Record

CausalVerdict = Literal[
    "lever", "softmax_temperature", "template_locked", "amplitude_bound", "nonspecific", "inconclusive"
]

DIVERGED = "diverged"
LEVEL = 0.05
MODERATE = 0.5
"""The largest alpha that can show a lever."""
FEWEST_INSTANCES = 6
MOST_INSTANCES = 10_000
SMALLEST_SHIFT = 0.1
"""Nats."""
SMALLEST_PROBABILITY = 0.05
SMALLEST_OUTCOME = 0.2
BREAKAGE = 0.2
"""The rise in degenerate output past which a dose counts as breaking the model."""
RIGID, QUIET = 0.05, 0.15
"""Shares of changed decisions."""
EXPLAINED = 0.7


class Judgement(Record):
    verdict: CausalVerdict
    reason: str
    alpha: float | None = None
    """The dose that the verdict rests on."""
    traces_needed: int | None = None
    """Of different instances, where more of them would settle an `inconclusive`."""


def judge(doses: Sequence[Dose], outcome: str | None = None, decision: str = DIVERGED) -> Judgement:
    """`outcome` names the measure of the probe's own label, and `decision` the rate at which behaviour changed."""
    sweep = _Sweep(doses, outcome, decision)
    instances = min(dose.measures[decision].direction.instances if decision in dose.measures else 0 for dose in doses)
    if instances < FEWEST_INSTANCES:
        reason = f"{instances} instances were measured, and a verdict takes at least {FEWEST_INSTANCES}."
        return Judgement(verdict="inconclusive", reason=reason, traces_needed=FEWEST_INSTANCES)
    tests = (sweep.lever, sweep.untested, sweep.locked, sweep.unsettled, sweep.temperature, sweep.amplitude)
    return next((found for test in tests if (found := test())), None) or sweep.nonspecific()


def _inconclusive(reason: str) -> Judgement:
    return Judgement(verdict="inconclusive", reason=reason)


def _mean(dose: Dose, name: str) -> float:
    return dose.measures[name].direction.mean if name in dose.measures else 0.0


class _Sweep:
    def __init__(self, doses: Sequence[Dose], outcome: str | None, decision: str) -> None:
        self.doses, self.decision = sorted(doses, key=lambda dose: abs(dose.alpha)), decision
        self.moderate = [dose for dose in self.doses if abs(dose.alpha) <= MODERATE]
        self.usable = [dose for dose in self.moderate if dose.applied and _mean(dose, "degenerate") <= BREAKAGE]
        self.smallest = {"specific": SMALLEST_SHIFT} | ({outcome: SMALLEST_OUTCOME} if outcome else {})
        self.level = LEVEL / max(len(self.moderate) * len(self.smallest), 1)
        """Corrected for looking at every moderate dose, and at both the target and the outcome."""

    def tests(self, doses: Sequence[Dose]) -> list[tuple[Dose, str]]:
        return [(dose, name) for dose in doses for name in self.smallest if name in dose.measures]

    def bounds(self, dose: Dose, name: str) -> tuple[float, float]:
        """Between these an effect is too small to matter, or one that a random direction could have."""
        low, high = dose.measures[name].random_range(self.level)
        return min(low, -self.smallest[name]), max(high, self.smallest[name])

    def is_signed(self, dose: Dose, name: str) -> bool:
        """Breakage pushes the same way whatever the sign of alpha; a direction that means something does not."""
        opposite = [_mean(other, name) for other in self.doses if other.alpha == -dose.alpha]
        return all(effect * _mean(dose, name) <= _mean(dose, name) ** 2 / 4 for effect in opposite)

    def is_specific(self, dose: Dose, name: str) -> bool:
        effect, (low, high) = dose.measures[name].direction, self.bounds(dose, name)
        certain = effect.instances >= FEWEST_INSTANCES and abs(effect.mean) > effect.reach(self.level)
        return certain and not low <= effect.mean <= high and self.is_signed(dose, name)

    def is_lever(self, dose: Dose, name: str) -> bool:
        moved = _mean(dose, "probability") * (1 if _mean(dose, name) > 0 else -1)
        return self.is_specific(dose, name) and (name != "specific" or moved >= SMALLEST_PROBABILITY)

    def describe(self, dose: Dose, name: str) -> str:
        compared = dose.measures[name]
        random = f"random directions: {min(compared.random):+.2f} to {max(compared.random):+.2f}"
        if name != "specific":
            return f"alpha {dose.alpha:+g} changes {name} by {compared.direction} ({random})"
        return (
            f"alpha {dose.alpha:+g} shifts the target by {compared.direction} nats beyond its controls and any change "
            f"of temperature ({random}), and its probability by {_mean(dose, 'probability'):+.2f}"
        )

    def lever(self) -> Judgement | None:
        for dose, name in self.tests(self.usable):
            if self.is_lever(dose, name):
                reason = f"With the output intact, {self.describe(dose, name)}."
                return Judgement(verdict="lever", reason=reason, alpha=dose.alpha)
        return None

    def untested(self) -> Judgement | None:
        """A dose that rounding spoilt may have been the one to show a lever, unless a larger one was tested."""
        for dose in self.moderate:
            if not dose.applied and not any(other.alpha / dose.alpha > 1 for other in self.usable):
                return _inconclusive(
                    f"Rounding to the model's dtype spoilt alpha {dose.alpha:+g}. Use --dtype float32."
                )
        return None if self.usable else _inconclusive("Every moderate dose broke the output. Try smaller alphas.")

    def locked(self) -> Judgement | None:
        for dose in self.doses:
            changed = dose.measures[self.decision]
            if max(changed.direction.mean, sum(changed.random) / max(len(changed.random), 1)) > RIGID:
                return None
            if self.decision == DIVERGED and abs(_mean(dose, "probability")) >= SMALLEST_PROBABILITY:
                return None
        beyond = [dose.alpha for dose in self.doses if abs(dose.alpha) > 1 and dose.applied and dose.norms]
        if not beyond or min(beyond) > 0 or max(beyond) < 0:
            return _inconclusive(
                "Nothing changed, but no dose beyond the residual norm was applied in both directions."
            )
        reason = f"Neither this direction nor random ones change the decision, up to {max(beyond):g} residual norms."
        return Judgement(verdict="template_locked", reason=reason, alpha=max(beyond))

    def unsettled(self) -> Judgement | None:
        """Where the interval still has room for a lever."""
        needs = []
        for dose, name in self.tests(self.usable):
            effect, (low, high) = dose.measures[name].direction, self.bounds(dose, name)
            outside, reach = not low <= effect.mean <= high, effect.reach(self.level)
            if name == "specific":
                moved = dose.measures["probability"].direction
                if self.is_temperature(dose) or abs(moved.mean) + moved.reach() < SMALLEST_PROBABILITY:
                    continue
            if outside and not self.is_signed(dose, name):
                continue
            if not outside:
                gap, reach = min(effect.mean - low, high - effect.mean), effect.reach()
            elif abs(effect.mean) <= reach or name != "specific":
                gap = abs(effect.mean)
            else:
                gap, reach = abs(SMALLEST_PROBABILITY - abs(moved.mean)), moved.reach()
            if reach > gap:
                needed = min(effect.instances * (reach / max(gap, 1e-9)) ** 2, MOST_INSTANCES)
                needs.append((not outside, -ceil(needed), self.describe(dose, name), dose.alpha))
        if not needs:
            return None
        _, fewer, described, alpha = min(needs)
        reason = f"A lever is neither shown nor ruled out: {described}."
        return Judgement(verdict="inconclusive", reason=reason, alpha=alpha, traces_needed=-fewer)

    def is_temperature(self, dose: Dose) -> bool:
        if dose.temperature is None or dose.temperature.explained < EXPLAINED:
            return False
        left = dose.measures["specific"].direction
        return abs(left.mean) + left.reach() <= max(abs(_mean(dose, "target")) / 3, SMALLEST_SHIFT)

    def temperature(self) -> Judgement | None:
        shifts = [(dose, dose.measures["target"].direction) for dose in self.usable if "target" in dose.measures]
        shifted = [(dose, shift) for dose, shift in shifts if abs(shift.mean) > max(shift.reach(), SMALLEST_SHIFT)]
        if not shifted or not all(self.is_temperature(dose) for dose, _ in shifted):
            return None
        dose, shift = max(shifted, key=lambda pair: abs(pair[1].mean))
        if (fit := dose.temperature) is None:
            return None
        return Judgement(
            verdict="softmax_temperature",
            reason=f"Alpha {dose.alpha:+g} shifts the target by {shift} nats and its controls by "
            f"{_mean(dose, 'controls'):+.2f}. Scaling the logits by {fit.logit_scale:.2f} explains "
            f"{fit.explained:.0%} of the change in the distribution.",
            alpha=dose.alpha,
        )

    def amplitude(self) -> Judgement | None:
        others = [dose for dose in self.doses if dose.applied and dose not in self.usable]
        for dose, name in self.tests(others):
            if self.is_lever(dose, name):
                price = "is too large to show a lever" if abs(dose.alpha) > MODERATE else "breaks the output"
                reason = f"No mild dose is a lever. The effect needs one that {price}: {self.describe(dose, name)}."
                return Judgement(verdict="amplitude_bound", reason=reason, alpha=dose.alpha)
        # Where random steps of a moderate size do change decisions, size is not what the direction lacks.
        stirred = any(rate > QUIET for dose in self.moderate for rate in dose.measures[self.decision].random)
        if not stirred and all(map(self.is_quiet, self.moderate)):
            for dose in others:
                if not self.is_quiet(dose):
                    reason = (
                        f"Nothing changes up to {MODERATE:g} residual norms. Alpha {dose.alpha:+g} changes "
                        f"{_mean(dose, self.decision):.0%} of decisions, with no specific effect on the target."
                    )
                    return Judgement(verdict="amplitude_bound", reason=reason, alpha=dose.alpha)
        return None

    def is_quiet(self, dose: Dose) -> bool:
        return _mean(dose, self.decision) <= QUIET and abs(_mean(dose, "probability")) < SMALLEST_PROBABILITY

    def nonspecific(self) -> Judgement:
        for dose, name in self.tests(self.usable):
            if self.is_specific(dose, name):
                reason = f"The target responds, but is hardly ever chosen or passed over: {self.describe(dose, name)}."
                return _inconclusive(f"{reason} Fork where the choice is open, or name another --target.")
        for dose in self.usable:
            changed = dose.measures[self.decision]
            if changed.direction.mean - changed.direction.reach() > changed.random_range(self.level)[1]:
                return _inconclusive(
                    f"Alpha {dose.alpha:+g} changes {changed.direction.mean:.0%} of decisions, more than random "
                    "directions do, but not by way of the target. Name another --target."
                )
        reason = "At no moderate dose that leaves the output intact does the direction do more than random ones"
        if tested := self.tests(self.usable):
            dose, name = max(tested, key=lambda test: abs(_mean(*test)))
            return Judgement(verdict="nonspecific", reason=f"{reason}: {self.describe(dose, name)}.", alpha=dose.alpha)
        return _inconclusive("The target could not be scored at any moderate dose.")
