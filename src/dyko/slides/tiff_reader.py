"""Read tiled TIFF and OME-TIFF without OpenSlide, decoding each block at the lowest usable scale."""

from collections.abc import Sequence
from functools import partial
from math import ceil, inf
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray
from tifffile import COMPRESSION, PHOTOMETRIC, RESUNIT, TiffFile, TiffPage, TiffPages

from dyko.slides.blocks import MAX_BLOCK_PX, BlockCache, BlockLevel, compute_downsample
from dyko.slides.colors import ColorSpace
from dyko.slides.jpeg import decode_jpeg, resolve_color_space, select_probe_indices, set_color_space
from dyko.slides.resolution import UM_PER_UNIT
from dyko.slides.slide import PyramidLevel, RGBImage, UnsupportedSlideError, composite_alpha

type Planes = Sequence[TiffPage]  # a stored level: one RGB page, or one page per channel

JPEG_REDUCTIONS = (2, 4, 8)


def find_pyramid(tiff: TiffFile) -> tuple[list[Planes], tuple[float, ...]]:
    """Return the stored levels of `tiff`, finest first, and its µm per pixel in x and y (0 if unknown)."""
    if tiff.is_ome and tiff.series[0].kind == "ome":
        return _find_ome_pyramid(tiff)
    pages = [page.aspage() for page in tiff.pages]
    pages += [page.aspage() for page in TiffPages(pages[0])] if pages[0].subifds else []
    base = max(pages, key=lambda page: page.imagewidth * page.imagelength)
    pages_by_width = {page.imagewidth: page for page in reversed(pages) if _is_reduced_level(page, base)}
    levels: list[Planes] = [[base]]
    levels += [[pages_by_width[width]] for width in sorted(pages_by_width, reverse=True)]
    if base.resolutionunit == RESUNIT.NONE or "XResolution" not in base.tags:
        return levels, (0.0, 0.0)
    return levels, tuple(1 / (px_per_um or inf) for px_per_um in base.get_resolution(RESUNIT.MICROMETER))


def _is_reduced_level(page: TiffPage, base: TiffPage) -> bool:
    """Test whether `page` is `base` downsampled. Label and macro images can identify the patient."""
    ratio = page.imagewidth / base.imagewidth
    tolerance_px = 1 + base.imagelength / base.imagewidth
    has_same_aspect = abs(base.imagelength * ratio - page.imagelength) <= tolerance_px
    is_associated_image = any(word in page.description.lower().split() for word in ("label", "macro"))
    return page.is_tiled and ratio < 1 and has_same_aspect and not is_associated_image


def _find_ome_pyramid(tiff: TiffFile) -> tuple[list[Planes], tuple[float, ...]]:
    series_index, series = max(enumerate(tiff.series), key=lambda item: item[1].size)
    levels: list[Planes] = []
    for level in series.levels:
        pages = [page.aspage() for page in level.pages if page is not None]
        is_planar = series.keyframe.samplesperpixel == 1 and series.sizes.get("C") == len(pages) == 3
        levels.append(pages if is_planar else pages[:1])
    attributes = ElementTree.fromstring(tiff.ome_metadata or "").findall(".//{*}Pixels")[series_index].attrib
    return levels, tuple(
        float(attributes.get(key, 0)) * UM_PER_UNIT.get(attributes.get(f"{key}Unit", "µm"), 0)
        for key in ("PhysicalSizeX", "PhysicalSizeY")
    )


def read_objective_power(tiff: TiffFile) -> float | None:
    """Return the magnification in the OME header of `tiff`, if it has exactly one objective."""
    if not tiff.is_ome:
        return None
    objectives = ElementTree.fromstring(tiff.ome_metadata or "").findall(".//{*}Objective")
    return float(objectives[0].get("NominalMagnification", 0)) if len(objectives) == 1 else None


def is_interleaved_jpeg(planes: Planes) -> bool:
    """Test whether each block of `planes` is one three-channel JPEG stream."""
    page = planes[0]
    return page.compression == COMPRESSION.JPEG and page.shaped[-1] == 3


def has_rgb_blocks(planes: Planes) -> bool:
    """Test whether `planes` is tiled and decodes to 8-bit RGB, as `TiffLevel` requires."""
    page = planes[0]
    decodes_to_rgb = page.photometric == PHOTOMETRIC.RGB or len(planes) == 3 or is_interleaved_jpeg(planes)
    return page.is_tiled and page.dtype == "uint8" and decodes_to_rgb


def is_sparse(planes: Planes) -> bool:
    """Test whether any block of `planes` is missing."""
    return not all(planes[0].databytecounts)


def is_raw_ycbcr(planes: Planes) -> bool:
    """Test whether `planes` stores YCbCr without subsampling and without JPEG compression."""
    page = planes[0]
    is_jpeg = page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG)
    return page.photometric == PHOTOMETRIC.YCBCR and page.subsampling == (1, 1) and not is_jpeg


def build_tiff_levels(stored_levels: list[Planes]) -> list[PyramidLevel]:
    """Build a level for each of `stored_levels`, and intermediate levels that use scaled JPEG decoding."""
    stored_levels = [planes for planes in stored_levels if has_rgb_blocks(planes)]
    pages = [planes[0] for planes in stored_levels]
    if any(max(page.tilewidth, page.tilelength) > MAX_BLOCK_PX for page in pages):
        raise UnsupportedSlideError(f"its stored tiles are larger than {MAX_BLOCK_PX} px")
    sizes = [(page.imagewidth, page.imagelength) for page in pages]
    downsamples = [compute_downsample(sizes[0], size) for size in sizes]
    next_downsamples = [*downsamples[1:], inf]
    cache = BlockCache()
    levels: list[PyramidLevel] = []
    for planes, downsample, next_downsample in zip(stored_levels, downsamples, next_downsamples, strict=True):
        page = planes[0]
        color_space = _resolve_jpeg_color_space(page) if is_interleaved_jpeg(planes) else None
        levels.append(TiffLevel(planes, downsample, cache, color_space))
        if color_space and page.tilewidth % 8 == page.tilelength % 8 == 0:
            levels.extend(
                TiffLevel(planes, downsample, cache, color_space, reduction)
                for reduction in JPEG_REDUCTIONS
                if 1.1 * downsample * reduction < next_downsample
            )
    return levels


class TiffLevel(BlockLevel):
    """A stored level, which the JPEG decoder downsamples by a further factor of `reduction`.

    Attributes:
        jpeg_color_space: The color space of the blocks if each is one JPEG stream, or else None.
        stored_block_size: The width and height of a block before `reduction`.
    """

    def __init__(
        self,
        planes: Planes,
        downsample: float,
        cache: BlockCache,
        jpeg_color_space: ColorSpace | None,
        reduction: int = 1,
    ) -> None:
        self._planes, self._page = planes, planes[0]
        page = self._page
        block_size = page.tilewidth // reduction, page.tilelength // reduction
        super().__init__(Path(page.parent.filehandle.path), block_size, cache)
        self.jpeg_color_space, self.reduction = jpeg_color_space, reduction
        self.stored_block_size = page.tilewidth, page.tilelength
        self.size = ceil(page.imagewidth / reduction), ceil(page.imagelength / reduction)
        self.downsample = downsample * reduction
        self._column_count = ceil(page.imagewidth / page.tilewidth)
        self._block_count = self._column_count * ceil(page.imagelength / page.tilelength)
        if reduction > 1:
            self.interpolation = "lanczos"  # the decoder has resampled already, so limit the second blur

    @property
    def is_jpeg(self) -> bool:
        return self.jpeg_color_space is not None

    def read_jpeg_block(self, column: int, row: int) -> bytes | None:
        """Return the block at `column` and `row` as a self-contained JPEG, or None if it was not scanned.

        Raises:
            ValueError: The stream's header is corrupt.
        """
        assert self.jpeg_color_space
        index = row * self._column_count + column
        if not self._page.databytecounts[index]:
            return None
        return set_color_space(_read_jpeg_stream(self._page, index), self.jpeg_color_space)

    def _decode_block(self, column: int, row: int) -> RGBImage:
        index = row * self._column_count + column
        if not self._page.databytecounts[index]:
            return self._create_blank_block()
        if self.is_jpeg:
            stream = self.read_jpeg_block(column, row) or b""
            return decode_jpeg(stream, self.stored_block_size, self.reduction)
        channels = [
            _decode_segment(plane, segment)
            for plane in self._planes
            for segment in range(index, len(plane.dataoffsets), self._block_count)
        ]
        return composite_alpha(np.concatenate(channels, axis=-1)[0], self.background_color)


def has_wrong_color_tag(planes: Planes) -> bool:
    """Test whether the JPEG streams of `planes` contradict its photometric tag."""
    return _resolve_jpeg_color_space(planes[0]) != _get_declared_color_space(planes[0])


def _get_declared_color_space(page: TiffPage) -> ColorSpace:
    return "rgb" if page.photometric == PHOTOMETRIC.RGB else "ycbcr"


def _resolve_jpeg_color_space(page: TiffPage) -> ColorSpace:
    streams = map(partial(_read_jpeg_stream, page), select_probe_indices(page.databytecounts))
    return resolve_color_space(streams, (page.tilewidth, page.tilelength), _get_declared_color_space(page))


def _read_jpeg_stream(page: TiffPage, index: int) -> bytes:
    """Read segment `index` of `page`, and insert the page's shared JPEG tables after its start marker."""
    segment = _read_segment(page, index)
    return page.jpegtables[:-2] + segment[2:] if page.jpegtables else segment


def _decode_segment(page: TiffPage, index: int) -> NDArray[np.uint8]:
    """Decode segment `index` of `page`, raising `ValueError` if it is truncated."""
    data = _read_segment(page, index)
    try:
        # tifffile pads a truncated segment with black. A fill value outside uint8 makes the padding fail.
        return np.asarray(page.decode(data, index, jpegtables=page.jpegtables, _fillvalue=256)[0])
    except OverflowError as error:
        raise ValueError("it is truncated") from error


def _read_segment(page: TiffPage, index: int) -> bytes:
    """Read the compressed bytes of segment `index` of `page`."""
    file = page.parent.filehandle
    with file.lock:
        file.seek(page.dataoffsets[index])
        return file.read(min(page.databytecounts[index], file.size))
