"""A probe applied to the runs of a report. No instance is scored by a probe that was trained on it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from harness.runs.datasets import run_dataset
from harness.runs.store import Run
from harness.runs.stored import LabelSet, StoredTrace
from probing.analysis.crossfit import held_out_probes, seen_instances
from probing.analysis.metrics import members
from probing.analysis.samples import LabelledRows
from probing.changes import environment_changes
from probing.errors import Refusal
from probing.probe import Probe

Stored = tuple[Run, StoredTrace]


@dataclass(frozen=True)
class Predictions:
    """One entry for each labelled sample, pooled as in training, from a probe that never saw its instance."""

    probabilities: np.ndarray
    labels: np.ndarray
    cross_fitted: np.ndarray
    """The probe was trained on the instance, so one fitted on the run's other folds stood in."""


class TurnScore(NamedTuple):
    probability: float
    token: int
    """The index of the last captured token that went into it."""


class Scorer:
    """A probe, and for each instance that it has seen a stand-in, fitted on the other folds of one of `runs`."""

    def __init__(self, probe: Probe, runs: Sequence[Run]) -> None:
        self.probe, self.seen = probe, set(probe.card.instances)
        self._stand_ins: dict[Path, dict[str, Probe]] = {}
        self._tested: set[Path] = set()
        parts = [part for run in runs if self._can_fit_on(run) for part in self._cross_fit(run)]
        self.predictions = Predictions(*map(np.concatenate, zip(*parts, strict=True))) if parts else None
        """On the unsteered runs that the probe fits and that have its label."""

    def mismatch(self, run: Run) -> str | None:
        """Why the probe's scores would mean nothing on this run, or None."""
        layer = self.probe.site.layer
        if changes := environment_changes(self.probe.card.environment, run.manifest.environment):
            return changes[0]
        return None if layer in run.manifest.layers else f"layer {layer} was not captured"

    def can_rank(self, run: Run) -> bool:
        """Whether some trace of this unsteered run has both a held-out score and a label of its own."""
        return run.path in self._tested and self.probe.card.settings.pooling != "each"

    def held_out(self, run: Run, instance_id: str) -> Probe | None:
        """None if the probe has seen the instance, and no run could give a stand-in."""
        if instance_id not in self.seen:
            return self.probe
        choices = (self._stand_ins.get(run.path, {}), *self._stand_ins.values())
        return next((stand_ins[instance_id] for stand_ins in choices if instance_id in stand_ins), None)

    def by_turn(self, own: Stored, parent: Stored | None) -> list[TurnScore | None]:
        """After each turn, from the captures so far. An arm's early captures are its parent's."""
        stored = own[1]
        probe = self.held_out((parent or own)[0], stored.instance_id)
        if probe is None or (stored.replay and not parent):
            return []
        parts = [self._captures(*own)]
        if stored.replay and parent:
            if probe.site.layer not in parent[0].manifest.layers:
                return []
            parts.insert(0, self._captures(*parent, before=stored.replay.fork.token_index))
        vectors, turns, tokens = map(np.concatenate, zip(*parts, strict=True))
        if not np.isfinite(vectors).all():
            return []
        settings, scores = probe.card.settings, list[TurnScore | None]()
        for turn in range(max(len(stored.trace.turns), 1)):
            horizon = turn if settings.up_to_turn is None else min(turn, settings.up_to_turn)
            count = np.searchsorted(turns, horizon, side="right")
            score = probe.score(vectors[:count], turns[:count])
            last = 0 if settings.pooling == "first" else count - 1
            scores.append(None if score is None else TurnScore(round(score, 4), int(tokens[last])))
        return scores

    def truth(self, labels: LabelSet) -> bool | None:
        """What a trace's last score predicts. None if that is missing, or is a label of calls."""
        value, threshold = labels.get(self.probe.card.label), self.probe.card.settings.threshold
        if value is None or isinstance(value, tuple):
            return None
        return bool(value) if threshold is None else value >= threshold

    def _captures(self, run: Run, stored: StoredTrace, before: float = np.inf) -> tuple[np.ndarray, ...]:
        """The vectors at the probe's site, with their turns and their tokens."""
        site = self.probe.site
        marks = [mark for mark in stored.trace.marks if mark.token_index < before and mark.position == site.position]
        tokens = np.array([mark.token_index for mark in marks], int)
        return *run.activations(stored.id, (site.layer,)).history(marks, site), tokens

    def _can_fit_on(self, run: Run) -> bool:
        return not (run.manifest.forks or run.manifest.is_steered or self.mismatch(run)) and run.has_traces

    def _cross_fit(self, run: Run) -> list[tuple[np.ndarray, ...]]:
        """Keep the run's stand-ins, and give the columns of `Predictions` for each of its instances."""
        probe = self.probe
        try:
            rows = LabelledRows(dataset := run_dataset(run), probe.card.settings)
        except Refusal:
            return []
        if not len((samples := rows.samples(probe.site)).labels):
            return []
        self.seen.update(compress(rows.instance_ids, seen_instances(probe, rows)))
        with suppress(Refusal):  # The run is too small to cross-fit.
            self._stand_ins[run.path] = held_out_probes(probe, dataset)
        features, parts = samples.pool(rows.vectors(probe.site, samples.rows)), list[tuple[np.ndarray, ...]]()
        for own in members(samples.instances):
            if scorer := self.held_out(run, rows.instance_ids[samples.instances[own[0]]]):
                cross_fitted = np.full(len(own), scorer is not probe)
                parts.append((scorer.probabilities(features[own]), samples.labels[own], cross_fitted))
                self._tested.add(run.path)
        return parts
