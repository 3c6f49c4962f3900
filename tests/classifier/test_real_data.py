"""The default on real features, with a few of the benchmark's draws."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from benchmarks import cohorts, lesion_tasks
from benchmarks.cohorts import compute_mean_metrics

pytestmark = [pytest.mark.usefixtures("data_directory"), pytest.mark.xdist_group("cohorts")]


def test_kidney_subtypes_are_learned_from_16_patients_a_class():
    assert compute_mean_metrics(cohorts.make_patient_draws("rcc", 16)[:4], "dyko")["auc"] >= 0.93


def test_four_patients_beat_the_probe_at_other_hospitals():
    draws = cohorts.make_patient_draws("rcc", 4, "site")[:8]
    assert compute_mean_metrics(draws, "dyko")["auc"] > compute_mean_metrics(draws, "probe")["auc"] + 0.03


def test_the_recall_of_a_rare_class_is_close_to_that_of_a_common_one():
    recalls = []
    for draw in cohorts.make_imbalanced_draws("nsclc", 9, 3)[:6]:
        rare = draw.test[draw.test["label"] == draw.train["label"].value_counts().idxmin()]
        recalls.append(np.mean(draw.fit("dyko").predict(rare["bag"]) == rare["label"]))
    assert 0.5 < np.mean(recalls) < 0.85


def test_rounding_to_float16_barely_moves_a_prediction():
    draw = cohorts.make_patient_draws("rcc", 4)[0]
    model, bags = draw.fit("dyko"), [bag.get_tiles(None).features for bag in draw.test["bag"]]
    rounded = [features.half() for features in bags]
    assert np.abs(model.predict_proba(rounded) - model.predict_proba(bags)).mean() < 0.01


def test_needle_tiles_get_the_most_evidence_and_negative_bags_get_little():
    draws = list(lesion_tasks.make_needle_draws(4))[:3]
    assert compute_mean_metrics(draws, "dyko")["auc"] >= 0.97
    model, test = draws[0].fit("dyko"), draws[0].test
    evidence = np.stack([model.explain(bag).evidence[:, 1] for bag in test["bag"]])
    is_needle = np.arange(evidence.shape[1]) < test["lesion_size"].to_numpy()[:, None]
    positive = is_needle.any(1)
    assert np.mean(list(map(roc_auc_score, is_needle[positive], evidence[positive], strict=True))) >= 0.95
    assert np.median(evidence[~positive].max(1)) < np.median(evidence[positive].max(1)) / 4
