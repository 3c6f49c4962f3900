"""Every score of one model's predictions, from plain arrays."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from dyko.evaluation.bootstrap import average_draws
from dyko.evaluation.class_scores import compute_class_scores
from dyko.evaluation.folds import LabeledSlide
from dyko.evaluation.intervals import Score, compute_intervals
from dyko.evaluation.metrics import ScoringUnits
from dyko.evaluation.reliability import compute_reliability


@dataclass(frozen=True, eq=False)
class ArrayScores:
    scores: dict[str, Score]  # by the keys of METRICS
    class_scores: pd.DataFrame  # see `compute_class_scores`
    reliability: pd.DataFrame  # see `compute_reliability`


def score_arrays(
    labels: Sequence[str],
    probabilities: ArrayLike,
    classes: Sequence[str],
    patients: Sequence[str] | None = None,
    *,
    cross_validated: bool = False,
) -> ArrayScores:
    """Score at least one slide, with 95% intervals that resample patients.

    Args:
        labels: Each slide's class.
        probabilities: The predictions (slides, classes).
        classes: The class of each column.
        patients: Each slide's patient. By default, each slide is a patient.
        cross_validated: Whether each slide was predicted by a fit on the others, which widens the intervals.

    Returns:
        The six metrics, the scores of each class, and the reliability table.
    """
    slide_ids = [str(index) for index in range(len(labels))]
    groups = slide_ids if patients is None else patients
    slides = list(map(LabeledSlide, slide_ids, labels, groups, groups, strict=True))
    units = ScoringUnits("slide", slides, classes)
    predictions = [units.aggregate_predictions(slide_ids, np.asarray(probabilities, float))]
    arguments = units, predictions, float(cross_validated)
    return ArrayScores(
        compute_intervals(average_draws(*arguments)),
        compute_class_scores(*arguments),
        compute_reliability(*arguments),
    )
