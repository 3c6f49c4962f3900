"""Which of a cohort's predictions are confident, at the cohort's class prevalence."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from dyko.classifier.calibration import FloatArray, HoldoutLogits, sample_recalibrations
from dyko.classifier.error_bounds import compute_margins, compute_pairwise_error_rates, find_margin_threshold
from dyko.classifier.model_file import ModelHeader
from dyko.classifier.prediction import Prediction
from dyko.classifier.prevalence import (
    Prevalence,
    PrevalenceOption,
    PrevalenceSource,
    estimate_prevalence,
    parse_prevalence,
)
from dyko.core.errors import InputError, format_truncated_list

DEFAULT_ERROR_RATE = 0.1
DRAW_COUNT = 128
MIN_DRAW_FRACTION = 0.9  # of the posterior draws, in which a confident prediction meets the error rate
# Held-out training patients are easier than patients of new sites.
SITE_SHIFT_FACTOR = 0.75  # on the logits, and on the limit of the pairwise error rates
MIN_PROBABILITY = 1e-12
UNCALIBRATED_NOTE = (
    "This model was fitted without labels, so its probabilities are uncalibrated: they only rank the slides. "
    "No prediction is confident."
)


@dataclass(frozen=True, eq=False)
class CohortConfidence:
    """The `prevalence` that was used, whether each prediction `is_confident` (n,), and the `notes`."""

    prevalence: Prevalence
    is_confident: NDArray[np.bool_]
    notes: tuple[str, ...]


def validate_confidence_options(
    header: ModelHeader, prevalence: PrevalenceOption, error_rate: float
) -> FloatArray | None:
    """Refuse an invalid `prevalence` or `error_rate`, and return the given fractions (classes,), if any."""
    if not (isinstance(error_rate, float) and 0.001 <= error_rate < 0.5):
        raise InputError(f"`error_rate` must be at least 0.001 and below 0.5, not {error_rate!r}.")
    return parse_prevalence(prevalence, [str(label) for label in header.classes])


def assess_confidence(
    header: ModelHeader,
    predictions: Sequence[Prediction],
    prevalence: PrevalenceOption = None,
    error_rate: float = DEFAULT_ERROR_RATE,
) -> CohortConfidence:
    """Resolve the prevalence of a cohort, and mark its confident predictions.

    Args:
        header: The header of the model.
        predictions: The model's predictions for the whole cohort.
        prevalence: Fractions by class, "equal", or None to estimate them.
        error_rate: The largest probability of error of a confident prediction.

    Returns:
        The result. Unfamiliar and training slides are never confident, and are left out of the estimate.
    """
    classes = [str(label) for label in header.classes]
    fractions = validate_confidence_options(header, prevalence, error_rate)
    probabilities = np.reshape([prediction.probabilities for prediction in predictions], (-1, len(classes)))
    logits = np.log(probabilities.clip(MIN_PROBABILITY))
    is_eligible = np.array(
        [not (prediction.unfamiliar or prediction.seen) for prediction in predictions], bool
    )
    holdout, rng = _extract_holdout_logits(header), np.random.default_rng(0)
    recalibrations = sample_recalibrations(holdout, DRAW_COUNT, rng)

    if fractions is None and header.calibrated and is_eligible.any():
        used = estimate_prevalence(logits[is_eligible], recalibrations, rng)
    else:
        values = np.full(len(classes), 1 / len(classes)) if fractions is None else fractions
        source: PrevalenceSource = "equal" if fractions is None or isinstance(prevalence, str) else "given"
        used = Prevalence(source, values, np.tile(values, (DRAW_COUNT, 1)))

    if note := _describe_missing_evidence(header, holdout, error_rate):
        return CohortConfidence(used, np.zeros_like(is_eligible), (used.describe(classes), note))
    # A new site can move its slides past any margin, so a large margin does not excuse a confusable class.
    is_separable = compute_pairwise_error_rates(holdout).max(1) <= SITE_SHIFT_FACTOR * error_rate
    predicted = logits.argmax(1)
    is_confident = (
        is_eligible
        & is_separable[predicted]
        & ((logits + np.log(used.values)).argmax(1) == predicted)
        & (compute_margins(logits) > find_margin_threshold(holdout, error_rate))
        & _meets_error_rate(logits, recalibrations, used.draws, error_rate)
        # A shift of all logits resembles a change of prevalence, so the prevalence must not add confidence.
        & _meets_error_rate(logits, recalibrations, np.ones_like(used.draws), error_rate)
    )
    note = (
        f"{is_confident.sum()} of {len(is_confident)} predictions are confident: each is estimated to be "
        f"wrong with a probability of at most {100 * error_rate:g}%."
    )
    if not is_separable.all():
        names = format_truncated_list([classes[index] for index in np.flatnonzero(~is_separable)])
        note += f" Cross-validation confuses {names} too often for any of them to be confident."
    return CohortConfidence(used, is_confident, (used.describe(classes), note))


def _extract_holdout_logits(header: ModelHeader) -> HoldoutLogits:
    slides = [slide for slide in (header.training.slides if header.training else ()) if slide.holdout_logits]
    return HoldoutLogits(
        np.reshape([slide.holdout_logits or () for slide in slides], (-1, len(header.classes))),
        np.array([slide.class_index for slide in slides], np.int64),
        np.array([slide.patient_index for slide in slides], np.int64),
    )


def _describe_missing_evidence(header: ModelHeader, holdout: HoldoutLogits, error_rate: float) -> str | None:
    """Return why the model's labels cannot support `error_rate`, or None if they can."""
    if not header.calibrated:
        return UNCALIBRATED_NOTE
    # Fewer patients could not reveal that a class has this error rate.
    required_count, counts = math.ceil(1 / error_rate - 1e-9), holdout.count_patients()
    prefix = f"No prediction is confident: an `error_rate` of {error_rate:g} needs"
    if counts.min() < required_count:
        return (
            f"{prefix} cross-validated predictions for {required_count} training patients per class, and "
            f"this model stores {counts.min()} for {header.classes[counts.argmin()]}."
        )
    if find_margin_threshold(holdout, error_rate) == math.inf:
        return f"{prefix} more training patients, or fewer errors in their cross-validation."
    return None


def _meets_error_rate(
    logits: FloatArray, recalibrations: FloatArray, prevalence_draws: FloatArray, error_rate: float
) -> NDArray[np.bool_]:
    """Return whether the top class of each of `logits` (n, C) meets `error_rate` in nearly all draws."""
    predicted = logits.argmax(1)
    pass_counts = np.zeros(len(logits))
    for (scale, *biases), fractions in zip(recalibrations, prevalence_draws, strict=True):
        probabilities = softmax(SITE_SHIFT_FACTOR * (scale * logits + biases) + np.log(fractions), axis=1)
        pass_counts += probabilities[np.arange(len(logits)), predicted] >= 1 - error_rate
    return pass_counts >= MIN_DRAW_FRACTION * len(recalibrations)
