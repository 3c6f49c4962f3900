"""An open slide, and the pyramid level interface that each reader implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from dyko.core.errors import InputError

type RGBImage = NDArray[np.uint8]  # (height, width, 3)
type Mask = NDArray[np.bool_]
type Color = tuple[int, int, int]

WHITE: Color = (255, 255, 255)
# A level that is too coarse by up to this factor is upsampled: the next one has four times the pixels.
DOWNSAMPLE_TOLERANCE = 1.06
CHUNK_PX = 512
MAX_CORRUPT_CHUNKS = 500


class UnsupportedSlideError(InputError):
    """The slide's format, size or resolution is not supported, so a retry cannot succeed."""


class CorruptSlideError(InputError):
    """The slide, or a part of it, cannot be decoded."""


class Box(NamedTuple):
    """An axis-aligned rectangle in pixels, with (x, y) at its top left."""

    x: int
    y: int
    width: int
    height: int

    @property
    def slices(self) -> tuple[slice, slice]:
        """The row slice and the column slice."""
        return slice(self.y, self.y + self.height), slice(self.x, self.x + self.width)

    @property
    def is_empty(self) -> bool:
        return not (self.width and self.height)

    def intersect(self, other: Box) -> Box:
        x, y = max(self.x, other.x), max(self.y, other.y)
        right = min(self.x + self.width, other.x + other.width)
        bottom = min(self.y + self.height, other.y + other.height)
        return Box(x, y, max(0, right - x), max(0, bottom - y))

    def relative_to(self, other: Box) -> Box:
        return Box(self.x - other.x, self.y - other.y, self.width, self.height)

    def scale(self, factor: float, y_factor: float | None = None) -> Box:
        """Multiply by `factor`, rounding edges rather than sizes so that adjacent boxes stay adjacent."""
        y_factor = y_factor or factor
        x, y = round(self.x * factor), round(self.y * y_factor)
        right, bottom = round((self.x + self.width) * factor), round((self.y + self.height) * y_factor)
        return Box(x, y, right - x, bottom - y)

    def project(self, source: Box, target: Box) -> Box:
        """Apply the scaling and translation that map `source` to `target`."""
        scaled = self.relative_to(source).scale(target.width / source.width, target.height / source.height)
        return scaled._replace(x=scaled.x + target.x, y=scaled.y + target.y)


class PyramidLevel(ABC):
    """One resolution of a slide."""

    size: tuple[int, int]  # width, height
    downsample: float  # level-0 pixels per pixel of this level
    background_color = WHITE
    interpolation = "bicubic"
    is_sequential = False  # reads are only fast in top-to-bottom order

    def read_box(self, box: Box) -> RGBImage:
        """Read `box`, in this level's coordinates, padding with the background color outside the image."""
        overlap = box.intersect(Box(0, 0, *self.size))
        if overlap == box:
            return self._read_pixels(box)
        pixels = np.full((box.height, box.width, 3), self.background_color, np.uint8)
        if not overlap.is_empty:
            pixels[overlap.relative_to(box).slices] = self._read_pixels(overlap)
        return pixels

    @abstractmethod
    def _read_pixels(self, box: Box) -> RGBImage:
        """Read `box`, which is inside the image, or raise `CorruptSlideError`."""


@dataclass(frozen=True, eq=False)
class Slide:
    """An open slide. All coordinates are level-0 pixels of the file, not offset by `bounds`."""

    path: Path
    levels: Sequence[PyramidLevel]  # by ascending downsample
    bounds: Box  # the scanned area
    stored_mpp: float | None  # None unless it is plausible
    mpp: float | None  # `stored_mpp`, or the caller's value
    resolution_problem: str | None  # why `stored_mpp` is None
    resources: ExitStack

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.resources.close()

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of level 0."""
        return self.levels[0].size

    def select_level(self, downsample: float) -> PyramidLevel:
        """Return the coarsest level that has enough resolution for `downsample`."""
        candidates = [level for level in self.levels if level.downsample <= downsample * DOWNSAMPLE_TOLERANCE]
        return candidates[-1] if candidates else self.levels[0]

    def read_tile(self, x: float, y: float, side_px: float, output_px: int) -> RGBImage:
        """Read a square and resize it.

        Args:
            x: The left edge, in level-0 pixels.
            y: The top edge, in level-0 pixels.
            side_px: The side length, in level-0 pixels.
            output_px: The side length of the result.

        Returns:
            RGB pixels of shape (output_px, output_px, 3).
        """
        level = self.select_level(side_px / output_px)
        left, top, side = (round(float(value) / level.downsample) for value in (x, y, side_px))
        pixels = level.read_box(Box(left, top, max(side, 1), max(side, 1)))
        return _resize_tile(pixels, output_px, level.interpolation)

    def read_region(self, box: Box, width: int, height: int) -> RGBImage:
        """Read a rectangle from the best level and resize it, in chunks, so that memory stays bounded.

        Args:
            box: The rectangle, in level-0 pixels.
            width: The width of the result.
            height: The height of the result.

        Returns:
            RGB pixels of shape (height, width, 3). Corrupt areas have the background color.
        """
        return self._read_region_with_mask(box, width, height)[0]

    def read_overview(self, max_px: int) -> RGBImage:
        """Read `bounds` at no more than `max_px` per side, never from a label or macro image."""
        return self.read_overview_with_mask(max_px)[0]

    def read_overview_with_mask(self, max_px: int) -> tuple[RGBImage, Mask]:
        """Return the overview for `max_px`, and a mask of its pixels that are corrupt at every level."""
        factor = min(1.0, max_px / max(self.bounds.width, self.bounds.height))
        width, height = (max(1, round(length * factor)) for length in self.bounds[2:])
        return self._read_region_with_mask(self.bounds, width, height)

    def _read_region_with_mask(self, box: Box, width: int, height: int) -> tuple[RGBImage, Mask]:
        pixels = np.full((height, width, 3), self.levels[0].background_color, np.uint8)
        corrupt_mask = np.zeros((height, width), np.bool_)
        downsample = max(box.width, box.height) / max(width, height)
        pending = [(self.levels.index(self.select_level(downsample)), box)]
        failure_count = 0
        while pending:
            level_index, area = pending.pop()
            level = self.levels[level_index]
            level_area = area.scale(1 / level.downsample)
            for chunk in _split_into_chunks(level_area):
                level0_box = chunk.project(level_area, area)
                target = level0_box.project(box, Box(0, 0, width, height))
                if target.is_empty:
                    continue
                try:
                    pixels[target.slices] = resize_by_area(level.read_box(chunk), target.width, target.height)
                except CorruptSlideError:
                    failure_count += 1
                    if failure_count > MAX_CORRUPT_CHUNKS:
                        raise
                    if level_index:  # retry at the next finer level
                        pending.append((level_index - 1, level0_box))
                    else:
                        corrupt_mask[target.slices] = True
        return pixels, corrupt_mask


def composite_alpha(pixels: NDArray[np.uint8], background_color: Color) -> RGBImage:
    """Composite RGB(A) `pixels` on `background_color`. Dropping alpha would turn unscanned areas black."""
    rgb, alpha = pixels[..., :3], pixels[..., 3:4]
    if not alpha.size or alpha.min() == 255:
        return rgb
    weight = alpha.astype(np.uint16)
    blended = rgb * weight + np.array(background_color, np.uint16) * (255 - weight) + 127
    return np.asarray(blended // 255, np.uint8)


def resize_by_area(pixels: RGBImage, width: int, height: int) -> RGBImage:
    """Resize `pixels` to `width` and `height` by area averaging."""
    return np.asarray(cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA), np.uint8)


def _split_into_chunks(area: Box) -> Iterator[Box]:
    return (
        Box(x, y, CHUNK_PX, CHUNK_PX).intersect(area)
        for y in range(area.y, area.y + area.height, CHUNK_PX)
        for x in range(area.x, area.x + area.width, CHUNK_PX)
    )


def _resize_tile(pixels: RGBImage, output_px: int, interpolation: str) -> RGBImage:
    """Resize `pixels` to `output_px` like Pillow, which encoders expect, but three times faster."""
    if len(pixels) == output_px:
        return np.array(pixels)
    import torch

    image = torch.from_numpy(np.require(pixels, requirements=["C", "W"]))[None].permute(0, 3, 1, 2)
    size = output_px, output_px
    resized = torch.nn.functional.interpolate(image, size, mode=interpolation, antialias=True)
    return np.ascontiguousarray(resized[0].permute(1, 2, 0).numpy())
