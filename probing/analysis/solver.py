"""Many small L2 logistic regressions at once. Shapes: B problems, K features, N samples."""

import numpy as np

from probing.probe import sigmoid

TOLERANCE = 1e-4
"""On the norm of the mean gradient. scikit-learn's default puts the same bound on its largest entry only."""
_MAX_NEWTON_STEPS = 200
_MAX_CG_STEPS = 60
_CG_REDUCTION = 0.2


def fit_logistic(
    design_BKN: np.ndarray, target_BN: np.ndarray, train_BN: np.ndarray, tolerance: float = TOLERANCE
) -> tuple[np.ndarray, np.ndarray]:
    """Minimise `|w|^2 / 2 + the log loss summed over training samples`: scikit-learn's objective at C=1.

    The last feature must be all ones; its weight is the intercept and is not penalised. Returns the weights `[B, K]`
    and the logits `[B, N]` of all samples, held-out ones too.

    This is Newton's method with each step solved by conjugate gradients, which never forms a Hessian: a step costs
    O(KN) and not O(K^2 N). Each problem stops by its own criterion, so its batch does not change its answer.
    """
    dtype = design_BKN.dtype
    target, train = target_BN.astype(dtype), train_BN.astype(dtype)
    penalty = np.ones(design_BKN.shape[1], dtype)
    penalty[-1] = 0
    weights, logits = np.zeros(design_BKN.shape[:2], dtype), np.zeros(target.shape, dtype)
    enough = (tolerance * train.sum(1)) ** 2
    for _ in range(_MAX_NEWTON_STEPS):
        probability = sigmoid(logits)
        gradient = _times(design_BKN, train * (probability - target)) + penalty * weights
        unsolved = np.vecdot(gradient, gradient) > enough
        if not unsolved.any():
            return weights, logits
        gradient *= unsolved[:, None]
        step, moved = _newton_step(design_BKN, train * probability * (1 - probability), penalty, gradient)

        # Newton can overshoot where the curvature rises. Halve until the slope along the step is nearly flat or down.
        length, limit = np.ones((len(step), 1), dtype), -0.5 * np.vecdot(gradient, step)
        for _ in range(30):
            slope = np.vecdot(train * (sigmoid(logits + length * moved) - target), moved)
            too_far = slope + np.vecdot(penalty * (weights + length * step), step) > limit
            if not too_far.any():
                break
            length[too_far] /= 2
        weights += length * step
        logits += length * moved
    raise ArithmeticError(f"Logistic regression did not converge in {_MAX_NEWTON_STEPS} steps.")


def _times(design_BKN: np.ndarray, vector_BN: np.ndarray) -> np.ndarray:
    return (design_BKN @ vector_BN[:, :, None])[:, :, 0]


def _newton_step(
    design_BKN: np.ndarray, curvature_BN: np.ndarray, penalty_K: np.ndarray, gradient_BK: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Roughly solve `Hessian @ step = -gradient`. Returns the step and what it adds to the logits."""
    step, moved = np.zeros_like(gradient_BK), np.zeros_like(curvature_BN)
    residual, search = -gradient_BK, -gradient_BK
    norm = np.vecdot(residual, residual)
    goal = _CG_REDUCTION**2 * norm
    for _ in range(_MAX_CG_STEPS):
        active = norm > goal
        if not active.any():
            break
        projected = (search[:, None, :] @ design_BKN)[:, 0]
        curved = _times(design_BKN, curvature_BN * projected) + penalty_K * search
        length = (active * norm / (np.vecdot(search, curved) + 1e-30))[:, None]
        step += length * search
        moved += length * projected
        residual -= length * curved
        previous, norm = norm, np.vecdot(residual, residual)
        search = residual + (active * norm / (previous + 1e-30))[:, None] * search
    return step, moved
