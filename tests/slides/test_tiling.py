import json

import cv2
import numpy as np
import pytest

from dyko.slides.opening import open_slide
from dyko.slides.regions import Region, read_regions
from dyko.slides.slide import UnsupportedSlideError
from dyko.slides.tiling import TilingConfig, plan_tiles
from tests.slides.slide_files import EOSIN_COLOR, make_glass, make_tissue, save_png, save_svs

TILING_CONFIG = TilingConfig(128, 32)  # 32 px per tile at 4 µm/px
SIDE_PX = 32


@pytest.fixture
def select_cells(tmp_path):
    """Return a function that gives the (column, row) of each selected tile of `pixels`."""

    def select_cells(pixels, config=TILING_CONFIG, regions=()):
        with open_slide(save_png(tmp_path / "a.png", pixels), mpp=4) as slide:
            return {
                (x // SIDE_PX, y // SIDE_PX) for x, y in plan_tiles(slide, config, regions).coords.tolist()
            }

    return select_cells


def make_cell_set(columns, rows):
    return {(column, row) for column in columns for row in rows}


@pytest.mark.parametrize("glass_color", [(255, 255, 255), (243, 243, 243), (215, 212, 216), (238, 234, 220)])
def test_dark_and_pale_tissue_are_detected_on_any_glass_color(select_cells, glass_color):
    pixels = make_glass(512, 640, glass_color)
    stains = [(0.3, 0.17, 0.55), (0.85, 0.5, 0.75), (0.97, 0.91, 0.95), (0.6, 0.42, 0.3), (0.7, 0.74, 0.85)]
    for index, transmittance in enumerate(stains):  # lymphoid, eosin, pale eosin, DAB, counterstain
        patch = make_tissue(64, 64, color=np.multiply(glass_color, transmittance), contrast=4)
        pixels[64:128, 32 + 128 * index :][:, :64] = patch
    pixels[384:] = 255  # an unscanned area
    assert select_cells(pixels) == make_cell_set(
        [column + 4 * index for index in range(5) for column in (1, 2)], (2, 3)
    )


@pytest.mark.parametrize("color", [EOSIN_COLOR, (238, 222, 234)])
def test_all_tiles_are_selected_if_the_image_is_entirely_tissue(select_cells, color):
    assert select_cells(make_tissue(128, 160, color=color, contrast=3)) == make_cell_set(range(5), range(4))


@pytest.mark.parametrize(
    "ink_color",
    [(0, 0, 0), (45, 42, 52), (120, 120, 122), (25, 45, 160), (90, 150, 215), (30, 130, 80), (215, 30, 40)],
)
def test_borders_shadows_and_pen_ink_are_excluded(select_cells, ink_color):
    pixels = make_glass(512, 512)
    pixels[:40] = pixels[:, -23:] = ink_color
    cv2.circle(pixels, (256, 256), 150, ink_color, 25, cv2.LINE_AA)
    pixels = cv2.GaussianBlur(pixels, (0, 0), 1.5)
    assert select_cells(pixels) == set()
    pixels[224:288, 224:288] = make_tissue(64, 64)
    assert select_cells(pixels) == make_cell_set((7, 8), (7, 8))


def test_small_biopsy_is_selected_and_debris_is_not(select_cells):
    pixels = make_glass(1024, 1024)
    pixels[100:108, 100:108] = EOSIN_COLOR
    assert select_cells(pixels) == set()
    assert select_cells(pixels[:192, :192]) == {(3, 3)}  # in a small image, it is the specimen
    pixels[512:544, 640:672] = make_tissue(32, 32)
    assert select_cells(pixels) == {(20, 16)}


def test_tiles_cover_the_tissue_of_a_real_slide(data_directory):
    with open_slide(data_directory / "slides/CMU-1-Small-Region.svs") as slide:
        grid = plan_tiles(slide, TilingConfig(112, 224))
        stained = slide.read_overview(3000).min(-1) < 200
    covered = np.zeros_like(stained)
    for x, y in grid.coords:
        covered[y : y + grid.side_px, x : x + grid.side_px] = True
        assert stained[y : y + grid.side_px, x : x + grid.side_px].mean() > 0.05
    assert covered[stained].mean() > 0.94


def test_real_fields_and_a_real_fragment_get_tiles(data_directory):
    with open_slide(data_directory / "glas/images/testA_1.jpg", mpp=0.62) as slide:
        grid = plan_tiles(slide, TilingConfig(128, 224))
    assert (len(grid.coords), grid.side_px) == (12, 206)
    assert (grid.coords + grid.side_px <= (775, 522)).all()
    with open_slide(data_directory / "slides/kidney-48-5.tif", mpp=0.5) as slide:
        assert plan_tiles(slide, TilingConfig(112, 224)).coords.tolist() == [[224, 448]]


@pytest.mark.parametrize("mpp", [0.2325, 0.2527, 0.31, 0.499, 0.62])
def test_tile_side_is_specified_in_micrometers(tmp_path, mpp):
    with open_slide(save_svs(tmp_path / "a.svs", make_tissue(560, 560), mpp)) as slide:
        assert plan_tiles(slide, TilingConfig(128, 224)).side_px * mpp == pytest.approx(128, rel=0.003)


@pytest.mark.parametrize(
    ("side", "mpp", "message"),
    [(300, None, "Set `mpp`"), (300, 4, "increase `tile_um`"), (100, 0.5, "decrease `tile_um`")],
)
def test_slide_incompatible_with_the_tiling_config_is_rejected(tmp_path, side, mpp, message):
    path = save_png(tmp_path / "a.png", make_tissue(side, side))
    with open_slide(path, mpp) as slide, pytest.raises(UnsupportedSlideError, match=message):
        plan_tiles(slide, TilingConfig(128, 224))


def test_max_tiles_samples_evenly(select_cells):
    sample = select_cells(make_tissue(512, 512), TilingConfig(128, 32, max_tiles=16))
    assert {(column // 4, row // 4) for column, row in sample} == make_cell_set(range(4), range(4))
    assert len(sample) == 16


def make_square(x, y, side):
    return [[x, y], [x + side, y], [x + side, y + side], [x, y + side], [x, y]]


@pytest.mark.parametrize("name", ["Ignore*", "Artefact"])
def test_only_ignored_regions_mean_all_tissue_except_those(select_cells, name):
    pixels = make_glass(256, 256)
    pixels[:128, :128] = make_tissue(128, 128)
    regions = [Region(name, (np.array(make_square(0, 0, 64), float),))]
    expected = make_cell_set(range(4), range(4)) - make_cell_set(range(2), range(2))
    assert select_cells(pixels, regions=regions) == expected


def test_regions_replace_tissue_detection(select_cells, tmp_path):
    def make_feature(geometry_type, coordinates, **properties):
        return {
            "type": "Feature",
            "geometry": {"type": geometry_type, "coordinates": coordinates},
            "properties": properties,
        }

    features = [
        make_feature(
            "Polygon", [make_square(0, 0, 96), make_square(32, 32, 32)], classification={"name": "Tumor"}
        ),
        make_feature("MultiPolygon", [[make_square(160, 0, 32)], [make_square(160, 64, 32)]], name="custom"),
        make_feature("Polygon", [make_square(0, 0, 32)], classification="Ignore*"),
        make_feature("Point", [5, 5]),
    ]
    (tmp_path / "a.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    regions = read_regions(tmp_path / "a.geojson", (32, 64))
    assert [region.name for region in regions] == ["Tumor", "custom", "Ignore*"]
    expected = make_cell_set((1, 2, 3), (2, 3, 4)) - {(2, 3), (1, 2)} | {(6, 2), (6, 4)}
    assert select_cells(make_glass(256, 256), regions=regions) == expected
