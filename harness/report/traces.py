"""The data of the trace browser: a short row for each trace, and its detail, which is parsed when it is opened."""

from collections.abc import Iterator
from typing import Any

from harness.report.caveats import probe_warnings, run_warnings
from harness.report.clipping import clipped
from harness.report.contents import Contents
from harness.report.scores import Scorer, Stored
from harness.report.tokens import TokenDecoder, question
from harness.report.turns import as_text, departure, opening, turns, uncoloured
from harness.runs.chances import success_label
from harness.runs.store import Run
from harness.runs.stored import Replayed, StoredLabels, StoredTrace

CHARACTERS_PER_TURN = 1000
"""The least that is worth showing. A trace with more turns than its budget has room for loses the middle ones."""
QUESTION_CHARS = 200
PARENT, UNSTEERED = "parent", "unsteered arm"

Json = dict[str, Any]


class Browser:
    """The traces that a report shows of the run `name`."""

    def __init__(self, name: str, contents: Contents) -> None:
        self.name, self.contents, self.ids = name, contents, contents.shown[name]
        self.run = run = contents.runs[name]
        self.decoder = TokenDecoder.of(run.manifest, run.trace(self.ids[0]).trace)
        self.unfit = {name: why for name, scorer in contents.scorers.items() if (why := scorer.mismatch(run))}
        self.scorers = {name: scorer for name, scorer in contents.scorers.items() if name not in self.unfit}
        self.main_label, self._failed = success_label(run), set(run.ids("errors"))
        self._unsteered: StoredTrace | None = None

    @property
    def description(self) -> Json:
        notes = run_warnings(self.run)
        probes = [_probe(name, scorer, known=notes) for name, scorer in self.scorers.items()]
        notes += [f"Not scored by {name}: {why}." for name, why in self.unfit.items()]
        if len(self.ids) < (stored := len(self.run.ids())):
            notes.insert(0, f"The first {len(self.ids):,} of {stored:,} traces; see --traces.")
        if probes and (self.run.manifest.replay or self.run.manifest.is_steered):
            notes.append("A steered trace's score includes the push itself, so it is no forecast of the outcome.")
        if not self.decoder:
            notes.append("The run's tokenizer was not at hand, so captured tokens are given by index.")
        return {"name": self.name, "notes": notes, "probes": probes, "main": self.main_label}

    def entries(self, budget: int) -> Iterator[tuple[Json, Json]]:
        """Each trace's row, and its detail in about `budget` characters of text."""
        for stored in map(self.run.trace, self.ids):
            parent, labels = self.contents.parent_of(self.run, stored), self.run.labels(stored.id)
            relatives = self._relatives(stored, parent)
            scores = [scorer.by_turn((self.run, stored), parent) for scorer in self.scorers.values()]
            detail = clipped(self._text(stored, labels, relatives, budget), budget, last="submission")
            row = self._row(stored, labels)
            row["scores"] = [series[-1].probability if series and series[-1] else None for series in scores]
            if stored.replay:
                detail["relatives"] = [self._summary(name, *relative) for name, relative in relatives.items()]
                row |= self._arm(stored.replay, row, detail)
            yield row, detail | {"scores": scores}

    def _row(self, stored: StoredTrace, labels: StoredLabels) -> Json:
        merged, graded = labels.merged, labels.grading and labels.grading.reason
        return {
            "id": stored.id,
            "instance": stored.instance_id[:QUESTION_CHARS],
            "group": stored.group,
            "question": question(stored.trace)[:QUESTION_CHARS],
            "stop": _stop(stored),
            "turns": len(stored.trace.turns),
            "labels": {name: v for name, v in merged.items() if v is not None and not isinstance(v, tuple)},
            "grading": "error" if stored.id in self._failed else graded,
            "trained": [stored.instance_id in scorer.seen for scorer in self.scorers.values()],
            "truths": [scorer.truth(merged) for scorer in self.scorers.values()],
        }

    def _text(self, stored: StoredTrace, labels: StoredLabels, relatives: dict[str, Stored], budget: int) -> Json:
        trace, others = stored.trace, _worth_comparing(relatives)
        most = max(budget // CHARACTERS_PER_TURN // (1 + 2 * len(others)), 2)
        why, failure = labels.grading, self.run.failure(stored.id) if stored.id in self._failed else None
        return {
            "question": question(trace),
            "opening": opening(trace, most),
            "turns": turns(trace, self.decoder, most),
            "submission": [(name, as_text(value)) for name, value in stored.submission.items()],
            "guard": {score.turn: score.action for score in stored.guard},
            "degenerate": stored.replay and stored.replay.degenerate,
            "comparisons": [
                {"name": name} | departure(other.trace, trace, self.decoder, most) for name, other in others.items()
            ],
            "grading": why
            and why.model_dump(include={"reason", "expected"})
            | {"failing": uncoloured("\n".join(why.failing_tests)), "log": uncoloured(why.log)},
            "failure": failure and {"message": uncoloured(failure.message), "traceback": uncoloured(failure.traceback)},
        }

    def _relatives(self, stored: StoredTrace, parent: Stored | None) -> dict[str, Stored]:
        """Of an arm: its parent, and the parent's unsteered arm, as far as they are at hand."""
        found = {PARENT: parent} if parent else {}
        if (replayed := stored.replay) is None:
            return found
        if not replayed.alpha:
            self._unsteered = stored  # The plan has it before the other arms of its parent.
        elif (base := self._unsteered) and base.replay and base.replay.parent_id == replayed.parent_id:
            found[UNSTEERED] = self.run, base
        return found

    def _summary(self, name: str, run: Run, stored: StoredTrace) -> Json:
        return {
            "name": name,
            "id": stored.id,
            "address": self.contents.traces_link(name, run, stored.id).address,
            "outcome": run.labels(stored.id).merged.get(self.main_label or ""),
            "stop": _stop(stored),
            "turns": len(stored.trace.turns),
        }

    def _arm(self, replayed: Replayed, row: Json, detail: Json) -> Json:
        """What an arm adds to its row. It is measured against the unsteered arm, and that against its parent."""
        unsteered = f"from turn {replayed.fork.turn}" if self.run.manifest.resample else "unsteered"
        comparisons, relatives = detail["comparisons"], detail["relatives"]
        before, after = relatives[-1]["outcome"] if relatives else None, row["labels"].get(self.main_label)
        return {
            "arm": f"{replayed.arm} {replayed.alpha:+g}" if replayed.alpha else unsteered,
            "parent": replayed.parent_id,
            "departed": comparisons[0]["at"] is not None if comparisons else replayed.follows_parent is False,
            "flipped": None not in (before, after) and before != after,
        }


def _worth_comparing(relatives: dict[str, Stored]) -> dict[str, StoredTrace]:
    """What an arm is shown beside. Its parent will do, unless it differs from it even without steering."""
    others = {name: relatives[name][1] for name in (UNSTEERED, PARENT) if name in relatives}
    if len(others) == 2 and (base := others[UNSTEERED].replay) and base.follows_parent:
        del others[UNSTEERED]
    return others


def _stop(stored: StoredTrace) -> str:
    return "not followed to its end" if stored.replay and not stored.ended else stored.trace.stop_reason.value


def _probe(name: str, scorer: Scorer, known: list[str]) -> Json:
    """`known` are the warnings that the run gives itself."""
    card = scorer.probe.card
    threshold = card.settings.threshold
    return {
        "name": name,
        "label": card.label if threshold is None else f"{card.label} ≥ {threshold:g}",
        "verdict": card.verdict,
        "notes": [note for note in probe_warnings(scorer.probe) if note not in known],
        **scorer.probe.site._asdict(),
        **card.settings.model_dump(include={"pooling", "up_to_turn"}),
    }
