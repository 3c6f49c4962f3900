"""The coverage of the 95% intervals of `dyko evaluate`: `python -m benchmarks.coverage`.

Cohorts are sampled from Gaussians. The true score is the mean score of the fitted classifiers on new patients
from new sites. Two nearest-mean classifiers are compared: one uses all 16 features, the other the first 8.
"""

import argparse
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import softmax

from dyko.cohort.labels import SlideLabels
from dyko.cohort.slide_table import SlideTable
from dyko.evaluation.bootstrap import estimate_metrics
from dyko.evaluation.class_scores import compute_class_scores
from dyko.evaluation.design import DesignConfig, build_design
from dyko.evaluation.intervals import compute_differences, compute_intervals
from dyko.evaluation.metrics import METRICS, ScoringUnits, compute_metrics

FEATURE_DIM = 16
NEW_PATIENT_COUNT, NEW_SITE_COUNT = 1000, 50
# The last two are of the last class, which is the rarest.
COLUMNS = (*METRICS.values(), "AUC difference", "Sensitivity", "PPV")


@dataclass(frozen=True)
class Scenario:
    patient_counts: tuple[int, ...]  # per class
    separation: float  # between class means, in standard deviations
    config: DesignConfig
    slides_per_patient: int = 1
    site_count: int = 0


SITE_CONFIG = DesignConfig(shots=(8,), hold_out="site")
SCENARIOS = {
    "9 + 3, pairs, no signal": Scenario((9, 3), 0, DesignConfig()),
    "9 + 3, pairs": Scenario((9, 3), 2, DesignConfig()),
    "9 + 3, pairs, strong signal": Scenario((9, 3), 3.5, DesignConfig()),
    "9 + 3, 3 folds": Scenario((9, 3), 2, DesignConfig(folds=3)),
    "16 + 16, pairs, no signal": Scenario((16, 16), 0, DesignConfig()),
    "16 + 16, pairs, 3 slides each": Scenario((16, 16), 1.5, DesignConfig(), slides_per_patient=3),
    "8 + 6 + 4, pairs": Scenario((8, 6, 4), 2, DesignConfig()),
    "30 + 30, 16 shots": Scenario((30, 30), 1.2, DesignConfig(shots=(16,))),
    "200 + 200, 4 shots": Scenario((200, 200), 2, DesignConfig(shots=(4,))),
    "100 + 100, 8 shots, 12 sites held out": Scenario((100, 100), 2, SITE_CONFIG, site_count=12),
    "100 + 100, 8 shots, 4 sites held out": Scenario((100, 100), 2, SITE_CONFIG, site_count=4),
}


def sample_slides(scenario, patient_counts, site_count, rng):
    """Return the features, targets and sites of the slides. A site shifts features and scales the signal."""
    targets = np.repeat(np.arange(len(patient_counts)), patient_counts)
    sites = rng.integers(max(site_count, 1), size=len(targets))
    signal = np.eye(FEATURE_DIM)[targets] * scenario.separation / np.sqrt(2)
    if site_count:
        signal *= rng.uniform(0.5, 1.5, (site_count, 1))[sites]
        signal += rng.normal(0, 0.5, (site_count, FEATURE_DIM))[sites]
    repeats = scenario.slides_per_patient
    features = np.repeat(signal + rng.normal(size=signal.shape), repeats, 0)
    return features + rng.normal(0, 0.3, features.shape), targets.repeat(repeats), sites.repeat(repeats)


def predict_nearest_mean(train_features, targets, test_features, feature_dim):
    means = np.array([train_features[targets == index, :feature_dim].mean(0) for index in np.unique(targets)])
    return softmax(-((test_features[:, None, :feature_dim] - means) ** 2).sum(2) / 4, axis=1)


def score_last_class(units, predictions, estimate, new_targets, new_probabilities):
    """Return the intervals (2, 3) of the last class's sensitivity and PPV, and their true values."""
    rows = compute_class_scores(units, predictions, estimate.train_fraction).tail(4).set_index("metric")
    last_class = len(units.classes) - 1
    is_positive, is_predicted = new_targets == last_class, np.argmax(new_probabilities, 2) == last_class
    true_count = (is_positive & is_predicted).mean(0).sum()
    true_values = true_count / is_positive.sum(), true_count / max(is_predicted.mean(0).sum(), 1)
    return rows.loc[["sensitivity", "ppv"], ["value", "low", "high"]].to_numpy(), true_values


def run_trial(scenario, rng):
    """Return one cohort's intervals (9, 3) and true scores (9,), in the order of COLUMNS."""
    features, targets, sites = sample_slides(scenario, scenario.patient_counts, scenario.site_count, rng)
    slide_ids = tuple(f"{row:04}" for row in range(len(targets)))
    patient_ids = tuple(str(row // scenario.slides_per_patient) for row in range(len(targets)))
    table = SlideTable("simulated", pd.DataFrame({"site": sites.astype(str)}), str, True)
    labels = SlideLabels(slide_ids, tuple(map(str, targets)), patient_ids, "column", (), (), table)
    design = build_design(labels, scenario.config)
    (draws,) = design.draws.values()
    units = ScoringUnits("slide", design.slides.values(), design.classes)
    splits = [(list(map(int, draw.train)), list(map(int, draw.test))) for draw in draws]
    new_counts = np.array(scenario.patient_counts) * NEW_PATIENT_COUNT // sum(scenario.patient_counts)
    new_features, new_targets, _ = sample_slides(
        scenario, new_counts, scenario.site_count and NEW_SITE_COUNT, rng
    )
    weights = np.ones((1, len(new_targets)))
    estimates, true_scores, class_scores = [], [], []
    for feature_dim in (FEATURE_DIM, FEATURE_DIM // 2):
        probabilities = [
            predict_nearest_mean(features[train], targets[train], features[test], feature_dim)
            for train, test in splits
        ]
        predictions = [
            units.aggregate_predictions(draw.test, rows)
            for draw, rows in zip(draws, probabilities, strict=True)
        ]
        estimates.append(estimate_metrics(units, design, draws, predictions))
        new_probabilities = [
            predict_nearest_mean(features[train], targets[train], new_features, feature_dim)
            for train, _ in splits[:3]
        ]
        scores = [compute_metrics(new_targets, rows, weights)[0] for rows in new_probabilities]
        true_scores.append(np.mean(scores, axis=0))
        class_scores.append(
            score_last_class(units, predictions, estimates[-1], new_targets, new_probabilities)
        )
    intervals = [*compute_intervals(estimates[0]).values(), compute_differences(*estimates)["auc"]]
    class_intervals, true_class_scores = class_scores[0]
    true_difference = true_scores[0][0] - true_scores[1][0]
    return [*intervals, *class_intervals], [*true_scores[0], true_difference, *true_class_scores]


def measure_coverage(scenario, cohort_count):
    """Return a table row, which maps each metric to the fraction of intervals that cover its true score."""
    rng = np.random.default_rng(2)
    trials = (run_trial(scenario, rng) for _ in range(cohort_count))
    intervals, true_scores = map(np.array, zip(*trials, strict=True))
    expected, low, high = true_scores.mean(0), intervals[..., 1], intervals[..., 2]
    coverage = ((low <= expected) & (expected <= high)).sum(0) / (~np.isnan(low)).sum(0)
    return {
        "True AUC": expected[0],
        "Width": (high - low)[:, 0].mean(),
        "AUC overstated": (low > expected)[:, 0].mean(),
        **dict(zip(COLUMNS, coverage, strict=True)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cohorts", type=int, default=400)
    cohort_count = parser.parse_args().cohorts
    rows = {name: measure_coverage(scenario, cohort_count) for name, scenario in SCENARIOS.items()}
    header = ["Patients and design", *next(iter(rows.values()))]
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(f'{value:.2f}' for value in row.values())} |")


if __name__ == "__main__":
    main()
