"""Fit the probe that an analysis chose on all samples, calibrate it, and derive its directions."""

import hashlib

import numpy as np

from probing.analysis import fitting
from probing.analysis.details import l1_weights
from probing.analysis.samples import LabelledRows
from probing.analysis.sweep import Sweep
from probing.dataset import ActivationDataset, Site
from probing.probe import DirectionKind, Probe, ProbeCard, direction_key
from probing.report import Report


def train_probe(dataset: ActivationDataset, report: Report) -> Probe:
    """The report's best site and K as a probe. `dataset` is the one the report was made from."""
    best, rows = report.best, LabelledRows(dataset, report.settings)
    site = Site(best.layer, best.position)
    sweep = Sweep(rows, report.settings.model_copy(update={"layers": (site.layer,), "positions": (site.position,)}))
    samples = sweep.samples[site]
    vectors = rows.vectors(site, samples.rows)
    pooled = samples.pool(vectors)
    features, labels = fitting.by_dimension(pooled), samples.labels[None]
    everything = np.ones_like(labels)

    dims = fitting.top_dimensions(features, labels, everything, best.k)
    fit = fitting.fit_dimensions(features, dims, labels, everything)
    difference = fitting.mean_differences(features, labels, everything)[0]
    weights, top_k = np.zeros((2, dataset.width), np.float32)
    weights[dims[0]], top_k[dims[0]] = fit.weights_BK[0], difference[dims[0]]
    slope, offset = _calibration(
        fitting.cross_validate(features, labels, sweep.folds[site], [best.k])[0, 0], samples.labels
    )
    intercept = fit.logits_BN.mean()  # Standardised features have mean zero.

    found: dict[DirectionKind, np.ndarray] = {
        "probe": weights,
        "top_k": top_k,
        "l1": l1_weights(features.T, samples.labels),
        "mean_difference": difference,
    }
    directions = {
        kind: (v / np.linalg.norm(v.astype(float))).astype(np.float32) for kind, v in found.items() if v.any()
    }
    # A sequence's first token has a norm far above the rest, and would be most of any deviation.
    later = rows.tokens[samples.rows] > 0
    spread = later if later.any() else ~later
    instances = [rows.instance_ids[number] for number in samples.instances]
    digest = hashlib.sha256(repr(instances).encode() + labels.tobytes())
    digest.update(np.ascontiguousarray(pooled).data)
    card = ProbeCard(
        label=rows.label,
        width=dataset.width,
        verdict=report.verdict,
        reason=report.reason,
        metrics=best,
        settings=report.settings,
        data_hash=digest.hexdigest(),
        instances=tuple(sorted(set(instances))),
        environment=dict(dataset.environment),
        sigmas={kind: float((vectors @ direction)[spread].std()) for kind, direction in directions.items()},
    )
    tensors = {
        "weights": weights,
        "centre": pooled.mean(0, dtype=np.float64).astype(np.float32),
        "calibration": np.array([slope, slope * intercept + offset], np.float32),
    }
    return Probe(card, tensors | {direction_key(kind): direction for kind, direction in directions.items()})


def _calibration(held_out_N: np.ndarray, labels_N: np.ndarray) -> tuple[float, float]:
    """Platt's slope and offset, from held-out logits. A probe that ranks backwards gets the base rate."""
    positives, negatives = labels_N.sum(), (~labels_N).sum()
    target = np.where(labels_N, (positives + 1) / (positives + 2), 1 / (negatives + 2))
    slope, offset = fitting.fit_columns(held_out_N[None], target, np.ones((1, len(target)), bool))[0][0]
    return (float(slope), float(offset)) if slope > 0 else (0.0, float(np.log(positives / negatives)))
