import shutil
import subprocess
import sys

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import dyko
from tests.bags import make_planted_bags


def write_cohort(directory, seed=0):
    """Write features in all three formats, and their table."""
    (directory / "features").mkdir(parents=True)
    bags, labels = make_planted_bags(seed=seed)
    for index, bag in enumerate(bags):
        stem = directory / "features" / f"s{seed}{index}"
        if index % 3 == 0:
            np.save(stem, bag)
        elif index % 3 == 1:
            torch.save(torch.tensor(bag), stem.with_suffix(".pt"))
        else:
            with h5py.File(stem.with_suffix(".h5"), "w") as file:
                file["features"] = bag
    rows = [f"s{seed}{index},{('normal', 'tumor')[label]}" for index, label in enumerate(labels)]
    (directory / "labels.csv").write_text("\n".join(["slide_id,label", *rows]))


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_cohort(tmp_path)
    return tmp_path


TRAIN_ARGS = ("train", "features", "--labels", "labels.csv", "-o", "model.dyko")
PREDICT_ARGS = ("predict", "model.dyko", "features", "-o", "out.csv")


def test_train_then_predict_and_score_another_cohort(workspace, run_cli):
    write_cohort(workspace / "new", seed=1)
    (workspace / "new/features/copy.npy").write_bytes((workspace / "features/s00.npy").read_bytes())
    assert run_cli(*TRAIN_ARGS).exit_code == 0
    result = run_cli("predict", "model.dyko", "new/features", "--labels", "new/labels.csv", "-o", "out.csv")
    assert result.exit_code == 0

    rows = pd.read_csv("out.csv")
    assert list(rows)[:6] == ["slide_id", "prediction", "p_normal", "p_tumor", "status", "seen_in_training"]
    assert rows["prediction"].tolist() == ["normal"] * 5 + ["tumor"] * 4
    assert rows["seen_in_training"].tolist() == [True] + [False] * 8
    np.testing.assert_allclose(
        rows[["p_normal", "p_tumor"]],
        dyko.load("model.dyko").predict_proba(sorted((workspace / "new/features").iterdir())),
    )
    assert pd.read_csv("out-scores.csv").query("metric == 'auc'")["value"].tolist() == [1, 1]
    assert len(pd.read_csv("out-patients.csv")) == 8


def test_settings_reach_the_model(workspace, run_cli):
    assert run_cli(*TRAIN_ARGS, "--method", "dyko-no-sc", "--set", "prototypes=4", "--seed", 3).exit_code == 0
    model = dyko.load("model.dyko")
    assert (model.settings.prototypes, model.settings.consistency, model.seed) == (4, 0, 3)


def edit_table(old, new):
    return lambda workspace: (workspace / "labels.csv").write_text(
        (workspace / "labels.csv").read_text().replace(old, new)
    )


def replace_bag(features):
    return lambda workspace: np.save(workspace / "features/s03.npy", features)


@pytest.mark.parametrize(
    ("corrupt_input", "message"),
    [
        (lambda workspace: (workspace / "features").rename(workspace / "gone"), "does not exist"),
        (edit_table("tumor", "normal"), "two classes"),
        (edit_table("s03", "s99"), "s99"),
        (replace_bag(np.zeros((0, 16))), "empty"),
        (replace_bag(np.full((4, 16), np.nan)), "NaN"),
        (replace_bag(np.ones((4, 12))), "feature dimension 12"),
        (replace_bag(make_planted_bags()[0][-1]), "the same slide"),
        (lambda workspace: (workspace / "model.dyko").write_text("notes"), "--overwrite"),
    ],
)
def test_invalid_input_gets_one_message_and_changes_no_file(workspace, run_cli, corrupt_input, message):
    corrupt_input(workspace)
    before = {path: path.read_bytes() for path in workspace.rglob("*") if path.is_file()}
    result = run_cli(*TRAIN_ARGS)
    assert (result.exit_code, result.stderr.count("Error:")) == (2, 1)
    assert message in result.stderr
    assert {path: path.read_bytes() for path in workspace.rglob("*") if path.is_file()} == before


def test_an_invalid_bag_gets_a_row_without_a_prediction_and_the_others_are_predicted(workspace, run_cli):
    run_cli(*TRAIN_ARGS)
    np.save("features/s00.npy", np.zeros((0, 16)))
    np.save("features/s03.npy", np.full((4, 16), np.nan))
    assert run_cli(*PREDICT_ARGS).exit_code == 1
    rows = pd.read_csv("out.csv", index_col="slide_id")
    assert rows.loc[rows["prediction"].isna(), "status"].to_dict() == {"s00": "no tissue", "s03": "failed"}
    assert len(rows) == 8
    assert run_cli("predict", "model.dyko", "features/s03.npy", "-o", "alone.csv").exit_code == 2


def replace_features_with_a_slide(workspace):
    for file in (workspace / "features").iterdir():
        file.unlink()
    Image.new("RGB", (500, 500), "purple").save(workspace / "features/slide.png")


@pytest.mark.parametrize(
    ("corrupt_input", "message"),
    [
        (
            lambda workspace: (workspace / "model.dyko").write_bytes(
                (workspace / "model.dyko").read_bytes()[:-9]
            ),
            "truncated",
        ),
        (replace_bag(np.ones((4, 12))), "feature dimension 12"),
        (replace_features_with_a_slide, "has no record of their encoder"),
    ],
)
def test_a_refused_prediction_keeps_the_earlier_one(workspace, run_cli, corrupt_input, message):
    run_cli(*TRAIN_ARGS)
    run_cli(*PREDICT_ARGS)
    previous_content = (workspace / "out.csv").read_bytes()
    corrupt_input(workspace)
    result = run_cli(*PREDICT_ARGS)
    assert result.exit_code == 2
    assert message in result.stderr
    assert (workspace / "out.csv").read_bytes() == previous_content


def test_predictions_never_replace_the_label_table(workspace, run_cli):
    run_cli(*TRAIN_ARGS)
    assert run_cli("predict", "model.dyko", "features", "-o", "labels.csv").exit_code == 2
    assert (workspace / "labels.csv").read_text().startswith("slide_id,label")


@pytest.mark.parametrize(
    "arguments", [["--help"], ["train", "--help"], ["predict", "no-model", "no-slides", "-o", "x"]]
)
def test_help_and_wrong_paths_import_nothing_heavy(arguments):
    program = (
        "import sys\nfrom dyko.cli.main import main\n"
        "try: main()\nfinally: print('loaded', {'torch', 'pandas', 'numpy'} & set(sys.modules))"
    )
    process = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
    assert process.stdout.endswith("loaded set()\n")


def test_no_slide_of_a_training_patient_is_scored_nor_any_slide_twice(workspace):
    model = dyko.train("features", "labels.csv", "model.dyko", method="simpleshot")
    write_cohort(workspace / "new", seed=1)
    new_features = workspace / "new/features"
    shutil.copy(
        "features/s00.npy", new_features / "TCGA-AA-0001-DX1.npy"
    )  # trained on, and not in this table
    np.save(new_features / "TCGA-AA-0001-DX2.npy", np.load("features/s00.npy")[:, ::-1])
    shutil.copy(new_features / "s10.npy", new_features / "second-copy.npy")
    with (workspace / "new/labels.csv").open("a") as table:
        table.write("\nTCGA-AA-0001-DX2,normal\nsecond-copy,normal")
    scores = dyko.predict(model, new_features, "out.csv", labels="new/labels.csv").scores
    assert scores.patients["patient_id"].tolist() == [f"s1{index}" for index in range(8)]
    assert "their patients (1): TCGA-AA-0001-DX2" in scores.notes[0]
    assert "copies of other slides in the table (1): second-copy" in scores.notes[1]


def test_earlier_scores_survive_a_table_of_other_classes_and_are_reported_as_stale(workspace, run_cli):
    run_cli(*TRAIN_ARGS, "--method", "simpleshot")
    write_cohort(workspace / "new", seed=1)
    run_cli("predict", "model.dyko", "new/features", "--labels", "new/labels.csv", "-o", "out.csv")
    edit_table("normal", "0")(workspace)
    edit_table("tumor", "1")(workspace)
    result = run_cli(*PREDICT_ARGS, "--labels", "labels.csv")
    assert result.exit_code == 2
    assert "are 0, 1, but the model's classes are normal, tumor" in result.stderr
    assert (
        "do not describe these predictions: out-patients.csv, out-scores.csv" in run_cli(*PREDICT_ARGS).stderr
    )
    assert len(pd.read_csv("out-patients.csv")) == 8


def test_predictions_with_an_added_column_are_not_replaced(workspace, run_cli):
    edit_table("tumor", '"tumor, grade 2"')(workspace)
    run_cli(*TRAIN_ARGS, "--method", "simpleshot")
    assert [run_cli(*PREDICT_ARGS).exit_code for _ in range(2)] == [0, 0]
    pd.read_csv("out.csv").assign(review="agree").to_csv("out.csv", index=False)
    assert run_cli(*PREDICT_ARGS).exit_code == 2
    assert "review" in pd.read_csv("out.csv")


def test_csv_is_not_written_under_the_name_of_a_workbook(workspace, run_cli):
    run_cli(*TRAIN_ARGS, "--method", "simpleshot")
    assert "End the name in .csv" in run_cli("predict", "model.dyko", "features", "-o", "out.xlsx").stderr
    assert not (workspace / "out.xlsx").exists()


def test_a_bank_or_task_that_no_method_uses_gets_a_warning(workspace, run_cli):
    run_cli("concepts", "--examples", "features", "--labels", "labels.csv", "--size", 4, "-o", "bank.dyko")
    unused_args = ("--method", "simpleshot", "--concepts", "bank.dyko", "--task", "camelyon16")
    for command in (TRAIN_ARGS, ("evaluate", "features", "--labels", "labels.csv", "-o", "study")):
        result = run_cli(*command, *unused_args)
        assert result.exit_code == 0
        assert "--concepts has no effect" in result.stderr
        assert "--task has no effect" in result.stderr


def test_a_fit_that_diverges_does_not_replace_the_model(workspace, run_cli):
    run_cli(*TRAIN_ARGS, "--method", "simpleshot")
    assert run_cli(*TRAIN_ARGS, "--set", "learning_rate=1e30", "--set", "updates=8").exit_code == 2
    assert dyko.load("model.dyko").method == "simpleshot"
