"""How far a model's probabilities can be trusted: a posterior over recalibrations of its logits."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

type FloatArray = NDArray[np.float64]
type IntArray = NDArray[np.int64]

SCALE_PRIOR_STD = 0.5  # around 1
BIAS_PRIOR_STD = 0.7  # around 0


@dataclass(frozen=True, eq=False)
class HoldoutLogits:
    """The logits of training slides, each from a fit without its patient."""

    logits: FloatArray  # (n, C)
    targets: IntArray  # (n,)
    patient_indices: IntArray  # (n,)

    def count_patients(self) -> IntArray:
        """Return the number of patients (C,) of each class."""
        pairs = np.unique(np.stack([self.targets, self.patient_indices]), axis=1)
        return np.bincount(pairs[0], minlength=self.logits.shape[1])

    def compute_weights(self) -> FloatArray:
        """Return weights (n,) that sum to 1 for each patient."""
        return np.asarray(1 / np.bincount(self.patient_indices)[self.patient_indices])


def sample_recalibrations(holdout: HoldoutLogits, draw_count: int, rng: np.random.Generator) -> FloatArray:
    """Draw rows (scale, bias of each class) such that softmax(scale·logits + bias) fits `holdout`.

    This is the Laplace approximation of a Bayesian logistic regression with its prior at the identity.
    The class frequencies of `holdout` enter as an offset, so the recalibrations assume equal classes too.
    """
    (row_count, class_count), weights = holdout.logits.shape, holdout.compute_weights()
    offsets = np.log(np.bincount(holdout.targets, weights, class_count).clip(0.5))
    identity = np.eye(class_count)
    design = np.dstack([holdout.logits, np.broadcast_to(identity, (row_count, class_count, class_count))])
    prior_mean = np.r_[1.0, np.zeros(class_count)]
    prior_precision = np.r_[SCALE_PRIOR_STD, np.full(class_count, BIAS_PRIOR_STD)] ** -2

    def compute_loss_and_gradient(parameters: FloatArray) -> tuple[float, FloatArray]:
        log_probabilities = log_softmax(design @ parameters + offsets, axis=1)
        residuals = np.exp(log_probabilities) - identity[holdout.targets]
        penalty_gradient = prior_precision * (parameters - prior_mean)
        log_likelihood = weights @ log_probabilities[np.arange(row_count), holdout.targets]
        return (
            penalty_gradient @ (parameters - prior_mean) / 2 - log_likelihood,
            penalty_gradient + np.einsum("n,nc,nck->k", weights, residuals, design),
        )

    mode = minimize(compute_loss_and_gradient, prior_mean, jac=True).x
    probabilities = softmax(design @ mode + offsets, axis=1)
    centered = design - probabilities[:, None] @ design
    rows = (centered * np.sqrt(weights[:, None] * probabilities)[..., None]).reshape(-1, len(mode))
    covariance = np.linalg.inv(np.diag(prior_precision) + rows.T @ rows)
    noise = rng.standard_normal((draw_count // 2, len(mode))) @ np.linalg.cholesky(covariance).T
    draws: FloatArray = mode + np.concatenate([noise, -noise])  # antithetic, so that no class is favored
    draws[:, 0] = draws[:, 0].clip(0)
    return draws
