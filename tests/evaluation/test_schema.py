"""Existing evaluation directories depend on these literal values, which were recorded with version 0.1.0."""

import json

import pytest

import dyko
from dyko.evaluation.design import DesignConfig, build_design
from dyko.evaluation.folds import Draw
from dyko.evaluation.schema import (
    compute_design_identity,
    compute_files_digest,
    compute_task_digest,
    derive_fit_seed,
)
from dyko.knowledge.tasks import Task, TaskClass
from dyko.methods.registry import resolve_method
from tests.evaluation.cohorts import make_labels

TWO_DRAWS = {"shots": [2], "folds": 2, "repeats": 1}
SimpleShot, _ = resolve_method("simpleshot")


def read_manifest(cohort):
    return json.loads((cohort.output / "fits/study.json").read_text())


def write_manifest(cohort, manifest):
    (cohort.output / "fits/study.json").write_text(json.dumps(manifest))


def get_probabilities(evaluation, name):
    return [fit.probabilities for fit in evaluation.results.fits[name].values()]


@pytest.mark.parametrize(
    ("options", "draws_digest"),
    [
        ({}, "3637978ac1f3"),
        ({"shots": (1, "all"), "folds": 2, "validation": 1, "seed": 7}, "88333d560374"),
        ({"hold_out": "site", "repeats": 1}, "290a759b8e13"),
    ],
)
def test_draws_and_their_digests_are_stable(options, draws_digest):
    config = DesignConfig(**options)
    design = build_design(make_labels(["a", "b'é"] * 6, site=list("xxyyzz" * 2)), config)
    assert compute_design_identity(design.slides.values(), design.draws, config.seed).model_dump() == {
        "slides, labels or patients": "640f7f16078e",
        "seed": str(config.seed),
        "draws (shots, folds, repeats, splits or validation)": draws_digest,
    }


def test_input_digests_and_fit_seeds_are_stable(tmp_path):
    described = TaskClass(description="it's é", like=("x", "y"), aliases=("A",))
    task = Task(keywords=("lung",), classes={"a": described, "b": TaskClass()})
    assert compute_task_digest(task) == "6c885c6a19ac"
    (tmp_path / "file").write_bytes(b"dyko")
    assert compute_files_digest([tmp_path / "file"] * 2) == "1d516e39acfa"
    assert derive_fit_seed(7, Draw(4, fold=2, repeat=1, train=(), validation=(), test=())) == 233555504


def test_the_task_digest_covers_every_field():
    """A new field must enter `compute_task_digest`, but only where it differs from its default."""
    assert set(Task.model_fields) == {"keywords", "classes"}
    assert set(TaskClass.model_fields) == {"description", "like", "aliases"}


def test_file_names_and_json_keys_are_stable(cohort):
    cohort.evaluate(methods=["abmil"], sweep={"updates": [1]}, tag="uni", **TWO_DRAWS)
    manifest = read_manifest(cohort)
    assert (list(manifest), manifest["version"]) == (["version", "study", "entries"], 1)
    entry = manifest["entries"]["abmil updates=1 [uni]"]
    assert list(entry) == ["folder", "recipe"]
    identity_keys = "settings,task,concepts,text,tag,encoder,features,dyko version,algorithm"
    assert list(entry["recipe"]) == [*identity_keys.split(","), "annotations", "unlabeled", "origin"]
    fit = json.loads((cohort.output / "fits" / entry["folder"] / "2-0-1.json").read_text())
    assert list(fit) == [
        "probabilities",
        "seconds",
        "diagnostics",
        "focal_classes",
        "unlabeled_count",
        "suggested",
    ]


def test_fits_of_an_earlier_release_resume_if_the_algorithm_is_unchanged(cohort, fit_log):
    cohort.evaluate(max_draws=1, **TWO_DRAWS)
    manifest = read_manifest(cohort)
    identity = manifest["entries"]["simpleshot"]["recipe"]
    identity["dyko version"] = "0.0.1"
    del identity["algorithm"]
    write_manifest(cohort, manifest)
    assert list(cohort.evaluate(**TWO_DRAWS).results.fits) == ["simpleshot"]
    assert fit_log == [("simpleshot", 0, 0), ("simpleshot", 0, 1)]


def test_a_new_setting_resumes_at_its_default_value_only(cohort, fit_log, monkeypatch):
    class ExtendedSettings(SimpleShot.settings_class):
        shrinkage: float = 0

    cohort.evaluate(**TWO_DRAWS)
    monkeypatch.setattr(SimpleShot, "settings_class", ExtendedSettings)
    cohort.evaluate(**TWO_DRAWS)
    assert len(fit_log) == 2
    with pytest.raises(dyko.InputError, match=r"differ in their settings \(shrinkage\)"):
        cohort.evaluate(settings={"shrinkage": 1}, **TWO_DRAWS)


def test_a_changed_algorithm_keeps_the_earlier_fits_under_another_name(cohort, fit_log, monkeypatch, caplog):
    original = cohort.evaluate(max_draws=1, **TWO_DRAWS)
    with monkeypatch.context() as patch:
        forward_batch = SimpleShot.forward_batch
        patch.setattr(SimpleShot, "forward_batch", lambda self, bags: -forward_batch(self, bags))
        patch.setattr(SimpleShot, "algorithm_version", 2)
        changed = cohort.evaluate(**TWO_DRAWS)
    assert "earlier fits are kept as simpleshot (algorithm 1)" in caplog.text
    assert len(fit_log) == 3
    assert get_probabilities(changed, "simpleshot (algorithm 1)") == get_probabilities(original, "simpleshot")
    assert changed.results.by_draw.query("method == 'simpleshot'")["auc"].tolist() == [0, 0]

    reverted = cohort.evaluate(**TWO_DRAWS)
    assert fit_log[3:] == [("simpleshot", 0, 1)]
    assert reverted.results.by_draw.groupby("method")["auc"].agg(list).to_dict() == {
        "simpleshot": [1, 1],
        "simpleshot (algorithm 2)": [0, 0],
    }


def test_results_of_a_method_that_no_longer_exists_stay_in_the_tables(cohort):
    cohort.evaluate(**TWO_DRAWS)
    manifest = read_manifest(cohort)
    write_manifest(cohort, manifest | {"entries": {"removed": manifest["entries"]["simpleshot"]}})
    assert list(cohort.evaluate(**TWO_DRAWS).results.table().index) == ["removed", "simpleshot"]


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_newer_schema_version_is_refused(cohort, overwrite):
    cohort.evaluate(**TWO_DRAWS)
    write_manifest(cohort, {"version": 2, "other": []})
    with pytest.raises(dyko.InputError, match=r"schema version 2.*Upgrade dyko"):
        cohort.evaluate(overwrite=overwrite, **TWO_DRAWS)
    assert read_manifest(cohort) == {"version": 2, "other": []}
    assert len(list(cohort.output.glob("fits/*/*.json"))) == 2
