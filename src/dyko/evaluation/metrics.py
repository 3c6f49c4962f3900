"""The six metrics, for slides or patients, under many weightings of the same predictions at once."""

from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dyko.evaluation.aggregation import aggregate_probabilities
from dyko.evaluation.folds import LabeledSlide

type FloatArray = NDArray[np.float64]
type IntArray = NDArray[np.int64]
type Level = Literal["slide", "patient"]

LEVELS: tuple[Level, ...] = ("slide", "patient")
METRICS = {
    "auc": "AUC",
    "f1": "Macro F1",
    "balanced_accuracy": "Balanced accuracy",
    "accuracy": "Accuracy",
    "log_loss": "Log loss",
    "calibration_error": "Calibration error",
}
LOWER_IS_BETTER = ("log_loss", "calibration_error")
CALIBRATION_BIN_COUNT = 10
MIN_PROBABILITY = 1e-7


class TestPredictions(NamedTuple):
    """The predictions of one fit."""

    unit_indices: IntArray  # (n,)
    probabilities: FloatArray  # (n, classes)


class ScoringUnits:
    """The slides or the patients of a cohort. A patient with slides of two classes is two units."""

    def __init__(self, level: Level, slides: Collection[LabeledSlide], classes: Sequence[str]) -> None:
        keys = {slide.id: (slide.id if level == "slide" else slide.patient, slide.label) for slide in slides}
        first_slide_by_key = {keys[slide.id]: slide for slide in sorted(slides, reverse=True)}
        index_by_key = {key: index for index, key in enumerate(sorted(first_slide_by_key))}
        first_slides = [first_slide_by_key[key] for key in index_by_key]
        self._index_by_slide_id = {slide_id: index_by_key[key] for slide_id, key in keys.items()}
        self.classes, self.ids = classes, [unit_id for unit_id, _ in index_by_key]
        self.slide_counts = np.bincount(list(self._index_by_slide_id.values()))
        self.targets = np.array([classes.index(slide.label) for slide in first_slides])
        self.patient_indices = np.unique([slide.patient for slide in first_slides], return_inverse=True)[1]
        self.group_indices = np.unique([slide.group for slide in first_slides], return_inverse=True)[1]
        self.group_count = int(self.group_indices.max()) + 1

    def aggregate_predictions(
        self, slide_ids: Sequence[str], probabilities: FloatArray, focal_classes: Collection[int] = ()
    ) -> TestPredictions:
        """Combine the `probabilities` (slides, classes) of `slide_ids` within each unit."""
        indices = [self._index_by_slide_id[slide_id] for slide_id in slide_ids]
        unit_indices, rows = np.unique(indices, return_inverse=True)
        return TestPredictions(unit_indices, aggregate_probabilities(probabilities, rows, focal_classes))


def pool_predictions(predictions: Sequence[TestPredictions]) -> tuple[IntArray, FloatArray, FloatArray]:
    """Concatenate `predictions` into unit indices, probabilities and weights that sum to 1 for each unit."""
    unit_indices, probabilities = (np.concatenate(arrays) for arrays in zip(*predictions, strict=True))
    return unit_indices, probabilities, 1 / np.bincount(unit_indices)[unit_indices]


def compute_metrics(targets: IntArray, probabilities: FloatArray, weights: FloatArray) -> FloatArray:
    """Compute every metric under each row of `weights`.

    Args:
        targets: Class indices (n,).
        probabilities: Predicted probabilities (n, classes).
        weights: Positive sample weights (weightings, n).

    Returns:
        Values (weightings, 6) in the order of METRICS. The first three are NaN if a class is absent.
    """
    one_hot = np.eye(probabilities.shape[1])
    predicted = probabilities.argmax(1)
    is_correct = predicted == targets
    weights = weights / weights.sum(1, keepdims=True)
    support, predicted_support = weights @ one_hot[targets], weights @ one_hot[predicted]
    true_positives = weights @ (one_hot[targets] * is_correct[:, None])
    values = np.full((len(weights), len(METRICS)), np.nan)
    if support[0].all():
        aucs = [
            _compute_auc(targets == index, probabilities[:, index], weights)
            for index in get_positive_classes(len(one_hot))
        ]
        values[:, 0] = np.mean(aucs, axis=0)
        values[:, 1] = (2 * true_positives / (support + predicted_support)).mean(1)
        values[:, 2] = (true_positives / support).mean(1)
    values[:, 3] = true_positives.sum(1)
    values[:, 4] = weights @ -np.log(probabilities[np.arange(len(targets)), targets].clip(MIN_PROBABILITY))
    values[:, 5] = _compute_calibration_error(probabilities.max(1), is_correct, weights)
    return values


def get_positive_classes(class_count: int) -> range:
    """Return the classes whose one-vs-rest AUCs are averaged. Two classes share one AUC."""
    return range(1 if class_count == 2 else 0, class_count)


def assign_confidence_bins(confidence: FloatArray) -> IntArray:
    """Return the index of the equal-width bin of each probability in `confidence`."""
    return (confidence * CALIBRATION_BIN_COUNT).astype(int).clip(max=CALIBRATION_BIN_COUNT - 1)


def _compute_auc(is_positive: NDArray[np.bool_], scores: FloatArray, weights: FloatArray) -> FloatArray:
    """Return the weighted fraction of (positive, negative) pairs that `scores` orders; a tie counts half."""
    negatives = np.flatnonzero(~is_positive)
    negatives = negatives[scores[negatives].argsort()]
    cumulative = np.zeros((len(weights), len(negatives) + 1))
    weights[:, negatives].cumsum(1, out=cumulative[:, 1:])
    left, right = (scores[negatives].searchsorted(scores[is_positive], side) for side in ("left", "right"))
    positive_weights = weights[:, is_positive]
    concordant = (positive_weights * (cumulative[:, left] + cumulative[:, right])).sum(1)
    return np.asarray(concordant / (2 * positive_weights.sum(1) * cumulative[:, -1]))


def _compute_calibration_error(
    confidence: FloatArray, is_correct: NDArray[np.bool_], weights: FloatArray
) -> FloatArray:
    """Return the expected calibration error of `confidence` over equal-width bins."""
    bins = assign_confidence_bins(confidence)
    residuals = np.eye(CALIBRATION_BIN_COUNT)[bins] * (confidence - is_correct)[:, None]
    return np.asarray(np.abs(weights @ residuals).sum(1))
