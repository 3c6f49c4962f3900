"""Features that were stored in another way than the training features."""

import numpy as np
import pytest
import torch

import dyko
from dyko.methods.base import Method
from tests.bags import make_planted_bags

BAGS, LABELS = make_planted_bags(shots=2)
TRANSFORMS = {
    "normalized": lambda bag: bag / np.linalg.norm(bag, axis=1, keepdims=True),
    "reduced": lambda bag: bag / 2.5,
    "tripled": lambda bag: 3 * bag,
    "zero": lambda bag: 0 * bag,
}


def transform_class(transform):
    return [transform(bag) if label else bag for bag, label in zip(BAGS, LABELS, strict=True)]


@pytest.mark.parametrize("name", TRANSFORMS)
def test_features_at_another_scale_are_unfamiliar(name, tmp_path):
    dyko.Classifier("simpleshot").fit(BAGS[1:3], LABELS[1:3]).save(tmp_path / "model")
    same, other = dyko.load(tmp_path / "model").assess_many([BAGS[0], TRANSFORMS[name](BAGS[0])])
    assert (same.unfamiliar, other.unfamiliar) == (False, True)
    assert "Its features" in other.reason


@pytest.mark.parametrize("name", TRANSFORMS)
def test_classes_at_different_scales_are_refused(name):
    with pytest.raises(dyko.InputError, match=r"different scales|all zero"):
        dyko.Classifier("simpleshot").fit(transform_class(TRANSFORMS[name]), LABELS)


def test_normalized_unlabeled_bags_are_refused():
    with pytest.raises(dyko.InputError, match="different scales"):
        dyko.Classifier().fit(BAGS, LABELS, unlabeled=list(map(TRANSFORMS["normalized"], BAGS)))


def test_a_class_that_is_shifted_from_zero_is_accepted():
    bags = transform_class(lambda bag: bag + 10)
    assert dyko.Classifier("simpleshot").fit(bags, LABELS).predict(bags).tolist() == LABELS


def test_the_flag_follows_from_the_ood_score_and_threshold():
    model = dyko.Classifier("simpleshot").fit(*make_planted_bags(shots=8))
    predictions = model.assess_many([make_planted_bags(shots=8)[0][0], BAGS[0][:, ::-1]])
    assert [prediction.ood_score > prediction.ood_threshold for prediction in predictions] == [False, True]
    assert [prediction.unfamiliar for prediction in predictions] == [False, True]


def test_a_failed_factorization_is_reported_as_divergence(monkeypatch):
    monkeypatch.setattr(Method, "create_fitted", lambda *args, **kwargs: torch.linalg.cholesky(-torch.eye(2)))
    with pytest.raises(dyko.InputError, match="diverged"):
        dyko.Classifier().fit(BAGS, LABELS)


def test_a_rounded_copy_of_a_training_slide_is_seen():
    model = dyko.Classifier("simpleshot").fit(BAGS, LABELS)
    copy, other = model.assess_many([torch.tensor(BAGS[3]).bfloat16(), make_planted_bags(seed=5)[0][0]])
    assert (copy.seen, other.seen, other.training_index) == (True, False, None)
    assert model.state_.header.training.slides[copy.training_index].class_index == 1
