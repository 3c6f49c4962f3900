"""The only lesion tile is also the slide's only green square, so evidence and green must coincide."""

import re
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

import dyko
from dyko.cohort.features import write_bag
from tests.browser import open_browser
from tests.cohort.files import save_h5
from tests.explain.helpers import (
    GREEN,
    extract_images,
    get_bounding_box,
    is_green,
    is_orange,
    make_features,
    make_grid,
    read_tiles,
    write_features,
    write_slide,
)
from tests.slides.slide_files import save_scn

SLIDE_SIZE = 80_000, 24_000
LESION_INDEX = 47  # the last tile, farthest from the origin
FEATURES = make_features(48, [LESION_INDEX])


def make_distant_corners(side):
    """Return a grid near the bottom right corner, with its first tile moved near the origin."""
    corners = make_grid(8, 6, side, np.subtract(SLIDE_SIZE, (8 * side + 301, 6 * side + 155)))
    corners[0] = 37, 91
    return corners


def write_dyko_features(directory, corners, side, mpp):
    write_bag(directory / "case.h5", dyko.Bag(FEATURES, corners, tile_side=side, mpp=mpp))


def write_clam_features(directory, corners, side, _):
    """Write tiles of level 1, which only the coordinate file records."""
    level = {"patch_size": side // 4, "patch_level": 1, "downsample": (4.0, 4.0)}
    save_h5(directory / "patches/case.h5", dataset_attributes={"coords": level}, coords=corners)
    save_h5(directory / "h5_files/case.h5", features=FEATURES, coords=corners.astype(np.int32))


def write_stamp_features(directory, corners, side, mpp):
    root_attributes = {"unit": "um", "tile_size_um": side * mpp, "tile_size_px": 224}
    save_h5(
        directory / "case.h5",
        root_attributes,
        feats=FEATURES.astype(np.float16),
        coords=np.float32(corners * mpp),
    )


def write_slide_page(model, directory):
    result = dyko.explain(model, directory / "features", directory / "out", slides=directory / "slides")
    assert not result.pixel_errors
    return directory / "out/explanations/case.html"


def assert_evidence_on_square(page, square):
    maps, _ = extract_images(page)
    overview, evidence = next(maps), next(maps)
    scale = np.tile(np.divide(overview.shape[1::-1], evidence.shape[1::-1]), 2)
    np.testing.assert_allclose(
        get_bounding_box(is_orange(evidence)) * scale, get_bounding_box(is_green(overview)), atol=2
    )
    table = read_tiles(page.with_suffix(".geojson"))
    assert tuple(table.loc[table["Evidence: tumor"].idxmax(), ["x", "y", "side"]]) == square


def assert_only_lesion_button_is_green(page):
    selectors = f"[data-tile='{LESION_INDEX}']", f"[data-tile]:not([data-tile='{LESION_INDEX}'])"
    screenshots = [Image.open(BytesIO(page.locator(selector).first.screenshot())) for selector in selectors]
    np.testing.assert_allclose(
        [is_green(np.asarray(image)).mean() for image in screenshots], (1, 0), atol=0.06
    )


@pytest.mark.parametrize(
    ("writer", "mpp", "side"),
    [
        (write_dyko_features, 0.504, 224),
        (write_dyko_features, 0.252, 448),
        (write_clam_features, 0.252, 1024),
        (write_stamp_features, 0.2527, 1013),
    ],
)
def test_tile_position_at_far_corner_of_large_slide(model, tmp_path, writer, mpp, side):
    corners = make_distant_corners(side)
    square = (*corners[LESION_INDEX].tolist(), side)
    write_slide(tmp_path / "slides/case.tif", SLIDE_SIZE, mpp, square)
    writer(tmp_path / "features", corners, side, mpp)
    page = write_slide_page(model, tmp_path)
    assert_evidence_on_square(page, square)
    _, tiles = extract_images(page)
    assert [index for index, pixels in tiles.items() if is_green(pixels).any()] == [LESION_INDEX]
    assert is_green(tiles[LESION_INDEX]).all()
    assert len(tiles[LESION_INDEX]) == side
    markers = np.array(re.findall(r'<circle cx="(.+?)" cy="(.+?)"', page.read_text("utf-8")), float)
    is_small_tile = side < SLIDE_SIZE[0] / 100
    np.testing.assert_allclose(markers[:1], [corners[LESION_INDEX] + side / 2] * is_small_tile, atol=0.1)
    if writer is write_stamp_features:  # one browser launch is enough
        with open_browser(page) as session:
            assert_only_lesion_button_is_green(session.page)


def test_bounds_offset_applies_to_page_png_and_geojson(model, tmp_path):
    corner, pixels = (60_000, 40_000), np.full((600, 800, 3), 255, np.uint8)
    pixels[480:576, 672:768] = GREEN
    save_scn(tmp_path / "slides/case.scn", pixels, corner, (90_000, 50_000))
    write_dyko_features(tmp_path / "features", make_grid(8, 6, 96, corner), 96, 0.5)
    page = write_slide_page(model, tmp_path)
    assert_evidence_on_square(page, (672, 480, 96))

    # The PNG's map is 1067 px wide, under a header. Only orange over green has so little blue.
    png_map = np.asarray(Image.open(page.with_suffix(".png")).convert("RGB"))[64 : 64 + 800, 24:-24]
    np.testing.assert_allclose(get_bounding_box(png_map[..., 2] < 40) * 0.75, (672, 480, 768, 576), atol=2)

    with open_browser(page) as session:
        # The overview has full resolution, so the tile buttons show crops of it.
        assert not extract_images(page)[1]
        assert_only_lesion_button_is_green(session.page)
        session.page.click(f".top-tiles [data-tile='{LESION_INDEX}']")
        # The inset and its outline would hide a shifted overview.
        session.page.evaluate(
            "for (const id of ['insets', 'selected-tile']) document.getElementById(id).remove()"
        )
        screenshots = []
        for opacity in "01":
            session.page.fill("#opacity", opacity)
            screenshots.append(np.asarray(Image.open(BytesIO(session.page.locator("#map").screenshot()))))
    np.testing.assert_allclose(
        get_bounding_box(is_green(screenshots[0])), get_bounding_box(is_orange(screenshots[1])), atol=3
    )


def test_overlapping_tiles_do_not_shift_map(model, tmp_path):
    write_features(tmp_path / "features", lesion_indices=[19], coords=make_grid(8, 6, 32))
    write_slide(tmp_path / "slides/case.tif", (288, 224), 0.5, (96, 64, 64))
    maps, _ = extract_images(write_slide_page(model, tmp_path))
    _, evidence = next(maps), next(maps)
    center = get_bounding_box(is_orange(evidence)).reshape(2, 2).mean(0) * 288 / evidence.shape[1]
    np.testing.assert_allclose(center, (128, 96), atol=1)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"slide_fingerprint": "another"}, "not the file that these features were extracted from"),
        ({"coords": make_grid(8, 6, 64, (5000, 0))}, "Tiles lie outside"),
        ({"unit": "um", "mpp": None}, "Set `mpp`"),
    ],
)
def test_mismatched_slide_pixels_are_not_shown(model, tmp_path, overrides, reason):
    write_features(tmp_path / "features", **overrides)
    write_slide(tmp_path / "slides/case.tif", (512, 384), None, (0, 0, 384))
    result = dyko.explain(model, tmp_path / "features", tmp_path / "out", slides=tmp_path / "slides")
    page = tmp_path / "out/explanations/case.html"
    maps, tiles = extract_images(page)
    assert reason in result.pixel_errors["case"]
    assert reason.replace("`mpp`", "<code>mpp</code>") in page.read_text("utf-8")
    assert str(tmp_path) not in page.read_text("utf-8")
    assert not tiles
    assert not is_green(next(maps)).any()
