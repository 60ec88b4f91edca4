"""A trained probe and its folder: probe.json and probe.safetensors."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import numpy as np
import safetensors.numpy
from numpy.typing import ArrayLike
from pydantic import Field, JsonValue

from probing.dataset import Site
from probing.errors import Refusal
from probing.files import atomic_file
from probing.outputs import Destination, Recognise, json_with
from probing.report import Best, Verdict
from probing.settings import DirectionKind, Pooling, ProbeSettings, Record

FORMAT_VERSION = 1
CARD_FILE, TENSOR_FILE = "probe.json", "probe.safetensors"
PROBE_FILES: dict[str, Recognise] = {
    CARD_FILE: json_with("format_version", "tensors_sha256"),
    TENSOR_FILE: lambda file: {"weights", "centre", "calibration"} <= {*safetensors.safe_open(file, "numpy").keys()},
}
Caveat = Literal["synthetic", "forced", "retokenised", "steered", "unknown"]


class Origin(Record):
    """Where the training data was, and how its conversations became tokens. None is unknown."""

    datasets: tuple[str, ...] = ()
    prompt_only: bool = False
    """Plain prompts rendered whole, rather than the turns of rollouts."""
    thinking: Literal["default", "on", "off"] | None = None
    examples: tuple[str, ...] | None = None
    """Hashes of the replies in the opening's worked examples, which are no turns."""
    chat: dict[str, JsonValue] = Field({"scaffold": 1})
    """The other settings that laid its prompts out. A probe of version 0.1.0 has no such key."""
    caveats: tuple[Caveat, ...] | None = None
    """Those that hold of any of the datasets."""


class ProbeCard(Record):
    """What a probe predicts, from what, and how well."""

    label: str
    width: int
    verdict: Verdict
    reason: str
    metrics: Best
    settings: ProbeSettings
    data_hash: str
    instances: tuple[str, ...]
    """Those it was trained on."""
    prompts: tuple[str, ...] = ()
    """Hashes of their first prompts, to know them under other ids."""
    environment: dict[str, JsonValue]
    sigmas: dict[DirectionKind, float]
    """The deviation of the site's unpooled vectors along each direction."""
    canaries: tuple[tuple[int, ...], ...] = ()
    """Token ids of prompts whose activations are the tensor `canaries`, for checking an environment against."""
    origin: Origin = Origin()


@dataclass(frozen=True)
class Probe:
    """`probability = sigmoid(slope * (feature - centre) @ weights + offset)`, with `calibration = [slope, offset]`."""

    card: ProbeCard
    tensors: Mapping[str, np.ndarray]

    def __repr__(self) -> str:
        card = self.card
        return f"<Probe of {card.label} at {self.site}: {card.verdict}, nested AUROC {card.metrics.nested}>"

    @property
    def site(self) -> Site:
        return Site(self.card.metrics.layer, self.card.metrics.position)

    def direction(self, kind: DirectionKind = "probe") -> np.ndarray:
        """A unit vector in the residual's own coordinates, pointing to the positive class."""
        if kind not in self.card.sigmas:
            raise Refusal(f"The probe has no {kind!r} direction. The choices: {', '.join(self.card.sigmas)}.")
        return self.tensors[direction_key(kind)]

    def logits(self, features_ND: ArrayLike) -> np.ndarray:
        """Uncalibrated scores of pooled features."""
        features = np.asarray(features_ND, np.float32)
        if features.shape[-1:] != (self.card.width,):
            raise Refusal(
                f"The probe reads vectors of width {self.card.width}, not an array of shape {features.shape}."
            )
        if not np.isfinite(features).all():
            raise Refusal("The vectors to score hold NaN or infinite values.")
        dims = np.flatnonzero(self.tensors["weights"])
        return ((features[..., dims] - self.tensors["centre"][dims]) * self.tensors["weights"][dims]).sum(-1)

    def probabilities(self, features_ND: ArrayLike) -> np.ndarray:
        return self.calibrated(self.logits(features_ND))

    def calibrated(self, logits_N: np.ndarray) -> np.ndarray:
        slope, offset = self.tensors["calibration"]
        return sigmoid(slope * logits_N.astype(np.float64) + offset)

    def score(self, vectors_TD: ArrayLike, turns_T: ArrayLike) -> float | None:
        """The probability for a trace, from its vectors at the site so far, oldest first, pooled as in training.

        None until there is a vector to go by.
        """
        vectors, settings = np.asarray(vectors_TD, np.float32), self.card.settings
        if settings.up_to_turn is not None:
            vectors = vectors[np.asarray(turns_T) <= settings.up_to_turn]
        return float(self.probabilities(pooled(vectors, settings.pooling))) if len(vectors) else None

    def save(self, folder: str | Path) -> None:
        """It may replace an older probe for its label, and nothing else."""
        tensors = safetensors.numpy.save({name: np.ascontiguousarray(value) for name, value in self.tensors.items()})
        header = {"format_version": FORMAT_VERSION, "tensors_sha256": hashlib.sha256(tensors).hexdigest()}
        card = json.dumps(header | self.card.model_dump(), indent=2).encode()
        with probe_destination(folder, self.card.label).replacing() as stage:
            for name, content in {CARD_FILE: card, TENSOR_FILE: tensors}.items():
                with atomic_file(stage / name) as file:
                    file.write(content)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Open a probe's folder, or either file in it."""
        path = Path(path)
        folder = path.parent if path.name in (CARD_FILE, TENSOR_FILE) else path
        try:
            fields = dict(json.loads((folder / CARD_FILE).read_bytes()))
            tensors = (folder / TENSOR_FILE).read_bytes()
            if (version := fields.pop("format_version", None)) != FORMAT_VERSION:
                raise ValueError(f"it has format {version!r}, and this version reads {FORMAT_VERSION}")
            if fields.pop("tensors_sha256", None) != hashlib.sha256(tensors).hexdigest():
                raise ValueError(f"{TENSOR_FILE} is damaged, or is not the one {CARD_FILE} was saved with")
            return cls(ProbeCard.model_validate(fields), safetensors.numpy.load(tensors))
        except (OSError, TypeError, ValueError) as error:
            raise Refusal(f"{folder} cannot be read as a probe: {error}") from error


def direction_key(kind: DirectionKind) -> str:
    # Under its plain name the probe's own direction makes probe.safetensors a direction file too.
    return "direction" if kind == "probe" else f"direction_{kind}"


def probe_destination(folder: str | Path, label: str) -> Destination:
    def is_card(file: Path) -> bool:
        return PROBE_FILES[CARD_FILE](file) and json.loads(file.read_bytes())["label"] == label

    return Destination(Path(folder), f"a probe for {label!r}", PROBE_FILES | {CARD_FILE: is_card})


def pooled(vectors: np.ndarray, pooling: Pooling) -> np.ndarray:
    """One sample from a trace's vectors so far, oldest first."""
    if pooling == "mean":
        return vectors.mean(0, dtype=np.float64).astype(np.float32)
    if pooling == "max":
        return vectors.max(0)
    return vectors[0 if pooling == "first" else -1]


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(0.5 * logits)
