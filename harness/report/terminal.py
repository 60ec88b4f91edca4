"""`rollprobe show`: one trace as text."""

import json

from agents.trace import Record
from harness.runs.store import Run
from harness.runs.stored import Judgement, LabelSet, StoredTrace
from harness.runs.transcript import titled, transcript
from tasks.base import Explanation


class ShownTrace(Record):
    stored: StoredTrace
    labels: LabelSet
    grading: Explanation | None
    judgements: dict[str, Judgement]

    def __str__(self) -> str:
        known: LabelSet = {name: value for name, value in self.labels.items() if value is not None}
        return self._text(_without_examples(self.stored), known)

    @property
    def verbose(self) -> str:
        """With the prompt's worked examples, and the labels that are missing."""
        return self._text(self.stored, self.labels)

    def _text(self, stored: StoredTrace, labels: LabelSet) -> str:
        trace = stored.trace
        lines = [f"{stored.id}: {len(trace.turns)} turns, {len(trace.token_ids)} tokens, {trace.stop_reason.value}"]
        if imported := stored.imported:
            lines.append(
                f"Imported from {imported.source} ({imported.format})" + f" as {imported.id}" * bool(imported.id)
            )
        if arm := stored.replay:
            lines.append(f"Arm {arm.arm} at alpha {arm.alpha:+g} of {arm.parent_id}, from token {arm.fork.token_index}")
        if edits := stored.edits:
            lines.append(f"Steered at layer {', '.join(str(edit.layer) for edit in edits)} from token {edits[0].start}")

        def captured(turn: int) -> str:
            marks = ", ".join(f"{m.position.value} at {m.token_index}" for m in trace.marks if m.turn == turn)
            return f". Captured: {marks or 'nothing'}"

        lines += transcript(stored, captured)
        if self.grading:
            lines += [*titled("grader's log", self.grading.log), f"grading: {self.grading.reason}"]
            lines += titled("failing tests", "\n".join(self.grading.failing_tests))
        for name, own in self.judgements.items():
            lines += titled(f"{name}: {own.judge}, asked {own.question!r}", own.rationale)
        return "\n".join([*lines, *(f"{name} = {json.dumps(value)}" for name, value in labels.items())])


def _without_examples(stored: StoredTrace) -> StoredTrace:
    """Replies before the first turn are worked examples, except in a plain prompt or a served conversation."""
    messages = stored.trace.messages
    answered = [place for place, message in enumerate(messages) if message["role"] in ("assistant", "tool")]
    if not (answered and stored.trace.turns) or stored.served:
        return stored
    start, stop = int(messages[0]["role"] == "system"), answered[-1] + 1
    folded = {"role": "worked examples", "content": f"{stop - start} messages, which --verbose shows"}
    trace = stored.trace.model_copy(update={"messages": (*messages[:start], folded, *messages[stop:])})
    return stored.model_copy(update={"trace": trace})


def find_trace(run: Run, wanted: str) -> ShownTrace:
    """By its id, the id that its file gave it, its instance's id, or the start of its id."""
    labels = run.labels(id := run.find(wanted))
    return ShownTrace(stored=run.trace(id), labels=labels.merged, grading=labels.grading, judgements=labels.judgements)
