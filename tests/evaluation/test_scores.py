import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from benchmarks.coverage import SCENARIOS, measure_coverage
from dyko.evaluation.bootstrap import estimate_metrics
from dyko.evaluation.design import DesignConfig, build_design
from dyko.evaluation.external import score_cohort
from dyko.evaluation.intervals import compute_differences, compute_intervals
from dyko.evaluation.metrics import METRICS, ScoringUnits, compute_metrics
from dyko.evaluation.overlap import TrainingOverlap
from tests.evaluation.cohorts import make_labels


def estimate_from_scores(labels, predict, config=None):
    """`predict(draw, slide)` is the second class's probability."""
    design = build_design(labels, config or DesignConfig())
    (draws,) = design.draws.values()
    positive_probabilities = [np.array([predict(draw, slide) for slide in draw.test]) for draw in draws]
    units = ScoringUnits("slide", design.slides.values(), design.classes)
    predictions = [
        units.aggregate_predictions(draw.test, np.stack([1 - p, p], 1))
        for draw, p in zip(draws, positive_probabilities, strict=True)
    ]
    return estimate_metrics(units, design, draws, predictions)


@given(class_count=st.integers(2, 4), seed=st.integers(0, 1000))
def test_weighted_scores_agree_with_scikit_learn(class_count, seed):
    rng = np.random.default_rng(seed)
    targets = np.r_[np.arange(class_count), rng.integers(class_count, size=20)]
    probabilities = rng.dirichlet(np.ones(class_count), 6)[rng.integers(6, size=len(targets))]  # with ties
    weights = rng.exponential(size=(2, len(targets)))
    predicted, weighted = probabilities.argmax(1), {"sample_weight": weights[1]}
    expected = [
        metrics.roc_auc_score(np.eye(class_count)[targets], probabilities, **weighted),
        metrics.f1_score(targets, predicted, average="macro", **weighted),
        metrics.balanced_accuracy_score(targets, predicted, **weighted),
        metrics.accuracy_score(targets, predicted, **weighted),
        metrics.log_loss(targets, probabilities, **weighted),
    ]
    assert compute_metrics(targets, probabilities, weights)[1, :5] == pytest.approx(expected)


def test_calibration_error_and_a_missing_class():
    probabilities = np.array([[0.95, 0.05], [0.95, 0.05], [0.65, 0.35], [0.35, 0.65]])
    (values,) = compute_metrics(np.zeros(4, int), probabilities, np.ones((1, 4)))
    assert np.isnan(values[:3]).all()
    assert values[[3, 5]] == pytest.approx([0.75, 0.5 * 0.05 + 0.5 * 0.15])


def test_leave_pair_out_compares_only_within_a_fit_and_counts_each_pair_once():
    # Patients 0 and 1 have both classes, so their own two slides are compared in many fits.
    labels = make_labels("ababaaabb", "001123456")
    score = dict(zip(labels.slide_ids, np.random.default_rng(3).uniform(0, 0.3, 9), strict=True))
    estimate = estimate_from_scores(labels, lambda draw, slide: score[slide] + 0.2 * (draw.fold % 4))
    assert estimate.values[0] == pytest.approx(metrics.roc_auc_score(labels.labels, list(score.values())))


def test_leave_pair_out_counts_each_slide_once_however_often_it_is_tested():
    scores = compute_intervals(estimate_from_scores(make_labels("a" * 9 + "b" * 3), lambda draw, slide: 0.1))
    assert [scores[name].value for name in ("auc", "accuracy", "balanced_accuracy")] == pytest.approx(
        [0.5, 0.75, 0.5]
    )


def test_a_perfect_score_on_twelve_patients_has_a_wide_interval():
    estimate = estimate_from_scores(
        make_labels("a" * 9 + "b" * 3), lambda draw, slide: 0.9 if slide > "s008" else 0.1
    )
    auc, difference = compute_intervals(estimate)["auc"], compute_differences(estimate, estimate)["auc"]
    assert (auc.value, auc.high) == pytest.approx((1, 1))
    assert 0.5 < auc.low < 0.7
    assert difference.low < -0.2 < 0.2 < difference.high


def test_more_repeats_or_more_slides_of_the_same_patients_barely_narrow_an_interval():
    noise = np.random.default_rng(0).uniform(0, 0.7, 60)

    def compute_width(slides, repeats):
        patients = np.repeat(range(60), slides).tolist()
        labels = make_labels(["ab"[patient % 2] for patient in patients], patients)
        score = {s: noise[p] + 0.3 * (p % 2) for s, p in zip(labels.slide_ids, patients, strict=True)}
        auc = compute_intervals(
            estimate_from_scores(
                labels, lambda _, slide: score[slide], DesignConfig(shots=(4,), repeats=repeats)
            )
        )["auc"]
        return auc.high - auc.low

    assert min(compute_width(1, 20), compute_width(5, 3)) > 0.85 * compute_width(1, 3)


def test_a_paired_difference_is_significant_where_the_intervals_overlap():
    labels, rng = make_labels("ab" * 100), np.random.default_rng(0)
    noise = dict(zip(labels.slide_ids, rng.uniform(0, 0.7, 200), strict=True))
    better, worse = (
        estimate_from_scores(
            labels, lambda _, s, shift=shift: noise[s] + shift * (int(s[1:]) % 2), DesignConfig(shots=(4,))
        )
        for shift in (0.2, 0.15)
    )
    assert compute_intervals(better)["auc"].low < compute_intervals(worse)["auc"].value
    assert compute_differences(better, worse)["auc"].low > 0


@pytest.mark.parametrize("scenario", ["9 + 3, pairs", "30 + 30, 16 shots"])
def test_intervals_cover_the_true_score(scenario):
    row = measure_coverage(SCENARIOS[scenario], 40)
    assert min(row[name] for name in (*METRICS.values(), "AUC difference")) >= 0.85
    assert row["Width"] < 0.7


def test_an_external_cohort_is_scored_per_slide_and_per_patient():
    labels = make_labels("aabbabaabz", "1112345567")
    positive_probabilities = [0.2, 0.6, 0.9, 0.7, 0.55, 0.3, 0.1, 0.1, None, 0.5]
    probabilities = {
        slide: [1 - p, p] for slide, p in zip(labels.slide_ids, positive_probabilities, strict=True) if p
    }
    result = score_cohort(
        labels, ["a", "b"], probabilities, TrainingOverlap(frozenset(["s006"]), frozenset("5"))
    )

    assert result.patients.iloc[:, :4].to_numpy().tolist() == [
        ["1", "a", 2, "a"],
        ["1", "b", 1, "b"],
        ["2", "b", 1, "b"],
        ["3", "a", 1, "b"],
        ["4", "b", 1, "a"],
    ]
    assert result.patients["p_b"].tolist() == pytest.approx([0.4, 0.9, 0.7, 0.55, 0.3])
    aucs = result.scores[result.scores["metric"] == "auc"]
    assert aucs[["level", "count"]].to_numpy().tolist() == [["slide", 6], ["patient", 5]]
    assert aucs["value"].tolist() == pytest.approx([7 / 9, 4 / 6])
    causes = (
        "trained on them (1): s006",
        "their patients (1): s007",
        "no prediction (1): s008",
        "not z (1): s009",
        "1 of 7",
        "unverified",
    )
    assert all(cause in note for cause, note in zip(causes, result.notes, strict=True))


def test_an_external_cohort_with_one_class_or_only_training_slides_has_missing_values():
    labels, probabilities = make_labels("aa"), {"s000": [0.8, 0.2], "s001": [0.4, 0.6]}
    result = score_cohort(labels, ["a", "b"], probabilities, TrainingOverlap())
    assert result.table.iloc[0].tolist() == ["NA", "NA"]
    assert result.table.loc["Accuracy"].iloc[0].startswith("0.500 (")
    assert "No slide of class b" in result.notes[0]
    assert score_cohort(
        labels, ["a", "b"], probabilities, TrainingOverlap(frozenset(labels.slide_ids))
    ).scores.empty
