"""`Classifier` as a scikit-learn estimator."""

import pickle

import numpy as np
import pytest
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, StratifiedGroupKFold, cross_val_predict, cross_val_score
from sklearn.utils import estimator_checks
from sklearn.utils.validation import check_is_fitted

import dyko
from dyko.knowledge.examples import bank_from_examples
from dyko.knowledge.tasks import Task
from tests.bags import make_planted_bags

BAGS, LABELS = make_planted_bags()
RAGGED_BAGS = [bag[: len(bag) - index] for index, bag in enumerate(BAGS)]


# scikit-learn's other checks fit on a table with one row per sample, which is not a list of bags.
@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_do_not_raise_errors_in_init_or_set_params,
        estimator_checks.check_estimator_cloneable,
        estimator_checks.check_estimator_repr,
        estimator_checks.check_estimator_tags_renamed,
        estimator_checks.check_estimators_unfitted,
        estimator_checks.check_get_params_invariance,
        estimator_checks.check_mixin_order,
        estimator_checks.check_no_attributes_set_in_init,
        estimator_checks.check_parameters_default_constructible,
        estimator_checks.check_set_params,
        estimator_checks.check_valid_tag_types,
    ],
)
@pytest.mark.filterwarnings("error")
def test_the_estimator_checks_pass(check):
    check("Classifier", dyko.Classifier(prototypes=4))


def test_params_include_the_settings_of_the_method():
    model = dyko.Classifier("dyko-no-sc", prototypes=4)
    assert is_classifier(model)
    assert model.get_params().items() >= {"method": "dyko-no-sc", "prototypes": 4, "consistency": 0}.items()
    assert repr(model) == "Classifier(method='dyko-no-sc', prototypes=4)"
    assert model.set_params(retrieved=2, seed=3) is model
    header = clone(model).fit(BAGS, LABELS).state_.header
    assert (header.settings["prototypes"], header.settings["retrieved"], header.seed) == (4, 2, 3)


def test_an_unknown_setting_is_refused_and_changes_nothing():
    model = dyko.Classifier()
    with pytest.raises(ValueError, match="no setting 'prototype'"):
        model.set_params(seed=1, prototype=4)
    assert model.get_params() == dyko.Classifier().get_params()


def test_changing_the_method_of_a_clone_or_a_loaded_model_changes_the_defaults(tmp_path):
    dyko.Classifier().fit(BAGS, LABELS).save(tmp_path / "model.dyko")
    for model in (clone(dyko.Classifier()), dyko.load(tmp_path / "model.dyko")):
        assert model.settings.consistency > 0
        assert model.set_params(method="dyko-no-sc").settings.consistency == 0
        assert model.set_params(method="probe").fit(BAGS, LABELS).state_.header.method == "probe"


def test_fit_changes_no_parameter_and_a_clone_is_unfitted():
    model = dyko.Classifier("probe")
    params = model.get_params()
    check_is_fitted(model.fit(BAGS, LABELS))
    assert model.get_params() == params
    assert not hasattr(clone(model), "classes_")
    with pytest.raises(NotFittedError):
        check_is_fitted(clone(model))


def test_cross_validation_works_on_ragged_bags():
    scores = cross_val_score(dyko.Classifier(), RAGGED_BAGS, LABELS, cv=2, scoring="roc_auc")
    assert scores.tolist() == [1, 1]


def test_cross_validation_on_files_with_patients_equals_a_manual_loop(tmp_path):
    files = np.array([str(tmp_path / f"{index}.npy") for index in range(len(BAGS))])
    for file, bag in zip(files, RAGGED_BAGS, strict=True):
        np.save(file, bag)
    labels, patients, folds = np.array(LABELS), np.array(list("aabcddef")), StratifiedGroupKFold(2)
    probabilities = cross_val_predict(
        dyko.Classifier(),
        files,
        labels,
        groups=patients,
        cv=folds,
        params={"patients": patients},
        method="predict_proba",
    )
    for train, test in folds.split(files, labels, patients):
        model = dyko.Classifier().fit(files[train], labels[train], patients=patients[train])
        assert np.array_equal(probabilities[test], model.predict_proba(files[test]))


def test_grid_search_tunes_methods_and_settings():
    grid = [{"prototypes": np.array([2, 5])}, {"method": ["simpleshot"]}]
    search = GridSearchCV(dyko.Classifier(), grid, cv=2, scoring="neg_log_loss", error_score="raise")
    search.fit(RAGGED_BAGS, LABELS)
    assert len(set(search.cv_results_["mean_test_score"])) == 3
    assert search.best_estimator_.score(RAGGED_BAGS, LABELS) == 1


@pytest.mark.parametrize("options", [{}, {"method": "dyko-paper", "updates": 3}, {"method": "probe"}])
def test_a_pickled_model_predicts_the_same(options):
    model = dyko.Classifier(**options).fit(BAGS, LABELS)
    restored = pickle.loads(pickle.dumps(model))
    assert restored.get_params() == model.get_params()
    assert np.array_equal(restored.predict_proba(BAGS), model.predict_proba(BAGS))


def test_refitting_a_loaded_model_repeats_the_fit(tmp_path):
    model = dyko.Classifier(seed=4, prototypes=3).fit(BAGS, LABELS)
    model.save(tmp_path / "model.dyko")
    refitted = dyko.load(tmp_path / "model.dyko").fit(BAGS, LABELS)
    assert np.array_equal(refitted.predict_proba(BAGS), model.predict_proba(BAGS))


def test_refitting_a_loaded_model_requires_its_bank_and_task(tmp_path):
    lesion_bag = make_planted_bags(seed=2)[0][-1]
    bank = bank_from_examples(["lesion", "rest"], [dyko.Bag(lesion_bag[:18]), dyko.Bag(lesion_bag[18:])], 20)
    task = Task(classes={"0": {"like": ("rest",)}, "1": {"like": ("lesion",)}})
    model = clone(dyko.Classifier(concepts=bank, task=task)).fit(BAGS, LABELS)
    model.save(tmp_path / "model.dyko")

    loaded = dyko.load(tmp_path / "model.dyko")
    for copy in (loaded, clone(loaded), pickle.loads(pickle.dumps(loaded))):
        with pytest.raises(dyko.InputError, match="does not store `concepts`, `task`"):
            copy.fit(BAGS, LABELS)
        assert copy.set_params(concepts=bank) is copy
        with pytest.raises(dyko.InputError, match="does not store `task`"):
            copy.fit(BAGS, LABELS)
    loaded.set_params(task=task).fit(BAGS, LABELS)
    assert np.array_equal(loaded.predict_proba(BAGS), model.predict_proba(BAGS))
