"""Early stopping: when training stops, and which weights it keeps."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import dyko
from dyko.methods.base import FitContext, ModelDims
from dyko.methods.baselines import BASELINES
from dyko.methods.registry import resolve_method
from dyko.methods.training import GradientMethod
from tests.methods.helpers import CPU, make_labeled_bags

DIMS = ModelDims(feature_dim=8, class_count=2)


@pytest.fixture
def training():
    return make_labeled_bags(torch.eye(2, DIMS.feature_dim), 2)


def fit_and_record(name, context, **settings):
    """Return the fitted method, its update count, and its validation score after each epoch."""
    method_class, settings = resolve_method(name, settings)
    batches, scores = [], []

    class RecordingMethod(method_class):
        def run_update(self, optimizer, batch):
            batches.append(batch)
            super().run_update(optimizer, batch)

        def compute_validation_score(self, logits, labels):
            scores.append(super().compute_validation_score(logits, labels))
            return scores[-1]

    return RecordingMethod.create_fitted(DIMS, settings, context, seed=0, device=CPU), len(batches), scores


def test_training_stops_and_restores_the_best_epoch_if_validation_worsens(training):
    flipped = replace(training, labels=[1 - label for label in training.labels])
    method, update_count, scores = fit_and_record(
        "abmil", FitContext(training, validation=flipped), updates=400
    )
    assert scores[0] > max(scores[1:])
    assert update_count == (1 + method.early_stopping_epochs) * len(training.bags) < 400
    after_one_epoch, _, _ = fit_and_record("abmil", FitContext(training), updates=len(training.bags))
    assert_close(method.state_dict(), after_one_epoch.state_dict(), rtol=0, atol=0)


def test_training_continues_while_validation_improves(training):
    method, update_count, scores = fit_and_record(
        "abmil", FitContext(training, validation=training), updates=103
    )
    assert len(scores) > 1 + method.early_stopping_epochs
    assert update_count == 103


def test_published_recipe_stops_40_epochs_after_its_best_validation_accuracy(training):
    validation = make_labeled_bags(torch.eye(2, DIMS.feature_dim), 2)
    method, update_count, scores = fit_and_record("dyko-paper", FitContext(training, validation=validation))
    best_epoch = 1 + scores.index(max(scores))
    assert update_count == (best_epoch + 40) * len(training.bags) // method.batch_size
    assert [int(method(bag).argmax()) for bag in validation.bags] == validation.labels


def test_validation_lifts_the_published_recipes_update_limit_unless_it_is_set(training):
    method_class, defaults = resolve_method("dyko-paper")
    context = FitContext(training, validation=training)
    assert method_class(DIMS, defaults).get_max_update_count(FitContext(training)) == 100
    assert method_class(DIMS, defaults).get_max_update_count(context) == 1000
    assert fit_and_record("dyko-paper", context, updates=3)[1] == 3


@pytest.mark.parametrize("name", [name for name, cls in BASELINES.items() if issubclass(cls, GradientMethod)])
def test_a_baselines_update_limit_grows_with_validation_and_many_bags_unless_it_is_set(name):
    method_class, defaults = resolve_method(name)
    compute_limit = method_class.compute_update_limit
    assert compute_limit(defaults, 32, has_validation=False) == defaults.updates
    assert compute_limit(defaults, 32, has_validation=True) >= 2 * defaults.updates
    assert compute_limit(defaults, 1000, has_validation=False) >= method_class.count_updates_per_epoch(1000)
    explicit = resolve_method(name, {"updates": defaults.updates})[1]
    assert compute_limit(explicit, 1000, has_validation=True) == defaults.updates


def test_dsmil_is_not_dominated_by_its_initialization():
    rng = np.random.default_rng(0)
    labels = np.arange(64) % 2
    # As in real features, bags vary far more than their classes differ.
    offsets = rng.normal(0, 2, (64, 1, 192)) + 0.5 * (2 * labels - 1)[:, None, None]
    bags = list(offsets + rng.normal(size=(64, 8, 192)))
    model = dyko.Classifier("dsmil", updates=100).fit(bags[:32], labels[:32])
    assert model.score(bags[32:], labels[32:]) > 0.9
