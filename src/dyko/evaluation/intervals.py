"""95% confidence intervals for draws that share patients. `python -m benchmarks.coverage` checks them."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

from dyko.evaluation.bootstrap import Estimate
from dyko.evaluation.metrics import CALIBRATION_BIN_COUNT, METRICS, FloatArray

UPPER_QUANTILE = 0.975
Z = ndtri(UPPER_QUANTILE)
LOG_LOSS_INDEX, CALIBRATION_INDEX = map(list(METRICS).index, ("log_loss", "calibration_error"))


class Score(NamedTuple):
    """A value and its confidence interval. NaN represents a missing value."""

    value: float
    low: float
    high: float

    def format_text(self, signed: bool = False) -> str:
        value, low, high = (format(number, "+.3f" if signed else ".3f") for number in self)
        return "NA" if np.isnan(self.value) else f"{value} ({low}, {high})"


@np.errstate(divide="ignore", invalid="ignore", over="ignore")
def compute_intervals(estimate: Estimate) -> dict[str, Score]:
    """Return each metric of `estimate` with its interval."""
    values = estimate.values
    margins = compute_margins(
        estimate.replicates, estimate.draw_values, estimate.effective_group_count, estimate.train_fraction
    )
    max_sizes = _compute_max_sample_sizes(estimate)
    low, high = compute_wilson_limits(values, margins, max_sizes)

    class_count = len(estimate.patient_counts)
    low[LOG_LOSS_INDEX], high[LOG_LOSS_INDEX] = _compute_log_loss_limits(
        values[LOG_LOSS_INDEX], margins[LOG_LOSS_INDEX], max_sizes[LOG_LOSS_INDEX], class_count
    )
    # Sampling noise biases the calibration error of a calibrated model upward by at most this much.
    low[CALIBRATION_INDEX] -= np.sqrt(
        CALIBRATION_BIN_COUNT * (1 - 1 / class_count) / estimate.mean_test_size / (2 * np.pi)
    )
    return _build_scores(values, low.clip(0, values), np.maximum(high, values))


@np.errstate(divide="ignore", invalid="ignore")
def compute_differences(estimate: Estimate, reference: Estimate) -> dict[str, Score]:
    """Return `estimate` minus `reference`, for two methods on the same draws, with t intervals."""
    values = estimate.values - reference.values
    margins = compute_margins(
        estimate.replicates - reference.replicates,
        estimate.draw_values - reference.draw_values,
        estimate.effective_group_count,
        estimate.train_fraction,
    )
    # Add one discordant patient (after Agresti and Min), so that full agreement has a nonzero width.
    margins = np.hypot(margins, Z / _compute_max_sample_sizes(estimate))
    bounds = np.where(np.arange(len(METRICS)) == LOG_LOSS_INDEX, np.inf, 1)
    return _build_scores(values, np.maximum(values - margins, -bounds), np.minimum(values + margins, bounds))


def compute_wilson_limits(
    values: FloatArray, margins: FloatArray, max_sizes: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return Wilson's limits at the sample size that `margins` imply, after Korn and Graubard.

    A perfect score has no bootstrap variance, so `max_sizes`, from the number of patients, bounds that size.
    """
    variances = (values * (1 - values)).clip(0)
    sizes = np.where(variances > 1e-9, np.fmin(max_sizes, variances * (Z / margins) ** 2), max_sizes)
    centers = (sizes * values + Z**2 / 2) / (sizes + Z**2)
    half_widths = Z * np.sqrt(sizes * variances + Z**2 / 4) / (sizes + Z**2)
    return (centers - half_widths).clip(0, values), (centers + half_widths).clip(values, 1)


def compute_margins(
    replicates: FloatArray, draw_values: FloatArray, effective_group_count: float, train_fraction: float
) -> FloatArray:
    """Return the half-widths of t intervals from the variance of `replicates` and of `draw_values`."""
    cohort_dof = max(effective_group_count - 1, 1)
    # The bootstrap shrinks a variance by (n - 1) / (n + 1). It also ignores that a tested patient trains
    # other fits, which at worst doubles the variance, when every patient trains nearly all of them.
    cohort_variance = replicates.var(0) * (cohort_dof + 2) / cohort_dof * (1 + train_fraction)
    draw_counts = (~np.isnan(draw_values)).sum(0)
    draw_dof = np.maximum(draw_counts - 1, 1)
    deviations = draw_values - np.nansum(draw_values, 0) / draw_counts
    draw_variance = np.nansum(deviations**2, 0) / draw_dof / draw_counts
    variance = cohort_variance + draw_variance
    satterthwaite_dof = variance**2 / (cohort_variance**2 / cohort_dof + draw_variance**2 / draw_dof)
    return np.asarray(stdtrit(np.fmin(satterthwaite_dof, cohort_dof), UPPER_QUANTILE) * np.sqrt(variance))


def _compute_log_loss_limits(
    loss: float, margin: float, sample_size: float, class_count: int
) -> tuple[float, float]:
    """Return an interval for `loss` on a log scale.

    One confident error outweighs many patients, so the upper limit adds Z² uniform predictions.
    """
    adjusted = max(loss, (sample_size * loss + Z**2 * np.log(class_count)) / (sample_size + Z**2))
    return loss / np.exp(margin / max(loss, 1e-9)), adjusted * np.exp(margin / adjusted)


def _compute_max_sample_sizes(estimate: Estimate) -> FloatArray:
    """Return, for each metric, the number of Bernoulli trials with its variance under random predictions."""
    counts = estimate.patient_counts
    total, class_count = counts.sum(), len(counts)
    auc_size = class_count * (class_count - 1) / ((total + 1) / (3 * counts * (total - counts))).sum()
    balanced_size = class_count**2 / (1 / counts).sum()
    # A cross-validated ranking varies more than that of a fixed model.
    auc_size /= 1 + estimate.train_fraction / 2
    return np.array([auc_size, balanced_size, balanced_size, total, total, total])


def _build_scores(values: FloatArray, low: FloatArray, high: FloatArray) -> dict[str, Score]:
    rows = np.transpose([values, low, high]).tolist()
    return {metric: Score(*row) for metric, row in zip(METRICS, rows, strict=True)}
