"""Decode neighboring tiles into one canvas on the host, then crop and resize them on any device."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dyko.slides.blocks import BlockLevel
from dyko.slides.slide import Box, CorruptSlideError, Mask, PyramidLevel
from dyko.slides.tiling import TileCoords


@dataclass(frozen=True, eq=False)
class Canvas:
    """Decoded pixels that contain n tiles of `side_px`. Pixels outside the tiles are uninitialized."""

    pixels: Tensor  # uint8 (height, width, 3)
    offsets: TileCoords  # (n, 2), of each tile in `pixels`
    side_px: int
    is_corrupt: Mask  # (n,)

    def crop_tiles(self, device: torch.device) -> Tensor:
        """Return the tiles as uint8 (n, side_px, side_px, 3) on `device`."""
        rows = self.pixels.to(device, non_blocking=True).flatten(1)
        x, y = torch.from_numpy(self.offsets).to(device, non_blocking=True).T
        windows = rows.unfold(0, self.side_px, 1).unfold(1, 3 * self.side_px, 3)
        return windows[y, x].reshape(-1, self.side_px, self.side_px, 3)


def read_canvas(level: PyramidLevel, coords: TileCoords, side_px: int, *, pin_memory: bool) -> Canvas:
    """Decode the tiles of `side_px` at `coords`, both in pixels of `level`."""
    if isinstance(level, BlockLevel):
        return _read_blocks(level, coords, side_px, pin_memory)
    pixels = torch.empty(len(coords) * side_px, side_px, 3, dtype=torch.uint8, pin_memory=pin_memory)
    tiles = pixels.numpy().reshape(-1, side_px, side_px, 3)
    is_corrupt = np.zeros(len(coords), np.bool_)
    for index, (x, y) in enumerate(coords.tolist()):
        try:
            tiles[index] = level.read_box(Box(x, y, side_px, side_px))
        except CorruptSlideError:
            is_corrupt[index] = True
    return Canvas(pixels, np.outer(np.arange(len(coords)), (0, side_px)), side_px, is_corrupt)


def _read_blocks(level: BlockLevel, coords: TileCoords, side_px: int, pin_memory: bool) -> Canvas:
    """Copy each block under the tiles once. Per-tile copies would make reader threads contend for the GIL."""
    left, top = coords.min(0).tolist()
    right, bottom = (coords.max(0) + side_px).tolist()
    pixels = torch.empty(bottom - top, right - left, 3, dtype=torch.uint8, pin_memory=pin_memory)
    canvas = pixels.numpy()
    image_width, image_height = level.size
    canvas[max(0, image_height - top) :] = canvas[:, max(0, image_width - left) :] = level.background_color
    right, bottom = min(right, image_width), min(bottom, image_height)

    block_width, block_height = level.block_size
    starts = coords // level.block_size
    stops = -(-np.minimum(coords + side_px, level.size) // level.block_size)
    origin = starts.min(0)
    is_needed = np.zeros((stops.max(0) - origin)[::-1], np.bool_)
    for column, row, stop_column, stop_row in np.hstack([starts - origin, stops - origin]).tolist():
        is_needed[row:stop_row, column:stop_column] = True

    is_corrupt = np.zeros(len(coords), np.bool_)
    for row, column in (np.argwhere(is_needed) + origin[::-1]).tolist():
        x, y = column * block_width, row * block_height
        x0, y0, x1, y1 = max(x, left), max(y, top), min(x + block_width, right), min(y + block_height, bottom)
        try:
            block = level.read_block(column, row)
            canvas[y0 - top : y1 - top, x0 - left : x1 - left] = block[y0 - y : y1 - y, x0 - x : x1 - x]
        except ValueError, RuntimeError, IndexError:
            is_corrupt |= ((starts <= (column, row)) & (stops > (column, row))).all(1)
    return Canvas(pixels, coords - (left, top), side_px, is_corrupt)


def resize_tiles(tiles: Tensor, tile_px: int) -> Tensor:
    """Resize uint8 `tiles` (n, side, side, 3) to `tile_px` with Pillow's bicubic filter."""
    if tiles.shape[1] == tile_px:
        return tiles
    images = tiles.permute(0, 3, 1, 2)
    if tiles.is_cpu:
        images = F.interpolate(images, tile_px, mode="bicubic", antialias=True)
    else:  # CUDA has no uint8 kernel
        images = F.interpolate(images.float(), tile_px, mode="bicubic", antialias=True)
        images = images.round_().clamp_(0, 255).byte()
    return images.permute(0, 2, 3, 1)
