"""From settings to the arms of a replay: the site, the direction, its random controls and their strengths."""

from dataclasses import dataclass

import numpy as np

from agents.errors import UserError
from agents.settings import AgentSettings
from agents.trace import Mark, Position
from harness.common.records import digest
from harness.pipeline.changes import Change
from harness.runs.directions import Direction, random_direction
from harness.runs.replay_settings import ReplaySettings
from harness.runs.store import Run
from harness.runs.stored import DIRECTION, StoredTrace
from probing.probe import Probe
from tasks.base import Instance

RANDOM_KINDS = ("random_dense", "random_sparse")
SPARSE_DIMENSIONS = 5
"""Of a random sparse direction that has no probe to match."""


@dataclass(frozen=True)
class Arm:
    name: str
    alpha: float
    changes: tuple[Change, ...]
    seed: int | None = None
    attempt: int | None = None
    """With `seed`, of a fresh continuation. Other arms keep their parent's noise and number."""


UNSTEERED = Arm(DIRECTION, 0.0, ())


@dataclass(frozen=True)
class Parent:
    """A stored trace, where to fork it, and how it was made."""

    stored: StoredTrace
    fork: Mark
    agent: AgentSettings
    seed: int
    """Of its sampling noise."""
    scripted: bool
    instance: Instance | None = None
    """Needed at depth `episode`."""
    steering: np.ndarray | None = None
    """The vectors of its own edits, which go on acting in its arms."""

    @property
    def reply_start(self) -> int:
        trace = self.stored.trace
        return trace.turns[self.fork.turn].start if len(trace.turns) > self.fork.turn else len(trace.token_ids)

    @property
    def tool_names(self) -> list[str]:
        return [str(schema["name"]) for schema in self.stored.tools]


class Steering:
    """The interventions that `settings` ask for on the traces of `run`. Needs no model."""

    def __init__(self, run: Run, settings: ReplaySettings) -> None:
        self._run, self._settings = run, settings
        source = _source(run, settings)
        self.probe, site = source.probe if source else None, source and source.site
        layers = settings.layer or (site and (site.layer,))
        position = settings.position or (site and site.position)
        if position == Position.REPLY_MEAN:
            position = Position.LAST_PROMPT  # where the reply that it read begins
        if not layers or not position:
            raise UserError("give --probe, or else --layer and --position")
        if position not in list(Position):
            raise UserError(f"the probe's position {position!r} is not one of a trace; give --position")
        self.layers, self.position = layers, Position(position)

        width = run.manifest.width
        if settings.patch:
            self.vectors = {layer: self._donor(settings.patch, layer) for layer in layers}
        else:
            self.vectors = dict.fromkeys(layers, _vector(settings, source, width))
        nonzero = int(np.count_nonzero(self.vectors[layers[0]]))
        self._controls = {}
        for number in range(settings.controls):
            # A few dimensions of a residual are far larger than the rest, so a sparse direction meets both kinds.
            sparse = number % 2 and nonzero <= width // 2
            name = f"random_{'sparse' if sparse else 'dense'}_{number}"
            self._controls[name] = random_direction(width, nonzero if sparse else width, [settings.seed, number + 1])
        self._sigmas = {layer: self._sigma(layer) if settings.unit == "sigma" else 1.0 for layer in layers}
        self._centres = {layer: self._centre(layer) for layer in layers if settings.erase}

    @property
    def fingerprint(self) -> str:
        """Changes whenever an arm of the same name and alpha would."""
        arrays = [*self.vectors.values(), *self._centres.values()]
        return digest([self.layers, self.position, self._sigmas, [array.tolist() for array in arrays]])

    @property
    def plan(self) -> list[tuple[str, float]]:
        """The name and alpha of each arm. Erasing and patching count as alpha 1."""
        alphas = [alpha for alpha in self._settings.alpha or (1.0,) if alpha]
        return [(DIRECTION, 0.0), *((name, alpha) for name in (DIRECTION, *self._controls) for alpha in alphas)]

    def fork_of(self, stored: StoredTrace) -> Mark | None:
        turn, occurrence = self._settings.turn, self._settings.occurrence
        marks = [mark for mark in stored.trace.marks if mark.position is self.position and turn in (None, mark.turn)]
        return marks[occurrence] if -len(marks) <= occurrence < len(marks) else None

    def arm(self, name: str, alpha: float, parent_id: str, fork: Mark) -> Arm:
        if not alpha:
            return UNSTEERED
        return Arm(name, alpha, tuple(self._change(name, alpha, layer, parent_id, fork) for layer in self.layers))

    def _change(self, name: str, alpha: float, layer: int, parent_id: str, fork: Mark) -> Change:
        settings = self._settings
        vector = self.vectors[layer] if name == DIRECTION else self._controls[name]
        if settings.erase:
            return Change("erase", layer, vector, centre=self._centres[layer])
        if settings.patch and name == DIRECTION:
            return Change("replace", layer, vector)
        if settings.patch:
            # A random step as long as the patch.
            [own] = self._stored(parent_id, layer, [fork])
            return Change("add", layer, vector, float(np.linalg.norm(self.vectors[layer] - own)))
        # Controls take the direction's sigma, so that all arms of one alpha move the residual equally far.
        return Change("add_relative" if settings.unit == "norm" else "add", layer, vector, alpha * self._sigmas[layer])

    def _donor(self, id: str, layer: int) -> np.ndarray:
        if id not in self._run.ids():
            raise UserError(f"{self._run.path} has no trace {id!r}; the ids are the file names under traces/")
        if not (mark := self.fork_of(self._run.trace(id))):
            raise UserError(f"the trace {id} has no such {self.position} to patch in")
        return self._stored(id, layer, [mark])[0]

    def _at_probes_site(self, layer: int) -> Probe | None:
        return self.probe if self.probe and self.probe.site == (layer, self.position) else None

    def _sigma(self, layer: int) -> float:
        probe = self._at_probes_site(layer)
        recorded: dict[str, float] = {str(kind): sigma for kind, sigma in probe.card.sigmas.items()} if probe else {}
        sigma = recorded.get(self._settings.kind or "probe") or float((self._site(layer) @ self.vectors[layer]).std())
        if not sigma > 0:
            raise UserError(f"the run's vectors at layer {layer} do not vary along the direction; use another --unit")
        return sigma

    def _centre(self, layer: int) -> np.ndarray:
        probe = self._at_probes_site(layer)
        return probe.tensors["centre"] if probe else self._site(layer).mean(0)

    def _site(self, layer: int) -> np.ndarray:
        # A sequence's first token has a norm far above the rest, and would be most of any mean or deviation.
        parts = [
            self._stored(stored.id, layer, marks)
            for stored in self._run.traces()
            if (marks := [mark for mark in stored.trace.marks if mark.position is self.position and mark.token_index])
        ]
        if not parts:
            raise UserError(f"no trace of {self._run.path} has a {self.position}")
        return np.concatenate(parts)

    def _stored(self, id: str, layer: int, marks: list[Mark]) -> np.ndarray:
        if layer not in (captured := self._run.manifest.layers):
            raise UserError(f"sigmas, erasing and patching need a captured layer: {layer} is not among {captured}")
        return self._run.vectors(id, layer, [mark.token_index for mark in marks])


def _vector(settings: ReplaySettings, source: Direction | None, width: int) -> np.ndarray:
    if settings.kind in RANDOM_KINDS:
        sparse = source.probe.card.metrics.sparse_k if source and source.probe else SPARSE_DIMENSIONS
        return random_direction(
            width, width if settings.kind == "random_dense" else min(sparse, width), [settings.seed, 0]
        )
    if not source:
        raise UserError("give --probe or --direction")
    return source.unit


def _source(run: Run, settings: ReplaySettings) -> Direction | None:
    if not (settings.probe or settings.direction):
        return None
    source = Direction.of(settings.model_copy(update={"kind": None}) if settings.kind in RANDOM_KINDS else settings)
    source.check_fits(run.path, run.manifest.width, run.manifest.environment)
    return source
