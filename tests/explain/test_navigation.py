"""Navigation, the keyboard, narrow windows and the page of an unfamiliar slide, in Chromium."""

import shutil

import numpy as np
import pandas as pd
import pytest

import dyko
from dyko.cohort.features import write_bag
from tests.browser import open_browser
from tests.explain.helpers import make_training_bags, write_features, write_slide

LONG_ID = "TCGA-AB-1234-01Z-00-DX1.0a1b2c3d-4e5f-6a7b-8c9d-0e1f2a3b4c5d"
UNUSUAL_INDICES = (9, 10, 11, 17, 18, 19)


@pytest.fixture(scope="module")
def result(model, tmp_path_factory):
    """A report on a normal, a tumor, an unfamiliar and a corrupt slide, with labels and training slides."""
    directory = tmp_path_factory.mktemp("navigation")
    features = write_features(directory / "features", "case-2", ())
    write_features(features, "case-10", range(4))
    write_features(features, LONG_ID, UNUSUAL_INDICES, tissue_index=3)
    (features / "case-5.h5").write_text("truncated")
    for bag in make_training_bags()[:2]:
        write_bag(directory / f"training/{bag.slide_id}.h5", bag)
    for slide_id in ("case-10", LONG_ID, "train-0", "train-1"):
        write_slide(directory / f"slides/{slide_id}.tif", (512, 384), 0.5, (64, 64, 128))
    labels = pd.DataFrame({"slide_id": ["case-2", "case-10"], "label": "Tumor"})
    options = {name: directory / name for name in ("slides", "training")}
    return dyko.explain(model, features, directory / "out", labels=labels, **options)


@pytest.fixture(scope="module")
def shared_session(result):
    with open_browser(result.page) as session:
        yield session


@pytest.fixture
def session(shared_session, result):
    shared_session.page.set_viewport_size({"width": 1280, "height": 900})
    shared_session.page.goto(result.page.as_uri())
    yield shared_session
    assert shared_session.errors == shared_session.requests == []


def get_slide_order(page):
    return page.locator(".slide-id").all_inner_texts()


def get_view_box(page):
    return np.array(page.get_attribute("#map", "viewBox").split(), float)


def test_next_and_previous_follow_sort_order_and_skip_failed_slides(session):
    page = session.page
    assert get_slide_order(page) == ["case-2", "case-5", "case-10", LONG_ID]
    page.click("[data-sort=slide] button")
    expected_order = [LONG_ID, "case-10", "case-5", "case-2"]
    assert get_slide_order(page) == expected_order
    session.follow_link(".slide-id a")
    assert page.get_attribute("#previous", "href") is None
    session.follow_link("#next")
    assert (page.title(), page.inner_text("#position")) == ("case-10", "2 of 3")
    for key, slide_id in (("n", "case-2"), ("p", "case-10")):
        with page.expect_navigation():
            page.keyboard.press(key)
        assert page.title() == slide_id
    session.follow_link("text=All slides")
    assert get_slide_order(page) == expected_order
    session.follow_link(".slide-id a")
    page.go_back()
    assert get_slide_order(page) == expected_order
    assert page.get_attribute("[data-sort=slide]", "aria-sort") == "descending"


def test_controls_match_map_after_navigation(session):
    page = session.page

    def assert_attention_is_shown():
        assert page.inner_text("#overlay option:checked") == "Attention: visual"
        assert page.get_attribute("#overlays [data-overlay]:visible", "data-overlay") == page.input_value(
            "#overlay"
        )
        assert page.input_value("#opacity") == page.get_attribute("#overlays", "opacity") == "0.2"
        assert page.is_checked("#grayscale")

    session.follow_link("text=case-10")
    page.select_option("#overlay", label="Attention: visual")
    page.fill("#opacity", "0.2")
    page.check("#grayscale")
    button = page.locator("[data-prototype]").first
    button.click()
    assert page.inner_text("#overlay option:checked") == f"Prototype {button.get_attribute('data-prototype')}"
    session.follow_link("#next")
    assert_attention_is_shown()
    for navigate in (page.go_back, page.reload):
        navigate()
        assert_attention_is_shown()


def test_keyboard_pans_and_zooms(session):
    page = session.page
    session.follow_link("text=case-10")
    initial_box = get_view_box(page)
    page.keyboard.press("+")
    zoomed_box = get_view_box(page)
    np.testing.assert_allclose(zoomed_box[2:], initial_box[2:] / 2)
    for keys, offset in ((("ArrowRight", "ArrowDown"), 0.2), (("ArrowLeft", "ArrowUp"), 0)):
        for key in keys:
            page.keyboard.press(key)
        np.testing.assert_allclose(get_view_box(page)[:2], zoomed_box[:2] + offset * zoomed_box[2:])
    page.keyboard.press("0")
    np.testing.assert_allclose(get_view_box(page), initial_box)
    assert page.evaluate("scrollY") == 0


@pytest.mark.parametrize("width", [360, 768, 1024])
def test_pages_fit_narrow_window(session, width):
    page = session.page
    page.set_viewport_size({"width": width, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator(".slide-id a").first.bounding_box()["height"] < 30  # one line
    session.follow_link(f"text={LONG_ID}")
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_labels_flag_wrong_predictions_and_sort_them_first(session):
    page = session.page
    page.click("[data-sort=correct] button")
    assert get_slide_order(page)[:2] == ["case-2", "case-10"]
    assert page.locator("#cohort td:nth-child(6)").all_inner_texts() == ["no", "yes", "", ""]
    session.follow_link("text=case-2")
    assert page.inner_text("#label.badge") == "labeled tumor"


def test_messages_have_no_backticks(session, result):
    assert "`slides`" in result.pixel_errors["case-2"]
    assert "`" not in session.page.inner_text("main")
    session.follow_link("text=case-2")
    assert "`" not in session.page.inner_text("main")
    assert session.page.inner_text(".warning code") == "slides"


def test_unfamiliar_slide_shows_score_and_unusual_tiles_beside_training_tiles(session, result, model):
    page, prediction = session.page, model.assess(result.page.parents[1] / f"features/{LONG_ID}.h5")
    session.follow_link(f"text={LONG_ID}")
    assert prediction.reason in page.inner_text(".warning")
    scores = page.locator("#unfamiliar p b").all_inner_texts()
    assert scores == [f"{prediction.ood_score:.2f}", f"{prediction.ood_threshold:.2f}"]
    buttons = page.locator("#unfamiliar [data-tile]").all()
    assert {int(button.get_attribute("data-tile")) for button in buttons} == set(UNUSUAL_INDICES)
    widths = page.locator(".training-tile img").evaluate_all("images => images.map(i => i.naturalWidth)")
    assert widths == [64] * len(UNUSUAL_INDICES)
    assert "Labeled tumor" in page.inner_text(".similar")


def test_page_works_without_shared_files(result, shared_session, tmp_path):
    page = shared_session.page
    page.goto(shutil.copyfile(result.page.parent / "explanations/case-10.html", tmp_path / "a.html").as_uri())
    initial_box = get_view_box(page)
    page.click("#zoom-in")
    assert get_view_box(page)[2] < initial_box[2]
    assert page.is_hidden("#neighbors")
    assert all("ERR_FILE_NOT_FOUND" in error for error in shared_session.errors)
    shared_session.errors.clear()
