"""Directions and probes from the residuals of the estimation pairs.

A text's start token is left out of everything: it is an attention sink whose norm would swamp the other tokens'.
Shapes: L layers, R rows of residuals, D dimensions.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from probing.analysis.fitting import by_dimension
from probing.analysis.kinds import cross_validate
from probing.analysis.metrics import auroc, members
from probing.analysis.splits import stratified_folds
from probing.errors import Refusal
from probing.report import Variant

FOLDS = 4


@dataclass(frozen=True)
class Direction:
    vector: np.ndarray
    """The good texts' mean less the bad texts'."""
    center: np.ndarray
    sigma: float
    """The deviation of single tokens' projections on the unit vector."""


@dataclass(frozen=True)
class Estimation:
    values_LRD: np.ndarray
    rows: Sequence[tuple[np.ndarray, np.ndarray]]
    """For each pair, the row of each token of its good and of its bad text."""
    groups: Sequence[str]
    seed: int

    def __post_init__(self) -> None:
        if not all(np.isfinite(values).all() for values in self.values_LRD):
            raise Refusal("the model's residuals are not finite; use float32 or bfloat16")

    def pairs_of(self, source: str) -> np.ndarray:
        """The numbers of a source's pairs. Sets, halves and bootstraps are made of whole groups."""
        groups, side = list(members(np.unique(self.groups, return_inverse=True)[1])), "AB".index(source[0])
        chosen = np.random.default_rng([self.seed, 0]).permutation(len(groups))[side::2]
        if "half" in source:
            chosen = chosen[int(source[-1]) - 1 :: 2]
        elif "boot" in source:
            chosen = np.random.default_rng([self.seed, 1, side, int(source[6:])]).choice(chosen, len(chosen))
        return np.concatenate([groups[number] for number in chosen])

    def tokens(self, index: int, source: str | None = None) -> tuple[np.ndarray, np.ndarray]:
        """A source's tokens (default: all) at the `index`-th layer held, and which are of good texts."""
        pairs = range(len(self.rows)) if source is None else self.pairs_of(source)
        good, bad = (np.concatenate([self.rows[number][side][1:] for number in pairs]) for side in (0, 1))
        rows = np.concatenate([good, bad])
        return self.values_LRD[index, rows].astype(np.float64), np.arange(len(rows)) < len(good)

    def direction(self, index: int, source: str) -> Direction:
        tokens_ND, good_N = self.tokens(index, source)
        vector = tokens_ND[good_N].mean(0) - tokens_ND[~good_N].mean(0)
        if not vector.any():
            raise Refusal(f"the good and the bad texts of source {source} have equal means, so there is no direction")
        return Direction(vector, tokens_ND.mean(0), float((tokens_ND @ vector).std() / np.linalg.norm(vector)))

    def leace(self, index: int, source: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The direction, centre and reader of the least-squares eraser, fitted on tokens as it is applied to them."""
        tokens_ND, found = self.tokens(index, source)[0], self.direction(index, source)
        # For two classes LEACE (Belrose et al., 2023) moves along the difference of means, by what the linear
        # discriminant reads.
        reader_D = np.linalg.solve(_shrunk_covariance(tokens_ND - found.center), found.vector)
        return found.vector, found.center, reader_D / (reader_D @ found.vector)

    def probe_scores(self) -> np.ndarray:
        """By layer, the held-out AUROC of a logistic probe on all dimensions of each text's mean residual."""
        labels_N, scores = np.tile([True, False], len(self.rows)), []
        folds_N = stratified_folds(labels_N, np.repeat(self.groups, 2), FOLDS, self.seed)
        everything = [Variant(k=self.values_LRD.shape[-1])]
        for values_RD in self.values_LRD:
            means_ND = np.stack([values_RD[rows[1:]].mean(0) for sides in self.rows for rows in sides])
            logits_N = cross_validate(everything, by_dimension(means_ND), labels_N[None], folds_N)[0, 0]
            scores.append(auroc(logits_N, labels_N, folds_N))
        return np.array(scores)


def _shrunk_covariance(centred_ND: np.ndarray) -> np.ndarray:
    """Drawn towards equal variances by the share of Bodnar, Gupta and Parolya (2014), so that it has an inverse."""
    count, width = centred_ND.shape
    sample_DD = centred_ND.T @ centred_ND / count
    total = np.trace(sample_DD)
    noise, spread = total**2 / count, np.square(sample_DD).sum() - total**2 / width
    share = noise / max(spread, noise)
    return (1 - share) * sample_DD + share * total / width * np.eye(width)
