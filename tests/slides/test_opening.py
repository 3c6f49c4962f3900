import json

import imagecodecs
import numpy as np
import pytest
import tifffile
import zarr
from openslide import OpenSlide
from PIL import Image
from pydicom import Dataset, dcmread, uid

from dyko.core.errors import InputError
from dyko.slides import vips_reader
from dyko.slides.opening import open_slide
from dyko.slides.slide import Box, CorruptSlideError, UnsupportedSlideError
from dyko.slides.tiff_reader import TiffLevel
from dyko.slides.tiling import TilingConfig, plan_tiles
from tests.slides.slide_files import (
    LABEL_COLOR,
    corrupt_blocks,
    downsample,
    encode_jpeg,
    make_resolution_tags,
    make_tissue,
    save_dicom,
    save_encapsulated_dicom,
    save_ome_zarr,
    save_png,
    save_scn,
    save_svs,
    save_tiff,
)

PIXELS = make_tissue(600, 800)


def compute_mean_error(actual, expected):
    """Return the mean absolute error."""
    return np.abs(np.asarray(actual, float) - np.asarray(expected, float)).mean()


def save_ome_tiff(path, axes="YXS", **options):
    """Write a label image, then a pyramid in SubIFDs with the given `axes`."""
    channel_axis = -1 if axes == "YXS" else 0
    base, reduced = (np.moveaxis(level, -1, channel_axis) for level in (PIXELS, downsample(PIXELS, 4)))
    options = {"tile": (128, 128), "photometric": "minisblack" if axes == "CYX" else "rgb"} | options
    scale = {f"PhysicalSize{axis}": 500 for axis in "XY"} | {f"PhysicalSize{axis}Unit": "nm" for axis in "XY"}
    with tifffile.TiffWriter(path, ome=True) as file:
        file.write(np.full((60, 80, 3), LABEL_COLOR, np.uint8), tile=(16, 16), metadata={"Name": "label"})
        file.write(base, subifds=1, metadata={"axes": axes, **scale}, **options)
        file.write(reduced, subfiletype=1, **options)


def save_bioformats2raw(path):
    """Write the slide as series 1, after a label image."""
    save_ome_zarr(path / "0", np.full((60, 80, 3), LABEL_COLOR, np.uint8), axes="tczyx")
    save_ome_zarr(path / "1", PIXELS, axes="tczyx")
    (path / ".zgroup").write_text(json.dumps({"zarr_format": 2}))
    (path / ".zattrs").write_text(json.dumps({"bioformats2raw.layout": 3}))


FORMAT_WRITERS = {
    "jpeg.svs": lambda path: save_svs(path, PIXELS),
    "deflate.svs": lambda path: save_svs(path, PIXELS, compression="zlib"),
    "ycbcr.tif": lambda path: save_tiff(path, PIXELS),
    "lzw.tif": lambda path: save_tiff(path, PIXELS, compression="lzw"),
    "strips.tif": lambda path: tifffile.imwrite(path, PIXELS, rowsperstrip=7, **make_resolution_tags(0.5)),
    "16-bit.tif": lambda path: tifffile.imwrite(path, PIXELS * np.uint16(257), **make_resolution_tags(0.5)),
    "jpeg.ome.tif": lambda path: save_ome_tiff(path, compression="jpeg"),
    "planar.ome.tif": lambda path: save_ome_tiff(path, "SYX", planarconfig="separate"),
    "channels.ome.tif": lambda path: save_ome_tiff(path, "CYX", compression="jpeg"),
    "untiled.ome.tif": lambda path: save_ome_tiff(path, "CYX", tile=None),
    "a [1].png": lambda path: save_png(path, PIXELS, dpi=(50800, 50800)),
    "plain.jpg": lambda path: Image.fromarray(PIXELS).save(path, quality=95, dpi=(50800, 50800)),
    "0.dcm": lambda path: save_dicom(path.parent, PIXELS),
    "jpeg-ls/0.dcm": lambda path: save_encapsulated_dicom(
        path.parent, PIXELS, uid.JPEGLSLossless, imagecodecs.jpegls_encode
    ),
    "fragments/0.dcm": lambda path: save_encapsulated_dicom(
        path.parent,
        PIXELS,
        uid.JPEGLSLossless,
        imagecodecs.jpegls_encode,
        fragments_per_frame=2,
        has_bot=False,
    ),
    "jpeg/0.dcm": lambda path: save_encapsulated_dicom(
        path.parent, PIXELS, uid.JPEGBaseline8Bit, lambda frame: encode_jpeg(frame, "ycbcr"), "YBR_FULL_422"
    ),
    "htj2k/0.dcm": lambda path: save_encapsulated_dicom(
        path.parent, PIXELS, uid.HTJ2KLossless, imagecodecs.htj2k_encode, "YBR_RCT"
    ),
    "0.4.ome.zarr": lambda path: save_ome_zarr(path, PIXELS),
    "0.5.ome.zarr": lambda path: save_ome_zarr(path, PIXELS, "0.5", "tczyx"),
    "series.zarr": save_bioformats2raw,
}


@pytest.mark.parametrize("name", FORMAT_WRITERS)
def test_each_format_returns_its_pixels_and_mpp(tmp_path, name):
    FORMAT_WRITERS[name](tmp_path / name)
    with open_slide(tmp_path / name, mpp=9) as slide:
        assert (slide.size, slide.bounds) == ((800, 600), (0, 0, 800, 600))
        assert slide.mpp == pytest.approx(0.5, rel=1e-3)
        assert compute_mean_error(slide.read_tile(130, 250, 200, 200), PIXELS[250:450, 130:330]) < 1.5
        assert (
            compute_mean_error(slide.read_tile(128, 96, 400, 200), downsample(PIXELS[96:496, 128:528])) < 1.5
        )
        assert compute_mean_error(slide.read_overview(200), downsample(PIXELS, 4)) < 3
        assert compute_mean_error(slide.read_overview(80), downsample(PIXELS, 10)) < 4
        region = slide.read_region(Box(128, 96, 400, 200), 200, 100)
        assert compute_mean_error(region, downsample(PIXELS[96:296, 128:528])) < 1.5
        assert (slide.read_tile(700, -50, 200, 200)[:50] == 255).all()


def test_tiff_reader_matches_openslide_on_a_real_slide(data_directory):
    path = data_directory / "slides/CMU-1-Small-Region.svs"
    expected = OpenSlide(path).read_region((700, 900), 0, (896, 896)).convert("RGB")
    with open_slide(path) as slide:
        assert isinstance(slide.levels[0], TiffLevel)
        assert np.array_equal(slide.read_tile(700, 900, 896, 896), expected)
        assert compute_mean_error(slide.read_tile(700, 900, 896, 448), expected.reduce(2)) < 1
        assert compute_mean_error(slide.read_tile(700, 900, 896, 784), expected.resize((784, 784))) < 0.1


def test_dicom_reader_matches_openslide_on_a_real_slide(data_directory):
    path = data_directory / "slides/camelyon_jpeg/camelyon_jpeg.dcm"
    expected = OpenSlide(path).read_region((300, 20), 0, (640, 640)).convert("RGB")
    with open_slide(path) as slide:
        assert np.array_equal(slide.read_tile(300, 20, 640, 640), expected)


def test_truncated_dicom_and_zarr_blocks_are_corrupt(tmp_path):
    dicom = save_encapsulated_dicom(tmp_path, PIXELS, uid.JPEGLSLossless, imagecodecs.jpegls_encode)
    store = save_ome_zarr(tmp_path / "a.zarr", PIXELS)
    for path, file in [(dicom, dicom), (store, store / "0/0.2.2")]:
        file.write_bytes(file.read_bytes()[: file.stat().st_size * 2 // 3])
        with open_slide(path) as slide:
            assert np.array_equal(slide.read_tile(0, 0, 99, 99), PIXELS[:99, :99])
            with pytest.raises(CorruptSlideError, match="corrupt in block"):
                slide.read_tile(700, 500, 99, 99)


def test_zarr_channels_are_ordered_by_their_declared_colors(tmp_path):
    path = save_ome_zarr(tmp_path / "a.zarr", PIXELS[:64, :64, ::-1].copy())
    zarr.open_group(path).attrs["omero"] = {
        "channels": [{"color": c} for c in ("0000FF", "00ff00", "FF0000")]
    }
    with open_slide(path) as slide:
        assert np.array_equal(slide.read_overview(64), PIXELS[:64, :64])


@pytest.mark.parametrize("codec", ["pickle", "base64"])
def test_unlisted_zarr_codec_is_rejected_before_any_chunk_is_read(tmp_path, codec):
    path = save_ome_zarr(tmp_path / "a.zarr", PIXELS[:64, :64])
    metadata = json.loads((path / "0/.zarray").read_text())
    (path / "0/.zarray").write_text(json.dumps(metadata | {"filters": [{"id": codec}]}))
    with pytest.raises(InputError, match=f"codec.*{codec}"):
        open_slide(path)


@pytest.mark.parametrize("position", [(129, 1), (1, 129)])
def test_sparse_dicom_frames_are_placed_by_their_positions(tmp_path, position):
    path = save_encapsulated_dicom(
        tmp_path, PIXELS[:128, :128], uid.JPEGLSLossless, imagecodecs.jpegls_encode
    )
    dataset, frame, plane = dcmread(path), Dataset(), Dataset()
    plane.ColumnPositionInTotalImagePixelMatrix, plane.RowPositionInTotalImagePixelMatrix = position
    frame.PlanePositionSlideSequence = [plane]
    dataset.DimensionOrganizationType, dataset.PerFrameFunctionalGroupsSequence = "TILED_SPARSE", [frame]
    dataset.TotalPixelMatrixRows = dataset.TotalPixelMatrixColumns = 256
    dataset.save_as(path)
    with open_slide(path) as slide:
        assert np.array_equal(slide.read_tile(position[0] - 1, position[1] - 1, 128, 128), PIXELS[:128, :128])
        assert (slide.read_tile(0, 0, 128, 128) == 255).all()


def test_unsupported_codec_is_named_and_not_called_corrupt(tmp_path):
    dicom = save_encapsulated_dicom(tmp_path, PIXELS, uid.MPEG2MPML, lambda _: b"00")
    tiff, svs = save_tiff(tmp_path / "a.tif", PIXELS, levels=(1,)), save_svs(tmp_path / "a.svs", PIXELS)
    for path in (tiff, svs):
        with tifffile.TiffFile(path, mode="r+") as file:
            file.pages[0].tags["Compression"].overwrite(tifffile.COMPRESSION.JBIG)
    for path, message in [(dicom, "MPEG2"), (tiff, "JBIG"), (svs, "compression")]:
        with pytest.raises(UnsupportedSlideError, match=message):
            open_slide(path)


@pytest.mark.parametrize(
    ("name", "size", "mpp"),
    [
        ("CMU-1-Small-Region.svs", (2220, 2967), 0.499),
        ("tcga-cr-7395-01a-01-ts1.svs", (4443, 3567), None),
        ("kidney-48-5.tif", (1493, 901), None),
        ("camelyon_jpeg/camelyon_jpeg.dcm", (1152, 700), 28.9685),
    ],
)
def test_real_slides_open(data_directory, name, size, mpp):
    with open_slide(data_directory / "slides" / name) as slide:
        assert (slide.size, slide.mpp) == (size, pytest.approx(mpp))


def test_level_within_tolerance_is_selected_with_its_exact_downsample(tmp_path):
    pixels = make_tissue(403, 4003)
    path = save_svs(tmp_path / "a.svs", pixels)
    with open_slide(path) as slide:
        assert slide.select_level(4).downsample == OpenSlide(path).level_downsamples[1] > 4


@pytest.mark.parametrize("dpi", [72, 96, 300, 1200])
def test_print_resolution_is_not_used_as_mpp(tmp_path, dpi):
    png = save_png(tmp_path / "a.png", PIXELS[:64, :64], dpi=(dpi, dpi))
    for path in (png, save_tiff(tmp_path / "a.tif", PIXELS[:64, :64], mpp=25400 / dpi)):
        with open_slide(path) as slide, open_slide(path, mpp=0.3) as slide_with_fallback:
            assert (slide.mpp, slide_with_fallback.mpp) == (None, 0.3)


def test_transparency_is_composited_on_white(tmp_path):
    rgba = np.dstack([np.zeros((64, 64, 3), np.uint8), np.tile(np.uint8([0, 128, 255, 255]), (64, 16))])
    tifffile.imwrite(tmp_path / "a.tif", rgba, tile=(32, 32), extrasamples=["unassalpha"])
    for path in (tmp_path / "a.tif", save_png(tmp_path / "a.png", rgba)):
        with open_slide(path) as slide:
            assert slide.read_tile(0, 0, 64, 64)[0, :3].tolist() == [[255] * 3, [127] * 3, [0] * 3]


def test_bounds_are_applied_and_unscanned_area_is_white(tmp_path):
    with open_slide(save_scn(tmp_path / "a.scn", PIXELS, (3000, 2000), (9000, 7000))) as slide:
        assert (slide.size, slide.bounds) == ((9000, 7000), (3000, 2000, 800, 600))
        assert compute_mean_error(slide.read_overview(400), downsample(PIXELS)) < 1
        corner = slide.read_tile(2900, 1900, 200, 200)
        coords = plan_tiles(slide, TilingConfig(100, 200)).coords
    assert (corner[:100] == 255).all()
    assert np.array_equal(corner[100:, 100:], PIXELS[:100, :100])
    assert (len(coords), coords.min(0).tolist(), coords.max(0).tolist()) == (12, [3000, 2000], [3600, 2400])


def test_sparse_tiff_uses_openslide_bounds(tmp_path):
    blocks = (PIXELS[:64, :64].tobytes() if index in (5, 6) else b"" for index in range(16))
    tifffile.imwrite(tmp_path / "a.tif", blocks, shape=(256, 256, 3), dtype="uint8", tile=(64, 64))
    with open_slide(tmp_path / "a.tif") as slide:
        assert slide.bounds == (64, 64, 128, 64)
        assert (slide.read_tile(0, 0, 64, 64) == 255).all()


def test_tiled_label_with_the_same_aspect_ratio_is_not_a_level(tmp_path):
    path = save_tiff(tmp_path / "a.tif", PIXELS, levels=(1,))
    label = np.full((60, 80, 3), LABEL_COLOR, np.uint8)
    tifffile.imwrite(
        path, label, append="force", tile=(16, 16), subfiletype=1, description="Label", metadata=None
    )
    with open_slide(path) as slide:
        assert compute_mean_error(slide.read_overview(80), downsample(PIXELS, 10)) < 4


def test_large_untiled_image_is_read_through_a_window_in_any_order(tmp_path, monkeypatch):
    monkeypatch.setattr(vips_reader, "MAX_IN_MEMORY_PIXELS", 1000)
    pixels = make_tissue(3000, 200)
    with open_slide(save_png(tmp_path / "a.png", pixels)) as slide:
        for y in (0, 50, 60, 2900, 10, 1500):
            assert np.array_equal(slide.read_tile(20, y, 100, 100), pixels[y : y + 100, 20:120])
            assert len(slide.levels[0]._window) == 100


@pytest.mark.parametrize("compression", ["jpeg", "zlib"])
def test_corrupt_block_does_not_affect_other_blocks(tmp_path, compression):
    """JPEG is read by `TiffLevel`, and zlib by OpenSlide, where an error invalidates the handle."""
    path = save_svs(tmp_path / "a.svs", PIXELS, compression=compression)
    corrupt_blocks(path, [0])
    with open_slide(path) as slide:
        with pytest.raises(CorruptSlideError, match=r"a\.svs"):
            slide.read_tile(0, 0, 100, 100)
        assert compute_mean_error(slide.read_tile(300, 300, 100, 100), PIXELS[300:400, 300:400]) < 1.5


@pytest.mark.parametrize(
    ("compression", "predictor"),
    [
        (None, None),
        ("lzw", None),
        ("lzw", 2),
        ("packbits", None),
        ("zlib", 2),
        ("zstd", None),
        ("jpeg", None),
    ],
)
@pytest.mark.parametrize("kept_fraction", [0, 0.5])
def test_truncated_block_is_corrupt_rather_than_padded(tmp_path, compression, predictor, kept_fraction):
    path = save_tiff(
        tmp_path / "a.tif", PIXELS[:256, :256], levels=(1,), compression=compression, predictor=predictor
    )
    with tifffile.TiffFile(path) as file:
        offset, size = file.pages[0].dataoffsets[-1], file.pages[0].databytecounts[-1]
    path.write_bytes(path.read_bytes()[: offset + int(size * kept_fraction)])
    with open_slide(path) as slide:
        with pytest.raises(CorruptSlideError, match="corrupt in block 1, 1"):
            slide.read_tile(128, 128, 128, 128)
        assert compute_mean_error(slide.read_tile(0, 0, 128, 128), PIXELS[:128, :128]) < 1.5


def test_corrupt_coarse_level_falls_back_to_a_finer_level(tmp_path):
    path = save_svs(tmp_path / "a.svs", PIXELS)
    corrupt_blocks(path, [0, 1], page_index=1)
    with open_slide(path) as slide:
        overview, corrupt_mask = slide.read_overview_with_mask(200)
    assert not corrupt_mask.any()
    assert compute_mean_error(overview, downsample(PIXELS, 4)) < 3


def test_open_errors_name_the_file_and_the_cause(tmp_path):
    (tmp_path / "text.svs").write_text("not a slide")
    (tmp_path / "truncated.svs").write_bytes(save_svs(tmp_path / "a.svs", PIXELS).read_bytes()[:100])
    save_png(tmp_path / "gray.png", PIXELS[..., 0])
    save_scn(tmp_path / "crash.scn", PIXELS, (64, 64), (900, 900), has_objective=False)  # crashes OpenSlide
    for name, error_type, message in [
        ("crash.scn", CorruptSlideError, "cannot be opened"),
        ("text.svs", UnsupportedSlideError, "no format"),
        ("gray.png", UnsupportedSlideError, "color"),
        ("truncated.svs", CorruptSlideError, "Copy it again"),
    ]:
        with pytest.raises(error_type, match=f"{name}.*{message}"):
            open_slide(tmp_path / name)


def test_declared_size_above_the_limit_is_rejected(tmp_path):
    path = save_tiff(tmp_path / "a.tif", PIXELS[:64, :64], levels=(1,))
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages[0].tags["ImageWidth"].overwrite(3_000_000, dtype=4)
    with pytest.raises(UnsupportedSlideError, match="at most"):
        open_slide(path)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"compression": "jpegxl"}, "Save it with tiles"), ({"photometric": "ycbcr"}, "YCbCr")],
)
def test_valid_tiff_that_libvips_cannot_read_is_unsupported(tmp_path, options, message):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS[:64, :64], **options)
    with pytest.raises(UnsupportedSlideError, match=message), open_slide(tmp_path / "a.tif") as slide:
        slide.read_overview(64)
