"""`rollprobe guard`: joining probes, and tuning a guard or trying one on a stored run. No model loads."""

from pathlib import Path

from agents.errors import UserError
from agents.trace import Record
from harness.common.arguments import OneOrMorePaths
from harness.common.records import write_json
from harness.runs.store import Run
from harness.studies.guard.environment import doubts
from harness.studies.guard.played import PlayedRun
from harness.studies.guard.promises import conditions_of, unlike_tuning
from harness.studies.guard.sources import open_gate
from harness.studies.settings import GuardSettings
from probing.guard.gate import SAVINGS_FILE, Gate, Policy
from probing.guard.promise import Terms
from probing.guard.savings import Point, Savings
from probing.guard.tuning import try_guard, tune
from probing.outputs import json_with


class Tuning(Record):
    format_version: int = 1
    policy: Policy
    promise: Terms | None = None
    tuned: bool = False
    """The thresholds were chosen on this run. If not, the guard was tried as it is."""
    run: str | None = None
    traces: int = 0
    cross_fitted: int = 0
    """Traces that were scored by probes fitted on the run's other folds, as the probe was trained on this run."""
    savings: Savings | None = None
    """At `skip_below`."""
    curve: tuple[Point, ...] = ()
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        policy, lines = self.policy, [self._outcome(self.savings)] if self.savings else []
        lines.append(str(self.promise or "It promises nothing about the successes that it stops."))
        thresholds = f"skip below {policy.skip_below:.3g}, escalate below {policy.escalate_below:.3g}"
        return "\n".join([*lines, f"{policy.probes[0]} decides: {thresholds}.", *(f"Note: {n}." for n in self.notes)])

    @property
    def verbose(self) -> str:
        """With what other thresholds would save and lose."""
        lines = [str(self)]
        if self.savings:
            lines += [
                "",
                f"Stopping {self.traces} traces of {self.run} at their first held-out score below a threshold",
                "threshold  tokens saved  successes lost      stopped that fail      kept that succeed",
            ]
            for threshold, p in sorted({p.threshold: p for p in (*self.curve[::10], self.savings)}.items()):
                shares = f"{p.tokens_saved:13.1%} {p.successes_lost:15.1%}"
                lines.append(f"{threshold:9.3f} {shares} {p.stopped_failures!s:>22} {p.kept_successes!s:>22}")
        return "\n".join(lines)

    def _outcome(self, savings: Savings) -> str:
        (low, high), lost = savings.tokens_saved_interval, savings.stopped_successes
        # Tuning chose how many are lost, so that count estimates nothing.
        share = "" if self.tuned else f": {savings.successes_lost:.1%} [{lost.low:.1%}, {lost.high:.1%}]"
        return (
            f"{'Tuned' if self.tuned else 'Tried unchanged'} on this run, the guard saves {savings.tokens_saved:.1%} "
            f"[{low:.1%}, {high:.1%}] of the generated tokens, and loses {lost.hits} of {lost.of} successes{share}."
        )


def tune_guard(
    sources: OneOrMorePaths,
    run: str | Path | None = None,
    out: str | Path | None = None,
    settings: GuardSettings | None = None,
) -> Tuning:
    """Join probes into a guard, tune it on `run`, and save it, with the curve, in `out`.

    A guard that already has a promise or a threshold given by hand is tried on `run` unchanged, unless `settings`
    ask for `max_lost` or `precision`.
    """
    settings = settings or GuardSettings()
    asked = settings.model_dump(include={"max_lost", "precision"}, exclude_none=True)
    if asked and (run is None or settings.skip_below is not None):
        raise UserError("--max-lost and --precision choose --skip-below from --run: give a run, and no such threshold")
    if settings.precision and settings.escalate_below is not None:
        raise UserError("--precision chooses --escalate-below too, so leave that out")
    gate = open_gate(sources).with_policy(**settings.model_dump(exclude={"max_lost", "precision"}))
    if run:
        settled = gate.promise or gate.basis.by_hand
        gate, tuning = _on_run(gate, Run(run), None if settled and not asked else Terms(**asked))
        if settings.escalate_below not in (None, gate.policy.escalate_below):
            raise UserError(f"--escalate-below is under the tuned --skip-below, {gate.policy.skip_below:.3g}")
    else:
        tuning = Tuning(policy=gate.policy, promise=gate.promise and gate.promise.terms, notes=tuple(doubts(gate)))
    if out:
        with gate.destination(out).plus({SAVINGS_FILE: json_with("policy", "curve")}).replacing() as stage:
            gate.save(stage)
            write_json(stage / SAVINGS_FILE, tuning.model_dump(), indent=2)
    return tuning


def _on_run(gate: Gate, run: Run, terms: Terms | None) -> tuple[Gate, Tuning]:
    """Tuned to `terms`, or without them tried as it is."""
    played, conditions = PlayedRun(run, gate), conditions_of(run.manifest)
    if terms:
        terms = terms.model_copy(update={"live": played.live, "conditions": conditions})
        measured = tune(gate, played.traces, played.dataset, terms)
    else:
        measured = try_guard(gate, played.traces, played.dataset)
    gate, savings = measured.gate, measured.stopping.at(measured.gate.policy.skip_below)
    notes = [*doubts(gate), *measured.notes, *unlike_tuning(gate, conditions)]
    if absent := len(run.manifest.plan) - len(played.traces):
        notes.append(f"{absent} traces are left out: they are unfinished, or have no {gate.deciding.card.label}")
    if not any(trace.tokens for trace in played.traces):
        notes.append("the run holds no replies, so it cannot show tokens saved")
    elif savings.tokens_saved_interval[0] <= savings.successes_lost:
        notes.append("it is not shown to save more than stopping traces blindly would, for the successes that it loses")
    return gate, Tuning(
        policy=gate.policy,
        promise=gate.promise and gate.promise.terms,
        tuned=terms is not None,
        run=str(run.path),
        traces=len(measured.stopping.success),
        cross_fitted=measured.cross_fitted,
        savings=savings,
        curve=measured.stopping.curve(),
        notes=tuple(notes),
    )
