"""Read PNG, JPEG and untiled TIFF through libvips, decoding sequentially into a sliding window of rows."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from threading import Lock

import numpy as np
import pyvips

from dyko.slides.slide import (
    Box,
    CorruptSlideError,
    PyramidLevel,
    RGBImage,
    UnsupportedSlideError,
    composite_alpha,
)

MAX_IN_MEMORY_PIXELS = 16_000_000  # up to this size, the window is the whole image
MAX_INTERLACED_PIXELS = 400_000_000  # interlaced images cannot be decoded incrementally
MAX_WIDTH_PX = 500_000
ROWS_PER_FETCH = 8
_MISSING_CODEC_PATTERN = re.compile("is not (configured|implemented)")  # libtiff's error message


class VipsLevel(PyramidLevel):
    """The only level of the image at `path`. For a TIFF, `page_indices` is one page, or one per channel."""

    def __init__(self, path: Path, page_indices: Sequence[int] = ()) -> None:
        self._path, self._page_indices = path, page_indices
        self._lock = Lock()
        self._reset_decoder()
        image = self._image
        pixel_count = image.width * image.height
        self.size, self.downsample = (image.width, image.height), 1.0
        self.mpp_xy = tuple(1000 / px_per_mm if px_per_mm else 0.0 for px_per_mm in (image.xres, image.yres))
        self.is_sequential = pixel_count > MAX_IN_MEMORY_PIXELS
        self._readable_row_count = image.height
        if image.width > MAX_WIDTH_PX:
            raise UnsupportedSlideError(f"an untiled image may be at most {MAX_WIDTH_PX:,} px wide")
        if image.get_typeof("interlaced") and pixel_count > MAX_INTERLACED_PIXELS:
            raise UnsupportedSlideError(
                "it is interlaced, and too large to decode in memory. Save it as a tiled TIFF"
            )

    def _reset_decoder(self) -> None:
        first, *others = [
            # Use a source, since libvips parses trailing brackets in a file name as options.
            pyvips.Image.new_from_source(
                pyvips.Source.new_from_file(os.fsencode(self._path)),
                options,
                access="sequential",
                fail_on="warning",
            )
            for options in [f"page={index}" for index in self._page_indices] or [""]
        ]
        image = first.bandjoin(others).copy(interpretation="srgb") if others else first
        if image.bands < 3 or first.format not in ("uchar", "ushort") or (others and first.format != "uchar"):
            raise UnsupportedSlideError("it is not a brightfield color image")
        self._image = image.colourspace("srgb")
        self._window_top, self._window = 0, np.empty((0, image.width, 3), np.uint8)

    def _read_pixels(self, box: Box) -> RGBImage:
        with self._lock:
            if box.y < self._window_top or box.y + box.height > self._window_top + len(self._window):
                top, bottom = (box.y, box.y + box.height) if self.is_sequential else (0, self.size[1])
                self._move_window(top, bottom)
            return self._window[box._replace(y=box.y - self._window_top).slices].copy()

    def _move_window(self, top: int, bottom: int) -> None:
        """Fill the window with the rows from `top` to `bottom`, exclusive, reusing those it has."""
        if bottom > self._readable_row_count:
            raise self._create_corruption_error()
        if top < self._window_top:
            self._reset_decoder()
        width = self.size[0]
        reused_rows = self._window[top - self._window_top :].copy()
        # Resize in place: thousands of allocations of this size would fragment the heap.
        self._window.resize((bottom - top, width, 3), refcheck=False)
        self._window_top = top
        self._window[: len(reused_rows)] = reused_rows
        region = pyvips.Region.new(self._image)
        for y in range(top + len(reused_rows), bottom, ROWS_PER_FETCH):
            rows = self._window[y - top : y - top + ROWS_PER_FETCH]
            try:
                data = region.fetch(0, y, width, len(rows))
            except pyvips.Error as error:
                if _MISSING_CODEC_PATTERN.search(str(error)):
                    raise UnsupportedSlideError(
                        f"{self._path} has a compression that dyko reads only in tiled 8-bit TIFF. "
                        "Save it with tiles, or with LZW."
                    ) from error
                self._readable_row_count = y
                self._reset_decoder()
                raise self._create_corruption_error() from error
            pixels = np.frombuffer(data, np.uint8).reshape(len(rows), width, -1)
            rows[:] = composite_alpha(pixels, self.background_color)

    def _create_corruption_error(self) -> CorruptSlideError:
        return CorruptSlideError(f"{self._path} is corrupt or truncated from row {self._readable_row_count}.")
