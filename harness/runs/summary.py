"""What a run holds, in numbers."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Self

from agents.trace import Position, Record, StopReason
from harness.runs.manifest import Kind, Manifest
from harness.runs.settings import RunSettings
from harness.runs.store import Run
from harness.runs.stored import LabelValue, StoredTrace
from harness.runs.timings import Throughput, read_throughput
from harness.runs.unread import Unread
from probing.report import wrapped
from probing.settings import ROUNDING_LOSS


class LabelCounts(Record):
    per_call: bool
    known: int
    missing: int
    mean: float | None
    true: int | None
    """None unless the label is boolean."""
    false: int | None
    varies: bool = True
    """Whether it has two different values."""

    @classmethod
    def of(cls, values: list[LabelValue | tuple[LabelValue, ...]], traces: int) -> Self:
        per_call = any(isinstance(value, tuple) for value in values)
        flat = [item for value in values for item in (value if isinstance(value, tuple) else (value,))]
        known = [value for value in flat if value is not None]
        boolean = all(isinstance(value, bool) for value in known)
        return cls(
            per_call=per_call,
            known=len(known),
            missing=(len(flat) if per_call else traces) - len(known),
            mean=fmean(known) if known else None,
            true=known.count(True) if boolean else None,
            false=known.count(False) if boolean else None,
            varies=len(set(known)) > 1,
        )

    @property
    def only_value(self) -> str:
        return f"{self.mean:g}" if self.true is None else str(bool(self.true)).lower()

    def __str__(self) -> str:
        mean = "-" if self.mean is None else f"{self.mean:.3f}"
        counts = f"{self.known} values" if self.true is None else f"{self.true} true, {self.false} false"
        missing = f", {self.missing} missing" if self.missing else ""
        return f"{mean:>6}  {counts}{missing}{' (calls)' if self.per_call else ''}"


class ReplyCounts(Record):
    total: int = 0
    cut: int = 0
    """By a limit on tokens or time."""
    invalid: int = 0
    """Whole, but with a broken call, or with no call where one was needed."""
    hurried: int = 0
    """Closed early by `--constrain`."""

    @classmethod
    def of(cls, stored: StoredTrace, manifest: Manifest) -> Self:
        counts: Counter[str] = Counter()
        needs_call = bool(stored.tools) and manifest.origin is Kind.ROLLOUTS
        for turn in stored.trace.turns:
            invalid = not turn.truncated and (bool(turn.error) or (needs_call and not turn.is_sound))
            counts.update(total=1, cut=int(turn.truncated), invalid=int(invalid), hurried=int(turn.hurried))
        return cls(**counts)

    def __str__(self) -> str:
        hurried = f", {self.hurried} with text cut short by --constrain (raise --max-new-tokens)" * bool(self.hurried)
        return f"{self.total}, of which {self.cut} cut at a limit and {self.invalid} invalid{hurried}"


class TurnLimit(Record):
    """What the turn limit does to `resolved`, where it ends most traces."""

    turns: int
    cut: LabelCounts
    others: LabelCounts

    def __str__(self) -> str:
        cut, others = self.cut, self.others
        against = f", against {others.true} of the other {others.known}" * bool(others.known)
        return (
            f"The limit of {self.turns} turns ended most traces, and their work was graded as it stood: "
            f"{cut.true} of {cut.known} are resolved{against}. So `resolved` partly means done in time, and "
            "may understate the model. Raise --max-turns, or probe with --control hit_turn_limit."
        )


class ServedCounts(Record):
    forks: int = 0
    """Traces that a retry or a branch began."""
    retokenised: int = 0
    steered: int = 0
    open_note: str | None = None

    @property
    def notes(self) -> list[str]:
        counts = {
            "are retries or branches, and repeat their parent's first turns": self.forks,
            "began with replies that are not as this server wrote them, and were tokenised again": self.retokenised,
            "were steered": self.steered,
        }
        notes = [f"{count} traces {text}." for text, count in counts.items() if count]
        return notes + [f"{self.open_note}."] * bool(self.open_note)


class Summary(Record):
    run: str
    task: str | None
    data: str | None
    model: str
    adapter: str | None
    steering: str | None
    retokenised: bool
    """The traces were imported as text and tokenised again."""
    left_out: tuple[str, ...]
    """Why each trace that could not be imported was left out."""
    unread: Unread
    columns: tuple[str, ...]
    """Of a capture's files: those that were kept for use as controls."""
    invalid_replies: dict[str, tuple[str, ...]]
    """Of an import, by the kind of mistake: each such reply, as its trace and its turn."""
    positions_not_found: tuple[Position, ...]
    """Those that an import or a capture was asked for, and that no trace has."""
    served: ServedCounts | None
    layers: tuple[int, ...]
    planned: int
    traces: int
    ungraded: int
    stop_reasons: dict[str, int]
    replies: ReplyCounts
    reply_tokens: int = 0
    labels: dict[str, LabelCounts]
    gradings: dict[str, int]
    """How often the grader gave each reason."""
    turn_limit: TurnLimit | None
    errors: dict[str, str]
    """Infrastructure errors, by trace. They are in no label's counts."""
    throughput: Throughput | None
    """Only `rollprobe run` records it."""
    unread_columns: tuple[str, ...] = ()
    """Those of the file of labels just read that are no labels."""

    def __str__(self) -> str:
        varying = {name: counts for name, counts in self.labels.items() if counts.varies}
        same = [
            f"{name} = {counts.only_value}"
            for name, counts in self.labels.items()
            if counts.known and not counts.varies
        ]
        missing = [name for name, counts in self.labels.items() if not counts.known]
        named = {"The same wherever known": same, "Missing throughout": missing}
        return self._text(varying, [wrapped(f"{why}: {', '.join(names)}") for why, names in named.items() if names])

    @property
    def verbose(self) -> str:
        """With a row for every label."""
        return self._text(self.labels, [])

    def _text(self, labels: dict[str, LabelCounts], other_labels: list[str]) -> str:
        kind = self.task or ("imported text" if self.retokenised else str(Kind.SERVED) if self.served else "prompts")
        source = f"{kind}{f' ({self.data})' if self.data else ''}"
        adapter = f" with {self.adapter}" if self.adapter else ""
        lines = [
            f"{self.run}: {self.traces} of {self.planned} traces of {source} by {self.model}{adapter}",
            "Stop reasons: " + ", ".join(f"{reason} {count}" for reason, count in self.stop_reasons.items()),
        ]
        if self.steering:
            lines.append(self.steering)
        if self.replies.total:
            lines.append(f"Replies: {self.replies}")
        width = max(map(len, labels), default=0)
        lines += [f"  {name:<{width}}  {counts}" for name, counts in labels.items()] + other_labels
        if self.unread_columns:
            lines.append(f"Columns that are no labels, and were left out: {', '.join(self.unread_columns)}")
        if self.gradings:
            lines.append("Grading: " + ", ".join(f"{reason} {count}" for reason, count in self.gradings.items()))
        if self.turn_limit:
            lines.append(str(self.turn_limit))
        if self.throughput:
            lines.append(f"Throughput: {self.throughput}")
        if self.retokenised:
            lines.append("Tokenised again: these tokens need not be those that were sampled.")
        if self.served:
            lines += self.served.notes
        for kind, replies in self.invalid_replies.items():
            lines.append(f"{len(replies)} replies lack a pre_tool ({kind}), such as {replies[0]}.")
        if self.positions_not_found:
            lines.append(f"Asked for and never found: {', '.join(self.positions_not_found)}")
        if self.columns:
            lines.append(f"Columns that are no part of the prompt, kept for --control: {', '.join(self.columns):.500}")
        if self.traces and not self.labels:
            lines.append(
                "No labels. Give them with --column label=NAME or --label NAME=VALUE, or by `rollprobe label`."
            )
        lines += self.unread.lines
        if self.left_out:
            lines.append(f"{len(self.left_out)} traces were left out, which may bias the rest (--json lists all):")
            lines += [f"  {reason:.500}" for reason in self.left_out[:3]]
        if self.ungraded:
            lines.append(f"{self.ungraded} traces are not graded yet: see `rollprobe grade`.")
        return "\n".join(lines + error_lines(self.errors))


def errors_of(run: Run) -> dict[str, str]:
    return {id: f"{failure.stage}: {failure.message}" for id, failure in run.failures().items()}


def error_lines(errors: dict[str, str]) -> list[str]:
    lines = [f"  {count} x {text:.500}" for text, count in Counter(errors.values()).most_common(3)]
    return lines and [f"{len(errors)} infrastructure errors, which the same command retries:", *lines]


def summarize(path: str | Path) -> Summary:
    """Count a run's traces, stop reasons, labels and errors."""
    run = Run(path)
    stops: Counter[str] = Counter()
    replies: Counter[str] = Counter()
    gradings: Counter[str] = Counter()
    served: Counter[str] = Counter()
    resolved: dict[bool, list] = {True: [], False: []}
    values, ungraded, columns = defaultdict(list), 0, dict[str, str]()
    invalid, found = defaultdict[str, list[str]](list), set[Position]()
    reply_tokens = 0
    for stored in run.traces():
        reply_tokens += sum(turn.end - turn.start for turn in stored.trace.turns)
        found.update(mark.position for mark in stored.trace.marks)
        for turn, kind in _invalid_replies(stored, run.manifest):
            invalid[kind].append(f"{stored.id}, turn {turn}")
        stops[stored.trace.stop_reason.value] += 1
        replies.update(dict(ReplyCounts.of(stored, run.manifest)))
        if own := stored.served:
            served.update(
                forks=int(bool(own.parent_id)), retokenised=int(own.retokenised), steered=int(bool(stored.edits))
            )
        labels = run.labels(stored.id)
        columns |= labels.columns
        ungraded += run.manifest.origin is Kind.ROLLOUTS and labels.ended and not labels.task
        for name, value in labels.merged.items():
            values[name].append(value)
        gradings.update([labels.grading.reason] if labels.grading else [])
        if isinstance(outcome := labels.task.get("resolved"), bool):
            resolved[stored.trace.stop_reason is StopReason.TURN_LIMIT].append(outcome)
    data = run.manifest.task_settings.get("data")
    asked = run.manifest.positions if stops and run.manifest.kind in (Kind.IMPORTED, Kind.PROMPTS) else ()
    return Summary(
        run=str(path),
        task=run.manifest.task,
        data=None if data is None else str(data),
        model=run.manifest.settings.model,
        adapter=run.manifest.adapter,
        steering=steering_note(run),
        retokenised=run.manifest.retokenised,
        left_out=tuple(left.reason for left in run.manifest.left_out.values()),
        unread=run.manifest.unread,
        columns=tuple(columns),
        invalid_replies={kind: tuple(places) for kind, places in invalid.items()},
        positions_not_found=tuple(position for position in asked if position not in found),
        served=ServedCounts(**served, open_note=run.open_note) if run.manifest.kind is Kind.SERVED else None,
        layers=run.manifest.layers,
        planned=len(run.manifest.plan),
        traces=stops.total(),
        ungraded=ungraded,
        stop_reasons=dict(stops.most_common()),
        replies=ReplyCounts(**replies),
        reply_tokens=reply_tokens,
        labels={name: LabelCounts.of(own, stops.total()) for name, own in values.items()},
        gradings=dict(gradings.most_common()),
        turn_limit=_turn_limit(run, resolved[True], resolved[False]),
        errors=errors_of(run),
        throughput=read_throughput(run),
    )


def _invalid_replies(stored: StoredTrace, manifest: Manifest) -> Iterator[tuple[int, str]]:
    """The turn and the mistake of each. Where commands are text, only the lack of a mark shows one."""
    if manifest.kind is not Kind.IMPORTED:
        return
    needs_mark = stored.imported and stored.imported.fence and Position.PRE_TOOL in manifest.positions
    marked = {mark.turn for mark in stored.trace.marks if mark.position is Position.PRE_TOOL}
    for number, turn in enumerate(stored.trace.turns):
        if turn.error or (needs_mark and number not in marked):
            yield number, turn.error or "no_command"


def _turn_limit(run: Run, cut: list, others: list) -> TurnLimit | None:
    if len(cut) <= len(others) or not isinstance(settings := run.manifest.settings, RunSettings):
        return None
    return TurnLimit(
        turns=settings.max_turns, cut=LabelCounts.of(cut, len(cut)), others=LabelCounts.of(others, len(others))
    )


def steering_note(run: Run) -> str | None:
    """How a steered run was steered, and what that did to its first trace's residuals."""
    settings = run.manifest.settings
    if not (run.manifest.is_steered and isinstance(settings, RunSettings)):
        return None
    what = f"random direction {settings.random_direction}" if settings.random_direction else None
    what = what or str(settings.probe or settings.direction)
    edits = next((stored.edits for stored in run.traces()), ())
    how = "by erasing" if settings.erase else f"at alpha {settings.alpha:+g} ({settings.unit}) along"
    note = f"Steered {how} {what}" + f", at layer {', '.join(str(edit.layer) for edit in edits)}" * bool(edits) + "."
    if edits and (effect := edits[0].effect):
        note += f" That moves a residual of norm {effect.before:.3g} by {effect.change:.3g}."
        if abs(effect.change - effect.intended) > ROUNDING_LOSS * effect.intended:
            note += f" Rounding spoils the {effect.intended:.3g} that was asked for: use --dtype float32."
    return note
