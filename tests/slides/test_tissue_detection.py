import cv2
import numpy as np
import pytest

from benchmarks.tissue import measure_image, measure_thumbnail
from dyko.slides.tiling import TISSUE_DETECTORS
from dyko.slides.tissue_detection import detect_tissue
from tests.slides.slide_files import GLASS_COLOR, make_glass

SECTION = np.s_[60:260, 40:240]
INTERIOR = np.s_[64:256, 44:236]


def make_grain(color, shape=(200, 200), contrast=12, seed=0):
    """Return `color` with the pixel-sized texture that tissue has in an overview."""
    noise = np.random.default_rng(seed).normal(0, contrast, (*shape, 1))
    return (np.float32(color) + noise).clip(0, 255).astype(np.uint8)


def make_overview(color=(210, 160, 195), glass_color=GLASS_COLOR):
    pixels = make_glass(320, 640, glass_color)
    pixels[SECTION] = make_grain(color)
    return pixels


def assert_only_section_is_tissue(pixels):
    tissue, _ = detect_tissue(pixels)
    assert tissue[INTERIOR].mean() > 0.98
    tissue[57:263, 37:243] = False
    assert tissue.sum() < 0.005 * tissue[SECTION].size


@pytest.mark.parametrize("ink_color", [(45, 38, 22), (205, 40, 65), (30, 140, 110), (25, 70, 180)])
@pytest.mark.parametrize("is_streaky", [False, True])
def test_fading_pen_stroke_is_not_tissue(ink_color, is_streaky):
    pixels = make_overview()
    opacity = np.zeros((320, 640), np.float32)
    opacity[20:300, 400:440] = np.linspace(1.3, 0.35, 280)[:, None]
    if is_streaky:
        opacity[200::5] *= 0.3
    opacity = cv2.GaussianBlur(opacity, (0, 0), 0.8 if is_streaky else 2.5)[..., None]
    assert_only_section_is_tissue((pixels * (np.float32(ink_color) / 243) ** opacity).astype(np.uint8))


@pytest.mark.parametrize("corner_color", [(190, 190, 185), (222, 214, 196), (243, 233, 238), (222, 228, 236)])
def test_unevenly_lit_glass_is_not_tissue(corner_color):
    lighting = np.linspace(np.ones(3), np.divide(corner_color, GLASS_COLOR), 640)
    assert_only_section_is_tissue((make_overview() * lighting).astype(np.uint8))


@pytest.mark.parametrize("edge_color", [(150, 140, 120), (190, 170, 200), (215, 170, 190)])
def test_coverslip_edge_is_not_tissue(edge_color):
    pixels = make_overview()
    pixels[20:26] = make_grain(edge_color, (6, 640))
    assert_only_section_is_tissue(pixels)


@pytest.mark.parametrize(
    "color",
    [(190, 40, 65), (70, 115, 200), (60, 150, 130), (85, 55, 35), (60, 35, 120)],
    ids=["blood", "aniline blue", "light green", "dense DAB", "lymphoid"],
)
def test_stain_with_the_color_of_a_pen_is_tissue(color):
    pixels = make_overview()
    pixels[100:160, 80:200] = make_grain(color, (60, 120))
    assert_only_section_is_tissue(pixels)


@pytest.mark.parametrize("color", [(140, 165, 210), (200, 203, 218), (70, 115, 200), (150, 110, 80)])
def test_section_in_a_single_stain_is_tissue(color):
    assert_only_section_is_tissue(make_overview(color, (225, 226, 220)))


def test_fat_beside_stained_tissue_is_tissue():
    pixels = make_overview()
    pixels[60:260, 100:240] = GLASS_COLOR
    pixels[60:260:6, 100:240] = pixels[60:260, 101:240:6] = (240, 234, 237)  # membranes, averaged with glass
    assert_only_section_is_tissue(pixels)
    assert TISSUE_DETECTORS[1](pixels)[0][INTERIOR].mean() < 0.5


@pytest.mark.parametrize("shape", [(1, 1), (8, 320), (3, 2), (8, 8)])
def test_tiny_overview_is_segmented(shape):
    assert detect_tissue(make_grain((210, 140, 190), shape))[0].all()
    assert not detect_tissue(make_glass(*shape))[0].any()


# A twentieth of the immunostained tissue has neither color nor texture at this scale.
@pytest.mark.parametrize(
    ("name", "min_recall"), [("black-ink", 1), ("red-ink", 0.98), ("coverslip-ihc", 0.94)]
)
def test_real_thumbnails_lose_ink_and_glass_and_keep_tissue(data_directory, name, min_recall):
    counts = measure_thumbnail(data_directory / "hard-inputs/thumbnails", name)
    for tile_class, (total, _, kept_count) in counts.items():
        assert kept_count >= min_recall * total if tile_class == "tissue" else kept_count <= 0.1 * total


def test_real_field_loses_its_nearly_empty_tiles(data_directory):
    counts = measure_image(data_directory / "glas/images/testA_11.jpg", 0.62)
    assert counts["at most 10% tissue"][-1] == 0 < counts["at most 10% tissue"][0]
    assert counts["tissue"][-1] == counts["tissue"][0]
