"""What a replay found: each dose beside its random controls, and how faithful the unsteered arms were."""

from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from statistics import fmean

from pydantic import Field

from agents.errors import UserError
from agents.trace import Record
from harness.runs.chances import success_label
from harness.runs.store import Run
from harness.runs.stored import Mismatch, StoredTrace
from harness.runs.summary import error_lines, errors_of
from harness.steering.effects import damage, headline, largest_changes
from harness.steering.measures import FLIPPED, BinaryLabel, measure
from probing.report import aligned, wrapped
from probing.steering.doses import Comparison, Dose, Interval, base_rates, doses, extreme
from probing.steering.stages import Share

MISMATCHES_SHOWN = 3
WHOLE_EDITS = ("erase", "patch")


class ReplaySummary(Record):
    run: str
    layers: tuple[int, ...]
    position: str
    unit: str
    """What alpha counts; or `erase` or `patch`, which have only alpha 1."""
    steer: str
    depth: str
    scripted: bool
    """Whether the replies were forced, so that steering could not change them."""
    parents: int
    skipped: int
    """Traces that lack the position."""
    planned: int
    traces: int
    departures: tuple[str, ...]
    """Parents whose tokens the unsteered arm did not reproduce."""
    mismatches: dict[str, tuple[Mismatch, ...]]
    """By parent: calls that gave another result when its environment was restored."""
    targets: dict[str, int]
    """The strings scored, each with its number of parents."""
    target_logprob: float | None
    control_logprob: float | None
    """Unsteered means."""
    doses: tuple[Dose, ...]
    errors: dict[str, str]
    base_rates: dict[str, Interval] = Field(default_factory=dict)
    """Of the unsteered arms: each label, and the target's `probability`."""
    shares: tuple[Share, ...] = ()
    """Where the doses have different numbers of traces."""
    unscored: int = 0
    """Traces without a target, since only the template's tokens follow the fork."""
    overlong: int = 0
    """Arms that `max_reply_tokens` stopped."""
    main_label: str | None = None

    @property
    def shown_doses(self) -> list[Dose]:
        """Those that survived rounding, each with the measures that may be shown."""
        return [dose.model_copy(update={"measures": shown_measures(dose)}) for dose in self.doses if dose.applied]

    @property
    def notes(self) -> list[str]:
        """What limits the figures, for the terminal and the page alike."""
        edges = {
            edge: [
                name for name, base in self.base_rates.items() if extreme(base.mean) == edge and name != "probability"
            ]
            for edge in ("floor", "ceiling")
        }
        notes = {
            f"At the floor unsteered, so no fall can show: {', '.join(edges['floor'])}.": edges["floor"],
            f"At the ceiling unsteered, so no rise can show: {', '.join(edges['ceiling'])}.": edges["ceiling"],
            f"{self.unscored} traces have no target, since only the template's own tokens follow the fork. Fork "
            "elsewhere, or name a --target.": self.unscored,
            f"{self.overlong} arms ran past --max-reply-tokens, so are broken and have no outcome.": self.overlong,
        }
        return [text for text, holds in notes.items() if holds]

    def extent(self, alpha: float) -> str:
        """How many traces a dose had, where that differs between doses."""
        shares = (share for share in self.shares if share.alpha == alpha)
        return "".join(f"{share.traces} traces, {share.controlled} with random directions" for share in shares)

    def __str__(self) -> str:
        return self._text(hidden=self._constant())

    @property
    def verbose(self) -> str:
        """With the measures that no arm changed."""
        return self._text(hidden=[])

    def _text(self, hidden: list[str]) -> str:
        unchanged = ["", f"No arm changed: {', '.join(hidden)}."] * bool(hidden)
        changes = largest_changes(self.shown_doses)
        answer = wrapped(" ".join([f"{headline(changes, self.main_label)}.", *damage(changes)]))
        return "\n".join([answer, "", *self.overview, *self.tables(hidden), *unchanged, *error_lines(self.errors)])

    def _constant(self) -> list[str]:
        changed: dict[str, bool] = {}
        for name, found in (item for dose in self.shown_doses for item in dose.measures.items()):
            own = found.direction
            changed[name] = changed.get(name, False) or any([own.mean, own.error, own.discordant, *found.random])
        return [name for name, moved in changed.items() if not moved]

    @property
    def overview(self) -> list[str]:
        """What was steered, and how far the arms can be trusted."""
        edit = f"alpha 1 is --{self.unit}" if self.unit in WHOLE_EDITS else f"alpha: {self.unit}"
        lines = [
            f"{self.run}: {self.traces} of {self.planned} arms of {self.parents} traces, to depth {self.depth}",
            f"Steered ({self.steer}) at layer {', '.join(map(str, self.layers))} {self.position}; {edit}.",
        ]
        if self.scripted and self.depth != "logprobs":
            lines.append("The replies are scripted, so steering cannot change them. --take-over lets the model write.")
        if self.skipped:
            lines.append(f"{self.skipped} traces have no such position, and were left out.")
        if self.departures:
            lines.append(
                f"{len(self.departures)} unsteered arms differ from their stored traces, such as {self.departures[0]}. "
                "Effects are measured against the unsteered arms."
            )
        if self.mismatches:
            lines.append(f"Restoring the environment gave other results in {len(self.mismatches)} traces:")
            for id, (first, *_) in list(self.mismatches.items())[:MISMATCHES_SHOWN]:
                lines.append(f"  {id}, turn {first.turn}: recorded {first.recorded}, found {first.found}")
        if self.targets:
            named = ", ".join(map(repr, list(self.targets)[:5]))
            lines.append(
                f"Target {named}: log-probability {self.target_logprob:.2f}; its controls {self.control_logprob:.2f}."
            )
        return lines

    def tables(self, hidden: Collection[str] = ()) -> list[str]:
        """The unsteered rates, and each dose's effects."""
        rates = [[f"  {name}", base.unsigned] for name, base in self.base_rates.items() if name not in hidden]
        lines = ["", "unsteered", *aligned(rates, left=2)] * bool(rates) + self.notes
        for dose in self.doses:
            lines += ["", *_dose_lines(dose, self.extent(dose.alpha), hidden)]
        return lines


def shown_measures(dose: Dose) -> dict[str, Comparison]:
    """No effect is shown without random directions. A dose that has none shows only whether it broke the output."""
    is_controlled = any(compared.random for compared in dose.measures.values())
    return {
        name: compared
        for name, compared in dose.measures.items()
        if (is_controlled or name == "degenerate") and not name.startswith(FLIPPED)
    }


def _dose_lines(dose: Dose, extent: str, hidden: Collection[str]) -> list[str]:
    norms = dose.norms
    head = f"alpha {dose.alpha:+g}: " + (
        f"norm {norms.before:.4g} to {norms.after:.4g}, changed by {norms.change:.3g} of {norms.intended:.3g} intended"
        if norms
        else "the norm overflowed"
    )
    head += f"; {extent}" if extent else ""
    if not dose.applied:
        return [head, "  Rounding spoilt the change, so this dose shows nothing. Use --dtype float32."]
    shown = {name: compared for name, compared in shown_measures(dose).items() if name not in hidden}
    width = max(map(len, shown), default=0)
    lines = [
        head,
        *(f"  {name:<{width}}  {c.direction!s:<26}random {c.random_range() or 'unknown'}" for name, c in shown.items()),
    ]
    if "relative" not in shown:
        return lines
    if split := [f"{word} {found['relative']}" for word, found in dose.by_label.items() if found]:
        lines.append(f"  relative, by label: {'; '.join(split)}")
    if (fit := dose.temperature) and fit.explained:
        lines.append(f"  logits x {fit.logit_scale:.2f} leaves {fit.unexplained:.3g} of KL {fit.divergence:.3g} nats")
    return lines


def _is_overlong(stored: StoredTrace) -> bool:
    return stored.replay is not None and stored.replay.stopped_by == "max_reply_tokens"


def summarize_replay(
    path: str | Path, parent_labels: Mapping[str, bool] | None = None, tested: BinaryLabel | None = None
) -> ReplaySummary:
    """Compare the arms of a replay with their unsteered arms.

    `parent_labels`, by trace id, split the shifts. The label `tested` is compared as true or false.
    """
    run = Run(path)
    if (settings := run.manifest.replay) is None:
        raise UserError(f"{path} is not a replay")
    arms, unsteered = measure(run, parent_labels, tested)
    readings = [replayed.reading for replayed in unsteered if replayed.reading]
    return ReplaySummary(
        run=str(path),
        layers=settings.layer,
        unit="erase" if settings.erase else "patch" if settings.patch else settings.unit,
        **settings.model_dump(include={"position", "steer", "depth", "skipped"}),
        scripted=run.manifest.forced,
        parents=len(unsteered),
        planned=len(run.manifest.plan),
        traces=len(run.ids()),
        departures=tuple(replayed.parent_id for replayed in unsteered if replayed.follows_parent is False),
        mismatches={replayed.parent_id: replayed.mismatches for replayed in unsteered if replayed.mismatches},
        targets=dict(Counter(reading.target.text for reading in readings).most_common()),
        target_logprob=fmean(reading.target.unsteered for reading in readings) if readings else None,
        control_logprob=fmean(c.unsteered for reading in readings for c in reading.controls) if readings else None,
        doses=doses(arms),
        errors=errors_of(run),
        base_rates=base_rates(arms),
        shares=settings.shares,
        main_label=success_label(run),
        unscored=len(unsteered) - len(readings) if settings.scores else 0,
        overlong=sum(_is_overlong(stored) for stored in run.traces()) if settings.max_reply_tokens else 0,
    )
