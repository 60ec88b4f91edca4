"""The record of a memory study, as study.json holds it."""

from collections.abc import Mapping
from typing import Self

import numpy as np
from scipy.stats import binomtest

from agents.trace import Record
from harness.runs.store import Run
from harness.runs.summary import LabelCounts, summarize
from harness.studies.memory.pool import CORRECT, Risks
from probing.report import Report
from tasks.hotpotqa.questions import HUB_DATASET


class ConditionResult(Record):
    admitted: int
    admitted_correct: int
    prompt_tokens: float
    labels: dict[str, LabelCounts]
    gained: int
    """Questions that are right here and wrong without memories."""
    lost: int
    p_value: float
    """Exact two-sided sign test of `gained` against `lost`."""

    @classmethod
    def of(cls, run: Run, without: Run, pool_is_right: list[bool]) -> Self:
        ours, theirs = correctness(run), correctness(without)
        gained, lost = (sum(a[id] and not b[id] for id in ours) for a, b in ((ours, theirs), (theirs, ours)))
        return cls(
            admitted=len(pool_is_right),
            admitted_correct=sum(pool_is_right),
            prompt_tokens=float(np.mean([s.trace.turns[0].start for s in run.traces() if s.trace.turns] or [0])),
            labels=summarize(run.path).labels,
            gained=gained,
            lost=lost,
            p_value=binomtest(gained, gained + lost).pvalue if gained + lost else 1.0,
        )


def correctness(run: Run) -> dict[str, bool]:
    return {stored.instance_id: bool(run.labels(stored.id).merged[CORRECT]) for stored in run.traces()}


class Probed(Record):
    """Each is a report, or why there could be none."""

    across: Report | str
    within: dict[str, Report | str]

    def __str__(self) -> str:
        lines = [str(self.across), "", "Within one condition (p is not corrected for there being four)"]
        for name, report in self.within.items():
            if isinstance(report, Report):
                best = report.best
                floor = best.baselines.strongest[1]
                nested = best.nested or "unknown"
                found = f"nested AUROC {nested}, gap {best.gap:+.2f}, baseline {floor:.2f}, p {best.p_value:.3f}"
                lines.append(f"  {name:<15} {report.verdict}: {found}")
            else:
                lines.append(f"  {name:<15} {report}")
        return "\n".join(lines)


class MemoryStudy(Record):
    format_version: int = 1
    model: str
    data: str | None
    pool_questions: int
    memories: int
    """Pool questions that the model gave an answer to."""
    test_questions: int
    risks: Risks
    conditions: dict[str, ConditionResult]
    label: str
    """The study's own: `has_think_v1`, or `answer_correct` for a model that was not free to think."""
    probes: dict[str, Probed]
    verdict: str
    """Of `label` across conditions; `too_few` if a class was too small to probe."""

    def __str__(self) -> str:
        lines = [
            f"Verdict of the study, on {self.label}: {self.verdict}",
            "",
            f"{self.model} on {self.data or HUB_DATASET}: {self.memories} memories from a pool of "
            f"{self.pool_questions}, {self.test_questions} x {len(self.conditions)} prompts",
            "",
            "condition       memories (right)  tokens  answered  correct     F1  thinks  against none",
        ]
        for name, found in self.conditions.items():
            widths = {"finished": 9, CORRECT: 8, "f1": 6, "has_think_v1": 7}
            means = " ".join(_mean(found.labels, label).rjust(width) for label, width in widths.items())
            pool = f"{found.admitted} ({found.admitted_correct})"
            paired = f"+{found.gained} -{found.lost}, p {found.p_value:.2f}"
            lines.append(f"{name:<15} {pool:>16} {found.prompt_tokens:7.0f} {means}  {paired}")
        if any(found.labels["finished"].false for found in self.conditions.values()):
            lines.append("A reply without an answer, such as one cut off at --max-new-tokens, counts as wrong.")
        if why := self.risks.untrained_because:
            lines.append(f"ensemble-gated had no probes, and took the memories' error rate as every risk. {why}")
        for report in self.risks.probes:
            lines.append(f"Gate probe: {report.verdict}. {report.reason}")
        return "\n".join(lines + self._probed(self.label))

    @property
    def verbose(self) -> str:
        """With the probes of the other labels."""
        others = (line for label in self.probes if label != self.label for line in self._probed(label))
        return "\n".join([str(self), *others])

    def _probed(self, label: str) -> list[str]:
        return ["", f"Probes of {label} across conditions", str(self.probes[label])] if label in self.probes else []


def _mean(labels: Mapping[str, LabelCounts], name: str) -> str:
    mean = labels[name].mean
    return "-" if mean is None else f"{mean:.3f}"
