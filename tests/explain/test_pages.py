"""The pages, in Chromium."""

import json

import numpy as np
import pytest

import dyko
from dyko.cohort.features import write_bag
from tests.browser import open_browser
from tests.explain.helpers import (
    fit_model,
    make_training_bags,
    write_features,
    write_slide,
)


def test_page_controls(model, tmp_path):
    for slide_id, lesion_indices in (("case-2", ()), ("case-10", (9, 10, 17, 18))):
        write_features(tmp_path / "features", slide_id, lesion_indices)
        write_slide(tmp_path / f"slides/{slide_id}.tif", (512, 384), 0.5, (64, 64, 128))
    result = dyko.explain(model, tmp_path / "features", tmp_path / "out", slides=tmp_path / "slides")
    explanation = model.explain(tmp_path / "features/case-10.h5")
    with open_browser(result.page) as session:
        page = session.page

        def get_view_box():
            return np.array(page.get_attribute("#map", "viewBox").split(), float)

        def get_visible_texts(selector):
            return page.locator(f"{selector}:visible").all_inner_texts()

        for expected_order in (["case-2", "case-10"], ["case-10", "case-2"]):
            page.click("button:text('Prediction')")
            assert get_visible_texts("#cohort .slide-id") == expected_order
        assert page.locator("#drift svg").is_visible()
        session.follow_link("text=case-10")
        assert page.inner_text(".prediction b") == "tumor"

        initial_box = get_view_box()
        page.click("#zoom-in")
        assert get_view_box()[2] == pytest.approx(initial_box[2] / 2)
        map_bounds = page.locator("#map").bounding_box()
        x, y, zoomed_box = (
            map_bounds["x"] + map_bounds["width"] / 2,
            map_bounds["y"] + map_bounds["height"] / 2,
            get_view_box(),
        )
        px_per_unit = map_bounds["width"] / zoomed_box[2]
        length, unit = page.inner_text("#scale-bar").split()
        assert unit == "µm"
        bar_width = page.locator("#scale-bar div").bounding_box()["width"]
        assert bar_width / px_per_unit * 0.5 == pytest.approx(float(length), rel=0.02)
        page.mouse.move(x, y)
        page.mouse.down()
        page.mouse.move(x + 100, y)
        page.mouse.up()
        assert zoomed_box[0] - get_view_box()[0] == pytest.approx(100 / px_per_unit, rel=0.02)
        page.mouse.wheel(0, -200)
        page.wait_for_selector(f"#map:not([viewBox*=' {zoomed_box[2]} '])")
        page.click("#fit")
        np.testing.assert_allclose(get_view_box(), initial_box)

        assert "for tumor" in get_visible_texts(".legend")[0]
        page.select_option("#overlay", label="Attention: knowledge")
        assert ["uniform attention" in legend for legend in get_visible_texts(".legend")] == [True]
        assert page.locator("#overlays image:visible").count() == 1
        page.check("#grayscale")
        assert "grayscale" in page.evaluate("getComputedStyle(tissue).filter")
        page.fill("#opacity", "0.2")
        assert page.get_attribute("#overlays", "opacity") == "0.2"
        page.locator("[data-prototype]").first.click()
        number = int(page.get_attribute("[data-prototype][aria-pressed=true]", "data-prototype"))
        assert (
            page.get_attribute("#selected-prototype", "d").count("M")
            == (explanation.members == number - 1).sum()
        )

        tile_index = explanation.evidence[:, 1].argmax()
        page.locator(".top-tiles [data-tile]").first.click()
        page.hover("#map")
        tooltip = page.inner_text("#tooltip")
        assert tooltip.startswith(f"Tile {tile_index} at {tile_index % 8 * 64}, {tile_index // 8 * 64} px")
        assert (
            f"tumor: strength +{48 * explanation.evidence[tile_index, 1] / explanation.evidence_scale:.2f}"
            in tooltip
        )
        assert "carcinoma" in tooltip
    assert session.errors == session.requests == []


def test_html_in_names_is_escaped(tmp_path):
    slide_id = "<img src=x onerror=alert(1)> #1 & 50%"
    classes = "<i>a</i> {{ 1 }}", '</script><u id="class">b</u> %d'
    concept = "<!--<script><u>c</u>"
    model = fit_model(classes=classes, names=("stroma", concept))
    write_features(tmp_path / "features", slide_id, (9, 10, 17, 18))
    write_bag(tmp_path / f"training/{slide_id}2.h5", make_training_bags()[1])
    result = dyko.explain(
        model, tmp_path / "features", tmp_path / "out", training=tmp_path / "training", note="<u>d</u>"
    )
    with open_browser(result.page) as session:
        page = session.page
        assert all(text in page.inner_text("main") for text in (slide_id, *classes, concept, "<u>d</u>"))
        assert page.locator("i, u, [onerror]").count() == 0
        session.follow_link("#cohort .slide-id a")
        assert page.title() == page.inner_text("h1") == slide_id
        assert f"{slide_id}2" in page.inner_text(".similar")
        page.locator(".top-tiles [data-tile]").first.click()
        page.hover("#map")
        assert all(text in page.inner_text("#tooltip") for text in (*classes, concept))
        assert page.locator("i, u, [onerror]").count() == 0
    assert session.errors == session.requests == []
    (geojson,) = (tmp_path / "out/explanations").glob("*.geojson")
    assert (
        f"Evidence: {classes[1]}"
        in json.loads(geojson.read_text())["features"][-1]["properties"]["measurements"]
    )
