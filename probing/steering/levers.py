"""From a sweep of doses, with alpha in residual norms, to a verdict on a direction."""

from collections.abc import Sequence
from math import ceil
from typing import Literal

from probing.settings import Record
from probing.steering.doses import Dose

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
    """Roughly the fewest, of different instances, that could settle an `inconclusive`."""
    moves_label: bool = False
    """Whether a `lever` moved the outcome, and not the target alone."""


def judge(doses: Sequence[Dose], outcome: str | None = None, decision: str = DIVERGED) -> Judgement:
    """`outcome` names the measure of the probe's own label, and `decision` the rate at which behaviour changed."""
    sweep = _Sweep(doses, outcome, decision)
    instances = min(dose.measures[decision].direction.instances if decision in dose.measures else 0 for dose in doses)
    if instances < FEWEST_INSTANCES:
        reason = f"{instances} instances were measured, and a verdict takes at least {FEWEST_INSTANCES}."
        return Judgement(verdict="inconclusive", reason=reason, traces_needed=FEWEST_INSTANCES)
    tests = (
        sweep.lever,
        sweep.untested,
        sweep.locked,
        sweep.thin,
        sweep.unsettled,
        sweep.temperature,
        sweep.amplitude,
    )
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

    def activity(self, doses: Sequence[Dose]) -> str:
        """The largest of the figures that `is_quiet` reads."""
        phrase = f"changes {max(_mean(dose, self.decision) for dose in doses):.0%} of decisions"
        if moves := [abs(_mean(dose, "probability")) for dose in doses if "probability" in dose.measures]:
            phrase += f" and moves the target's probability by {max(moves):.2f}"
        return phrase

    def lever(self) -> Judgement | None:
        """The outcome comes first: moving it is the stronger finding."""
        for dose, name in sorted(self.tests(self.usable), key=lambda test: test[1] == "specific"):
            if self.is_lever(dose, name):
                reason = f"With the output intact, {self.describe(dose, name)}."
                return Judgement(verdict="lever", reason=reason, alpha=dose.alpha, moves_label=name != "specific")
        return None

    def untested(self) -> Judgement | None:
        """A dose that rounding spoilt may have been the one to show a lever, unless a larger one was tested."""
        for dose in self.moderate:
            if not dose.applied and not any(other.alpha / dose.alpha > 1 for other in self.usable):
                return _inconclusive(
                    f"Rounding to the model's dtype spoilt alpha {dose.alpha:+g}. Use --dtype float32."
                )
        if not self.moderate:
            return _inconclusive(f"No dose was at most {MODERATE:g} residual norms. Try smaller alphas.")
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
                f"At most {RIGID:.0%} of decisions changed, but no dose beyond the residual norm was applied both ways."
            )
        loosest = max((dose.measures[self.decision].direction for dose in self.doses), key=lambda rate: rate.high or 0)
        reason = (
            f"From alpha {min(beyond):+g} to {max(beyond):+g} residual norms, this direction changes at most "
            f"{RIGID:.0%} of decisions, and so do random ones on average. On {loosest.instances} instances the 95% "
            f"interval of that share reaches {loosest.high:.0%}."
        )
        return Judgement(verdict="template_locked", reason=reason, alpha=max(beyond))

    def thin(self) -> Judgement | None:
        """A measure that could not have shown a lever, however large its effect, must not rule one out."""
        for dose, name in self.tests(self.usable):
            instances, random = dose.measures[name].direction.instances, len(dose.measures[name].random)
            if instances < FEWEST_INSTANCES or random < 2:
                return _inconclusive(
                    f"At alpha {dose.alpha:+g}, {'the target' if name == 'specific' else name} was measured on "
                    f"{instances} instances and {random} random directions. A verdict takes {FEWEST_INSTANCES} and 2."
                )
        return None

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
                sides = [(abs(bound - effect.mean), effect.reach(towards=bound)) for bound in (low, high)]
                gap, reach = max(sides, key=lambda side: side[1] / max(side[0], 1e-9))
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
                        f"At most, a mild dose (tried up to {abs(self.usable[-1].alpha):g} residual norms) "
                        f"{self.activity(self.usable)}. Alpha {dose.alpha:+g} {self.activity([dose])}, "
                        "which is not shown to be specific to this direction."
                    )
                    return Judgement(verdict="amplitude_bound", reason=reason, alpha=dose.alpha)
        return None

    def is_quiet(self, dose: Dose) -> bool:
        return _mean(dose, self.decision) <= QUIET and abs(_mean(dose, "probability")) < SMALLEST_PROBABILITY

    def nonspecific(self) -> Judgement:
        for dose, name in self.tests(self.usable):
            if self.is_specific(dose, name):
                reason = f"The target responds, but its probability does not follow: {self.describe(dose, name)}."
                return _inconclusive(f"{reason} Fork where the choice is open, or name another --target.")
        for dose in self.usable:
            changed = dose.measures[self.decision]
            if (changed.direction.low or 0) > changed.random_range(self.level)[1]:
                return _inconclusive(
                    f"Alpha {dose.alpha:+g} changes {changed.direction.mean:.0%} of decisions, more than random "
                    "directions do, with no specific effect on the target. Name another --target."
                )
        if not (tested := self.tests(self.usable)):
            return _inconclusive("The target could not be scored at any moderate dose.")
        dose, name = max(tested, key=lambda test: abs(_mean(*test)))
        reason = (
            f"Up to {abs(self.usable[-1].alpha):g} residual norms, with the output intact, no effect is shown to be "
            f"specific to this direction. The largest: {self.describe(dose, name)}."
        )
        if not self.is_signed(dose, name):
            reason += " The opposite alpha pushes the same way, as breakage does."
        return Judgement(verdict="nonspecific", reason=reason, alpha=dose.alpha)
