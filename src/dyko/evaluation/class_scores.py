"""Sensitivity, specificity and predictive values of each class against the rest."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import pandas as pd

from dyko.evaluation.intervals import Score
from dyko.evaluation.metrics import ScoringUnits, TestPredictions, pool_predictions
from dyko.evaluation.proportions import estimate_proportions
from dyko.evaluation.schema import CLASS_SCORE_COLUMNS

CLASS_METRICS = {"sensitivity": "Sensitivity", "specificity": "Specificity", "ppv": "PPV", "npv": "NPV"}


def compute_class_scores(
    units: ScoringUnits, predictions: Sequence[TestPredictions], train_fraction: float = 0
) -> pd.DataFrame:
    """Score the most probable class. Predictive values hold at the class prevalence of `units`.

    Args:
        units: The slides or patients.
        predictions: The predictions of one or more fits.
        train_fraction: The fraction of the cohort that one fit was trained on.

    Returns:
        The columns class, metric, value, low and high: a row for each class and each of CLASS_METRICS, with
        its 95% interval. A value whose denominator is zero is NaN.
    """
    unit_indices, probabilities, _ = pool_predictions(predictions)
    one_hot = np.eye(len(units.classes), dtype=bool)
    is_labeled, is_predicted = one_hot[units.targets[unit_indices]], one_hot[probabilities.argmax(1)]
    is_member = np.stack([is_labeled, ~is_labeled, is_predicted, ~is_predicted], -1)
    is_success = np.repeat(is_labeled == is_predicted, len(CLASS_METRICS), axis=1)
    scores = estimate_proportions(
        units, predictions, is_member.reshape(is_success.shape), is_success, train_fraction
    )
    keys = product(units.classes, CLASS_METRICS)
    rows = [(*key, *score) for key, score in zip(keys, scores, strict=True)]
    return pd.DataFrame(rows, columns=list(CLASS_SCORE_COLUMNS))


def format_class_scores(scores: pd.DataFrame) -> pd.DataFrame:
    """Return the `scores` of one model as text, with a row for each class and a column for each metric."""
    cells: dict[str, dict[str, str]] = {}
    for label, metric, *score in scores[list(CLASS_SCORE_COLUMNS)].to_numpy(object):
        cells.setdefault(label, {})[CLASS_METRICS[metric]] = Score(*score).format_text()
    return pd.DataFrame.from_dict(cells, orient="index")
