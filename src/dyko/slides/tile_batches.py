"""Read a slide's tiles in batches, prefetched on threads."""

from collections.abc import Generator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dyko.core.prefetch import prefetch_map
from dyko.core.streams import HostCopy, use_input_stream, uses_cuda_pipeline
from dyko.slides.slide import PyramidLevel, Slide
from dyko.slides.tiff_reader import TiffLevel
from dyko.slides.tile_pixels import read_canvas, resize_tiles
from dyko.slides.tiling import TileGrid

CANVAS_PX = 4096  # the tiles in a square of this side are read together, since they share blocks
CPU = torch.device("cpu")

type TileIndices = NDArray[np.intp]  # rows of `TileGrid.coords`


@dataclass(frozen=True, eq=False)
class TileBatch:
    indices: TileIndices  # (n,), one for each of `tiles`
    tiles: Tensor  # uint8 (n, tile_px, tile_px, 3)
    planned_count: int  # including the omitted tiles
    corrupt_count: int


def read_batches(
    slide: Slide, grid: TileGrid, batch_size: int, worker_count: int = 1, device: torch.device = CPU
) -> Generator[TileBatch]:
    """Read the planned tiles, neighbors together, omitting corrupt and unscanned ones.

    Args:
        slide: An open slide.
        grid: The tiles to read.
        batch_size: The number of planned tiles per batch.
        worker_count: The number of reader threads. A sequential image always uses one.
        device: Where tiles are cropped, resized and left, if it uses the CUDA pipeline and has free memory.

    Returns:
        A generator of batches, which must be closed before `slide` is.
    """
    reader = _BatchReader(slide, grid, device if uses_cuda_pipeline(device) else CPU)
    order = np.argsort(reader.canvas_ids, kind="stable")
    index_batches = (order[start : start + batch_size] for start in range(0, len(order), batch_size))
    return prefetch_map(reader.read_batch, index_batches, 1 if reader.level.is_sequential else worker_count)


def _select_level(slide: Slide, downsample: float) -> PyramidLevel:
    """Select a level for `downsample`. Scaled JPEG decoding aliases, so a resize must follow it."""
    level = slide.select_level(downsample)
    is_scaled = isinstance(level, TiffLevel) and level.reduction > 1
    return slide.select_level(level.downsample / 2) if is_scaled else level


class _BatchReader:
    def __init__(self, slide: Slide, grid: TileGrid, device: torch.device) -> None:
        self.level = level = _select_level(slide, grid.side_px / grid.tile_px)
        self._coords = np.round(grid.coords / level.downsample).astype(np.int64)
        self._side_px = max(1, round(grid.side_px / level.downsample))
        self._tile_px, self._device = grid.tile_px, device
        tiles_per_side = max(1, CANVAS_PX // self._side_px)
        if level.is_sequential:
            self.canvas_ids = np.arange(len(self._coords)) // tiles_per_side**2
        else:
            columns, rows = (self._coords // (tiles_per_side * self._side_px)).T
            self.canvas_ids = rows * level.size[0] + columns

    def read_batch(self, indices: TileIndices) -> TileBatch:
        with suppress(torch.OutOfMemoryError), use_input_stream(self._device):
            return self._read_batch_on(indices, self._device)
        return self._read_batch_on(indices, CPU)

    def _read_batch_on(self, indices: TileIndices, device: torch.device) -> TileBatch:
        parts, corrupt_masks = [], []
        for group in np.split(indices, np.flatnonzero(np.diff(self.canvas_ids[indices])) + 1):
            canvas = read_canvas(self.level, self._coords[group], self._side_px, pin_memory=device != CPU)
            parts.append(resize_tiles(canvas.crop_tiles(device), self._tile_px))
            corrupt_masks.append(canvas.is_corrupt)
        tiles, is_corrupt = torch.cat(parts), np.concatenate(corrupt_masks)
        is_kept = self._find_scanned_tiles(tiles) & ~is_corrupt
        if not is_kept.all():
            tiles = tiles[torch.from_numpy(is_kept)]
            HostCopy(tiles[:, 0, 0]).get_result()  # another stream reads `tiles` next
        return TileBatch(indices[is_kept], tiles, len(indices), int(is_corrupt.sum()))

    def _find_scanned_tiles(self, tiles: Tensor) -> NDArray[np.bool_]:
        """Mask the `tiles` that are not entirely the background color."""
        background_row = torch.tensor(self.level.background_color, dtype=torch.uint8).repeat(self._tile_px)
        differences = tiles.flatten(2) ^ background_row.to(tiles.device, non_blocking=tiles.is_cuda)
        return HostCopy(differences.amax((1, 2))).get_result().numpy() > 0
