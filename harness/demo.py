"""`rollprobe demo`: the main job in small, on synthetic questions."""

from pathlib import Path

from agents.trace import Record
from harness.audit import Audit, audit_run
from harness.concurrency import Progress, silent
from harness.datasets import load_dataset
from harness.runner import run_task
from harness.settings import AuditSettings, RunSettings
from harness.summary import Summary
from probing import ProbeSettings, Refusal, Report, analyse

LABEL = "answer_correct"
SETTINGS = RunSettings(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    data="synthetic",
    limit=64,
    constrain=True,
    max_turns=4,
    max_new_tokens=64,
)


class Demo(Record):
    run: Summary
    audit: Audit
    probe: Report | None
    no_probe_because: str | None

    def __str__(self) -> str:
        probe = self.probe or f"No probe of {LABEL} was trained. {self.no_probe_because}"
        return (
            f"Real rollouts on synthetic two-hop questions. These are not HotpotQA results.\n\n{self.run}\n\n"
            f"{self.audit}\n\nProbe, on the synthetic questions:\n{probe}\n\n"
            f"For real questions: rollprobe run hotpotqa --model {self.run.model} --constrain --limit 100 --out RUN"
        )


def run_demo(out: str | Path, settings: RunSettings = SETTINGS, progress: Progress = silent) -> Demo:
    """Roll out a small model on synthetic questions, audit the run, and probe it for `answer_correct`."""
    summary = run_task("hotpotqa", out, settings, progress)
    audit = audit_run(out, AuditSettings(sample=2))
    report, reason = None, None if audit.sound else "The audit failed."
    if audit.sound:
        try:
            report = analyse(load_dataset(out), ProbeSettings(label=LABEL))
        except Refusal as refusal:
            reason = str(refusal)
    return Demo(run=summary, audit=audit, probe=report, no_probe_because=reason)
