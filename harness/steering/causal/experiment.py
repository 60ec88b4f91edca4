"""`rollprobe causal`: the random-K baseline, control-token normalisation and the alpha sweep, then one verdict."""

from pathlib import Path

from agents.errors import InfrastructureError, UserError
from harness.common.arguments import Progress, silent
from harness.common.records import write_json
from harness.runs.labels import label_at
from harness.runs.manifest import recorded
from harness.runs.resuming import resumed
from harness.runs.settings import RunSettings
from harness.runs.store import Run
from harness.steering.causal.result import RESULT_FILE, CausalResult, PositiveControl
from harness.steering.causal.settings import CausalSettings
from harness.steering.measures import FLIPPED, OUTCOME, THINKING_LABELS
from harness.steering.replay import Replay
from harness.steering.summary import summarize_replay
from probing.outputs import Destination, json_with
from probing.steering.levers import DIVERGED, Judgement, judge
from tasks.base import Task

SWEEP_FOLDER = "replay"


def run_causal(
    path: str | Path, out: str | Path, settings: CausalSettings, task: Task | None = None, progress: Progress = silent
) -> CausalResult:
    """Test a direction on the run `path`. The folder `out` gets causal.json, and the sweep as the run `replay`.

    The same call resumes. `task` is needed only at depth `episode`, where the run's task cannot be imported by name.
    """
    out = Path(out)
    if out.is_file() or {file.name for file in out.glob("[!.]*")} - {RESULT_FILE, SWEEP_FOLDER}:
        raise UserError(f"{out} holds something other than a causal result; choose a new or empty folder")
    destination = Destination(out, "a causal result", {RESULT_FILE: json_with("kind", "verdict", "sweep")}, UserError)
    destination.earlier()
    settings = resumed(settings, out / SWEEP_FOLDER)
    replay = Replay(path, settings.replay, task)
    probe = replay.steering.probe
    probe_label = probe.card.label if probe else None
    label = settings.label or probe_label
    labels = _parent_labels(replay, label, probe.card.settings.threshold if probe and label == probe_label else None)
    if settings.label and not labels and settings.label not in THINKING_LABELS:
        raise UserError(f"no replayed trace of {path} has a true or false label {settings.label!r}")

    replay.write(out / SWEEP_FOLDER, progress)
    sweep = summarize_replay(out / SWEEP_FOLDER, labels)
    # An earlier result would no longer describe the sweep beside it.
    (out / RESULT_FILE).unlink(missing_ok=True)
    if sweep.errors:
        first = next(iter(sweep.errors.values()))
        raise InfrastructureError(f"{len(sweep.errors)} arms failed, which the same command retries: {first}")

    name = f"{OUTCOME}{label}"
    outcome = name if any(name in dose.measures for dose in sweep.doses) else None
    thinking = label if all(FLIPPED + name in dose.measures for dose in sweep.doses) else None
    judgement, control = judge(sweep.doses, outcome, FLIPPED + name if thinking else DIVERGED), None
    if judgement.verdict == "template_locked":
        judgement, control = _checked_lock(replay, judgement, thinking)
    manifest = Run(out / SWEEP_FOLDER).manifest
    result = CausalResult(
        **dict(judgement),
        run=str(path),
        model=manifest.settings.model,
        environment=manifest.environment,
        settings=recorded(settings),
        label=label,
        outcome_measured=outcome is not None,
        probe_label=probe_label,
        probe=probe.card.metrics if probe and not str(settings.kind).startswith("random") else None,
        sweep=sweep,
        positive_control=control,
    )
    with destination.replacing() as stage:
        write_json(stage / RESULT_FILE, result.model_dump(mode="json"), indent=2)
    return result


def _parent_labels(replay: Replay, label: str | None, threshold: float | None) -> dict[str, bool]:
    labels = {}
    for id, fork in {planned.parent_id: planned.fork for planned in replay.arms.values()}.items():
        value = replay.source.labels(id).merged.get(label or "")
        if isinstance(value, tuple):
            value = label_at(value, replay.source.trace(id).trace, fork)
        if isinstance(value, bool):
            labels[id] = value
        elif value is not None and threshold is not None:
            labels[id] = value >= threshold
    return labels


def _checked_lock(replay: Replay, locked: Judgement, thinking: str | None) -> tuple[Judgement, PositiveControl | None]:
    """Rigid output shows a lock only if the steering could reach the decision, and tokens can change it."""
    from harness.steering.causal.control import toggle_thinking

    def doubted(doubt: str) -> Judgement:
        return Judgement(verdict="inconclusive", reason=f"{locked.reason} But {doubt}")

    if isinstance(made_with := replay.source.manifest.settings, RunSettings) and made_with.constrain:
        return doubted("the run used --constrain, so the grammar may be what holds them."), None
    if replay.settings.steer != "continuous" and min(replay.steering.layers) == replay.model.engine.block_count - 1:
        return doubted(
            "the last block's output reaches one token only. Use --steer continuous, or an earlier layer."
        ), None
    control = toggle_thinking(replay, thinking)
    if control is None:
        note = "The template has no enable_thinking to toggle as a positive control."
        return locked.model_copy(update={"reason": f"{locked.reason} {note}"}), None
    if control.changed.mean < 0.5:
        return doubted("changing the template does not move them either, so nothing shows that it holds them."), control
    return locked, control
