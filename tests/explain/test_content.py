"""Names, ignored tiles, flags, shared files and the notebook display."""

from dataclasses import replace

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

import dyko
from dyko.classifier.explanation import Prototype, RetrievedConcept
from dyko.cohort.features import read_bag, write_bag
from dyko.knowledge.tasks import Task
from dyko.reports.explanation.cards import build_cards
from dyko.reports.explanation.similarity import TrainingSlide, find_nearest_tiles
from dyko.reports.explanation.unusual_tiles import compute_ood_contributions
from tests.browser import open_browser
from tests.explain.helpers import (
    CLASSES,
    fit_model,
    make_features,
    make_grid,
    make_training_bags,
    read_tiles,
    write_features,
    write_slide,
)

ARTIFACT_INDICES = list(range(40, 48))


def add_artifact(features):
    features[ARTIFACT_INDICES] = make_features(8, range(8), tissue_index=2, seed=7)
    return features


@pytest.fixture(scope="module")
def marked_model():
    bags = make_training_bags()
    add_artifact(bags[0].features)
    annotations = [{"Ignore*": ARTIFACT_INDICES}, {"necrosis": [0, 1, 2, 3]}, *[None] * 6]
    return dyko.Classifier().fit(bags, list(CLASSES) * 4, annotations=annotations)


@pytest.fixture
def marked_path(tmp_path):
    bag = dyko.Bag(add_artifact(make_features(48, range(4))), make_grid(8, 6, 64))
    write_bag(tmp_path / "case.h5", bag)
    return tmp_path / "case.h5"


@pytest.mark.parametrize(
    ("concepts", "expected_title"),
    [
        ([("glands", 0.16, True), ("carcinoma", 0.84, False)], "no close concept"),
        ([("glands", 0.4, True), ("stroma", 0.3, True), ("fat", 0.3, True)], "no dominant concept"),
        ([("glands", 0.4, True), ("stroma", 0.3, True), ("stroma", 0.3, False)], "stroma"),
        ([(None, 0.3, False), (None, 0.4, False), (None, 0.3, False)], "pattern 2"),
    ],
)
def test_concept_names_card_only_if_close_and_dominant(model, concepts, expected_title):
    features, evidence = make_features(48), np.ones(2, np.float32)
    retrieved = tuple(
        RetrievedConcept(number, name, weight, 0.5, is_close, weight * evidence)
        for number, (name, weight, is_close) in enumerate(concepts, 1)
    )
    prototypes, members = (Prototype(1.0, evidence, retrieved),), np.zeros(48, np.int64)
    (card,) = build_cards(replace(model.explain(features), prototypes=prototypes, members=members), features)
    assert card.title == expected_title


def test_page_shows_ignored_tiles_and_user_names(marked_model, marked_path, tmp_path):
    result = dyko.explain(marked_model, marked_path, tmp_path / "out")
    with open_browser(result.page) as session:
        page = session.page
        assert page.inner_text("#cohort td:last-child") == "necrosis"
        session.follow_link(".slide-id a")
        assert "necrosis from your marks" in page.inner_text(".card h3")
        assert page.inner_text("#concepts td") == "necrosis"
        evidence = list(map(float, page.locator("#concepts .number").all_inner_texts()))
        assert evidence == sorted(evidence, reverse=True)
        assert "ignored 8 of 48 tiles" in page.inner_text("#ignored")
        assert page.is_visible("#ignored-layer")
        page.select_option("#overlay", label="Concept: necrosis")
        page.locator("#ignored [data-tile]").first.click()
        page.hover("#map")
        assert "Ignored" in page.inner_text("#tooltip")
    assert session.errors == []
    tiles = read_tiles(tmp_path / "out/explanations/case.geojson")
    assert np.flatnonzero(tiles["Ignored"]).tolist() == ARTIFACT_INDICES
    assert np.flatnonzero(tiles["Prototype"] == 0).tolist() == ARTIFACT_INDICES
    assert np.flatnonzero(tiles["Concept: necrosis"] > 0.5).tolist() == [0, 1, 2, 3]


def test_ignored_tiles_do_not_change_strengths(marked_model, marked_path):
    features = read_bag(marked_path).features
    strengths, expected = (marked_model.explain(rows).strengths for rows in (features, features[:40]))
    np.testing.assert_allclose(strengths[:40], expected, atol=1e-5)


def test_ood_contributions_sum_to_score(marked_model):
    bag = dyko.Bag(add_artifact(make_features(48, range(5), tissue_index=3)))
    contributions = compute_ood_contributions(marked_model.state_, bag)
    assert np.log(contributions.sum()) == pytest.approx(marked_model.assess(bag).ood_score, abs=1e-4)
    assert set(contributions.argsort()[-5:]) == set(range(5))
    assert not contributions[ARTIFACT_INDICES].any()


def test_nearest_training_tile_has_largest_cosine():
    bags = make_training_bags()
    query = dyko.Bag(np.stack([bags[5].features[30], bags[2].features[7]]))
    nearest = find_nearest_tiles(query, [0, 1], [TrainingSlide.from_bag(bag, "", None) for bag in bags])
    matches = [(tile.slide.slide_id, tile.tile_index) for tile in nearest.values()]
    assert matches == [("train-5", 30), ("train-2", 7)]


def test_zero_shot_probabilities_are_marked_in_all_outputs(model, tmp_path):
    path = write_features(tmp_path, lesion_indices=range(4)) / "case.h5"
    task = Task.parse({"classes": {"normal": {"like": ["stroma"]}, "tumor": {"like": ["carcinoma"]}}}, "task")
    zero_shot_model = dyko.Classifier(task=task, concepts=model.concepts).fit(make_training_bags())
    for classifier in (model, zero_shot_model):
        result = dyko.explain(classifier, path, tmp_path / "out")
        pages = [file.read_text("utf-8") for file in (tmp_path / "out").rglob("*.html")]
        outputs = *pages, result._repr_html_(), classifier.explain(path)._repr_html_()
        assert ["uncalibrated" in text for text in outputs] == [classifier is zero_shot_model] * 4


def test_training_images_are_shared_and_removed_when_unused(model, tmp_path):
    write_features(features := write_features(tmp_path / "features"), "other")
    write_bag(tmp_path / "training/train-0.h5", make_training_bags()[0])
    write_slide(tmp_path / "slides/train-0.tif", (512, 384), 0.5, (0, 0, 64))
    write_slide(tmp_path / "slides/case.tif", (512, 384), 0.5, (0, 0, 64))
    output = tmp_path / "out"
    dyko.explain(model, features, output, slides=tmp_path / "slides", training=tmp_path / "training")
    images = list(output.rglob("*.jpg"))
    pages = [page.read_text("utf-8") for page in output.glob("explanations/*.html")]
    assert [sum(image.name in page for page in pages) for image in images].count(2) >= 1
    dyko.explain(model, features / "case.h5", output)
    assert set(output.rglob("*.jpg")) == set(images)  # the earlier page of "other" still needs them
    dyko.explain(model, features, output)
    assert not list(output.rglob("*.jpg"))


def test_explanation_plots_strengths_at_tile_positions(marked_model, marked_path):
    explanation = marked_model.explain(marked_path)
    (tiles,) = explanation.plot("normal").axes[0].collections
    np.testing.assert_array_equal([path.vertices[0] for path in tiles.get_paths()], make_grid(8, 6, 64))
    np.testing.assert_array_equal(tiles.get_array().data, explanation.strengths[:, 0])
    assert np.flatnonzero(tiles.get_array().mask).tolist() == ARTIFACT_INDICES
    (line,) = marked_model.explain(make_features(48)).plot().axes[0].lines
    assert len(line.get_ydata()) == 48
    with pytest.raises(dyko.InputError, match="expected one of: normal, tumor"):
        explanation.plot("tumour")


@pytest.mark.parametrize(("method", "has_plot"), [("dyko", True), ("probe", False)])
def test_notebook_display_escapes_names(tmp_path, method, has_plot):
    model = fit_model(method, classes=("<u>a</u>", r"$\bad{$"))
    path = write_features(tmp_path, "<u>") / "<u>.h5"
    result = dyko.explain(model, path, tmp_path / "out")
    for html in (result._repr_html_(), model.explain(path)._repr_html_()):
        assert "<u>" not in html
        assert "&lt;u&gt;a" in html
    assert ("data:image/png" in html) == has_plot


def test_result_plots_png_of_slide(model, tmp_path):
    write_features(features := write_features(tmp_path / "features"), "no-map", coords=None)
    result = dyko.explain(model, features, tmp_path / "out")
    figure = result.plot()
    assert isinstance(figure, Figure)
    expected = Image.open(tmp_path / "out/explanations/case.png").convert("RGB")
    np.testing.assert_array_equal(figure.axes[0].images[0].get_array(), expected)
    for slide_id, message in (("no-map", "tile coordinates"), ("absent", "expected one of")):
        with pytest.raises(dyko.InputError, match=message):
            result.plot(slide_id)


def test_command_takes_labels(model, run_cli, tmp_path):
    model.save(tmp_path / "model.dyko")
    (tmp_path / "labels.csv").write_text("slide_id,grade,diagnosis\ncase,x,normal\n")
    arguments = (
        "explain",
        tmp_path / "model.dyko",
        write_features(tmp_path / "features"),
        "-o",
        tmp_path / "out",
    )
    assert (
        run_cli(*arguments, "--labels", tmp_path / "labels.csv", "--label-column", "diagnosis").exit_code == 0
    )
    assert "labeled normal" in (tmp_path / "out/explanations/case.html").read_text("utf-8")
    refused = run_cli(*arguments, "--labels", tmp_path / "labels.csv", "--label-column", "grade")
    assert refused.exit_code == 2
    assert "the model's classes" in refused.stderr
