import math

import numpy as np
import pytest
from scipy.stats import binomtest

from dyko.classifier.calibration import HoldoutLogits
from dyko.classifier.error_bounds import compute_pairwise_error_rates, find_margin_threshold


def make_holdout(is_wrong, slides_per_patient=1):
    """Return predictions of class 0 with the margins 1, 2, 3 and so on."""
    indices = np.arange(len(is_wrong))
    logits = np.column_stack([indices + 1.0, np.zeros(len(indices))])
    return HoldoutLogits(logits, np.array(is_wrong, int), indices // slides_per_patient)


@pytest.mark.parametrize(
    ("slide_count", "slides_per_patient", "expected"), [(21, 1, math.inf), (22, 1, 0), (42, 2, math.inf)]
)
def test_an_error_rate_of_a_tenth_needs_22_correct_patients(slide_count, slides_per_patient, expected):
    assert find_margin_threshold(make_holdout([False] * slide_count, slides_per_patient), 0.1) == expected


@pytest.mark.parametrize("seed", range(3))
def test_the_threshold_is_the_lowest_with_a_clopper_pearson_limit_within_the_error_rate(seed):
    is_wrong = np.random.default_rng(seed).random(100) < np.linspace(0.9, 0, 100) ** 3
    limits = [
        binomtest(is_wrong[start:].sum(), 100 - start, alternative="less").proportion_ci(0.9).high
        for start in range(100)
    ]
    expected = np.flatnonzero(np.array(limits) <= 0.1)[0]
    assert expected > 0
    assert find_margin_threshold(make_holdout(is_wrong), 0.1) == expected


def test_pairwise_error_rates_weight_classes_and_patients_equally():
    logits = np.array([[0, 1, -1], [1, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1]], float)
    holdout = HoldoutLogits(logits, np.array([0, 0, 0, 1, 2]), np.array([0, 0, 1, 2, 3]))
    assert compute_pairwise_error_rates(holdout).tolist() == [[0, 0.125, 0], [0.125, 0, 0], [0, 0, 0]]
