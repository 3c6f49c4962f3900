"""Error rates that are counted on the held-out training patients, with no model of the logits."""

import math

import numpy as np
from scipy.special import betaincinv

from dyko.classifier.calibration import FloatArray, HoldoutLogits

CONFIDENCE_LEVEL = 0.9  # of the one-sided Clopper-Pearson limit


def compute_margins(logits: FloatArray) -> FloatArray:
    """Return the difference (n,) between the two largest of `logits` (n, C)."""
    ordered = np.sort(logits, axis=1)
    return ordered[:, -1] - ordered[:, -2]


def find_margin_threshold(holdout: HoldoutLogits, error_rate: float) -> float:
    """Return the lowest margin above which the errors of `holdout` have an upper limit within `error_rate`.

    Each patient is one trial. The result is infinite if no margin qualifies.
    """
    margins, weights = compute_margins(holdout.logits), holdout.compute_weights()
    is_correct = holdout.logits.argmax(1) == holdout.targets
    for threshold in np.unique(np.r_[0.0, margins])[:-1]:
        is_above = margins > threshold
        error_count, correct_count = weights @ (is_above & ~is_correct), weights @ (is_above & is_correct)
        if correct_count and betaincinv(error_count + 1, correct_count, CONFIDENCE_LEVEL) <= error_rate:
            return float(threshold)
    return math.inf


def compute_pairwise_error_rates(holdout: HoldoutLogits) -> FloatArray:
    """Return the balanced error rate (C, C) of `holdout` in choosing between each two classes."""
    logits, targets = holdout.logits, holdout.targets
    memberships = np.eye(logits.shape[1])[targets] * holdout.compute_weights()[:, None]
    exceeds_target = logits > logits[np.arange(len(logits)), targets, None]
    rates = (memberships / memberships.sum(0)).T @ exceeds_target
    return np.asarray((rates + rates.T) / 2)
