"""AUROC over pairs inside strata, and its interval.

Scores from different folds come from different models, and pooling them biases AUROC downwards. So a positive is only
compared with the negatives of its own fold: the mean of the folds' AUROCs, weighted by their numbers of pairs.
"""

from collections.abc import Iterator

import numpy as np
from scipy.stats import rankdata

from probing.report import Estimate

_RESAMPLES = 1000


def members(strata_N: np.ndarray) -> Iterator[np.ndarray]:
    """The indices of each stratum."""
    order = np.argsort(strata_N, kind="stable")
    yield from np.split(order, np.flatnonzero(np.diff(strata_N[order])) + 1)


def ranks_within(scores_N: np.ndarray, strata_N: np.ndarray) -> np.ndarray:
    """Ranks along the last axis, centred on zero in each stratum."""
    ranks = np.empty(scores_N.shape)
    for inside in members(strata_N):
        ranks[..., inside] = rankdata(scores_N[..., inside], axis=-1) - (len(inside) + 1) / 2
    return ranks


def concordance(scores_N: np.ndarray, labels_N: np.ndarray, strata_N: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """AUROC, and its distance from chance in standard errors of independent samples. Leading axes broadcast.

    The second puts sites with different numbers of samples on one scale. With no pair to compare they are 0.5 and 0.
    """
    excess = (ranks_within(scores_N, strata_N) * labels_N).sum(-1)
    pairs, variance = np.zeros((2, *labels_N.shape[:-1]))
    for inside in members(strata_N):
        positives = labels_N[..., inside].sum(-1)
        pairs = pairs + positives * (len(inside) - positives)
        variance = variance + positives * (len(inside) - positives) * (len(inside) + 1) / 12
    return 0.5 + excess / np.maximum(pairs, 1), excess / np.sqrt(np.maximum(variance, 0.25))


def auroc(scores_N: np.ndarray, labels_N: np.ndarray, strata_N: np.ndarray) -> float:
    return float(concordance(scores_N, labels_N, strata_N)[0])


def estimate(
    scores_N: np.ndarray, labels_N: np.ndarray, strata_N: np.ndarray, clusters_N: np.ndarray, seed: int
) -> Estimate | None:
    """AUROC with a 95% interval from resampling whole clusters. None if no stratum holds both classes."""
    names, clusters = np.unique(clusters_N, return_inverse=True)
    counts = np.random.default_rng(seed).multinomial(len(names), np.full(len(names), 1 / len(names)), _RESAMPLES)
    counts = counts.astype(np.float32)
    wins, pairs = np.zeros((2, _RESAMPLES))
    for inside in members(strata_N):
        positive, negative = inside[labels_N[inside]], inside[~labels_N[inside]]
        negative = negative[np.argsort(scores_N[negative], kind="stable")]
        below = np.pad(counts[:, clusters[negative]].cumsum(1), ((0, 0), (1, 0)))
        weights = counts[:, clusters[positive]]
        for side in ("left", "right"):  # Half each, so that a tie counts half.
            wins += np.vecdot(weights, below[:, np.searchsorted(scores_N[negative], scores_N[positive], side)]) / 2
        pairs += weights.sum(1) * below[:, -1]
    if not pairs.any():
        return None
    low, high = np.quantile(wins[pairs > 0] / pairs[pairs > 0], [0.025, 0.975]).clip(0, 1)
    return Estimate(auroc=auroc(scores_N, labels_N, strata_N), low=low, high=high)
