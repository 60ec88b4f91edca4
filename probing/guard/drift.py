"""Whether a probe's canaries, computed again, still get the scores they had."""

import numpy as np

from probing.probe import Probe
from probing.settings import Record

CANARIES = "canaries"
LARGEST_SHIFT = 0.10
"""Rounding in bfloat16 alone reaches 0.04 on SmolLM2-360M."""
SMALLEST_COSINE = 0.99


class Drift(Record):
    """Medians over the canaries: 16-bit rounding throws the odd vector far off, while real drift moves them all."""

    cosine: float
    score_shift: float
    """How far the probability of a trace at 0.5 would move. A canary's own score may be saturated, and hide it."""

    @property
    def tolerable(self) -> bool:
        return self.score_shift <= LARGEST_SHIFT and self.cosine >= SMALLEST_COSINE

    def __str__(self) -> str:
        return (
            f"cosine {self.cosine:.4f} (at least {SMALLEST_COSINE} is needed), "
            f"scores move by {self.score_shift:.3f} (at most {LARGEST_SHIFT})"
        )


def measure_drift(probe: Probe, fresh_ND: np.ndarray) -> Drift:
    stored, fresh = probe.tensors[CANARIES].astype(np.float64), np.asarray(fresh_ND, np.float64)
    norms = np.linalg.norm(stored, axis=1) * np.linalg.norm(fresh, axis=1)
    cosines = np.vecdot(stored, fresh) / np.maximum(norms, np.finfo(float).tiny)
    shifts = probe.tensors["calibration"][0] * np.abs(probe.logits(fresh) - probe.logits(stored))
    return Drift(cosine=np.median(cosines), score_shift=np.tanh(np.median(shifts) / 2) / 2)
