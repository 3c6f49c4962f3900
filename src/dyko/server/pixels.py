"""Viewer tiles, crops and thumbnails, with a bounded number of open slides."""

import weakref
from functools import lru_cache
from math import ceil
from pathlib import Path

import numpy as np
import simplejpeg

from dyko.cohort.features import read_bag
from dyko.core.errors import InputError
from dyko.reports.explanation.geometry import compute_bag_geometry
from dyko.slides.opening import open_slide
from dyko.slides.slide import Box, RGBImage, Slide

VIEWER_TILE_PX = 512
THUMBNAIL_PX = 384
JPEG_QUALITY = 88
GLASS_RGB, TISSUE_RGB = (238, 238, 241), (196, 192, 206)
MAX_OPEN_SLIDE_COUNT = 4
MAX_THUMBNAIL_COUNT = 2000  # about 50 MB


class SlidePixels:
    """Reads slides by path. Coordinates are level-0 pixels from the corner of the slide's bounds."""

    def __init__(self) -> None:
        self.open_slide = lru_cache(MAX_OPEN_SLIDE_COUNT)(_open_shared_slide)
        self.read_thumbnail = lru_cache(MAX_THUMBNAIL_COUNT)(_read_thumbnail)

    def read_viewer_tile(self, path: Path, level: int, column: int, row: int) -> bytes:
        """Return a JPEG tile of the pyramid whose `level` is downsampled by 2**`level`."""
        slide, side_px = self.open_slide(path), VIEWER_TILE_PX << level
        left, top = slide.bounds[:2]
        box = Box(left + column * side_px, top + row * side_px, side_px, side_px).intersect(slide.bounds)
        if box.is_empty:
            raise InputError(f"Level {level} has no tile in column {column} and row {row}.")
        width, height = (-(-length // 2**level) for length in (box.width, box.height))
        return encode_jpeg(slide.read_region(box, width, height))

    def read_crop(self, path: Path, x: float, y: float, side_px: float, output_px: int) -> bytes:
        """Return a JPEG of the square at `x` and `y`, resized to `output_px`."""
        slide, side = self.open_slide(path), max(1, round(side_px))
        box = Box(round(x) + slide.bounds.x, round(y) + slide.bounds.y, side, side)
        return encode_jpeg(slide.read_region(box, output_px, output_px))


def _read_thumbnail(slide_path: Path | None, feature_path: Path) -> bytes:
    """Return a JPEG of the slide at `slide_path`, or without one, of the tiles in `feature_path`."""
    if slide_path:
        with open_slide(slide_path) as slide:  # not shared, so that the viewer's slides stay open
            return encode_jpeg(slide.read_overview(THUMBNAIL_PX))
    if (geometry := compute_bag_geometry(read_bag(feature_path), None)) is None:
        raise InputError(f"{feature_path.name} has no tile coordinates.")
    left, top, *size = geometry.extent
    scale = THUMBNAIL_PX / max(size)
    pixels = np.full((ceil(size[1] * scale), ceil(size[0] * scale), 3), GLASS_RGB, np.uint8)
    side = ceil(geometry.tile_side * scale)
    for x, y in ((geometry.corners - (left, top)) * scale).astype(int).tolist():
        pixels[y : y + side, x : x + side] = TISSUE_RGB
    return encode_jpeg(pixels)


def encode_jpeg(pixels: RGBImage) -> bytes:
    return bytes(simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), JPEG_QUALITY))


def _open_shared_slide(path: Path) -> Slide:
    """Open `path`. It closes with its last reference, so eviction cannot interrupt a request's read."""
    slide = open_slide(path)
    weakref.finalize(slide, slide.resources.close)
    return slide
