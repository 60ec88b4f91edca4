"""What a replay's steering did, in words. A change is never stated without what random directions did."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import copysign

from harness.steering.measures import OUTCOME
from probing.report import counted
from probing.steering.doses import Comparison, Dose

LEVEL = 0.05
WORDS = {
    "target": "the target's log-probability",
    "specific": "the part of that beyond its control strings and temperature",
    "degenerate": "the share of traces with broken output",
}
RATES = {"diverged": "traces", "tool_flips": "first tools"}


@dataclass(frozen=True)
class Change:
    """A measure at one dose."""

    measure: str
    alpha: float
    compared: Comparison
    doses: int
    """How many this one was picked from. They share the error rate."""

    @property
    def subject(self) -> str:
        return WORDS.get(self.measure) or self.measure.removeprefix(OUTCOME)

    @property
    def mean(self) -> float:
        return self.compared.direction.mean

    @property
    def is_clear(self) -> bool:
        return abs(self.mean) > self._reach

    @property
    def against_random(self) -> str:
        if not (random := self.compared.random):
            return "with no random direction to compare"
        most = max(copysign(1, self.mean) * value for value in random)
        if most >= abs(self.mean) - 1e-9:
            return "and a random direction did as much"
        if abs(self.mean) - max(most, 0) > self._reach:
            return f"more than the {counted(len(random), 'random direction')} tried"
        return "not clearly more than random directions did"

    @property
    def headline(self) -> str:
        size = f"{abs(self.mean):.2g}" if abs(self.mean) < 0.01 else f"{abs(self.mean):.2f}"
        if self.is_clear:
            return (
                f"Steering {'raised' if self.mean > 0 else 'lowered'} {self.subject} by {size}, {self.against_random}"
            )
        shared = ", and a random direction did as much" if self.against_random.endswith("as much") else ""
        return (
            f"Under steering {self.subject} {'rose' if self.mean > 0 else 'fell'} by {size}, which may be noise{shared}"
        )

    def __str__(self) -> str:
        if self.measure in RATES:
            what, format = f"{self.mean:.0%} of the {RATES[self.measure]} changed", ".0%"
        else:
            what, format = f"{self.subject} changed by {self.compared.direction}", "+.2f"
        return f"At alpha {self.alpha:+g}, {what} (random directions: {self.compared.random_range(format) or 'none'})."

    @property
    def _reach(self) -> float:
        return self.compared.direction.reach(LEVEL / self.doses)


def largest_changes(doses: Sequence[Dose]) -> dict[str, Change]:
    """For each measure, its largest clear change, or else its largest."""
    found = {}
    for measure in dict.fromkeys(name for dose in doses for name in dose.measures):
        among = [dose for dose in doses if measure in dose.measures]
        changes = (Change(measure, dose.alpha, dose.measures[measure], len(among)) for dose in among)
        found[measure] = max(changes, key=lambda c: (c.is_clear and measure not in RATES, abs(c.mean)))
    return found


def headline(changes: dict[str, Change], main_label: str | None) -> str:
    """Of the main label, the target and broken replies: the first that clearly changed, or else that changed at all."""
    main, moved = f"{OUTCOME}{main_label}", {name: change for name, change in changes.items() if change.mean}
    if leads := [moved[name] for name in (main, "target", "degenerate") if name in moved]:
        return max(leads, key=lambda change: change.is_clear).headline
    if rate := moved.get("diverged"):
        random, unmoved = rate.compared.random_range(".0%"), f", but not the mean of {main_label}" * (main in changes)
        return f"Steering changed up to {rate.mean:.0%} of the traces (random directions: {random}){unmoved}"
    if moved:
        return f"Steering moved only {', '.join(change.subject for change in moved.values())}"
    if not changes:
        return "No steered arm can be read"
    return "Steering changed no reply" if "diverged" in changes else "Steering changed nothing that was measured"


def figures(changes: dict[str, Change], main_label: str | None) -> list[str]:
    """What the headline was chosen from, and the other label that changed most."""
    main, moved = f"{OUTCOME}{main_label}", {name: change for name, change in changes.items() if change.mean}
    told = [moved[name] for name in (main, "target", "specific", "degenerate", *RATES) if name in moved]
    others = [c for name, c in moved.items() if name.startswith(OUTCOME) and name != main and _is_share(c)]
    told += sorted(others, key=lambda change: -abs(change.mean))[:1]
    is_still = bool(moved) and main in changes.keys() - moved
    return [f"The mean of {main_label} did not change at any alpha."] * is_still + [*map(str, told)]


def damage(changes: dict[str, Change]) -> list[str]:
    broken = changes.get("degenerate")
    if not (broken and broken.mean > 0 and broken.is_clear):
        return []
    return [f"At alpha {broken.alpha:+g} steering breaks replies, so a change there may be mere damage."]


def _is_share(change: Change) -> bool:
    return change.compared.direction.discordant is not None
