"""`rollprobe demo`: the main job in small, on an agent's choice between searching and answering."""

from pathlib import Path
from textwrap import indent

import harness
from agents.trace import Position, Record
from harness.collect.audit import Audit
from harness.common.arguments import Progress, silent
from harness.report.writer import WrittenReport
from harness.runs.settings import RunSettings
from harness.runs.stored import StoredTrace
from harness.runs.summary import Summary, error_lines
from harness.steering.causal.result import CausalResult
from harness.steering.causal.settings import CausalSettings
from probing import ProbeSettings, Refusal, Report, analyse
from probing.report import wrapped
from tasks.hotpotqa.notes import WithNotes

# docs/granite-study.md says how these settings were chosen. The layer was chosen on the questions of seed 0.
TASK = WithNotes.Settings(synthetic_seed=1)
SETTINGS = RunSettings(model="ibm-granite/granite-4.0-350m", layers=(18,), limit=64, max_turns=3, max_new_tokens=48)
PROBE = ProbeSettings(label="searched", positions=(Position.LAST_PROMPT,), pooling="first", compare="none")
CAUSAL = CausalSettings(
    kind="mean_difference", alpha=(0.2, 1.5), labeller=f"{__name__}:searched", max_new_tokens=32, limit=12
)


def searched(stored: StoredTrace) -> bool | None:
    """Whether the first reply searches. A broken one chose nothing."""
    first = stored.trace.turns[0]
    if first.actions:
        return first.actions[0].call.name != "finish"
    return None if first.truncated or first.error else False


class Demo(Record):
    run: Summary
    audit: Audit
    probe: Report | None
    no_probe_because: str | None
    causal: CausalResult | None
    report: WrittenReport

    def __str__(self) -> str:
        sections = {
            "1. What did the agent score?": self._scored(),
            "2. Can a probe read its choice before the reply begins?": self._probed(),
            "3. Is the probe's direction a lever?": self._steered(),
        }
        opening = (
            f"{self.run.model} answered {self.run.traces} synthetic questions, which are no benchmark. Each came with "
            "notes that held the answer or were about something else, so the agent had to choose: search, or answer "
            "at once."
        )
        parts = [
            f"{title}\n" + indent("\n".join(wrapped(p, 117) for p in text), "   ") for title, text in sections.items()
        ]
        return "\n\n".join([wrapped(opening), *parts, str(self.report)])

    def _scored(self) -> list[str]:
        correct, choice = (self.run.labels.get(name) for name in ("answer_correct", "searched"))
        lines = [f"{correct.true} of {correct.known} answers are right."] if correct else []
        lines += [f"It searched first for {choice.true} questions, and not for {choice.false}."] if choice else []
        audit = f"The audit of its {self.audit.captures} captured vectors {'passed' if self.audit.sound else 'FAILED'}."
        return [" ".join(lines), f"Replies: {self.run.replies}. {audit}", *error_lines(self.run.errors)]

    def _probed(self) -> list[str]:
        if not (report := self.probe):
            return [f"No probe was trained. {self.no_probe_because}"]
        nested, control = report.best.nested or "unknown", report.best.baselines.strongest[1]
        scores = f"AUROC on held-out questions: {nested}. Of the best control: {control:.2f}."
        return [f"Verdict: {report.verdict}. {scores}", report.reason]

    def _steered(self) -> list[str]:
        if not (found := self.causal):
            return ["There is no direction to test."]
        method = (
            "The direction is the mean state of the traces that searched, less that of the rest. It was subtracted and "
            "added, by alpha times the state's norm, and the agent wrote its first reply again."
        )
        return [f"Verdict: {found.verdict}. {found.reason}", method]


def run_demo(out: str | Path, settings: RunSettings = SETTINGS, progress: Progress = silent) -> Demo:
    """Roll out an agent that chooses whether to search, probe that choice, steer it, and write a report."""
    out = Path(out)
    harness.run_task(WithNotes(TASK), out, settings, progress)
    summary, audit = harness.label_run(out, searched), harness.audit_run(out, harness.AuditSettings(sample=1))
    report, causal, reason = None, None, None if audit.sound else "The audit failed."
    if audit.sound:
        try:
            report = analyse(dataset := harness.load_dataset(out), PROBE)
        except Refusal as refusal:
            reason = str(refusal)
    if report:
        harness.save_probe(dataset, report, [out], out / "probe")
        causal = harness.run_causal(
            out, out / "causal", CAUSAL.model_copy(update={"probe": out / "probe"}), progress=progress
        )
    page = harness.write_report(out, out / "report.html")
    return Demo(run=summary, audit=audit, probe=report, no_probe_because=reason, causal=causal, report=page)
