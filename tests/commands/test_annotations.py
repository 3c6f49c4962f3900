"""`dyko train` with annotations, unlabeled slides or no labels, and `dyko mark`."""

import json
from pathlib import Path

import numpy as np
import pytest

import dyko
from tests.classifier.test_marks import BAGS, BIASED_BAGS, BIASED_TEST_BAGS, LABELS, make_named_bank
from tests.knowledge.test_marks import make_feature, make_square

CLASS_LABELS = [("normal", "tumor")[label] for label in LABELS]
TRAIN_ARGS = ("train", "features", "--labels", "labels.csv", "-o", "model.dyko")


def write_features(directory, bags):
    """Write `bags` with their tiles in rows of 10, each 100 px wide."""
    for index, features in enumerate(bags):
        rows, columns = np.divmod(np.arange(len(features)), 10)
        bag = dyko.Bag(features, 100 * np.column_stack([columns, rows]), tile_side=100)
        dyko.write_bag(f"{directory}/case-{index}.h5", bag)


def write_annotations(slide_id, *features):
    Path("annotations").mkdir(exist_ok=True)
    Path(f"annotations/{slide_id}.geojson").write_text(json.dumps(features))


@pytest.fixture(autouse=True)
def _write_cohort(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_features("features", [*BIASED_BAGS, BIASED_TEST_BAGS[0]])
    rows = [f"case-{index},{label}" for index, label in enumerate(CLASS_LABELS)]
    Path("labels.csv").write_text("\n".join(["slide_id,label", *rows]))


def test_the_command_and_the_estimator_make_one_model_that_holds_no_ids(run_cli):
    write_annotations("case-7", make_feature("Tumor", "Point", [150, 50]), make_square("stroma", 0, 300, 100))
    write_annotations("case-8", make_square("Ignore*", 0, 600, 200))
    write_features("pool", BIASED_TEST_BAGS[1:])
    result = run_cli(*TRAIN_ARGS, "--annotations", "annotations", "--unlabeled", "pool")
    assert result.exit_code == 0, result.stderr
    dyko.Classifier().fit(
        [*BIASED_BAGS, BIASED_TEST_BAGS[0]],
        [*CLASS_LABELS, None],
        annotations=[None] * 7 + [{"tumor": [1], "stroma": [30]}, {"Ignore*": [60, 61, 70, 71]}],
        unlabeled=BIASED_TEST_BAGS[1:],
    ).save("expected.dyko")
    content = Path("model.dyko").read_bytes()
    assert content == Path("expected.dyko").read_bytes()
    assert b"case-" not in content
    record = dyko.load("model.dyko").state_.header.training
    assert (record.mark_counts, record.unlabeled_count) == ({"Ignore*": 4, "stroma": 1, "tumor": 1}, 7)


@pytest.mark.parametrize(
    ("slide_id", "name", "x", "message"),
    [
        ("case-7", "tumour", 50, "unknown class name 'tumour'"),
        ("case-7", "tumor", 5000, "outside the slide case-7"),
        ("other", "tumor", 50, "No slide of the input matches"),
    ],
)
def test_invalid_annotations_are_refused(slide_id, name, x, message, run_cli):
    write_annotations(slide_id, make_feature(name, "Point", [x, 50]))
    result = run_cli(*TRAIN_ARGS, "--annotations", "annotations")
    assert (result.exit_code, Path("model.dyko").exists()) == (2, False)
    assert message in result.stderr


def test_a_pattern_is_ignored_by_command(run_cli):
    number = dyko.train("features", "labels.csv", "model.dyko").explain(BIASED_BAGS[7]).patterns[79]
    result = run_cli("mark", "model.dyko", "features", "--pattern", number, "--ignore", "-o", "annotations")
    assert result.exit_code == 0, result.stderr
    assert run_cli(*TRAIN_ARGS, "--annotations", "annotations").exit_code == 0
    assert dyko.load("model.dyko").assess(BIASED_TEST_BAGS[1]).ignored_fraction == 0.25
    result = run_cli(
        "mark", "model.dyko", "features", "--pattern", 999, "--name", "mucus", "-o", "annotations"
    )
    assert result.exit_code == 2
    assert "pattern 999" in result.stderr


def test_a_task_and_a_bank_need_no_labels(run_cli):
    make_named_bank("text", ["normal", "carcinoma"]).save("bank.dyko")
    Path("task.toml").write_text('[classes.normal]\n[classes.tumor]\naliases = ["carcinoma"]')
    result = run_cli(
        "train", "features", "--task", "task.toml", "--concepts", "bank.dyko", "-o", "model.dyko"
    )
    assert result.exit_code == 0, result.stderr
    assert "uncalibrated" in result.stderr
    model = dyko.load("model.dyko")
    assert model.state_.header.aliases == {"tumor": ("carcinoma",)}
    assert not model.assess(BAGS[0]).calibrated
    assert run_cli("train", "features", "-o", "model.dyko").exit_code == 2
