"""`rollprobe guard`: joining probes, the held-out curve of a stored run, and thresholds from it. No model loads."""

from pathlib import Path

from agents.errors import UserError
from agents.trace import Position, Record, StopReason
from harness.common.arguments import OneOrMorePaths
from harness.common.records import write_json
from harness.runs.datasets import run_dataset
from harness.runs.store import Run
from harness.runs.stored import StoredTrace
from harness.studies.guard.environment import doubts
from harness.studies.guard.sources import open_gate
from harness.studies.settings import GuardSettings
from probing.analysis.crossfit import held_out_probes
from probing.changes import environment_changes
from probing.guard.gate import Gate, Policy, score_so_far
from probing.guard.savings import Point, ScoredTrace, savings_curve, shortfalls, thresholds_for
from probing.outputs import json_with
from probing.probe import Probe

SAVINGS_FILE = "savings.json"


class Tuning(Record):
    format_version: int = 1
    policy: Policy
    run: str | None
    traces: int
    cross_fitted: int
    """Traces of instances that the probe was trained on. Probes fitted on the run's other folds scored them."""
    curve: tuple[Point, ...]
    notes: tuple[str, ...]

    def __str__(self) -> str:
        policy, lines = self.policy, []
        if self.curve:
            lines += [
                f"Stopping {self.traces} traces of {self.run} at their first held-out score below a threshold",
                "threshold  tokens saved  successes lost      stopped that fail      kept that succeed",
            ]
        for number, p in enumerate(self.curve):
            if number % 10 == 0 or p.threshold in (policy.skip_below, policy.escalate_below):
                shares = f"{p.tokens_saved:13.1%} {p.successes_lost:15.1%}"
                lines.append(f"{p.threshold:9.2f} {shares} {p.stopped_failures!s:>22} {p.kept_successes!s:>22}")
        thresholds = f"skip below {policy.skip_below:.2f}, escalate below {policy.escalate_below:.2f}"
        return "\n".join([*lines, f"{policy.probes[0]} decides: {thresholds}.", *(f"Note: {n}." for n in self.notes)])


def tune_guard(
    sources: OneOrMorePaths,
    run: str | Path | None = None,
    out: str | Path | None = None,
    settings: GuardSettings | None = None,
) -> Tuning:
    """Join probes into a guard, measure it on `run`, and save it, with the curve, in `out`."""
    settings = settings or GuardSettings()
    if settings.precision and (run is None or (settings.skip_below, settings.escalate_below) != (None, None)):
        raise UserError("--precision chooses both thresholds from --run: give a run, and no threshold")
    gate = open_gate(sources).with_policy(**settings.model_dump(exclude={"precision"}))
    traces, cross_fitted = _scored_traces(gate, Run(run)) if run else ([], 0)
    curve, notes = savings_curve(traces) if run else (), doubts(gate)
    if cross_fitted:
        notes.append(
            f"{cross_fitted} traces helped to choose the probe's site and K; a run of new instances is a fairer test"
        )
    if run and any(stored.attempt for stored in Run(run).traces()):
        notes.append("the intervals take an instance's attempts as independent, so they are too narrow")
    if run and not any(trace.tokens for trace in traces):
        notes.append("the run holds no replies, so it cannot show tokens saved")
    if settings.precision:
        skip, escalate = thresholds_for(curve, settings.precision)
        gate = gate.with_policy(skip_below=skip, escalate_below=escalate)
        notes.append("the thresholds were chosen on this curve, so expect less than their precision here")
        notes += shortfalls(curve, settings.precision)
    tuning = Tuning(
        policy=gate.policy,
        run=str(run) if run else None,
        traces=len(traces),
        cross_fitted=cross_fitted,
        curve=curve,
        notes=tuple(notes),
    )
    if out:
        with gate.destination(out).plus({SAVINGS_FILE: json_with("policy", "curve")}).replacing() as stage:
            gate.save(stage)
            write_json(stage / SAVINGS_FILE, tuning.model_dump(), indent=2)
    return tuning


def _scored_traces(gate: Gate, run: Run) -> tuple[list[ScoredTrace], int]:
    run.refuse_replay("whose arms are steered and start midway; use the run that it replays")
    probe, dataset = gate.deciding, run_dataset(run)
    card = probe.card
    # Without the model no canary can be run, so only the same environment will do.
    if (changes := environment_changes(card.environment, dataset.environment)) or card.width != dataset.width:
        raise UserError(f"the probe and {run.path} come from different environments: {'; '.join(changes)}")
    if probe.site not in dataset.sites:
        raise UserError(f"the probe reads {probe.site}, which {run.path} did not capture")
    if any(stored.trace.stop_reason is StopReason.GUARD for stored in run.traces()):
        raise UserError(
            f"a guard stopped traces of {run.path}, so what they would have done is unknown; use another run"
        )
    if card.label not in dataset.labels:
        raise UserError(f"{run.path} has no label {card.label}")
    stand_ins = held_out_probes(probe, dataset)
    one_turn = all(len(stored.trace.turns) <= 1 for stored in run.traces())
    traces, cross_fitted, threshold = [], 0, 1 if card.settings.threshold is None else card.settings.threshold
    for stored in run.traces():
        value = run.labels(stored.id).merged.get(card.label)
        if isinstance(value, tuple):
            raise UserError(f"{card.label} is a label of calls, and the curve needs the outcome of a whole trace")
        if value is None:
            continue
        success = (value >= threshold) != gate.policy.predicts_failure
        cross_fitted += stored.instance_id in stand_ins
        traces.append(_scored(gate, stand_ins.get(stored.instance_id, probe), run, stored, success, one_turn))
    return traces, cross_fitted


def _scored(gate: Gate, probe: Probe, run: Run, stored: StoredTrace, success: bool, one_turn: bool) -> ScoredTrace:
    trace, site = stored.trace, probe.site
    vectors, turns = run.activations(stored.id, (site.layer,)).history(trace.marks, site)
    lengths = [turn.end - turn.start for turn in trace.turns]
    if one_turn:
        # No live guard gets a say here. `assess` does, and before the reply if the probe reads the prompt.
        moments = {0: sum(lengths) * (site.position == Position.LAST_PROMPT)}
    else:
        moments = {turn: sum(lengths[turn + 1 :]) for turn in range(len(lengths) - 1)}
    scores = [gate.success(score_so_far(probe, vectors[turns <= turn], turns[turns <= turn])) for turn in moments]
    return ScoredTrace(scores, list(moments.values()), sum(lengths), success)
