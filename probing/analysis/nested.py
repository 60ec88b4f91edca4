"""The AUROC to expect from choosing a site and K and then meeting new instances."""

import numpy as np

from probing.analysis.fitting import held_out, top_k_logits
from probing.analysis.metrics import concordance, estimate
from probing.analysis.splits import stratified_folds
from probing.analysis.sweep import Sweep
from probing.dataset import Site
from probing.report import Estimate


class NestedChoice:
    """Repeats the choice inside each outer training set, and scores it on the instances that had no say in it."""

    def __init__(self, sweep: Sweep) -> None:
        self.sweep = sweep
        # Sites hold different traces, yet must agree on the outer folds for their inner scores to be compared.
        labels = np.concatenate([samples.labels for samples in sweep.samples.values()])
        clusters = np.concatenate([sweep.clusters(samples) for samples in sweep.samples.values()])
        self._fold_of = np.zeros(clusters.max() + 1, int)
        self._fold_of[clusters] = stratified_folds(labels, clusters, sweep.settings.folds, sweep.settings.seed)
        self._count = self._fold_of.max() + 1
        self._inner_z: dict[Site, np.ndarray] = {}
        self._outer_logits: dict[Site, np.ndarray] = {}

    def add(self, site: Site, features_DN: np.ndarray) -> None:
        sweep, samples = self.sweep, self.sweep.samples[site]
        clusters, folds = sweep.clusters(samples), sweep.settings.folds
        outer_train = self._fold_of[clusters] != np.arange(self._count)[:, None]
        inner = np.full(outer_train.shape, folds)
        for row, train in zip(inner, outer_train, strict=True):
            row[train] = stratified_folds(samples.labels[train], clusters[train], folds, sweep.settings.seed)
        # The last "inner fold" is the outer test set, so its model is the outer one.
        train = outer_train[:, None] & (inner[:, None] != np.arange(folds + 1)[:, None])
        flat = train.reshape(-1, len(clusters))
        logits = top_k_logits(features_DN, np.broadcast_to(samples.labels, flat.shape), flat, sweep.ks)
        logits = logits.reshape(len(sweep.ks), *train.shape)
        self._outer_logits[site] = logits[:, :, -1].copy()
        self._inner_z[site] = np.array(
            [
                concordance(held_out(logits[:, fold], inner[fold])[:, seen], samples.labels[seen], inner[fold, seen])[1]
                for fold, seen in enumerate(outer_train)
            ]
        )

    def estimate(self, cells: list[tuple[Site, int]]) -> Estimate | None:
        """`cells` are the candidates: a site and an index into the values of K."""
        parts = []
        for fold in range(self._count):
            site, k = cells[int(np.argmax([self._inner_z[site][fold, k] for site, k in cells]))]
            samples = self.sweep.samples[site]
            clusters = self.sweep.clusters(samples)
            test = self._fold_of[clusters] == fold
            logits = self._outer_logits[site][k, fold, test]
            parts.append((logits, samples.labels[test], np.full(test.sum(), fold), clusters[test]))
        logits, labels, folds, clusters = map(np.concatenate, zip(*parts, strict=True))
        return estimate(logits, labels, folds, clusters, self.sweep.settings.seed) if len(labels) else None
