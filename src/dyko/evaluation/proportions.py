"""Proportions among subsets of pooled predictions, such as the detected fraction of the positives."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dyko.evaluation.bootstrap import count_samples, sample_bootstrap_weights
from dyko.evaluation.intervals import Score, compute_margins, compute_wilson_limits
from dyko.evaluation.metrics import ScoringUnits, TestPredictions, pool_predictions


@np.errstate(divide="ignore", invalid="ignore")
def estimate_proportions(
    units: ScoringUnits,
    predictions: Sequence[TestPredictions],
    is_member: NDArray[np.bool_],
    is_success: NDArray[np.bool_],
    train_fraction: float = 0,
) -> list[Score]:
    """Estimate the fraction of successes in each subset, with a 95% interval. A unit counts once in total.

    Args:
        units: The slides or patients.
        predictions: The predictions of one or more fits, which have n rows together.
        is_member: Whether each row belongs to each subset (n, subsets).
        is_success: Whether each row is a success (n, subsets) or (n, 1).
        train_fraction: The fraction of the cohort that one fit was trained on.

    Returns:
        A score for each subset. That of an empty subset is NaN.
    """
    unit_indices, _, weights = pool_predictions(predictions)
    counts = np.stack([is_member & is_success, is_member], -1) * weights[:, None, None]

    def sum_counts(indices: NDArray[np.int64], size: int) -> NDArray[np.float64]:
        sums = np.zeros((size, *counts.shape[1:]))
        np.add.at(sums, indices, counts)
        return sums

    group_counts = sum_counts(units.group_indices[unit_indices], units.group_count)
    totals = np.tensordot(sample_bootstrap_weights(units.group_count), group_counts, 1)
    ratios = totals[..., 0] / totals[..., 1]
    values, member_totals = ratios[0].clip(0, 1), totals[0, :, 1]

    # A fit's share of a ratio's error is linear in its counts, even if its own subset is empty.
    fit_indices = np.repeat(np.arange(len(predictions)), [len(indices) for indices, _ in predictions])
    successes, members = np.moveaxis(sum_counts(fit_indices, len(predictions)), -1, 0)
    draw_values = values + (successes - values * members) * len(predictions) / member_totals
    _, effective_group_count = count_samples(units, predictions)
    margins = compute_margins(ratios[1:], draw_values, effective_group_count, train_fraction)

    patient_indices = units.patient_indices[unit_indices]
    patient_counts = sum_counts(patient_indices, int(patient_indices.max()) + 1)[..., 1].clip(max=1).sum(0)
    low, high = compute_wilson_limits(values, margins, patient_counts)
    return [Score(*row) for row in np.transpose([values, low, high]).tolist()]
