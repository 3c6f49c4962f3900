import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score

import dyko
from benchmarks import accuracy
from dyko.classifier import inputs
from dyko.cohort.features import read_bag
from dyko.evaluation.diagnostics import generate_result_notes
from dyko.evaluation.results import Results
from dyko.knowledge.bank import ConceptBank
from dyko.methods import tile_features
from tests.encoders.tiny import save_clip, save_image_model
from tests.evaluation.cohorts import create_cohort

SMALL_RUN = {"shots": [2], "folds": 2, "repeats": 1}


def record_calls(monkeypatch, module, name):
    calls, original = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: (calls.append(args), original(*args))[1])
    return calls


def test_twelve_slides_work_with_no_flags(tmp_path, run_cli):
    cohort = create_cohort(tmp_path, (9, 3))
    cohort.table = cohort.table.drop(columns="case_id")
    cohort.write_labels()
    result = run_cli(*cohort.arguments, "--jobs", 1, "--set", "updates=1")

    assert result.exit_code == 0
    assert "Leave-pair-out by patient: 27 pairs" in result.stderr
    assert "slides were taken as patients" in result.stderr
    assert "AUC minus dyko" in result.stdout
    results = cohort.read_output("results.csv")
    assert list(results)[:7] == ["method", "shots", "fold", "repeat", "auc", "f1", "balanced_accuracy"]
    assert results.groupby("method").size().to_dict() == {"dyko": 27, "probe": 27, "simpleshot": 27}
    aucs = cohort.read_output("summary.csv").query("metric == 'auc'")
    assert (aucs["value"] > 0.9).all()
    assert (aucs["low"] < 0.65).all()


def test_the_tables_follow_from_the_predictions_and_the_saved_splits_reproduce_them(tmp_path):
    cohort = create_cohort(tmp_path, (8, 8, 8), lesion_fraction=0.05)
    first = cohort.evaluate(shots=[2, "all"], folds=2, repeats=2, validation=1)
    predictions, results = cohort.read_output("predictions.csv"), cohort.read_output("results.csv")
    aucs = [
        roc_auc_score(rows["label"], rows[["p_a", "p_b", "p_c"]], multi_class="ovr")
        for _, rows in predictions.groupby(["shots", "repeat", "fold"])
    ]
    assert results["auc"].tolist() == pytest.approx(aucs)
    assert first.results.select_scores("auc", "slide")["value"].tolist() == pytest.approx(
        [np.mean(aucs[:4]), np.mean(aucs[4:])]
    )
    assert results["validation_slides"].tolist() == [3] * 8
    assert results["train_patients"].tolist() == [6] * 4 + [9] * 4

    rerun = cohort.evaluate(
        output=tmp_path / "again", splits=cohort.output / "splits" / "2-shots", validation="all"
    )
    assert rerun.results.by_draw["auc"].tolist() == pytest.approx(aucs[:4])


def test_a_fold_that_lacks_a_class_has_a_stated_missing_value(tmp_path):
    cohort = create_cohort(tmp_path, (9, 3))
    evaluation = cohort.evaluate(folds=4, repeats=1)
    incomplete_rows = cohort.read_output("results.csv").query("absent_classes == 'b'")
    assert incomplete_rows[["auc", "f1", "balanced_accuracy"]].to_numpy().tolist() == [["NA"] * 3]
    assert (
        evaluation.results.select_scores("auc", "slide")["value"].item()
        == evaluation.results.by_draw["auc"].dropna().mean()
    )
    assert any("1 of 4 test folds lack a class" in note for note in evaluation.notes)


@pytest.mark.parametrize("shots", [2, "all"])
def test_no_test_slide_or_test_label_changes_another_prediction(tmp_path, shots):
    cohort = create_cohort(tmp_path, (6, 6))
    ids = cohort.table["slide_id"]
    pd.DataFrame({"train": list(ids[::2]), "test": list(ids[1::2])}).to_csv(tmp_path / "split.csv")

    def compute_predictions():
        options = {
            "methods": ["dyko", "dyko-paper", "probe", "simpleshot", "mico"],
            "settings": {"updates": 1},
        }
        evaluation = cohort.evaluate(splits=tmp_path / "split.csv", shots=[shots], overwrite=True, **options)
        return evaluation.results.predictions.set_index(["slide_id", "method"])["p_b"].sort_index()

    before = compute_predictions()
    cohort.write_labels(label=list("abababbabbba"))
    cohort.write_features("s003", 2 * np.random.default_rng(0).normal(size=(33, 16)).astype(np.float32))
    after = compute_predictions()
    assert after.drop("s003").equals(before.drop("s003"))
    assert (after["s003"] != before["s003"]).all()


def test_a_bank_from_the_cohort_and_a_slide_under_two_names_are_refused(tmp_path):
    cohort = create_cohort(tmp_path, (4, 4))
    bag = read_bag(cohort.features / "s005.npy")
    ConceptBank(torch.randn(4, 16), "imported", fingerprints=bag.fingerprints).save(tmp_path / "bank")
    with pytest.raises(dyko.InputError, match="made from slides of the cohort under test: s005"):
        cohort.evaluate(methods=["dyko"], concepts=tmp_path / "bank")
    cohort.write_features("s001", bag.features[::-1])
    with pytest.raises(dyko.InputError, match="s001 and s005 are one slide"):
        cohort.evaluate()
    assert not cohort.output.exists()


def test_each_bag_is_read_and_partitioned_once(tmp_path, monkeypatch):
    cohort = create_cohort(tmp_path, (4, 4))
    reads, partitions = (
        record_calls(monkeypatch, inputs, "read_bag"),
        record_calls(monkeypatch, tile_features, "fit_kmeans"),
    )
    batches = record_calls(monkeypatch, tile_features, "fit_kmeans_batch")
    cohort.evaluate(methods=["dyko", "dyko-no-sc"], settings={"updates": 1}, shots=[1, 2], folds=2, repeats=1)
    assert len(reads) == 8
    matrices = [features for features, _ in partitions] + [
        features for batch, _ in batches for features in batch
    ]
    assert sum(len(features) > 1 for features in matrices) == 8  # each fit also checks a one-tile bag


def test_sweeps_tasks_and_text_methods_get_separate_rows(tmp_path, run_cli):
    cohort = create_cohort(tmp_path, (4, 4), feature_dim=32)
    tasks = [tmp_path / f"{word}.toml" for word in ("tumor", "stroma")]
    for task in tasks:
        task.write_text(f'[classes.a]\ndescription = "{task.stem}"\n[classes.b]\ndescription = "normal"\n')
    sweep = {"task": tasks, "prototypes": [2, 5]}
    options = {
        "methods": ["mi-zero", "dyko", "simpleshot"],
        "encoder": save_clip(tmp_path / "clip"),
        **SMALL_RUN,
    }
    evaluation = cohort.evaluate(sweep=sweep, settings={"updates": 1}, **options)
    by_method = evaluation.results.predictions.groupby("method", sort=False)["p_b"].sum()
    assert list(by_method.index) == [
        *(f"mi-zero task={task}" for task in tasks),
        *(f"dyko task={task} prototypes={count}" for task in tasks for count in (2, 5)),
        "simpleshot",
    ]
    assert by_method.is_unique

    flags = "--methods", "mi-zero,simpleshot", "--encoder", tmp_path / "clip", "--no-text", "--overwrite"
    result = run_cli(*cohort.arguments, *flags)
    assert result.exit_code == 0
    assert "Skipped: mi-zero needs a text tower" in result.stderr
    assert set(cohort.read_output("results.csv")["method"]) == {"simpleshot"}


def test_a_method_that_does_not_support_the_feature_dim_is_skipped(tmp_path):
    evaluation = create_cohort(tmp_path, (4, 4), feature_dim=12).evaluate(
        methods=["dyko-paper", "simpleshot"], **SMALL_RUN
    )
    assert list(evaluation.results.fits) == ["simpleshot"]
    assert "Skipped dyko-paper: Features of dimension 12" in evaluation.notes[0]


def test_slides_are_embedded_and_a_failed_one_is_reported(tmp_path, run_cli):
    cohort, rng = create_cohort(tmp_path, (3, 3)), np.random.default_rng(0)
    for file in cohort.features.iterdir():
        file.unlink()
        pixels = rng.normal((170, 90, 160), 25, (128, 128, 3)).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(file.with_suffix(".png"))
    (cohort.features / "s000.png").write_bytes(b"truncated")
    encoder = save_image_model(tmp_path / "encoder")
    result = run_cli(*cohort.arguments, "--encoder", encoder, "--mpp", 3.5, "--methods", "simpleshot")
    assert result.exit_code == 1
    assert "Excluded s000" in result.stderr
    assert cohort.read_output("predictions.csv")["slide_id"].nunique() == 5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--shots", "4,x"), "'x' is neither"),
        (("--shots", "0"), "'0' is neither"),
        (("--methods", "nope"), "There is no method 'nope'"),
        (("--methods", "top"), "support none of the methods"),
        (("--methods", "probe", "--set", "updates=1"), "No setting of probe is named updates"),
        (("--sweep", "prototypes"), "has no values"),
        (("--sweep", "prototypes=2,0"), "Input should be greater"),
        (("--sweep", "concepts=absent.dyko"), "absent.dyko does not exist"),
    ],
)
def test_an_invalid_flag_is_refused_and_nothing_is_written(tmp_path, run_cli, flags, message):
    cohort = create_cohort(tmp_path, (3, 3))
    result = run_cli(*cohort.arguments, *flags)
    assert result.exit_code == 2
    assert message in result.stderr
    assert not cohort.output.exists()


def test_the_benchmark_adds_methods_and_scores_at_chance_on_shuffled_labels(tmp_path, capsys):
    create_cohort(tmp_path / "rcc", (60, 60))
    arguments = f"--data {tmp_path} -o {tmp_path}/out --cohorts rcc --by patient --jobs 1".split()

    def read_aucs(directory):
        return pd.read_csv(tmp_path / "out" / directory / "summary.csv").query("metric == 'auc'")["value"]

    accuracy.main([*arguments, "--methods", "simpleshot"])
    accuracy.main([*arguments, "--methods", "probe", "--draws", "2"])
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| probe ")]
    assert [row.count("[2 of 12 draws]") for row in rows] == [3, 3]
    assert read_aucs("rcc-patient").min() > 0.9
    accuracy.main([*arguments, "--methods", "simpleshot", "--shuffled"])
    assert abs(read_aucs("rcc-patient-shuffled") - 0.5).max() < 0.1


def test_the_probe_matches_reference_scores_on_real_features(data_directory, tmp_path):
    evaluation = dyko.evaluate(
        data_directory / "rcc" / "features",
        data_directory / "rcc" / "labels.csv",
        tmp_path,
        methods=["probe"],
        jobs=1,
    )
    # Measured independently of this package, on other draws.
    assert evaluation.results.select_scores("auc", "slide")["value"].tolist() == pytest.approx(
        [0.872, 0.931, 0.959], abs=0.025
    )
    assert "site alone predicts" in evaluation.warnings[0]


def test_methods_and_shots_may_be_repeated_flags_or_single_values(tmp_path, run_cli):
    cohort = create_cohort(tmp_path, (4, 4))
    repeated = "--method probe --method simpleshot --shots 1 --shots 2 --folds 2 --repeats 1"
    assert run_cli(*cohort.arguments, *repeated.split()).exit_code == 0
    assert len(cohort.read_output("results.csv").groupby(["method", "shots"])) == 4
    evaluation = cohort.evaluate(methods="simpleshot", shots=2, repeats=1, output=tmp_path / "single")
    assert (list(evaluation.results.fits), list(evaluation.results.design.draws)) == (["simpleshot"], [2])
    assert "1-shots" in run_cli(*cohort.arguments, "--splits", cohort.output / "splits").stderr


def test_a_class_that_is_never_predicted_is_reported(tmp_path):
    results = create_cohort(tmp_path, (4, 4)).evaluate().results
    assert not any("never" in note for note in generate_result_notes(results))
    fits = {
        draw: fit.model_copy(update={"probabilities": [[0.9, 0.1]] * len(draw.test)})
        for draw, fit in results.fits["simpleshot"].items()
    }
    assert "dyko never predicted b." in next(
        generate_result_notes(Results(results.design, {"dyko": fits}, "dyko"))
    )
