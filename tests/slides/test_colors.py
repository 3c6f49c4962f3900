import cv2
import numpy as np
import pytest
import simplejpeg
import tifffile
from pydicom import uid

from dyko.slides.opening import open_slide
from dyko.slides.slide import UnsupportedSlideError
from dyko.slides.tiling import TilingConfig, plan_tiles
from tests.slides.slide_files import (
    encode_jpeg,
    make_glass,
    make_tissue,
    save_encapsulated_dicom,
    save_png,
    save_tiff,
    split_blocks,
)

SECTION = np.hstack([make_glass(256, 128), make_tissue(256, 256)])
TILING_CONFIG = TilingConfig(32, 64)


def save_jpeg_slide(path, pixels, encode, tag):
    """Write the streams that `encode` returns under the color space `tag`, in the format of `path`."""
    if path.suffix == ".dcm":
        photometric = "RGB" if tag == "rgb" else "YBR_FULL_422"
        return save_encapsulated_dicom(path.parent, pixels, uid.JPEGBaseline8Bit, encode, photometric)
    description = "Aperio Image Library|MPP = 0.5" if path.suffix == ".svs" else None
    streams = map(encode, split_blocks(pixels, 128))
    options = {"tile": (128, 128), "compression": "jpeg", "subsampling": (1, 1), "metadata": None}
    tifffile.imwrite(path, streams, shape=pixels.shape, dtype="uint8", description=description, **options)
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages[0].tags["PhotometricInterpretation"].overwrite(tifffile.PHOTOMETRIC[tag.upper()])
    return path


@pytest.mark.parametrize("name", ["a.svs", "a.tif", "0.dcm"])
@pytest.mark.parametrize("tag", ["rgb", "ycbcr"])
@pytest.mark.parametrize("has_marker", [True, False])
@pytest.mark.parametrize(("space", "subsampling"), [("rgb", "444"), ("ycbcr", "444"), ("ycbcr", "420")])
def test_jpeg_has_true_colors_whatever_the_tag(tmp_path, name, tag, has_marker, space, subsampling):
    path = save_jpeg_slide(
        tmp_path / name, SECTION, lambda block: encode_jpeg(block, space, subsampling, has_marker), tag
    )
    with open_slide(path) as slide:
        assert np.abs(slide.read_overview(384) - SECTION.astype(float)).mean() < 1.5


def test_raw_jpeg_block_is_self_contained(tmp_path):
    path = save_jpeg_slide(tmp_path / "a.svs", SECTION, lambda block: encode_jpeg(block, "ycbcr"), "rgb")
    with open_slide(path) as slide:
        block = simplejpeg.decode_jpeg(slide.levels[0].read_jpeg_block(2, 1))
        assert np.array_equal(block, slide.read_tile(256, 128, 128, 128))


def test_real_slide_with_a_wrong_tag_gets_the_tiles_of_the_correct_one(data_directory):
    grids = []
    for name in ("correct", "ycbcr-tagged-rgb"):
        with open_slide(data_directory / f"hard-inputs/color-tag/{name}.svs") as slide:
            grids.append(plan_tiles(slide, TilingConfig(112, 224)))
    assert np.array_equal(grids[0].coords, grids[1].coords)
    assert np.abs(grids[0].overview - grids[1].overview.astype(float)).mean() < 4


@pytest.mark.parametrize("conversion", ["omitted", "repeated"])
def test_false_colors_that_no_reader_corrects_are_rejected(tmp_path, conversion):
    if conversion == "omitted":
        pixels = cv2.cvtColor(SECTION, cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]]
    else:
        pixels = cv2.cvtColor(SECTION[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB)
    path = save_tiff(tmp_path / "a.tif", pixels, compression="zlib")
    with open_slide(path) as slide, pytest.raises(UnsupportedSlideError, match="false colors"):
        plan_tiles(slide, TILING_CONFIG)


@pytest.mark.parametrize("color", [(5, 10, 200), (10, 170, 120), (200, 40, 190), (90, 90, 90), (20, 25, 30)])
@pytest.mark.parametrize("tissue_width", [40, 250])
def test_fluorescence_is_unsupported(tmp_path, color, tissue_width):
    pixels = make_glass(256, 384, (4, 6, 4))
    pixels[:, :tissue_width] = make_tissue(256, tissue_width, color=color, contrast=12)
    path = save_tiff(tmp_path / "a.tif", pixels)
    with open_slide(path) as slide, pytest.raises(UnsupportedSlideError, match="not a brightfield"):
        plan_tiles(slide, TILING_CONFIG)


@pytest.mark.parametrize("field", [SECTION[:128, 64:192], make_tissue(128, 128)])
def test_brightfield_image_in_a_wide_black_border_is_supported(tmp_path, field):
    path = save_png(tmp_path / "a.png", np.pad(field, [(128, 128), (128, 128), (0, 0)]))
    with open_slide(path, 0.5) as slide:
        assert {(192, 128), (192, 192)} <= set(map(tuple, plan_tiles(slide, TILING_CONFIG).coords.tolist()))
