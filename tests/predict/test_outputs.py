from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import precision_score, recall_score

import dyko
from dyko.evaluation.external import build_patient_table

PREDICT_ARGS = ("predict", "model.dyko", "new", "-o", "out.csv")


@pytest.fixture
def table(write_cohort):
    write_cohort("old", 0)
    dyko.train("old", "old.csv", "model.dyko", method="simpleshot")
    return write_cohort("new", 1)


def test_a_given_prevalence_adjusts_only_the_adjusted_columns(table, run_cli):
    assert "Prevalence, estimated" in run_cli(*PREDICT_ARGS).stdout
    estimated = pd.read_csv("out.csv")
    assert "given: normal 99.0%, tumor 1.0%" in run_cli(*PREDICT_ARGS, "--prevalence", "tumor=0.01").stdout
    given = pd.read_csv("out.csv")
    pd.testing.assert_frame_equal(given.iloc[:, :7], estimated.iloc[:, :7])
    assert (set(estimated["prevalence_source"]), set(given["prevalence_source"])) == (
        {"estimated"},
        {"given"},
    )
    expected = given["p_tumor"] / (given["p_tumor"] + 99 * given["p_normal"])
    np.testing.assert_allclose(given["adjusted_p_tumor"], expected)


@pytest.mark.parametrize(
    "arguments",
    [
        ("--prevalence", "tumor"),
        ("--prevalence", "tumor=many"),
        ("--prevalence", "tumor=20"),
        ("--prevalence", "tumor=nan"),
        ("--prevalence", "tumour=0.2"),
        ("--prevalence", "tumor=0.2", "--prevalence", "normal=0.2"),
        ("--error-rate", "5"),
        ("--label-column", "label"),
    ],
)
def test_invalid_options_are_refused(table, run_cli, arguments):
    result = run_cli(*PREDICT_ARGS, *arguments)
    assert (result.exit_code, arguments[0] in result.stderr, Path("out.csv").exists()) == (2, True, False)


def test_patients_get_rows_without_labels(table, run_cli):
    table.assign(case_id=list("aabbccdd")).drop(columns="label").to_csv("patients.csv", index=False)
    assert [run_cli(*PREDICT_ARGS, "--patients", "patients.csv").exit_code for _ in range(2)] == [0, 0]
    patients = pd.read_csv("out-patients.csv")
    assert patients["prediction"].tolist() == ["normal", "normal", "tumor", "tumor"]
    np.testing.assert_allclose(
        patients["p_tumor"], pd.read_csv("out.csv")["p_tumor"].to_numpy().reshape(4, 2).mean(1)
    )
    assert not Path("out-scores.csv").exists()


def test_barcodes_and_unlabeled_rows_give_patients_too(table):
    assert dyko.predict("model.dyko", "new", "out.csv").patients is None
    Path("new/new07.npy").rename("new/TCGA-AA-0001-DX1.npy")
    assert dyko.predict("model.dyko", "new", "out.csv").patients["patient_id"].tolist() == ["TCGA-AA-0001"]
    table.loc[0, "label"] = ""
    result = dyko.predict("model.dyko", "new", "out.csv", labels=table[:7])
    assert result.patients.query("label == ''")["patient_id"].tolist() == ["TCGA-AA-0001", "case-new00"]
    assert (len(result.patients), len(result.scores.patients)) == (8, 6)


@pytest.mark.parametrize(("focal_classes", "expected"), [([], "normal"), ([1], "tumor")])
def test_one_positive_slide_makes_a_positive_patient_in_focal_disease(focal_classes, expected):
    probabilities = {"a": [0.9, 0.1], "b": [0.9, 0.1], "c": [0.2, 0.8]}
    keys = dict.fromkeys(probabilities, ("patient", ""))
    rows = build_patient_table(keys, ["normal", "tumor"], probabilities, focal_classes)
    assert rows["prediction"].tolist() == [expected]


def test_class_scores_equal_those_of_scikit_learn(table):
    table.loc[:1, "label"] = "tumor"
    result = dyko.predict("model.dyko", "new", "out.csv", labels=table)
    scores = (
        pd.read_csv("out-classes.csv")
        .set_index(["level", "class", "metric"])
        .sort_index()
        .loc["slide", "tumor"]
    )
    pair = table["label"], result.slides["prediction"]
    assert scores.loc["sensitivity", "value"] == pytest.approx(recall_score(*pair, pos_label="tumor"))
    assert scores.loc["npv", "value"] == pytest.approx(precision_score(*pair, pos_label="normal"))
    assert (scores["low"] < scores["high"]).all()


def test_the_aliases_of_the_task_are_scored_as_their_class(table):
    Path("task.toml").write_text('[classes.normal]\n[classes.tumor]\naliases = ["metastasis"]\n')
    dyko.train("old", "old.csv", "model.dyko", task="task.toml")
    labels = table.replace({"tumor": "Metastasis"})
    scores = dyko.predict("model.dyko", "new", "out.csv", labels=labels).scores
    assert scores.patients["label"].tolist() == table["label"].tolist()


def test_tables_without_the_appended_columns_are_replaced(table, run_cli):
    Path("out.csv").write_text("slide_id,prediction,p_normal,p_tumor,status,seen_in_training,reason\n")
    Path("out-scores.csv").write_text("level,count,metric,value,low,high\n")
    assert run_cli(*PREDICT_ARGS, "--labels", "new.csv").exit_code == 0
