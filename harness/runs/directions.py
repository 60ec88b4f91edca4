"""A direction in the residual stream: from a file, from a probe, or drawn at random."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy
from pydantic import FiniteFloat, JsonValue, NonNegativeInt

from agents.errors import UserError
from agents.trace import Record
from harness.common.records import validated
from harness.engine.loaded_model import check_same_model
from harness.runs.settings import DirectionSettings
from harness.runs.vector_files import KEY, read_vector
from probing.files import atomic_file
from probing.outputs import Destination
from probing.probe import Probe

NOTE_KEY = "rollprobe"


class Site(Record):
    """Where a direction was found, and the mean and deviation of the projections on it there."""

    layer: NonNegativeInt
    position: str
    mean: FiniteFloat
    sigma: FiniteFloat


@dataclass(frozen=True)
class Direction:
    source: Path
    unit: np.ndarray
    site: Site | None
    """None for a file that rollprobe did not write."""
    probe: Probe | None = None
    environment: Mapping[str, JsonValue] = field(default_factory=dict)

    @classmethod
    def of(cls, settings: DirectionSettings) -> Self:
        if settings.direction:
            return cls.read(settings.direction)
        if not settings.probe:
            raise UserError("give --probe or --direction")
        probe, kind = Probe.load(settings.probe), settings.kind or "probe"
        unit = probe.direction(kind)
        mean, sigma = float(probe.tensors["centre"] @ unit), probe.card.sigmas[kind]
        site = Site(layer=probe.site.layer, position=probe.site.position, mean=mean, sigma=sigma)
        return cls(settings.probe, unit, site, probe, probe.card.environment)

    @classmethod
    def read(cls, path: Path) -> Self:
        vector, metadata = read_vector(path)
        if not np.isfinite(vector).all():
            raise UserError(f"the direction in {path} holds NaN or infinity")
        if not vector.any():
            raise UserError(f"the direction in {path} is zero")
        try:
            note = json.loads(metadata.get(NOTE_KEY, "{}"))
        except ValueError as error:
            raise UserError(f"{path} is damaged: its note of the site is not JSON") from error
        site = validated(Site, note, f"{path} is damaged") if note and isinstance(note, dict) else None
        # A power of two changes no digit, and keeps the squares from overflowing or vanishing.
        vector = np.ldexp(vector, -np.frexp(np.abs(vector).max())[1])
        return cls(path, (vector / np.linalg.norm(vector)).astype(np.float32), site)

    def check_fits(self, model: object, width: int, environment: Mapping[str, Any]) -> None:
        if len(self.unit) != width:
            raise UserError(f"{self.source} has width {len(self.unit)}, and the residual of {model} has width {width}")
        # A direction belongs to the weights, whatever template wrote the tokens.
        weights = {key: value for key, value in environment.items() if key != "tokenizer"}
        check_same_model(f"the probe {self.source}", self.environment, model, weights)


def write_direction(path: Path, vector: np.ndarray, site: Site) -> None:
    content = safetensors.numpy.save({KEY: vector.astype(np.float32)}, {NOTE_KEY: site.model_dump_json()})
    with direction_destination(path).replacing() as stage, atomic_file(stage / path.resolve().name) as file:
        file.write(content)


def direction_destination(path: Path) -> Destination:
    return Destination.of_file(path, "a direction", lambda file: Direction.read(file).site is not None, UserError)


def random_direction(width: int, nonzero: int, seed: list[int]) -> np.ndarray:
    generator, vector = np.random.default_rng(seed), np.zeros(width, np.float32)
    vector[generator.choice(width, nonzero, replace=False)] = generator.standard_normal(nonzero)
    return vector / np.linalg.norm(vector)
