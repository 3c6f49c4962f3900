"""`dyko explain` with incomplete inputs, and the handling of its output directory."""

import numpy as np
import pandas as pd
import pytest

import dyko
from dyko.cohort.features import write_bag
from dyko.reports.explanation.directory import ReportDirectory
from dyko.reports.explanation.overlays import build_overlays
from dyko.reports.explanation.report import ExplanationWriter
from dyko.reports.explanation.slide_view import SlideView
from tests.explain.helpers import (
    CLASSES,
    fit_model,
    make_features,
    make_grid,
    make_training_bags,
    write_features,
    write_slide,
)


def render_page(model, directory, **options):
    """Return the page of the only slide, and the suffixes of the files that were written for it."""
    dyko.explain(model, directory / "features", directory / "out", **options)
    slides_directory = directory / "out/explanations"
    return (slides_directory / "case.html").read_text("utf-8"), {
        file.suffix for file in slides_directory.glob("case.*")
    }


def read_directory_tree(directory):
    return {file: file.is_file() and file.read_bytes() for file in directory.rglob("*")}


def test_features_without_coordinates_give_tables(model, tmp_path):
    write_features(tmp_path / "features", coords=None, lesion_indices=(9, 10, 17))
    page, suffixes = render_page(model, tmp_path)
    assert suffixes == {".html"}
    assert 'id="map"' not in page
    assert all(text in page for text in ("no map", "Tile (row, from 0)", ">17</td>", "carcinoma"))


@pytest.mark.parametrize(
    ("mpp", "suffixes"), [(None, {".html", ".png"}), (0.5, {".html", ".png", ".geojson"})]
)
def test_geojson_from_micrometer_coordinates_requires_mpp(model, tmp_path, mpp, suffixes):
    write_features(tmp_path / "features", unit="um", mpp=None)
    assert render_page(model, tmp_path, mpp=mpp)[1] == suffixes


def test_page_without_slide_notes_geojson_offset(model, tmp_path):
    write_features(tmp_path / "features")
    write_slide(tmp_path / "slides/case.tif", (512, 384), 0.5, (0, 0, 64))
    assert "scanned area" in render_page(model, tmp_path)[0]
    assert "scanned area" not in render_page(model, tmp_path, slides=tmp_path / "slides")[0]


@pytest.mark.parametrize(("method", "settings"), [("abmil", {"updates": 2}), ("probe", {})])
def test_baselines_show_attention_if_available(tmp_path, method, settings):
    write_features(tmp_path / "features")
    page, suffixes = render_page(fit_model(method, **settings), tmp_path)
    assert suffixes == {".html", ".png", ".geojson"}
    assert "gives no evidence for single tiles" in page
    assert (">Attention: visual</option>" in page) == ("Most attended" in page) == (method == "abmil")
    assert ">Evidence" not in page


def test_tissue_far_from_all_concepts_gets_no_name(model, tmp_path):
    write_features(tmp_path / "features", lesion_indices=range(48), tissue_index=3)
    page, _ = render_page(model, tmp_path)
    assert "no close concept" in page
    assert "unlike the training slides" in page
    assert "carcinoma" not in page
    assert "stroma" not in page


def test_model_without_bank_shows_patterns_and_one_overlay_per_class(tmp_path):
    write_features(tmp_path / "features", lesion_indices=range(4), tissue_index=2)
    page, _ = render_page(fit_model(classes=("a", "b", "c"), names=()), tmp_path)
    assert "· pattern " in page
    assert page.index(">Evidence: c<") < page.index(">Evidence: a<") < page.index(">Evidence: b<")


def test_color_scale_is_independent_of_slide_size_and_neutral_for_negatives(model):
    def get_palette_indices(bag):
        return build_overlays(model.explain(bag), CLASSES)[0].palette_indices.astype(int)

    small, large, negative = (
        make_features(48, range(4)),
        make_features(4800, range(400), seed=1),
        make_features(48, seed=2),
    )
    assert get_palette_indices(small)[:4].mean() > 220
    assert get_palette_indices(large)[:400].mean() == pytest.approx(
        get_palette_indices(small)[:4].mean(), abs=15
    )
    assert get_palette_indices(negative).max() < 160  # 127 is no evidence


def test_similar_slides_are_other_training_slides(model, tmp_path):
    bags = make_training_bags()
    for bag in bags:
        write_bag(tmp_path / f"training/{bag.slide_id}.h5", bag)
    write_features(tmp_path / "training", "unrelated", range(4))
    write_bag(tmp_path / "features/case.h5", bags[1])
    page, _ = render_page(model, tmp_path, training=tmp_path / "training")
    assert [i for i in range(8) if f"train-{i}" in page] == [3, 5, 7]
    assert "unrelated" not in page
    with pytest.raises(dyko.InputError, match="nothing that this model was trained on"):
        render_page(model, tmp_path, training=tmp_path / "training/unrelated.h5")


def test_path_like_slide_id_stays_inside_output_directory(model, tmp_path):
    bag = dyko.Bag(make_features(48), make_grid(8, 6, 64), "../x")
    with ReportDirectory(tmp_path / "out", ["../x"], overwrite=False).stage_files() as staging_directory:
        ExplanationWriter(staging_directory, "dyko", CLASSES, ["../x"]).write_slide(
            SlideView.from_bag(bag, CLASSES, model.explain(bag))
        )
    assert [file.parent for file in tmp_path.rglob("*x.*")] == [tmp_path / "out/explanations"] * 3


def test_command_matches_predict_and_continues_after_corrupt_file(model, run_cli, tmp_path):
    directory, output = write_features(tmp_path / "features"), tmp_path / "out"
    write_features(directory, "corrupt")
    model.save(tmp_path / "model.dyko")
    assert run_cli("explain", tmp_path / "model.dyko", directory, "-o", output).exit_code == 0
    (directory / "corrupt.h5").write_text("truncated")
    assert run_cli("explain", tmp_path / "model.dyko", directory, "-o", output).exit_code == 1
    dyko.predict(model, directory, tmp_path / "expected.csv")
    pd.testing.assert_frame_equal(
        pd.read_csv(output / "predictions.csv"), pd.read_csv(tmp_path / "expected.csv")
    )
    assert "corrupt" in (output / "index.html").read_text("utf-8")
    assert {file.stem for file in (output / "explanations").glob("*.*")} == {"case"}


def test_failed_run_preserves_earlier_results(model, tmp_path):
    directory = write_features(tmp_path / "features")
    dyko.explain(model, directory, tmp_path / "out")
    before = read_directory_tree(tmp_path / "out")
    write_features(directory, lesion_indices=(), seed=1)
    np.save(directory / "last.npy", np.ones((5, 3)))
    for output in ("out", "new"):
        with pytest.raises(dyko.InputError, match="feature dimension 3"):
            dyko.explain(model, directory, tmp_path / output)
    assert read_directory_tree(tmp_path / "out") == before
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("name", ["index.html", "explanations/case.geojson"])
def test_user_file_requires_overwrite(model, tmp_path, name):
    write_features(tmp_path / "features")
    user_file = tmp_path / "out" / name
    user_file.parent.mkdir(parents=True)
    user_file.write_text("user content")
    with pytest.raises(dyko.InputError, match="`overwrite`"):
        render_page(model, tmp_path)
    assert user_file.read_text() == "user content"
    render_page(model, tmp_path, overwrite=True)
    assert user_file.read_text("utf-8") != "user content"


def test_table_from_predict_is_not_replaced(model, tmp_path):
    write_features(directory := write_features(tmp_path / "features"), "other")
    dyko.predict(model, directory, tmp_path / "predictions.csv")
    with pytest.raises(dyko.InputError, match="`overwrite`"):
        dyko.explain(model, directory / "case.h5", tmp_path)
    assert len(pd.read_csv(tmp_path / "predictions.csv")) == 2


def test_pages_of_earlier_run_are_kept_and_reported(model, tmp_path, caplog):
    write_features(directory := write_features(tmp_path / "features"), "other")
    for name in ("other", "case"):
        dyko.explain(model, directory / f"{name}.h5", tmp_path / "out")
    assert "which the index omits: other." in caplog.text
    assert (tmp_path / "out/explanations/other.html").exists()
