"""The demo, with the real encoder."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from openslide import OpenSlide
from sklearn.metrics import roc_auc_score

from dyko.slides.opening import open_slide
from dyko.slides.regions import read_regions
from dyko.synthetic.tissues import draw_example
from tests.browser import open_browser
from tests.explain.helpers import (
    make_grid,
    read_tiles,
)

pytestmark = pytest.mark.xdist_group("demo")  # so that no second worker waits for it


@pytest.fixture
def slides(demo_directory):
    """Each slide's label and prediction, and its tiles' sample points and strength for the lesion class."""
    table = pd.read_csv(demo_directory / "labels.csv").merge(pd.read_csv(demo_directory / "predictions.csv"))
    tiles = [
        read_tiles(demo_directory / "explanations" / f"{slide_id}.geojson") for slide_id in table["slide_id"]
    ]
    offsets = (make_grid(8, 8, 1) + 0.5) / 8
    table["sample_points"] = [
        frame[["x", "y"]].to_numpy()[:, None] + frame["side"][0] * offsets for frame in tiles
    ]
    table["strength"] = [frame["Strength: tumour"].to_numpy() for frame in tiles]
    return table


def get_lesion_mask(demo_directory, slide):
    """Return a mask of the tiles of `slide` that are at least half lesion."""
    (lesion,) = read_regions(demo_directory / "lesions" / f"{slide.slide_id}.geojson")
    return lesion.contains(slide.sample_points).reshape(len(slide.sample_points), -1).mean(1) >= 0.5


def test_held_out_slides_are_predicted_correctly(demo_directory, slides):
    training = pd.read_csv(demo_directory / "training.csv")
    held_out = slides[~slides["slide_id"].isin(training["slide_id"])]
    assert training["label"].value_counts().to_dict() == {"normal": 4, "tumour": 4}
    assert held_out["label"].value_counts().to_dict() == {"normal": 2, "tumour": 2}
    assert not held_out["seen_in_training"].any()
    assert held_out["prediction"].tolist() == held_out["label"].tolist()


def test_evidence_ranks_lesion_tiles(demo_directory, slides):
    lesion_slides = slides[(slides["label"] == "tumour") & ~slides["seen_in_training"]]
    scores = [
        roc_auc_score(get_lesion_mask(demo_directory, slide), slide.strength)
        for slide in lesion_slides.itertuples()
    ]
    assert min(scores) >= 0.95


def test_normal_slides_have_weak_evidence(demo_directory, slides):
    """No tile of a normal slide reaches the median lesion strength, and few reach half of it."""
    held_out = slides[~slides["seen_in_training"]]
    lesion_slides = held_out[held_out["label"] == "tumour"].itertuples()
    median_strength = np.median(
        np.concatenate([slide.strength[get_lesion_mask(demo_directory, slide)] for slide in lesion_slides])
    )
    normal = np.concatenate(held_out.loc[held_out["label"] == "normal", "strength"].tolist())
    assert normal.max() < median_strength
    assert (normal > median_strength / 2).mean() < 0.05


def test_lesion_prototype_is_named_carcinoma(demo_directory, slides):
    for slide in slides[slides["label"] == "tumour"].itertuples():
        path = demo_directory / "explanations" / f"{slide.slide_id}.geojson"
        lesion = read_tiles(path)[get_lesion_mask(demo_directory, slide)]
        prototype = lesion.groupby("Prototype")["Evidence: tumour"].sum().idxmax()
        region = json.loads(path.read_text())["features"][prototype - 1]
        assert region["properties"]["name"] == f"Prototype {prototype}: carcinoma"


def test_output_and_pages_state_that_slides_are_synthetic(demo_directory):
    output = (demo_directory.parent / "output.txt").read_text()
    assert "slides are drawn" in output
    assert "index.html" in output.splitlines()[-3]
    assert " review " in output.splitlines()[-1]
    with open_browser(demo_directory / "index.html") as session:
        assert "slides are drawn" in session.page.inner_text(".note")
        session.follow_link("text=drawn-12")
        assert "slides are drawn" in session.page.inner_text(".note")
        assert "carcinoma" in session.page.inner_text(".cards")
        assert session.page.locator(".similar img").count() == 3
    assert session.errors == session.requests == []


def test_slides_are_pyramids_with_resolution(demo_directory):
    path = demo_directory / "slides" / "drawn-01.tif"
    with OpenSlide(path) as reference, open_slide(path) as slide:
        assert reference.level_downsamples == (1, 4)
        assert slide.mpp == pytest.approx(0.5)


def test_rerun_reproduces_predictions_and_keeps_edited_table(demo_directory, run_cli, tmp_path, monkeypatch):
    copy = shutil.copytree(demo_directory, tmp_path / "again")
    monkeypatch.setenv("DYKO_CACHE", str(demo_directory.parent / "cache"))
    (copy / "labels.csv").write_text("user content")
    (copy / "predictions.csv").unlink()
    assert run_cli("demo", "-o", copy).exit_code == 0
    pd.testing.assert_frame_equal(
        *(pd.read_csv(root / "predictions.csv") for root in (copy, demo_directory)), atol=1e-3
    )
    assert (copy / "labels.csv").read_text() == "user content"


@pytest.mark.parametrize("name", ["labels.csv", "README.txt"])
def test_directory_with_user_files_requires_overwrite(run_cli, tmp_path, name):
    (tmp_path / name).write_text("user content")
    result = run_cli("demo", "-o", tmp_path)
    assert result.exit_code == 2
    assert "--overwrite" in result.stderr
    assert [file.read_text() for file in tmp_path.iterdir()] == ["user content"]


def test_drawing_is_deterministic_for_seed():
    first, repeated, other = (draw_example(np.random.default_rng(seed), "fat") for seed in (0, 0, 1))
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, other)
