"""`predict --labels` never reports a score that may include training patients as clean."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dyko
from dyko.core.files import get_cache_directory

PREDICT_ARGS = ("predict", "model.dyko", "new", "--labels", "new.csv", "-o", "out.csv")


@pytest.fixture
def tables(write_cohort):
    """Train a model. The new cohort's first slide is another slide of a training patient."""
    old, new = write_cohort("old", 0), write_cohort("new", 1)
    new.loc[0, "case_id"] = old.loc[0, "case_id"]
    new.to_csv("new.csv", index=False)
    dyko.train("old", "old.csv", "model.dyko", method="simpleshot")
    return old, new


def read_slide_count_and_status():
    scores = pd.read_csv("out-scores.csv")
    assert set(pd.read_csv("out-classes.csv")["training_patients"]) == set(scores["training_patients"])
    return scores.loc[0, "count"], scores.loc[0, "training_patients"]


def test_a_training_patient_is_excluded_without_the_training_slides(tables, run_cli):
    assert "trained on their patients (1): new00" in run_cli(*PREDICT_ARGS).stdout
    assert read_slide_count_and_status() == (7, "excluded")
    assert b"case-old" not in Path("model.dyko").read_bytes()


def test_coinciding_patient_ids_can_be_declared_new(tables, run_cli):
    run_cli(*PREDICT_ARGS, "--new-patients")
    assert read_slide_count_and_status() == (8, "declared absent")


def test_scores_are_unverified_until_every_training_patient_is_found(tables, run_cli):
    old, new = tables
    shutil.rmtree(get_cache_directory() / "patients")  # as for a model from a colleague
    assert "per slide (8), unverified" in run_cli(*PREDICT_ARGS).stdout
    assert read_slide_count_and_status() == (8, "unverified")
    assert "unverified" in Path("out-reliability.svg").read_text()

    shutil.copytree("old", "new", dirs_exist_ok=True)
    for training_count, status in ((7, "unverified"), (8, "excluded")):
        pd.concat([new, old[:training_count]]).to_csv("new.csv", index=False)
        run_cli(*PREDICT_ARGS)
        assert read_slide_count_and_status() == (7, status)


def test_scores_without_patient_ids_are_unverified(tables, run_cli):
    tables[1].drop(columns="case_id").to_csv("new.csv", index=False)
    run_cli(*PREDICT_ARGS)
    assert read_slide_count_and_status() == (8, "unverified")


def test_near_duplicates_of_training_slides_and_of_scored_slides_are_not_scored(tables):
    rng = np.random.default_rng(0)
    for source, target in (("old/old01", "new/new01"), ("new/new02", "new/new03")):
        features = np.load(f"{source}.npy")
        np.save(f"{target}.npy", features + 0.01 * rng.normal(size=features.shape))
    result = dyko.predict("model.dyko", "new", "out.csv", labels="new.csv")
    assert result.slides.query("seen_in_training")["slide_id"].tolist() == ["new01"]
    assert result.scores.patients["patient_id"].tolist() == [f"case-new0{index}" for index in (2, 4, 5, 6, 7)]
