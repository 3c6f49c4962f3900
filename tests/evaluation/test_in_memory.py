"""`evaluate` on bags and tables in memory gives what it gives on files."""

import numpy as np
import pandas as pd
import pytest
import torch

import dyko
from dyko.methods import registry

RUN = {"methods": ["simpleshot"], "shots": [2], "folds": 2, "repeats": 1}


@pytest.fixture
def bags(cohort):
    return {path.stem: np.load(path) for path in sorted(cohort.features.iterdir())}


def test_a_mapping_and_a_data_frame_match_the_files(cohort, bags, tmp_path, monkeypatch):
    expected = cohort.evaluate(**RUN).results.predictions
    monkeypatch.chdir(tmp_path)
    paths = set(tmp_path.rglob("*"))
    for source in (
        bags,
        [dyko.Bag(bag, slide_id=name) for name, bag in bags.items()],
        cohort.features.iterdir(),
    ):
        evaluation = dyko.evaluate(source, cohort.table, **RUN)
        pd.testing.assert_frame_equal(evaluation.results.predictions, expected)
    assert (evaluation.report, set(tmp_path.rglob("*"))) == (None, paths)


def test_lists_of_tensors_and_integer_labels_resume_and_detect_changed_features(bags, tmp_path, fit_log):
    tensors, labels = [torch.tensor(bag) for bag in bags.values()], np.repeat([0, 1], 5)
    for _ in range(2):
        evaluation = dyko.evaluate(tensors, labels, tmp_path / "study", **RUN)
    assert len(fit_log) == 2
    assert evaluation.results.select_scores("auc", "slide")["value"].item() > 0.9
    assert evaluation.report.exists()
    tensors[0][0, 0] += 1
    with pytest.raises(dyko.InputError, match="differ in their features"):
        dyko.evaluate(tensors, labels, tmp_path / "study", **RUN)


def test_a_series_is_matched_by_slide_id_if_its_index_has_the_ids(cohort, bags):
    labels = cohort.table.set_index("slide_id")["label"]
    predictions = dyko.evaluate(bags, labels[::-1], **RUN).results.predictions
    assert predictions["label"].tolist() == labels[predictions["slide_id"]].tolist()


def test_inputs_that_do_not_match_are_refused(cohort, bags):
    with pytest.raises(dyko.InputError, match="`labels` has 2 values for 10 bags"):
        dyko.evaluate(list(bags.values()), [0, 1])
    with pytest.raises(dyko.InputError, match="A directory has no order"):
        dyko.evaluate(cohort.features, [0, 1] * 5)
    with pytest.raises(dyko.InputError, match="`annotations` names no slide: other"):
        dyko.evaluate(bags, cohort.table, annotations={"other": {"a": [0]}})


def test_one_positive_slide_makes_a_positive_patient_if_the_fit_is_focal(monkeypatch):
    class Threshold(dyko.Method):
        def fit(self, context):
            pass

        def forward(self, tiles):
            return torch.stack([torch.tensor(0.0), tiles.features[:, 0].max() - 10])

    class FocalThreshold(Threshold):
        focal_classes = (1,)

    monkeypatch.setattr(registry, "_registered_methods", {"diffuse": Threshold, "focal": FocalThreshold})
    bags = np.random.default_rng(0).normal(size=(24, 20, 16))
    bags[12::3, 0, 0] = 15  # one of each positive patient's three slides
    table = pd.DataFrame(
        {"slide_id": [f"s{index}" for index in range(24)], "case_id": np.arange(24) // 3}
    ).assign(label=np.repeat(["normal", "tumor"], 12))
    options = RUN | {"methods": ["diffuse", "focal"]}
    results = dyko.evaluate(dict(zip(table["slide_id"], bags, strict=True)), table, **options).results
    sensitivities = results.class_scores.query("`class` == 'tumor' and metric == 'sensitivity'")
    assert sensitivities["value"].tolist() == pytest.approx([1 / 3, 0, 1 / 3, 1])
    assert results.select_scores("accuracy", "patient")["value"].tolist() == [0.5, 1]
