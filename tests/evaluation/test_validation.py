"""`validation` gives a method the same training schedule in `evaluate` as in `fit`."""

import pytest

from dyko.methods.training import GradientMethod
from tests.evaluation.cohorts import create_cohort

ONE_DRAW = {"shots": [2], "folds": 2, "repeats": 1, "max_draws": 1}


@pytest.fixture
def update_counts(monkeypatch):
    counts = []

    def record_limit(method, context):
        counts.append(method.get_max_update_count(context))

    monkeypatch.setattr(GradientMethod, "fit", record_limit)
    return counts


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [100, 100]),
        ({"validation": 1}, [1000, 800]),
        ({"validation": 1, "settings": {"updates": 100}}, [100, 100]),
    ],
)
def test_validation_lifts_the_update_limit_unless_it_is_set(tmp_path, update_counts, options, expected):
    create_cohort(tmp_path, (6, 6)).evaluate(methods=["dyko-paper", "abmil"], **ONE_DRAW, **options)
    assert update_counts == expected


def test_fits_with_and_without_the_epoch_limit_are_kept_apart(tmp_path, update_counts):
    cohort, options = create_cohort(tmp_path, (6, 6)), {"methods": ["abmil"], "validation": 1, **ONE_DRAW}
    cohort.evaluate(settings={"updates": 100}, **options)
    assert list(cohort.evaluate(**options).results.fits) == ["abmil (algorithm 1)", "abmil"]
    assert update_counts == [100, 800]
