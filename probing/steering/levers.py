"""From a sweep of doses, with alpha in residual norms, to a verdict on a direction."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal

import numpy as np

from probing.intervals import prediction_reach
from probing.settings import Record
from probing.steering.contrasts import FEWEST_INSTANCES, Contrast, Swing
from probing.steering.doses import Arms, Dose, extreme
from probing.steering.look import (
    MODERATE,
    SMALLEST_OUTCOME,
    SMALLEST_PROBABILITY,
    SMALLEST_SHIFT,
    Look,
    is_intact,
    mean_of,
)
from probing.steering.stages import FIRST_LOOK, LEVEL, Plan, Share, grown

CausalVerdict = Literal[
    "lever", "softmax_temperature", "template_locked", "amplitude_bound", "nonspecific", "inconclusive"
]

DIVERGED = "diverged"
RIGID, QUIET = 0.05, 0.15
"""Shares of changed decisions."""
FEWEST_CONTROLLED = 4
"""Traces that get the random directions at any intact dose, so that no effect is shown without them."""


class Judgement(Record):
    verdict: CausalVerdict
    reason: str
    alpha: float | None = None
    """The dose that the verdict rests on."""
    traces_needed: int | None = None
    """Roughly the fewest, of different instances, that could settle an `inconclusive`."""
    controls_needed: int | None = None
    """The same, of random directions."""
    swings: tuple[Swing, ...] = ()


def settle(
    measure: Callable[[Plan], Arms],
    alphas: Iterable[float],
    available: int,
    outcome: str | None = None,
    decision: str = DIVERGED,
    earlier: Iterable[Share] = (),
) -> Judgement:
    """Run arms where they could decide the verdict, until it is firm or the `available` traces are spent.

    The verdict is about the measure `outcome`, or else about the target. `decision` names the rate at which behaviour
    changed. Each step depends only on the plan so far and its arms, so resuming an `earlier` plan ends the same way.
    """
    # A target's arms are short, and its verdicts read the random directions at every dose.
    first = [Share(alpha=alpha, traces=FIRST_LOOK, controlled=0 if outcome else FIRST_LOOK) for alpha in alphas]
    plan = grown([*first, *earlier], available)
    while True:
        look = Look(measure(plan), plan, outcome, decision)
        judgement = _judgement(look)
        if (larger := grown([*plan.values(), *look.wanted], available)) == plan:
            swings = tuple(contrast.record(look.standing(contrast)) for contrast in look.contrasts)
            return judgement.model_copy(update={"swings": swings})
        plan = larger


def _inconclusive(reason: str, **details: float | None) -> Judgement:
    return Judgement.model_validate({"verdict": "inconclusive", "reason": reason, **details})


def _judgement(look: Look) -> Judgement:
    look.control([dose.alpha for dose in look.doses if is_intact(dose)], FEWEST_CONTROLLED)
    if (instances := len(set(look.arms.instances))) < FEWEST_INSTANCES:
        reason = f"{instances} instances were measured, and a verdict takes at least {FEWEST_INSTANCES}."
        return _inconclusive(reason, traces_needed=FEWEST_INSTANCES)
    if found := _lever(look) or _uncontrolled(look, look.contrasts):
        return found
    look.follow_doubtful_breakage()
    tests = (_untested, _locked, _unsettled, _temperature, _forced, _stuck, _quiet)
    return next((found for test in tests if (found := test(look))), None) or _nonspecific(look)


def _activity(look: Look, doses: Sequence[Dose]) -> str:
    """The largest of the figures that `_is_quiet` reads."""
    phrase = f"changes {max(mean_of(dose, look.decision) for dose in doses):.0%} of decisions"
    moves = [abs(mean_of(dose, "probability")) for dose in doses if "probability" in dose.measures]
    if moves and not look.outcome:
        phrase += f" and moves the target's probability by {max(moves):.2f}"
    return phrase


def _lever(look: Look) -> Judgement | None:
    for contrast in look.contrasts:
        if look.standing(contrast) == "specific":
            reason = f"With the output intact, {look.describe(contrast)}."
            return Judgement(verdict="lever", reason=reason, alpha=look.rests_on(contrast))
    return None


def _uncontrolled(look: Look, contrasts: Sequence[Contrast]) -> Judgement | None:
    """Random directions are most of the cost, so they go to one size at a time, once it has shown a swing."""
    for contrast in look.those(contrasts, "uncontrolled"):
        look.control(contrast.doses, contrast.traces)
        return _inconclusive(f"Random directions are still to be run: {look.describe(contrast)}.")
    return None


def _untested(look: Look) -> Judgement | None:
    """A dose that rounding spoilt may have been the one to show a lever, unless a larger one was tested."""
    for dose in look.moderate:
        if not dose.applied and not any(other.alpha / dose.alpha > 1 for other in look.usable):
            return _inconclusive(f"Rounding to the model's dtype spoilt alpha {dose.alpha:+g}. Use --dtype float32.")
    if not look.moderate:
        return _inconclusive(f"No dose was at most {MODERATE:g} residual norms. Try smaller alphas.")
    return None if look.usable else _inconclusive("Every moderate dose broke the output. Try smaller alphas.")


def _locked(look: Look) -> Judgement | None:
    for dose in look.doses:
        changed = dose.measures.get(look.decision)
        if not changed or changed.direction.instances < FEWEST_INSTANCES:
            return None
        if max(changed.direction.mean, sum(changed.random) / max(len(changed.random), 1)) > RIGID:
            return None
        if look.decision == DIVERGED and abs(mean_of(dose, "probability")) >= SMALLEST_PROBABILITY:
            return None
    beyond = [dose.alpha for dose in look.doses if abs(dose.alpha) > 1 and dose.applied and dose.norms]
    if not beyond or min(beyond) > 0 or max(beyond) < 0:
        return _inconclusive(
            f"At most {RIGID:.0%} of decisions changed, but no dose beyond the residual norm was applied both ways."
        )
    look.control(look.by_alpha, FIRST_LOOK)
    loosest = max((dose.measures[look.decision].direction for dose in look.doses), key=lambda rate: rate.high or 0)
    reason = (
        f"From alpha {min(beyond):+g} to {max(beyond):+g} residual norms, this direction changes at most "
        f"{RIGID:.0%} of decisions, and so do random ones on average. On {loosest.instances} instances the 95% "
        f"interval of that share reaches {loosest.high:.0%}."
    )
    return Judgement(verdict="template_locked", reason=reason, alpha=max(beyond))


def _unsettled(look: Look) -> Judgement | None:
    """Where there is still room for a lever. A measure that could not have shown one must not rule it out."""
    for contrast in look.those(look.contrasts, "open", "thin"):
        look.extend(contrast.doses, contrast.traces)
    if len(look.contrasts) < len({abs(dose.alpha) for dose in look.usable}):
        return _inconclusive(f"At a mild dose, no arm gave a value for {look.subject}.")
    for contrast in look.those(look.contrasts, "thin"):
        effect = contrast.effect
        return _inconclusive(
            f"At alpha {contrast.doses[-1]:+g}, {look.subject} was measured on {effect.direction.instances} "
            f"instances and {len(effect.random)} random directions. A verdict takes {FEWEST_INSTANCES} and 2."
        )
    for contrast in look.those(look.contrasts, "open", "few_controls"):
        return _inconclusive(
            f"A lever is neither shown nor ruled out: {look.describe(contrast)}.",
            alpha=look.rests_on(contrast),
            traces_needed=contrast.traces_needed if look.standing(contrast) == "open" else None,
            controls_needed=contrast.controls_needed,
        )
    for contrast in look.those(look.contrasts, "lopsided"):
        return _inconclusive(
            f"The sign of the push matters: {look.describe(contrast)}. But the opposite alpha pushes the same way "
            "or breaks the output, so this may be damage that is worse on one side. Try smaller alphas."
        )
    for contrast in look.those(look.contrasts, "unfollowed"):
        return _inconclusive(
            f"The target responds, but its probability does not follow: {look.describe(contrast)}. Fork where the "
            "choice is open, or name another --target."
        )
    return None


def _forced(look: Look) -> Judgement | None:
    """A specific effect at a size with a dose that is not usable."""
    sizes = {abs(dose.alpha) for dose in look.doses if dose.applied and dose not in look.usable}
    contrasts = list(look.contrasts_of([dose for dose in look.doses if dose.applied and abs(dose.alpha) in sizes]))
    for contrast in look.those(contrasts, "specific"):
        alpha = look.rests_on(contrast)
        price = "is too large to show a lever" if abs(alpha) > MODERATE else "breaks the output"
        reason = f"No mild dose is a lever. The effect needs one that {price}: {look.describe(contrast)}."
        return Judgement(verdict="amplitude_bound", reason=reason, alpha=alpha)
    return _uncontrolled(look, contrasts)


def _stuck(look: Look) -> Judgement | None:
    """What could not have moved shows nothing by staying."""
    name, bar = (look.outcome, SMALLEST_OUTCOME) if look.outcome else ("probability", SMALLEST_PROBABILITY)
    steered = [look.arms.bases[name] + look.arms.values(name, dose.alpha)[:, 0] for dose in look.usable]
    rate = float(np.clip(np.nanmean(steered), 0, 1))
    if not (edge := extreme(rate, bar / 4)):
        if look.outcome and not np.nansum(np.abs(look.arms.changes[name])):
            return _inconclusive(
                f"No arm changed {look.subject}, at any dose or in any direction, so it may be settled before the fork."
            )
        return None
    subject, base = look.subject if look.outcome else "The target's probability", np.nanmean(look.arms.bases[name])
    advice = "Use instances or a model where it varies." if look.outcome else "Name another --target."
    return _inconclusive(
        f"{subject} is at its {edge}: {base:.3f} unsteered, and {rate:.3f} at the mild doses. A push further that "
        f"way could not show, so this is no null. {advice}"
    )


def _temperature(look: Look) -> Judgement | None:
    if look.outcome or _stuck(look):
        return None
    shifts = [(dose, dose.measures["target"].direction) for dose in look.usable if "target" in dose.measures]
    shifted = [(dose, shift) for dose, shift in shifts if abs(shift.mean) > max(shift.reach(), SMALLEST_SHIFT)]
    if not shifted or not all(look.is_temperature(dose) for dose, _ in shifted):
        return None
    dose, shift = max(shifted, key=lambda pair: abs(pair[1].mean))
    if (fit := dose.temperature) is None:
        return None
    return Judgement(
        verdict="softmax_temperature",
        reason=f"Alpha {dose.alpha:+g} shifts the target by {shift} nats and its controls by "
        f"{mean_of(dose, 'controls'):+.2f}. Scaling the logits by {fit.logit_scale:.2f} explains "
        f"{fit.explained:.0%} of the change in the distribution.",
        alpha=dose.alpha,
    )


def _quiet(look: Look) -> Judgement | None:
    """Nothing happens at a mild dose, and something does at a large one."""
    if look.outcome and look.decision == DIVERGED:
        return None  # other tokens at a large dose say nothing of the label
    # Where random steps of a moderate size do change decisions, size is not what the direction lacks.
    stirred = any(
        rate > QUIET
        for dose in look.moderate
        if (changed := dose.measures.get(look.decision))
        for rate in changed.random
    )
    if not stirred and all(_is_quiet(look, dose) for dose in look.moderate):
        for dose in look.doses:
            if dose.applied and not _is_quiet(look, dose):
                reason = (
                    f"At most, a mild dose (tried up to {abs(look.usable[-1].alpha):g} residual norms) "
                    f"{_activity(look, look.usable)}. Alpha {dose.alpha:+g} {_activity(look, [dose])}, "
                    "which is not shown to be specific to this direction."
                )
                return Judgement(verdict="amplitude_bound", reason=reason, alpha=dose.alpha)
    return None


def _is_quiet(look: Look, dose: Dose) -> bool:
    moves_target = not look.outcome and abs(mean_of(dose, "probability")) >= SMALLEST_PROBABILITY
    return mean_of(dose, look.decision) <= QUIET and not moves_target


def _nonspecific(look: Look) -> Judgement:
    for dose in () if look.outcome else look.usable:
        changed = dose.measures[look.decision]
        if (changed.direction.low or 0) > _most_of_random(look, changed.random):
            return _inconclusive(
                f"Alpha {dose.alpha:+g} changes {changed.direction.mean:.0%} of decisions, more than random "
                "directions do, with no specific effect on the target. Name another --target."
            )
    largest = max(look.contrasts, key=lambda contrast: abs(contrast.effect.direction.mean))
    finding = "no effect is shown to be specific to this direction"
    if look.outcome:
        finding = f"any swing of {look.subject} is under {SMALLEST_OUTCOME:g}"
        finding += " or matched by a random direction" * bool(look.those(look.contrasts, "matched"))
    reason = (
        f"Up to {abs(look.usable[-1].alpha):g} residual norms, with the output intact, {finding}. "
        f"The largest: {look.describe(largest)}."
    )
    for contrast in reversed(look.contrasts):
        sides = [side.direction for side in contrast.sides]
        is_even = len(sides) == 2 and sides[0].mean * sides[1].mean > 0
        if is_even and all(abs(side.mean) > max(side.reach(), contrast.smallest) for side in sides):
            reason += f" Both signs of alpha {abs(contrast.doses[0]):g} push the same way, as breakage does."
            break
    return Judgement(verdict="nonspecific", reason=reason, alpha=look.rests_on(largest))


def _most_of_random(look: Look, rates: Sequence[float]) -> float:
    """What one more random direction could reach, allowing for a look at every usable dose."""
    if len(rates) < 2:
        return np.inf
    reach = np.std(rates, ddof=1) * prediction_reach(len(rates), LEVEL / 2 / len(look.usable))
    return max(*rates, float(np.mean(rates) + reach))
