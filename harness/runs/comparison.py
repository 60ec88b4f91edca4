"""`rollprobe compare`: two runs, paired by instance."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import numpy as np

from agents.errors import UserError
from agents.trace import Record
from harness.common.arguments import Progress, silent
from harness.runs.activation_shifts import Shift, Shifts, chosen_site
from harness.runs.directions import direction_destination
from harness.runs.manifest import Manifest
from harness.runs.open_traces import followed_ids
from harness.runs.settings import CompareSettings
from harness.runs.store import Run
from harness.runs.summary import ReplyCounts
from probing.changes import environment_changes
from probing.intervals import paired_interval
from probing.report import wrapped

NAMED_THOUGH_FREE = {"probe", "direction", "attempts", "limit"}
INSTANCES_SHOWN = 3

Values = dict[str, dict[str, list[float]]]
"""By name and instance, one for each trace that has it."""


class Difference(Record):
    """Means over the instances that have a value in both runs. Each counts once, however many attempts it has."""

    a: float | None
    b: float | None
    difference: float | None
    """B less A."""
    interval: tuple[float, float] | None
    instances: int

    @classmethod
    def of(cls, first: Mapping[str, list[float]], second: Mapping[str, list[float]], bounded: bool = True) -> Self:
        if not (shared := [id for id in first if id in second]):
            return cls(a=None, b=None, difference=None, interval=None, instances=0)
        a, b = (np.array([fmean(values[id]) for id in shared]) for values in (first, second))
        is_share = bounded and all(0 <= value <= 1 for part in (first, second) for id in shared for value in part[id])
        interval = paired_interval(b - a, is_share)
        return cls(a=a.mean(), b=b.mean(), difference=(b - a).mean(), interval=interval, instances=len(shared))

    @property
    def is_clear(self) -> bool:
        return self.interval is not None and (self.interval[0] > 0 or self.interval[1] < 0)

    def __str__(self) -> str:
        if self.a is None or self.b is None:
            return "no instance has it in both runs"
        digits = 3 if max(abs(self.a), abs(self.b)) < 10 else 1
        low, high = self.interval or (0, 0)
        interval = f"[{low:+.{digits}f}, {high:+.{digits}f}]{' *' * self.is_clear}" if self.interval else ""
        return f"{self.a:8.{digits}f} {self.b:8.{digits}f} {self.difference:+8.{digits}f}  {interval:<22}"


class Comparison(Record):
    a: str
    b: str
    instances: int
    """That both runs have."""
    labels: dict[str, Difference]
    measures: dict[str, Difference]
    settings: dict[str, tuple[Any, Any]]
    """Those that differ, with each run's value."""
    changed_inputs: int
    """Shared instances whose data or prompt differs."""
    only_a: tuple[str, ...]
    only_b: tuple[str, ...]
    absent: tuple[int, int]
    """For each run, the traces that it plans and does not hold."""
    same_tokens: int
    """Pairs of traces with the same tokens."""
    activations: tuple[Shift, ...]
    """Over those pairs."""
    direction: str | None = None
    """The file that was saved."""

    def __str__(self) -> str:
        rows = (self.labels | self.measures).items()
        return self._text([name for name, row in rows if row.a == row.b and row.a in (0, 1)])

    @property
    def verbose(self) -> str:
        """With the rows that are 0 throughout, or 1."""
        return self._text([])

    @property
    def answer(self) -> str:
        clear = {name: row.difference or 0 for name, row in (self.labels | self.measures).items() if row.is_clear}
        ways = {way: [name for name in clear if (clear[name] > 0) == (way == "higher")] for way in ("higher", "lower")}
        found = ", and ".join(f"{way} in {', '.join(names)}" for way, names in ways.items() if names)
        return f"B is {found}." if found else "No label or measure is shown to differ between the runs."

    def _text(self, constant: list[str]) -> str:
        lines = [wrapped(self.answer), "", f"A: {self.a}", f"B: {self.b}", f"Paired on {self.instances} instances."]
        lines += [f"  {name}: {was!r:.80} in A, {now!r:.80} in B" for name, (was, now) in self.settings.items()]
        if self.changed_inputs:
            lines.append(f"  the data or the prompt of {self.changed_inputs} instances differs")
        rows = {
            name: row for name, row in (self.labels | self.measures).items() if row.instances and name not in constant
        }
        width = max(map(len, rows), default=0)
        lines += ["", f"{'':<{width}} {'A':>8} {'B':>8} {'B - A':>8}  95% interval (* leaves out 0)"]
        for name, row in rows.items():
            fewer = f" on {row.instances} instances" * (row.instances < self.instances)
            lines.append(f"{name:<{width}} {row}{fewer}".rstrip())
        if constant:
            lines.append(wrapped(f"Constant in both runs: {', '.join(constant)}."))
        if unpaired := [name for name, row in self.labels.items() if not row.instances]:
            lines.append(f"No instance has these in both runs: {', '.join(unpaired)}.")
        for side, only, absent in zip("AB", (self.only_a, self.only_b), self.absent, strict=True):
            if only:
                lines.append(f"{len(only)} instances are only in {side}, such as {', '.join(only[:INSTANCES_SHOWN])}.")
            if absent:
                lines.append(
                    f"{absent} planned traces of {side} are unfinished or met an error, which may bias the rest."
                )
        if self.activations:
            lines += ["", f"Activations of the {self.same_tokens} pairs of traces with the same tokens:"]
            lines += [Shift.HEADING, *map(str, self.activations)]
        return "\n".join(lines + [f"Saved the direction from A to B in {self.direction}"] * bool(self.direction))


class _Side:
    """All that is kept of one run."""

    def __init__(self, path: str | Path) -> None:
        self.run = run = Run(path)
        run.refuse_replay("whose forks are compared in its own summary; see `rollprobe show`")
        self.ids = followed_ids(run, lambda id: any(value is not None for value in run.labels(id).user.values()))
        self.absent = len(run.manifest.plan) - len(run.ids())
        self.labels: Values = defaultdict(lambda: defaultdict(list))
        self.measures: Values = defaultdict(lambda: defaultdict(list))
        self.traces: dict[tuple[str, int], str] = {}
        self.inputs: dict[str, str] = {}
        self.tokens: dict[str, int] = {}
        """A hash of each trace's."""

    def read(self, id: str) -> None:
        stored, labels = self.run.trace(id), self.run.labels(id)
        instance, turns = stored.instance_id, stored.trace.turns
        self.traces[instance, stored.attempt], self.inputs[instance] = id, self.run.manifest.plan[id]
        self.tokens[id] = hash(stored.trace.token_ids)
        for name, value in labels.merged.items():
            by_instance = self.labels[name]
            if known := [each for each in (value if isinstance(value, tuple) else (value,)) if each is not None]:
                by_instance[instance].append(fmean(known))
        if turns:
            replies = ReplyCounts.of(stored, self.run.manifest)
            self.measures["turns"][instance].append(len(turns))
            self.measures["reply_tokens"][instance].append(sum(turn.end - turn.start for turn in turns))
            self.measures["broken_replies"][instance].append((replies.cut + replies.invalid) / replies.total)


def compare_runs(
    first: str | Path, second: str | Path, settings: CompareSettings | None = None, progress: Progress = silent
) -> Comparison:
    """How the run `second` differs from `first` on the instances that both have. No model is loaded."""
    settings, a, b = settings or CompareSettings(), _Side(first), _Side(second)
    shifts, site = Shifts(a.run, b.run), None
    if settings.save_direction:
        site = chosen_site(shifts, settings)
        direction_destination(settings.save_direction).earlier()
    reading = [(side, id) for side in (a, b) for id in side.ids]
    for done, (side, id) in enumerate(reading, 1):
        side.read(id)
        progress(done, len(reading))
    if not (shared := [instance for instance in a.inputs if instance in b.inputs]):
        raise UserError(f"{first} and {second} have no instance in common; `probe` contrasts two sets of prompts")
    pairs = [(id, b.traces[key]) for key, id in a.traces.items() if key in b.traces]
    alike = [(one, other) for one, other in pairs if a.tokens[one] == b.tokens[other]]
    if site and settings.save_direction:
        shifts.save_direction(pairs, site, settings.save_direction)
    return Comparison(
        a=str(first),
        b=str(second),
        instances=len(shared),
        labels={name: Difference.of(a.labels[name], b.labels[name]) for name in [*a.labels | b.labels]},
        measures={
            name: Difference.of(a.measures[name], b.measures[name], bounded=name == "broken_replies")
            for name in [*a.measures | b.measures]
        },
        settings=_settings_that_differ(a.run.manifest, b.run.manifest),
        changed_inputs=sum(a.inputs[instance] != b.inputs[instance] for instance in shared),
        only_a=tuple(instance for instance in a.inputs if instance not in b.inputs),
        only_b=tuple(instance for instance in b.inputs if instance not in a.inputs),
        absent=(a.absent, b.absent),
        same_tokens=len(alike),
        activations=shifts.by_layer(alike),
        direction=settings.save_direction and str(settings.save_direction),
    )


def _settings_that_differ(first: Manifest, second: Manifest) -> dict[str, tuple[Any, Any]]:
    def shown(manifest: Manifest) -> dict[str, Any]:
        kept = {*manifest.fixed(), *NAMED_THOUGH_FREE}
        named = {name: value for name, value in manifest.named_settings().items() if name in kept}
        resolved = {"layers": list(manifest.layers), "revision": manifest.revision, "dtype": None}
        environment = {f"environment.{name}": value for name, value in manifest.environment.items()}
        return {"task": manifest.task or str(manifest.kind)} | named | resolved | environment

    was, now = shown(first), shown(second)
    names = [name for name in was | now if was.get(name) != now.get(name)]
    if not environment_changes(first.environment, second.environment):
        names = [name for name in names if not name.startswith("environment.")]
    if {"probe", "direction"} & set(names):
        names = [name for name in names if name != "vectors"]
    return {name: (was.get(name), now.get(name)) for name in names}
