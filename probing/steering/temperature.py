"""The change of softmax temperature that best imitates a change of distribution."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq

LARGEST_SCALE = 20.0


@dataclass(frozen=True)
class TemperatureFit:
    scale: float
    """What the logits are multiplied by: one over the temperature."""
    divergence: float
    """KL(steered || unsteered), summed over the rows."""
    unexplained: float
    """KL(steered || tempered), summed over the rows."""


def tempered(logprobs_V: np.ndarray, scale: float) -> np.ndarray:
    """Log-probabilities along the last axis after the logits are multiplied by `scale`."""
    logits = scale * (logprobs_V - logprobs_V.max(-1, keepdims=True))
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def fit_temperature(unsteered_PV: np.ndarray, steered_PV: np.ndarray) -> TemperatureFit:
    """One scale for all P distributions, which minimises KL(steered || tempered).

    That is convex in the scale, and least where both give the unsteered log-probability the same mean.
    """
    probs_PV = np.exp(steered_PV)
    logits_PV = unsteered_PV - unsteered_PV.max(-1, keepdims=True)

    def mean_logit(weights_PV: np.ndarray) -> float:
        return float(((weights_PV * logits_PV).sum(-1) / weights_PV.sum(-1)).sum())

    def slope(scale: float) -> float:
        # The floor keeps exp away from subnormal numbers, which are many times slower.
        return mean_logit(np.exp(np.maximum(scale * logits_PV, -60))) - wanted

    def divergence(scale: float) -> float:
        return max(float((probs_PV * (steered_PV - tempered(unsteered_PV, scale))).sum(dtype=np.float64)), 0.0)

    wanted = mean_logit(probs_PV)
    at_one = slope(1.0)
    end = 0.0 if at_one > 0 else LARGEST_SCALE
    scale = 1.0
    if abs(at_one) > 1e-6:
        scale = end if slope(end) * at_one > 0 else brentq(slope, 1.0, end, xtol=1e-4)
    total = divergence(1.0)
    return TemperatureFit(scale, total, min(divergence(scale), total))
