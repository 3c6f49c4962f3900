"""Patient aggregation, per-class scores and reliability, against independent calculations."""

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.calibration import calibration_curve
from sklearn.metrics import precision_score, recall_score

from dyko.evaluation.aggregation import aggregate_probabilities, relabel_focal_patients
from dyko.evaluation.array_scores import score_arrays
from dyko.evaluation.class_scores import format_class_scores
from dyko.evaluation.folds import LabeledSlide
from dyko.reports.charts import is_generated_svg, write_svg
from dyko.reports.evaluation_charts import build_reliability_chart

CLASSES = ["a", "b", "c"]


@pytest.fixture
def sample():
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet([0.7] * 3, 200)
    return np.array([rng.choice(CLASSES, p=row) for row in probabilities]), probabilities


def test_one_positive_slide_makes_a_positive_patient_only_for_focal_classes():
    probabilities = np.array([[0.9, 0.1], [0.7, 0.3], [0.2, 0.8], [0.9, 0.1], [1.0, 0.0]])
    patients = np.array([0, 1, 0, 1, 0])
    assert aggregate_probabilities(probabilities, patients)[:, 1] == pytest.approx([0.3, 0.2])
    assert aggregate_probabilities(probabilities, patients, [1])[:, 1] == pytest.approx([0.8, 0.3])
    assert aggregate_probabilities(probabilities, patients, [0, 1])[:, 1] == pytest.approx([0.3, 0.2])


def test_diffuse_classes_are_averaged_in_a_patient_without_a_positive_slide():
    probabilities = np.array([[0.5, 0.3, 0.2], [0.1, 0.9, 0.0], [0.9, 0.1, 0.0], [0.3, 0.1, 0.6]])
    patients = aggregate_probabilities(probabilities, np.array([0, 0, 1, 1]), [2])
    np.testing.assert_allclose(patients, [[0.3, 0.6, 0.1], [0.3, 0.1, 0.6]])


def test_a_patient_with_one_positive_label_is_positive():
    rows = [("1", "normal", "p"), ("2", "tumor", "p"), ("3", "normal", "q")]
    slides = relabel_focal_patients([LabeledSlide(*row, row[2]) for row in rows], ["tumor"])
    assert [slide.label for slide in slides] == ["tumor", "tumor", "normal"]


def test_class_scores_match_scikit_learn_and_wilson(sample):
    labels, probabilities = sample
    scores = score_arrays(labels, probabilities, CLASSES).class_scores.set_index(["class", "metric"])
    for index, label in enumerate(CLASSES):
        actual, predicted = labels == label, probabilities.argmax(1) == index
        assert scores.loc[label, "value"].to_dict() == pytest.approx(
            {
                "sensitivity": recall_score(actual, predicted),
                "specificity": recall_score(~actual, ~predicted),
                "ppv": precision_score(actual, predicted),
                "npv": precision_score(~actual, ~predicted),
            }
        )
        wilson = binomtest(sum(actual & predicted), sum(actual)).proportion_ci(method="wilson")
        assert scores.loc[label, "sensitivity"][["low", "high"]].tolist() == pytest.approx(wilson, abs=0.015)


def test_repeated_slides_of_a_patient_do_not_narrow_the_intervals(sample):
    labels, probabilities = sample
    patients = [f"{index:03}" for index in range(len(labels))]
    once = score_arrays(labels, probabilities, CLASSES, patients).class_scores
    repeated = score_arrays([*labels] * 4, [*probabilities] * 4, CLASSES, patients * 4).class_scores
    np.testing.assert_allclose(repeated[["low", "high"]], once[["low", "high"]])


def test_a_class_that_is_never_predicted_has_no_positive_predictive_value():
    scores = score_arrays(list("aab"), [[0.9, 0.1]] * 3, ["a", "b"]).class_scores
    assert format_class_scores(scores).loc["b", ["Sensitivity", "PPV"]].tolist() == [
        "0.000 (0.000, 0.793)",
        "NA",
    ]


def test_reliability_matches_scikit_learn_and_is_written_as_svg(sample, tmp_path):
    labels, probabilities = sample
    table = score_arrays(labels, probabilities, CLASSES).reliability
    is_correct = np.array(CLASSES)[probabilities.argmax(1)] == labels
    expected = calibration_curve(is_correct, probabilities.max(1), n_bins=10, strategy="uniform")
    np.testing.assert_allclose(table[["accuracy", "confidence"]].T, expected)
    assert table["count"].sum() == len(labels)

    write_svg(tmp_path / "plot.svg", build_reliability_chart({r"_$\x$ <b> 肺": table}))
    assert is_generated_svg(tmp_path / "plot.svg")
    assert r">_$\x$ &lt;b&gt; 肺<" in (tmp_path / "plot.svg").read_text()
