"""Fits in worker processes, which share no registry with the process that starts them."""

import distributed
import numpy as np
import pytest
import torch

import dyko
from dyko.core.records import Record
from dyko.encoders import registry as encoder_registry
from dyko.methods import registry as method_registry

FOUR_DRAWS = {"shots": [2], "folds": 2, "repeats": 2}


@pytest.fixture(autouse=True)
def isolate_registries(monkeypatch):
    monkeypatch.setattr(method_registry, "_registered_methods", {})
    monkeypatch.setattr(encoder_registry, "_plugin_specs", {})


@pytest.fixture(scope="module")
def scheduler_address():
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0", "processes": True}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=2, **options) as cluster:
        yield cluster.scheduler_address


@pytest.fixture(params=["pool", "cluster"])
def worker_options(request):
    if request.param == "pool":
        return {"jobs": 2}
    return {"scheduler": request.getfixturevalue("scheduler_address")}


def define_plugin(sign=1):
    """Return a class that no worker can import, like one that a script or a notebook defines."""

    class Settings(Record):
        scale: float = 1

    class NearestMean(dyko.Method):
        settings_class = Settings

        def __init__(self, dims, settings):
            super().__init__(dims, settings)
            self.register_buffer("centers", torch.zeros(dims.class_count, dims.feature_dim))

        def fit(self, context):
            means = torch.stack([bag.mean for bag in context.training.bags])
            targets = torch.tensor(context.training.labels)
            for index in range(self.dims.class_count):
                self.centers[index] = means[targets == index].mean(0)

        def forward(self, tiles):
            return -sign * self.settings.scale * (self.centers - tiles.mean).norm(dim=1)

    return NearestMean


def test_workers_give_the_same_result_as_one_process(cohort, fit_log, worker_options, tmp_path):
    options = {"methods": ["simpleshot", "abmil"], "settings": {"updates": 2}, **FOUR_DRAWS}
    remote = cohort.evaluate(**options, **worker_options).results.predictions
    assert not fit_log
    local = cohort.evaluate(output=tmp_path / "local", **options).results.predictions
    assert remote["p_b"].tolist() == pytest.approx(local["p_b"].tolist())


def test_a_registered_method_runs_on_workers(cohort, fit_log, worker_options, tmp_path):
    options = {"methods": ["nearest-mean"], "settings": {"scale": 3}, **FOUR_DRAWS}
    dyko.register_method("nearest-mean", define_plugin())
    remote = cohort.evaluate(**options, **worker_options).results.predictions
    assert not fit_log
    local = cohort.evaluate(output=tmp_path / "local", **options).results.predictions
    assert remote["p_b"].tolist() == pytest.approx(local["p_b"].tolist())
    assert np.ptp(remote["p_b"]) > 0.5

    dyko.register_method("nearest-mean", define_plugin(sign=-1))
    replaced = cohort.evaluate(overwrite=True, **options, **worker_options).results.predictions
    assert replaced["p_a"].tolist() == pytest.approx(local["p_b"].tolist())


def test_a_registered_encoder_can_be_named_on_workers(cohort, fit_log, worker_options):
    dyko.register_encoder("flatten", torch.nn.Flatten)
    options = {"methods": ["dyko"], "settings": {"updates": 1}, "encoder": "flatten", **FOUR_DRAWS}
    assert len(cohort.evaluate(**options, **worker_options).results.by_draw) == 4
    assert not fit_log


def test_a_worker_with_another_algorithm_is_refused(cohort, scheduler_address, monkeypatch):
    monkeypatch.setattr(method_registry.resolve_method("simpleshot")[0], "algorithm_version", 99)
    with pytest.raises(dyko.InputError, match="algorithm 1 of simpleshot, expected 99"):
        cohort.evaluate(scheduler=scheduler_address, **FOUR_DRAWS)
    assert not list(cohort.output.glob("fits/*/*.json"))


def test_two_classes_registered_under_one_name_do_not_share_fits(cohort, fit_log):
    class Other(define_plugin(sign=-1)):
        pass

    for method_class in (define_plugin(), Other):
        dyko.register_method("custom", method_class)
        results = cohort.evaluate(methods=["custom"], **FOUR_DRAWS).results
    assert len(fit_log) == 8
    earlier_name, name = results.fits
    assert (earlier_name.endswith("NearestMean 1)"), name) == (True, "custom")
    assert results.select_scores("auc", "slide")["value"].tolist() == pytest.approx([1, 0])
