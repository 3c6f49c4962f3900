"""Training and prediction on slide images, which are embedded through the cache."""

import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tests.encoders.tiny import save_image_model

COLORS = {"pink": (220, 130, 180), "purple": (110, 60, 160)}


def write_slides(directory, seed):
    directory.mkdir()
    rng = np.random.default_rng(seed)
    for name, color in COLORS.items():
        for index in range(3):
            pixels = rng.normal(color, 20, (192, 192, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(directory / f"{name}-{index}.png")


@pytest.fixture
def run_command(run_cli):
    return lambda line: run_cli(*line.split())


@pytest.fixture
def trained_workspace(tmp_path, monkeypatch, run_command):
    monkeypatch.chdir(tmp_path)
    write_slides(tmp_path / "slides", 0)
    write_slides(tmp_path / "new", 1)
    save_image_model(tmp_path / "encoder")
    rows = [(f"{name}-{index}", name) for name in COLORS for index in range(3)]
    pd.DataFrame(rows, columns=["slide_id", "label"]).to_csv("labels.csv", index=False)
    result = run_command(
        "train slides --labels labels.csv -o model.dyko --encoder encoder --mpp 1 --tile-um 48"
    )
    assert result.exit_code == 0, result.stderr


@pytest.mark.usefixtures("trained_workspace")
def test_new_slides_are_embedded_as_the_training_slides_were(run_command):
    assert run_command("predict model.dyko new -o direct.csv --mpp 1").exit_code == 0
    assert run_command("embed new -o features --mpp 1 --encoder encoder --tile-um 48").exit_code == 0
    assert run_command("predict model.dyko features -o stepwise.csv").exit_code == 0
    direct = pd.read_csv("direct.csv")
    assert direct["prediction"].tolist() == ["pink"] * 3 + ["purple"] * 3
    assert not direct["seen_in_training"].any()
    pd.testing.assert_frame_equal(direct, pd.read_csv("stepwise.csv"))


@pytest.mark.usefixtures("trained_workspace")
def test_other_weights_and_another_scale_are_refused(run_command, tmp_path):
    save_image_model(tmp_path / "other", seed=1)
    assert run_command("embed new -o features --mpp 1 --encoder encoder --tile-um 96").exit_code == 0
    for source, cause in (("new --mpp 1 --encoder other", "weights"), ("features", "96 µm")):
        result = run_command(f"predict model.dyko {source} -o out.csv")
        assert result.exit_code == 2
        assert cause in result.stderr
    assert not (tmp_path / "out.csv").exists()


@pytest.mark.usefixtures("trained_workspace")
def test_a_moved_encoder_directory_must_be_passed_again(run_command, tmp_path):
    (tmp_path / "encoder").rename(tmp_path / "moved")
    assert "--encoder" in run_command("predict model.dyko new -o out.csv --mpp 1").stderr
    assert run_command("predict model.dyko new -o out.csv --mpp 1 --encoder moved").exit_code == 0


@pytest.mark.usefixtures("trained_workspace")
def test_the_model_contains_no_path(tmp_path):
    assert tmp_path.name.encode() not in (tmp_path / "model.dyko").read_bytes()


@pytest.mark.usefixtures("trained_workspace")
@pytest.mark.parametrize("command", ["train", "evaluate"])
@pytest.mark.parametrize(
    ("invalid_option", "message", "embedded_count"),
    [
        ("--task nsclc", "has no class", 1),
        ("--method mi-zero", "needs a text tower", 1),
        ("--concepts bank.dyko", "96 µm", 1),
        ("--concepts model.dyko", "not a bank", 0),
        ("--labels duplicates.csv", "pink-0 and replica", 0),
    ],
)
def test_an_invalid_option_is_refused_before_the_cohort_is_embedded(
    run_command, tmp_path, monkeypatch, command, invalid_option, message, embedded_count
):
    shared_args = "--labels labels.csv --encoder encoder --mpp 1 --tile-um"
    if "bank.dyko" in invalid_option:
        assert run_command(f"concepts --examples new {shared_args} 96 -o bank.dyko").exit_code == 0
    shutil.copy("slides/pink-0.png", "slides/replica.png")
    (tmp_path / "duplicates.csv").write_text((tmp_path / "labels.csv").read_text() + "replica,purple\n")
    monkeypatch.setenv("DYKO_CACHE", str(tmp_path / "empty-cache"))
    result = run_command(f"{command} slides {shared_args} 48 -o out {invalid_option}")
    assert result.exit_code == 2
    assert message in result.stderr
    assert len(list(tmp_path.glob("empty-cache/**/*.h5"))) == embedded_count


@pytest.mark.usefixtures("trained_workspace")
def test_slides_that_cannot_be_embedded_stop_training_at_once_and_are_excluded_from_an_evaluation(
    run_command, tmp_path, monkeypatch
):
    monkeypatch.setenv("DYKO_CACHE", str(tmp_path / "empty-cache"))
    (tmp_path / "mpp.csv").write_text("slide_id,mpp\npink-0,1\npink-1,1\npurple-0,1\npurple-1,1")
    shared_args = "slides --labels labels.csv --encoder encoder --mpp mpp.csv --tile-um 48"
    result = run_command(f"train {shared_args} -o new.dyko")
    assert result.exit_code == 2
    assert "pink-2, purple-2: The file stores no plausible resolution" in result.stderr
    assert not list(tmp_path.glob("empty-cache/**/*.h5"))

    result = run_command(f"evaluate {shared_args} --methods simpleshot -o study")
    assert result.exit_code == 1
    assert result.stderr.index("Will be excluded. pink-2, purple-2") < result.stderr.index("Slides to embed")
    assert "Slides to embed with encoder: 3. Already done: 1." in result.stderr
    assert pd.read_csv("study/predictions.csv")["slide_id"].nunique() == 4


@pytest.mark.usefixtures("trained_workspace")
def test_explanations_inside_the_input_are_not_treated_as_slides(run_command):
    assert run_command("explain model.dyko new/pink-0.png -o new/explained --mpp 1").exit_code == 0
    assert run_command("predict model.dyko new -o out.csv --mpp 1").exit_code == 0
    assert len(pd.read_csv("out.csv")) == 6
