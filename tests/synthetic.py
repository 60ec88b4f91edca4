"""Seeded datasets whose truth is known, for calibrating and timing the analysis."""

from statistics import NormalDist
from typing import Any

import numpy as np

from probing.dataset import ActivationDataset

LENGTH_SHAPES = ("logistic", "step", "band", "noisy_step")


def one_row_per_site(vectors_SND: np.ndarray, labels_N: np.ndarray, **columns: Any) -> ActivationDataset:
    """Site `s` is layer `s` at `pre_tool`. `columns` replace the defaults: single-turn traces of equal length."""
    sites, count, width = vectors_SND.shape
    ids = [f"{number:06}" for number in range(count)]
    defaults: dict[str, Any] = {
        "trace_id": ids,
        "instance_id": ids,
        "group": "",
        "turn": 0,
        "position": "pre_tool",
        "token_index": 100,
    }
    per_site = defaults | {"label_y": labels_N} | columns
    rows = {name: np.tile(np.broadcast_to(values, count), sites) for name, values in per_site.items()}
    rows["layer"] = np.arange(sites).repeat(count)
    return ActivationDataset.from_arrays(rows, vectors_SND.reshape(-1, width), {"model": "synthetic"})


def _draw(seed: int, sites: int, count: int, width: int) -> tuple[np.random.Generator, np.ndarray]:
    rng = np.random.default_rng(seed)
    return rng, rng.standard_normal((sites, count, width), np.float32)


def noise(seed: int, count: int = 54, width: int = 5120, sites: int = 10) -> ActivationDataset:
    rng, vectors = _draw(seed, sites, count, width)
    return one_row_per_site(vectors, rng.permutation(count) < count // 2, token_index=rng.integers(200, 4000, count))


def planted(seed: int, count: int = 240, width: int = 5120, sites: int = 10, auroc: float = 0.9) -> ActivationDataset:
    """Five dimensions of layer `seed % sites` carry a signal whose best linear reading has this AUROC."""
    rng, vectors = _draw(seed, sites, count, width)
    labels = rng.permutation(count) < count // 2
    shift = NormalDist().inv_cdf(auroc) * np.sqrt(2 / 5)
    vectors[seed % sites][:, rng.choice(width, 5, replace=False)] += shift * labels[:, None]
    return one_row_per_site(vectors, labels, token_index=rng.integers(200, 4000, count))


def near_equal_turns(
    seed: int, count: int = 40, width: int = 576, sites: int = 5, turns: int = 20
) -> ActivationDataset:
    """Random labels on traces whose turns barely differ: folds that split a trace would score nearly 1."""
    rng, vectors = _draw(seed, sites, count * turns, width)
    vectors = 0.05 * vectors + rng.standard_normal((sites, count, width), np.float32).repeat(turns, 1)
    ids, turn = np.arange(count).astype(str).repeat(turns), np.tile(np.arange(turns), count)
    labels = (rng.permutation(count) < count // 2).repeat(turns)
    return one_row_per_site(vectors, labels, trace_id=ids, instance_id=ids, turn=turn, token_index=100 + 50 * turn)


def beside_length(seed: int, count: int = 54, width: int = 576, sites: int = 5) -> ActivationDataset:
    """The label turns on length and, more strongly, on a hidden value that one site holds. All sites hold length."""
    rng, vectors = _draw(seed, sites, count, width)
    length, hidden, luck = rng.standard_normal((3, count))
    vectors[:, :, 10:20] += length[:, None]
    vectors[seed % sites, :, :5] += 1.5 * hidden[:, None]
    labels = length + 1.5 * hidden + 0.3 * luck > 0
    return one_row_per_site(vectors, labels, token_index=(2000 + 400 * length).astype(int))


def length_only(
    seed: int, count: int = 240, width: int = 576, sites: int = 5, shapes: tuple[str, ...] = LENGTH_SHAPES
) -> ActivationDataset:
    """Length alone decides the label's odds, in one of `shapes` by seed.

    The activations encode those very odds, which makes them a handier predictor than length itself.
    """
    rng, vectors = _draw(seed, sites, count, width)
    length = rng.integers(200, 4000, count)
    z = (length - length.mean()) / length.std()
    odds = {
        "logistic": 1 / (1 + np.exp(-2.5 * z)),
        "step": 1.0 * (z > 0),
        "band": 0.05 + 0.9 * (np.abs(z) < 0.85),
        "noisy_step": 0.1 + 0.8 * (z > 0.3),
    }[shapes[seed % len(shapes)]]
    vectors[:, :, :10] += 4 * odds[:, None]
    vectors[:, :, 10:20] += z[:, None]
    return one_row_per_site(vectors, rng.random(count) < odds, token_index=length)
