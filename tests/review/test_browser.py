"""The app in Chromium, used through its mouse and keyboard controls."""

import numpy as np
import pytest

import dyko
from tests.browser import launch_chromium
from tests.review.client import TIMEOUT_SECONDS, wait_until
from tests.review.cohorts import COLUMN_COUNT, ROW_COUNT, TILE_PX

playwright_api = pytest.importorskip("playwright.sync_api")
expect = playwright_api.expect
expect.set_options(timeout=1000 * TIMEOUT_SECONDS / 3)

# The bounding box of a canvas's pixels that satisfy a condition on red, green, blue and alpha.
FIND_PIXELS = """([selector, condition]) => {
    const canvas = document.querySelector(selector), {width, height} = canvas;
    const {data} = canvas.getContext("2d").getImageData(0, 0, width, height);
    const matches = Function("r", "g", "b", "a", `return ${condition}`), box = [width, height, 0, 0];
    for (let index = 0; index < width * height; index++) {
        if (!matches(...data.subarray(4 * index, 4 * index + 4))) continue;
        const x = index % width, y = Math.floor(index / width);
        box.splice(0, 2, Math.min(box[0], x), Math.min(box[1], y));
        box.splice(2, 2, Math.max(box[2], x + 1), Math.max(box[3], y + 1));
    }
    return box;
}"""
IMAGE_CANVAS = ".viewer > div > .openseadragon-canvas > canvas"


@pytest.fixture
def open_page():
    """Return a function that opens an app. Script errors and requests to other hosts fail the test."""
    problems = []
    with launch_chromium() as chromium:

        def open_page(app, fragment="", width=1024):
            page = chromium.new_page(viewport={"width": width, "height": 720})
            page.set_default_timeout(1000 * TIMEOUT_SECONDS / 3)
            page.on("pageerror", lambda error: problems.append(error.stack))
            page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
            local_prefixes = (app.base_url, "data:", "blob:")
            page.on(
                "request",
                lambda request: request.url.startswith(local_prefixes) or problems.append(request.url),
            )
            page.goto(app.url + fragment)
            return page

        yield open_page
    assert not problems


def find_image_box(page):
    """Return the left, top, right and bottom of the slide on its canvas, once it is at rest."""
    boxes = []

    def is_at_rest():
        page.wait_for_timeout(300)
        boxes.append(page.evaluate(FIND_PIXELS, [IMAGE_CANVAS, "a > 200"]))
        return boxes[-1][2] > 0 and boxes[-2:] == [boxes[-1]] * 2

    expect(page.locator(".scale-bar")).to_be_visible()
    wait_until(is_at_rest)
    return np.array(boxes[-1])


def create_tile_locator(page):
    """Return a function from a position in tiles to page coordinates."""
    box, stage = find_image_box(page), page.locator(".stage").bounding_box()
    scale = (box[2:] - box[:2]) / (COLUMN_COUNT, ROW_COUNT)
    return lambda column, row: ((stage["x"], stage["y"]) + box[:2] + scale * (column, row)).tolist()


def draw_polygon(page, corners):
    for corner in (*corners, corners[0]):
        page.mouse.move(*corner, steps=2)
        page.mouse.click(*corner)


def test_loop_from_an_empty_project(start_app, open_page):
    app = start_app()
    page = open_page(app)
    markup = "<img src=x onerror=alert(1)>"
    for name in ("normal", markup):
        page.locator(".callout").get_by_role("button", name="Add a class").click()
        page.get_by_role("textbox", name="Name").fill(name)
        page.keyboard.press("Enter")
        expect(page.locator(".sidebar")).to_contain_text(name)
        expect(page.locator("dialog")).to_have_count(0)
    assert "token" not in page.url
    page.get_by_label("Filter by slide or patient").fill("-1")
    page.locator("[data-slide=normal-1]").click()
    expect(page.locator(".slide-heading")).to_contain_text("1 of 2")
    page.keyboard.type("1n2")
    expect(page.get_by_role("region", name="Prediction")).to_contain_text("Model 1")
    assert app.labels == {"normal-1": "normal", "tumor-1": markup}
    assert page.evaluate("document.documentElement.scrollWidth") == 1024

    page.keyboard.press("Control+z")
    expect(page.locator("[data-field=model]")).to_have_text("No model yet")
    page.keyboard.press("Control+Shift+z")
    expect(page.locator("[data-field=model]")).to_have_text("Model 1")
    page.keyboard.press("c")
    page.get_by_label("Filter by slide or patient").fill("tumor-5")
    expect(page.locator("[data-slide=tumor-5] [data-field=prediction]")).to_contain_text(markup)

    page.get_by_role("link", name="Accuracy").click()
    page.get_by_role("button", name="Draw a test set").click()
    page.get_by_label("Number of patients").fill("2")
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Label 2 test slides").click()
    page.locator(".slide-card").first.click()
    expect(page.get_by_role("region", name="Prediction")).to_contain_text("blinded test set")
    page.keyboard.type("1n2")
    page.get_by_role("link", name="Accuracy").click()
    expect(page.get_by_role("region", name="Blinded test set")).to_contain_text("2 slides of 2 patients")

    page.get_by_role("button", name="Import and export").click()
    page.locator("input[name=labels]").set_input_files(
        {"name": "more.csv", "mimeType": "text/csv", "buffer": b"slide_id,label\ntumor-1,third\n"}
    )
    expect(page.locator("dialog")).to_contain_text("Import 1 label")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download labels").click()
    assert download.value.suggested_filename == "labels.csv"
    assert "tumor-1,third" in download.value.path().read_text("utf-8")


def test_marks_land_on_the_tiles_under_the_pointer(app, open_page):
    page = open_page(app, "#slide=tumor-0")
    locate = create_tile_locator(page)

    def wait_for_marks(expected):
        def read_marks():
            page.wait_for_timeout(50)
            return {mark["name"]: mark for mark in app.get_json("slides/tumor-0/marks")}

        wait_until(lambda: {name: mark["tile_count"] for name, mark in read_marks().items()} == expected)
        expect(page.locator(".mark-list .option")).to_have_count(len(expected))
        return read_marks()

    page.keyboard.press("m")
    page.mouse.click(*locate(2.5, 1.5))
    [position] = wait_for_marks({"tumor": 1})["tumor"]["geometry"]["coordinates"]
    np.testing.assert_allclose(position, TILE_PX * np.array((2.5, 1.5)), atol=5)

    page.keyboard.type("gx")
    expect(page.get_by_label("Mark as")).to_have_value("Ignore*")
    draw_polygon(page, [locate(*corner) for corner in ((3, 3), (6, 3), (6, 5), (3, 5))])
    wait_for_marks({"tumor": 1, "Ignore*": 6})

    page.keyboard.press("v")
    page.mouse.click(*locate(4.5, 4))
    expect(page.locator(".mark-list [aria-pressed=true]")).to_contain_text("Ignore*")
    page.mouse.move(*locate(6, 5))
    page.mouse.down()
    page.mouse.move(*locate(7.2, 5), steps=3)
    page.mouse.up()
    wait_for_marks({"tumor": 1, "Ignore*": 7})
    page.keyboard.press("Delete")
    wait_for_marks({"tumor": 1})
    page.keyboard.press("Control+z")
    wait_for_marks({"tumor": 1, "Ignore*": 7})
    page.keyboard.press("Control+z")
    wait_for_marks({"tumor": 1, "Ignore*": 6})

    page.keyboard.press("q")
    page.mouse.click(*locate(2.5, 1.5))
    page.locator(".match").first.click()
    expect(page.locator(".slide-heading h2")).to_contain_text("tumor-")

    page.goto(f"{app.base_url}/#slide=tumor-1")
    locate = create_tile_locator(page)
    page.keyboard.press("r")
    draw_polygon(page, [locate(*corner) for corner in ((1, 0.2), (4, 0.2), (4, 1), (1, 1))])
    expect(page.locator(".match").first).to_contain_text("tumor-")
    assert app.get_json("slides/tumor-1/marks") == []


def test_named_pattern_appears_in_another_slide(app, open_page):
    page = open_page(app, "#slide=tumor-0")
    page.get_by_role("button", name="Name this pattern").first.click()
    page.get_by_role("combobox", name="Name").fill("lesion")
    page.keyboard.press("Enter")
    expect(page.locator(".mark-list")).to_contain_text("lesion")
    page.keyboard.type("nn")
    expect(page.locator(".slide-heading h2")).to_have_text("tumor-2")
    expect(page.locator(".pattern strong").first).to_have_text("lesion")
    page.get_by_role("button", name="Ignore this pattern in every slide").last.click()
    expect(page.get_by_role("region", name="Prediction")).to_contain_text("of the tiles are ignored")


def test_overlay_stays_aligned_at_every_zoom(app, open_page):
    page = open_page(app, "#slide=tumor-5")
    page.get_by_label("Overlay", exact=True).select_option("Prototypes")
    # The tiles cover the whole slide, so the overlay's edges must be the image's.
    boxes = []
    for keys in ([], ["-"], ["f", "+", *["ArrowLeft"] * 2], ["+"] * 3 + ["ArrowUp", "ArrowLeft"] * 25):
        for key in keys:
            page.keyboard.press(key)
        boxes.append(find_image_box(page).tolist())
        np.testing.assert_allclose(page.evaluate(FIND_PIXELS, [".layer.overlay", "a > 0"]), boxes[-1], atol=2)
    assert len(set(map(tuple, boxes))) == len(boxes)


def test_failed_save_is_shown_and_can_be_retried(app, open_page):
    page = open_page(app, "#slide=tumor-5")
    expect(page.locator(".scale-bar")).to_be_visible()
    page.route("**/label", lambda route: route.abort())
    page.keyboard.press("2")
    expect(page.get_by_role("alert")).to_contain_text("The label of tumor-5 was not saved")
    expect(page.locator(".save-status")).to_have_text("Not saved")
    expect(page.get_by_role("region", name="Label").locator("[aria-pressed=true]")).to_have_count(0)
    page.unroute("**/label")
    page.get_by_role("button", name="Retry").click()
    expect(page.get_by_role("region", name="Label").locator("[aria-pressed=true]")).to_contain_text("tumor")
    app.server.close()
    expect(page.get_by_role("alert")).to_contain_text("The server cannot be reached")


def test_form_does_not_overwrite_another_tab(app, open_page):
    page = open_page(app)
    page.get_by_role("button", name="Edit tumor").click()
    page.get_by_label("Description").fill("From the form")
    app.save("classes", old_name="tumor", name="tumor", description="From another tab")
    app.save("classes", name="other")
    expect(page.locator(".sidebar")).to_contain_text("other")
    expect(page.get_by_label("Description")).to_have_value("From the form")
    page.get_by_role("button", name="Save", exact=True).click()
    expect(page.locator("dialog")).to_contain_text("Another tab changed this first")
    assert app.read_state().overview["classes"][1]["description"] == "From another tab"


def test_large_cohort_without_pixels(start_app, open_page, cohort, tmp_path):
    bag = dyko.read_bag(cohort.features / "tumor-0.h5")
    for index in range(200):
        dyko.write_bag(
            tmp_path / "many" / f"slide #{index}.h5", dyko.Bag(bag.features + index / 50, bag.coords)
        )
    page = open_page(start_app(tmp_path / "many").wait_until_idle())
    expect(page.locator(".toolbar")).to_contain_text("200 slides")
    page.locator(".virtual-grid").evaluate("grid => grid.scrollTop = grid.scrollHeight")
    expect(page.locator(".slide-card").last).to_contain_text("slide #199")
    assert page.locator(".slide-card").count() < 40
    page.locator(".slide-card").last.click()
    expect(page.locator(".hint")).to_contain_text("There is no slide file")
    wait_until(lambda: page.evaluate(FIND_PIXELS, [".layer.tissue", "a > 0"])[2])
    page.get_by_role("link", name="Map").click()
    with page.expect_download() as download:
        page.get_by_role("button", name="Save the map as PNG").click()
    assert download.value.path().read_bytes().startswith(b"\x89PNG")
