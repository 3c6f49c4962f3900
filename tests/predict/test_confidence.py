"""Simulate a model whose true class posterior is known."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import softmax

import dyko
from dyko.classifier.confidence import assess_confidence


def sample_logits(targets, separation, rng):
    """Return logits (n, 3) that are calibrated at equal classes."""
    return separation * (separation * np.eye(3)[targets] + rng.normal(size=(len(targets), 3)))


def simulate(seed, shots=16, separation=2.5, exaggeration=1, slides_per_patient=1, calibrated=True):
    """Return a model's header, and the predictions and targets of a cohort with prevalence 0.6, 0.3, 0.1."""
    rng = np.random.default_rng(seed)
    training_targets = np.repeat(range(3), shots)
    slides = [
        SimpleNamespace(
            class_index=target, patient_index=index // slides_per_patient, holdout_logits=tuple(row)
        )
        for index, (target, row) in enumerate(
            zip(
                training_targets, exaggeration * sample_logits(training_targets, separation, rng), strict=True
            )
        )
    ]
    header = SimpleNamespace(
        classes=tuple("abc"), calibrated=calibrated, training=SimpleNamespace(slides=slides)
    )
    targets = np.repeat(range(3), (240, 120, 40))
    rows = softmax(exaggeration * sample_logits(targets, separation, rng), axis=1)
    return header, [SimpleNamespace(probabilities=row, unfamiliar=False, seen=False) for row in rows], targets


@pytest.mark.parametrize(("separation", "exaggeration", "min_coverage"), [(2.5, 1, 0.4), (1, 4, 0)])
def test_confident_predictions_keep_the_error_rate_in_every_class(separation, exaggeration, min_coverage):
    predicted, is_wrong, is_confident = [], [], []
    for seed in range(8):
        header, predictions, targets = simulate(seed, separation=separation, exaggeration=exaggeration)
        predicted.append(np.argmax([prediction.probabilities for prediction in predictions], axis=1))
        is_wrong.append(predicted[-1] != targets)
        is_confident.append(assess_confidence(header, predictions).is_confident)
    predicted, is_wrong, is_confident = map(np.concatenate, (predicted, is_wrong, is_confident))
    assert is_wrong[predicted == 2].mean() > 0.2  # without the rule
    assert is_confident.mean() >= min_coverage
    for label in range(3):
        errors = is_wrong[is_confident & (predicted == label)]
        assert errors.sum() <= 0.1 * len(errors)


def test_the_prevalence_is_estimated_in_any_order():
    header, predictions, _ = simulate(0)
    forward, backward = (assess_confidence(header, rows) for rows in (predictions, predictions[::-1]))
    assert forward.prevalence.values == pytest.approx([0.6, 0.3, 0.1], abs=0.05)
    assert forward.prevalence.values == pytest.approx(backward.prevalence.values)


@pytest.mark.parametrize(
    ("options", "error_rate", "note"),
    [
        ({"shots": 9}, 0.1, "10 training patients per class"),
        ({"slides_per_patient": 2}, 0.1, "stores 8"),
        ({}, 0.05, "20 training patients per class"),
        ({"shots": 0, "calibrated": False}, 0.1, "uncalibrated"),
    ],
)
def test_too_few_labels_make_nothing_confident(options, error_rate, note):
    header, predictions, _ = simulate(0, separation=5, **options)
    result = assess_confidence(header, predictions, error_rate=error_rate)
    assert not result.is_confident.any()
    assert note in result.notes[1]


def test_a_confusable_pair_of_classes_is_never_confident():
    header, predictions, targets = simulate(0, shots=40, separation=4)
    for slide in header.training.slides[:7]:  # a pairwise error rate of 0.0875, at small margins
        slide.holdout_logits = (0.0, 0.1, -10.0)
    result = assess_confidence(header, predictions)
    assert set(targets[result.is_confident]) == {2}
    assert "confuses a, b" in result.notes[1]


def test_errors_at_the_largest_margins_make_nothing_confident():
    header, predictions, _ = simulate(0, shots=10, separation=5)
    header.training.slides[0].holdout_logits = (0.0, 50.0, 0.0)
    result = assess_confidence(header, predictions)
    assert not result.is_confident.any()
    assert "fewer errors in their cross-validation" in result.notes[1]


def test_the_prevalence_adds_no_confident_predictions():
    header, predictions, _ = simulate(0, shots=40)
    equal, skewed = (
        assess_confidence(header, predictions, prevalence).is_confident
        for prevalence in ("equal", {"a": 0.9, "b": 0.05})
    )
    assert 0 < skewed.sum() < equal.sum()
    assert equal[skewed].all()


def test_unfamiliar_and_training_slides_are_never_confident():
    header, predictions, _ = simulate(0, separation=5)
    predictions[0].unfamiliar = predictions[1].seen = True
    assert assess_confidence(header, predictions).is_confident[:3].tolist() == [False, False, True]


def test_a_saved_model_gives_confident_predictions(write_cohort):
    write_cohort("old", 0, shots=16)
    table = write_cohort("new", 1, shots=10)
    dyko.train("old", "old.csv", "model.dyko")
    slides = dyko.predict("model.dyko", "new", "out.csv", error_rate=0.2).slides
    assert slides["confident"].mean() > 0.5
    assert (slides["prediction"] == table["label"])[slides["confident"]].all()
