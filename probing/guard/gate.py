"""From probes' scores to `skip`, `escalate` or `proceed`. It detects only: no activation is ever changed."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, StringConstraints

from probing.dataset import Site
from probing.errors import Refusal
from probing.files import atomic_file
from probing.outputs import Destination, json_with
from probing.probe import PROBE_FILES, Probe
from probing.settings import Record

GUARD_FILE = "guard.json"
FAILURE_LABELS = ("hit_turn_limit",)
Action = Literal["skip", "escalate", "proceed"]
History = Callable[[Site], tuple[np.ndarray, np.ndarray]]
"""A trace's vectors `[T, width]` at a site so far, oldest first, and the turn of each."""


class Assessment(Record):
    score: float | None
    """The calibrated probability of success. None, with `proceed`, until the deciding probe's position has occurred."""
    action: Action
    scores: dict[str, float | None]
    """By probe: the calibrated probability that its label is true."""


class Policy(Record):
    format_version: Literal[1] = 1
    probes: tuple[Annotated[str, StringConstraints(pattern=r"^\w[\w-]*$")], ...] = Field(min_length=1)
    """The first decides. The others are only reported."""
    predicts_failure: bool = False
    """The first probe's label is true of bad traces, so the score is one less its probability."""
    skip_below: float = Field(0.20, ge=0, le=1)
    escalate_below: float = Field(0.50, ge=0, le=1)


@dataclass(frozen=True)
class Gate:
    """Probes and thresholds. On disk it is guard.json beside one folder for each probe."""

    probes: Mapping[str, Probe]
    policy: Policy

    def __post_init__(self) -> None:
        skip, escalate = self.policy.skip_below, self.policy.escalate_below
        if not 0 <= skip <= escalate <= 1:
            raise Refusal(f"Thresholds need 0 <= skip_below <= escalate_below <= 1; they are {skip} and {escalate}.")

    @classmethod
    def of(cls, probes: Sequence[Probe]) -> Self:
        """The probes under the names of their labels, with the default thresholds. The first decides."""
        if not probes:
            raise Refusal("A guard needs at least one probe.")
        named: dict[str, Probe] = {}
        for number, probe in enumerate(probes, 1):
            name = "".join(char if char.isalnum() else "_" for char in probe.card.label)
            named[f"{name}-{number}" if name in named else name] = probe
        return cls(named, Policy(probes=tuple(named), predicts_failure=probes[0].card.label in FAILURE_LABELS))

    @property
    def deciding(self) -> Probe:
        return self.probes[self.policy.probes[0]]

    @property
    def layers(self) -> list[int]:
        return sorted({probe.site.layer for probe in self.probes.values()})

    def with_policy(self, **changes: float | bool | None) -> Self:
        """A copy with other thresholds, or another `predicts_failure`. None changes nothing."""
        given = {name: value for name, value in changes.items() if value is not None}
        return replace(self, policy=self.policy.model_copy(update=given))

    def assess(self, history: History) -> Assessment:
        return self.decide({name: score_so_far(probe, *history(probe.site)) for name, probe in self.probes.items()})

    def decide(self, scores: Mapping[str, float | None]) -> Assessment:
        score, policy = self.success(scores[self.policy.probes[0]]), self.policy
        action: Action = "proceed"
        if score is not None and score < policy.escalate_below:
            action = "skip" if score < policy.skip_below else "escalate"
        return Assessment(score=score, action=action, scores=dict(scores))

    def success(self, probability: float | None) -> float | None:
        """The deciding probe's probability as that of success."""
        return 1 - probability if probability is not None and self.policy.predicts_failure else probability

    def fingerprint(self) -> str:
        """A hash of all that decisions depend on, and not of where the files are."""
        digest = hashlib.sha256(self.policy.model_dump_json().encode())
        for probe in self.probes.values():
            digest.update(f"{probe.site}{probe.card.settings}{probe.card.origin.prompt_only}".encode())
            for name in ("weights", "centre", "calibration"):
                digest.update(probe.tensors[name].tobytes())
        return digest.hexdigest()[:16]

    def save(self, folder: str | Path) -> None:
        """A guard may replace an older one, and nothing else."""
        with self.destination(folder).replacing() as stage:
            for name, probe in self.probes.items():
                probe.save(stage / name)
            with atomic_file(stage / GUARD_FILE) as file:
                file.write(self.policy.model_dump_json(indent=2).encode())

    def destination(self, folder: str | Path) -> Destination:
        policy = Destination(Path(folder), "a guard", {GUARD_FILE: json_with("format_version", "probes", "skip_below")})
        earlier = [name for file in policy.earlier() for name in Policy.model_validate_json(file.read_bytes()).probes]
        if not earlier and any(policy.folder.glob("[!.]*")):
            raise Refusal(f"{folder} exists and is not a guard. Save the guard in a folder of its own.")
        # A probe that someone saved beside the guard's own is not the guard's to replace.
        strangers = {f"{name}/{file}": lambda _: False for name in self.probes for file in PROBE_FILES}
        return policy.plus(strangers | {f"{name}/{file}": own for name in earlier for file, own in PROBE_FILES.items()})

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Open a guard's folder, or a single probe."""
        path = Path(path)
        file = path if path.name == GUARD_FILE else path / GUARD_FILE
        if not file.is_file():
            return cls.of([Probe.load(path)])
        try:
            policy = Policy.model_validate(json.loads(file.read_bytes()))
        except ValueError as error:
            raise Refusal(f"{file} cannot be read as a guard: {error}") from error
        return cls({name: Probe.load(file.parent / name) for name in policy.probes}, policy)


def score_so_far(probe: Probe, vectors_TD: np.ndarray, turns_T: np.ndarray) -> float | None:
    """A probe trained on plain prompts never saw a pool of turns, so it reads the latest prompt alone."""
    if probe.card.origin.prompt_only:
        return probe.score(vectors_TD[-1:], np.zeros_like(turns_T[-1:]))
    return probe.score(vectors_TD, turns_T)
