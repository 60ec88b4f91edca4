"""The result of `causal`, as it is printed and saved."""

from pathlib import Path
from typing import Any, Literal, Self

from agents.trace import Position, Record
from harness.common.records import read_record
from harness.runs.summary import error_lines
from harness.steering.measures import OUTCOME
from harness.steering.summary import ReplaySummary
from harness.steering.targets import is_markup
from probing.report import Best, wrapped
from probing.steering.contrasts import Swing
from probing.steering.doses import Interval, extreme
from probing.steering.levers import CausalVerdict
from probing.steering.look import SMALLEST_OUTCOME

RESULT_FILE = "causal.json"


class PositiveControl(Record):
    """A change of the prompt's tokens in the place of steering."""

    intervention: str
    changed: Interval
    """The share of decisions that it changed."""


class CausalResult(Record):
    kind: Literal["causal"] = "causal"
    format_version: Literal[1] = 1
    verdict: CausalVerdict
    reason: str
    alpha: float | None
    """The dose that the verdict rests on."""
    traces_needed: int | None
    run: str
    model: str
    environment: dict[str, Any]
    settings: dict[str, Any]
    label: str | None
    outcome_measured: bool
    """Whether the label itself was compared between arms. If so the verdict is about it, and else about the target."""
    moves_label: bool
    """Whether a `lever` moved the label, and not the target alone."""
    probe_label: str | None
    probe: Best | None
    """With its random-K baseline. None for a direction that is not a probe's."""
    sweep: ReplaySummary
    positive_control: PositiveControl | None
    controls_needed: int | None = None
    swings: tuple[Swing, ...] = ()
    """The test at each usable size of dose."""
    threshold: float | None = None
    """From which a numeric label counted as true."""
    unmeasured_because: str | None = None

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read the folder of a `causal` command, or the result file in it."""
        file = Path(path) / RESULT_FILE if Path(path).is_dir() else Path(path)
        return read_record(cls, file, "a causal result")

    @property
    def steers_every_token(self) -> bool:
        is_first = not (self.settings["turn"] or self.settings["occurrence"])
        return is_first and (self.sweep.position, self.sweep.steer) == (Position.LAST_PROMPT, "continuous")

    @property
    def base_rate(self) -> Interval | None:
        """Of what the verdict is about, in the unsteered arms."""
        return self.sweep.base_rates.get(f"{OUTCOME}{self.label}" if self.outcome_measured else "probability")

    @property
    def survived(self) -> bool | None:
        """Whether the probe's finding held up causally. None if it found nothing, or this sweep did not settle it."""
        probe, sweep = self.probe, self.sweep
        if probe is None or probe.verdict != "signal" or self.label != self.probe_label or not self.outcome_measured:
            return None
        at_its_site = probe.layer in sweep.layers and (probe.position == sweep.position or self.steers_every_token)
        if not at_its_site or self.verdict == "inconclusive":
            return None
        # Moving some tool's name says nothing of the label, either way.
        return (self.moves_label or None) if self.verdict == "lever" else False

    @property
    def notes(self) -> list[str]:
        """What to know before quoting the verdict."""
        notes = []
        if not self.settings["target"] and any(map(is_markup, self.sweep.targets)):
            notes.append("A template's token was the target, which is no decision. The same command judges it again.")
        if self.label and not self.outcome_measured:
            note = f"This is about the target: {self.label} itself was not measured under steering."
            notes.append(f"{note} {self.unmeasured_because or ''}".strip())
        elif self.label and self.verdict == "lever" and not self.moves_label:
            notes.append(f"This is about the target: {self.label} was measured too, and is not shown to move.")
        elif self.label and (base := self.base_rate):
            label = self.label if self.threshold is None else f"{self.label} >= {self.threshold:g}"
            notes.append(f"This is about {label}, whose rate unsteered is {base.unsigned}.")
            if edge := extreme(base.mean, SMALLEST_OUTCOME):
                way = "fall" if edge == "floor" else "rise"
                notes.append(f"So near its {edge}, it has no room to {way} by more than {SMALLEST_OUTCOME:g}.")
        if self.probe and self.probe.position != self.sweep.position and self.steers_every_token:
            notes.append(
                f"The probe reads {self.probe.position}; every token from the first prompt's last was steered."
            )
        if self.controls_needed:
            notes.append(f"Settling it takes about {self.controls_needed} random directions (--controls).")
        if self.traces_needed:
            notes.append(f"Settling it takes about {self.traces_needed} different instances, or more (--limit).")
        if control := self.positive_control:
            notes.append(f"Positive control: {control.intervention} changes {control.changed.mean:.0%} of decisions.")
        return notes

    def __str__(self) -> str:
        random_k = "The direction is not a probe's, so it has no random-K baseline."
        if best := self.probe:
            random_k = (
                f"The probe ({best.name}, {best.verdict}) has AUROC {best.auroc:.3f}, the best of its sweep, and "
                f"{best.sparse_k} random dimensions {best.random_auroc:.3f}: a gap of {best.gap:+.3f}, against a bar "
                "of +0.10."
            )
        lines = [wrapped(" ".join([f"Verdict: {self.verdict}.", self.reason, *self.notes])), ""]
        if self.swings:
            lines += [f"Swings of {self.label if self.outcome_measured else 'the target'}:"]
            lines += [*(f"  {swing}" for swing in self.swings), ""]
        return "\n".join([*lines, wrapped(random_k), *self.sweep.overview, *error_lines(self.sweep.errors)])

    @property
    def verbose(self) -> str:
        """With every measure at every dose."""
        return "\n".join([str(self), *self.sweep.tables()])
