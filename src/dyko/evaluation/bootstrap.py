"""Metrics over many draws, with Bayesian bootstrap replicates that reweight the tested groups."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from dyko.evaluation.design import Design
from dyko.evaluation.folds import Draw
from dyko.evaluation.metrics import (
    FloatArray,
    IntArray,
    ScoringUnits,
    TestPredictions,
    compute_metrics,
    get_positive_classes,
    pool_predictions,
)

REPLICATE_COUNT = 400


@dataclass(frozen=True)
class Estimate:
    """The last axis of the first three arrays follows METRICS."""

    values: FloatArray  # (6,)
    replicates: FloatArray  # (REPLICATE_COUNT, 6)
    draw_values: FloatArray  # (draws, 6); one row if the draws are pooled
    mean_test_size: float  # patients that are scored together
    patient_counts: IntArray  # (classes,) tested patients
    effective_group_count: float  # Kish's effective number of tested groups
    train_fraction: float  # of the cohort's groups, in one draw


def estimate_metrics(
    units: ScoringUnits, design: Design, draws: Sequence[Draw], predictions: Sequence[TestPredictions]
) -> Estimate:
    """Estimate one method's metrics from its `predictions` for each of `draws`."""
    combine = _pool_pair_draws if design.kind == "pairs" else average_draws
    return combine(units, predictions, compute_train_fraction(design, draws))


def compute_train_fraction(design: Design, draws: Sequence[Draw]) -> float:
    """Return the mean fraction of the groups of `design` whose labels one of `draws` gives to a fit."""
    group_counts = [
        len({design.slides[slide_id].group for slide_id in draw.train + draw.validation}) for draw in draws
    ]
    return float(np.mean(group_counts)) / len({slide.group for slide in design.slides.values()})


def average_draws(
    units: ScoringUnits, predictions: Sequence[TestPredictions], train_fraction: float = 0
) -> Estimate:
    """Score each of `predictions` separately, and average each metric over the draws that define it."""
    group_weights = sample_bootstrap_weights(units.group_count)
    values, draw_weights = [], []
    for unit_indices, probabilities in predictions:
        weights = group_weights[:, units.group_indices[unit_indices]]
        values.append(compute_metrics(units.targets[unit_indices], probabilities, weights))
        # A draw has the weight of its groups; otherwise a site that fills a fold alone would never vary.
        draw_weights.append(weights.mean(1, keepdims=True) * ~np.isnan(values[-1]))
    with np.errstate(invalid="ignore"):
        means = np.nansum(np.multiply(values, draw_weights), axis=0) / np.sum(draw_weights, axis=0)
    test_size = float(np.mean([len(set(units.patient_indices[indices])) for indices, _ in predictions]))
    sample_sizes = count_samples(units, predictions)
    return Estimate(means[0], means[1:], np.array(values)[:, 0], test_size, *sample_sizes, train_fraction)


def _pool_pair_draws(
    units: ScoringUnits, predictions: Sequence[TestPredictions], train_fraction: float
) -> Estimate:
    """Pool leave-pair-out `predictions`. AUC compares within a fit; other metrics count each unit once."""
    weights = sample_bootstrap_weights(units.group_count)[:, units.group_indices]
    unit_indices, probabilities, row_weights = pool_predictions(predictions)
    values = compute_metrics(
        units.targets[unit_indices], probabilities, weights[:, unit_indices] * row_weights
    )
    if not np.isnan(values[0, 0]):
        positives = get_positive_classes(len(units.classes))
        aucs = [_compute_pair_auc(units, predictions, positive, weights) for positive in positives]
        values[:, 0] = np.mean(aucs, axis=0)
    test_size = len(set(units.patient_indices[unit_indices]))
    sample_sizes = count_samples(units, predictions)
    return Estimate(values[0], values[1:], values[:1], test_size, *sample_sizes, train_fraction)


def _compute_pair_auc(
    units: ScoringUnits, predictions: Sequence[TestPredictions], positive_class: int, weights: FloatArray
) -> FloatArray:
    pairs, concordances = [], []
    for unit_indices, probabilities in predictions:
        is_positive = units.targets[unit_indices] == positive_class
        positives, negatives = np.nonzero(is_positive[:, None] & ~is_positive)
        pairs.append(np.stack([unit_indices[positives], unit_indices[negatives]], 1))
        scores = probabilities[:, positive_class]
        concordances.append((1 + np.sign(scores[positives] - scores[negatives])) / 2)
    # Two slides of one patient are compared in many fits, and still count as one pair.
    unique_pairs, inverse = np.unique(np.concatenate(pairs), axis=0, return_inverse=True)
    mean_concordance = np.bincount(inverse, np.concatenate(concordances)) / np.bincount(inverse)
    pair_weights = weights[:, unique_pairs[:, 0]] * weights[:, unique_pairs[:, 1]]
    return np.asarray(pair_weights @ mean_concordance / pair_weights.sum(1))


def count_samples(units: ScoringUnits, predictions: Sequence[TestPredictions]) -> tuple[IntArray, float]:
    """Return the number of patients per class in `predictions`, and the effective number of groups."""
    tested = np.unique(np.concatenate([unit_indices for unit_indices, _ in predictions]))
    _, targets, groups = np.unique(
        [units.patient_indices[tested], units.targets[tested], units.group_indices[tested]], axis=1
    )
    group_sizes = np.bincount(groups)
    return np.bincount(targets, minlength=len(units.classes)), group_sizes.sum() ** 2 / (group_sizes**2).sum()


@lru_cache(maxsize=2)
def sample_bootstrap_weights(group_count: int) -> FloatArray:
    """Return a row of ones, then Rubin's Bayesian bootstrap weights, which never drop a class.

    The seed is fixed, so all methods share the weights and their differences are paired.
    """
    weights = np.random.default_rng(0).exponential(size=(1 + REPLICATE_COUNT, group_count))
    weights[0] = 1
    return weights
