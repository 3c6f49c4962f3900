"""The data of a reliability diagram: how often predictions of each confidence are correct."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from dyko.evaluation.metrics import ScoringUnits, TestPredictions, assign_confidence_bins, pool_predictions
from dyko.evaluation.proportions import estimate_proportions


def compute_reliability(
    units: ScoringUnits, predictions: Sequence[TestPredictions], train_fraction: float = 0
) -> pd.DataFrame:
    """Bin `predictions` by their top probability, as the calibration error does.

    Args:
        units: The slides or patients.
        predictions: The predictions of one or more fits.
        train_fraction: The fraction of the cohort that one fit was trained on.

    Returns:
        A row for each nonempty bin: its mean confidence, its accuracy with the limits low and high of a 95%
        interval, and its count of units. A unit that was tested repeatedly is divided among its bins.
    """
    unit_indices, probabilities, weights = pool_predictions(predictions)
    confidence = probabilities.max(1)
    bins = assign_confidence_bins(confidence)
    is_member = bins[:, None] == np.unique(bins)
    is_correct = probabilities.argmax(1) == units.targets[unit_indices]
    scores = estimate_proportions(units, predictions, is_member, is_correct[:, None], train_fraction)
    counts = weights @ is_member
    frame = pd.DataFrame(scores, columns=["accuracy", "low", "high"]).assign(count=counts)
    frame.insert(0, "confidence", (weights * confidence) @ is_member / counts)
    return frame
