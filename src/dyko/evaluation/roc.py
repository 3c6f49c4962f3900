"""One-vs-rest ROC curves, on a fixed grid so that those of several fits can be averaged."""

from collections.abc import Sequence

import numpy as np

from dyko.evaluation.metrics import FloatArray, ScoringUnits, TestPredictions, pool_predictions

FALSE_POSITIVE_RATES = np.linspace(0, 1, 101)


def compute_roc_curve(
    units: ScoringUnits, predictions: Sequence[TestPredictions], positive_class: int
) -> FloatArray | None:
    """Return the sensitivity at FALSE_POSITIVE_RATES, or None if there are no positives or no negatives."""
    unit_indices, probabilities, weights = pool_predictions(predictions)
    is_positive = units.targets[unit_indices] == positive_class
    if is_positive.all() or not is_positive.any():
        return None
    _, ranks = np.unique(-probabilities[:, positive_class], return_inverse=True)
    false_positives, true_positives = (
        np.r_[0, np.bincount(ranks, weights * mask).cumsum()] for mask in (~is_positive, is_positive)
    )
    rates = false_positives / false_positives[-1], true_positives / true_positives[-1]
    return np.asarray(np.interp(FALSE_POSITIVE_RATES + 1e-9, *rates))
