"""The positions of a bag's tiles on its slide."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from numpy.typing import NDArray

from dyko.cohort.bag import Bag
from dyko.cohort.metadata import Unit
from dyko.core.errors import InputError
from dyko.slides.fingerprint import compute_fingerprint
from dyko.slides.slide import Slide

MAP_SIZE_PX = 2400  # the longer side of the overview and of the overlays, at most
MAX_TILE_SIDE_PX = 128  # on a map; limits the file sizes for a slide of few tiles
OVERLAP_THRESHOLD = 1.02  # the tiles' summed area over the area of their union


@dataclass(frozen=True, eq=False)
class TileGeometry:
    """Tile positions in `unit`, measured from the corner of the slide's bounds as in QuPath."""

    corners: NDArray[np.float64]  # (N, 2)
    tile_side: float
    extent: tuple[float, float, float, float]  # x, y, width and height of the map
    unit: Unit
    um_per_unit: float | None

    @cached_property
    def tile_index_map(self) -> NDArray[np.int32]:
        """An image of `extent` that holds the tile index at each pixel, or -1. Overlays are indexed by it."""
        offset, extent_size = self.extent[:2], np.array(self.extent[2:])
        scale = min(MAP_SIZE_PX / extent_size.max(), MAX_TILE_SIDE_PX / self.tile_side)
        map_size = np.maximum(1, np.round(extent_size * scale)).astype(int)
        starts, ends = (
            np.round((self.corners + shift - offset) * map_size / extent_size)
            for shift in (0, self.tile_side)
        )
        boxes = np.clip([starts, np.maximum(starts + 1, ends)], 0, map_size).astype(int)
        index_map = np.full(map_size[::-1], -1, np.int32)
        for tile_index, (left, top, right, bottom) in enumerate(np.hstack(boxes).tolist()):
            index_map[top:bottom, left:right] = tile_index
        if np.ptp(boxes, axis=0).prod(1).sum() > OVERLAP_THRESHOLD * np.count_nonzero(index_map >= 0):
            # Later tiles overwrite earlier ones, which would shift the map.
            centers = np.minimum(boxes.sum(0) // 2, map_size - 1)
            return np.where(index_map < 0, index_map, _compute_voronoi_map(centers, index_map.shape))
        return index_map


def compute_bag_geometry(bag: Bag, mpp: float | None) -> TileGeometry | None:
    """Return a geometry whose extent spans the tiles of `bag`. Coordinates in µm need `mpp` for pixels."""
    if bag.coords is None or bag.effective_tile_side is None:
        return None
    pixel_geometry = bag.get_pixel_geometry(mpp)
    corners, tile_side = pixel_geometry or (bag.coords, bag.effective_tile_side)
    x, y = (corners.min(0) - tile_side / 2).tolist()
    width, height = (np.ptp(corners, axis=0) + 2 * tile_side).tolist()
    if pixel_geometry is None:
        return TileGeometry(corners, tile_side, (x, y, width, height), "um", 1.0)
    return TileGeometry(corners, tile_side, (x, y, width, height), "px", bag.mpp or mpp)


def compute_slide_geometry(slide: Slide, bag: Bag) -> TileGeometry | None:
    """Return the geometry of `bag` on `slide`. Refuse a slide that the tiles cannot be from."""
    name = slide.path.name
    if bag.slide_fingerprint not in (None, compute_fingerprint(slide.path)):
        raise InputError(f"{name} is not the file that these features were extracted from.")
    if bag.coords is None or bag.effective_tile_side is None:
        return None
    pixel_geometry = bag.get_pixel_geometry(slide.mpp)
    if pixel_geometry is None:
        raise InputError(f"The tile coordinates are in µm, and {name} stores no resolution. Set `mpp`.")
    corners, tile_side = pixel_geometry
    if (corners + tile_side <= 0).any() or (corners > np.add(slide.size, tile_side)).any():
        raise InputError(f"Tiles lie outside {name}. Pass the slide that they were extracted from.")
    x, y, width, height = slide.bounds
    return TileGeometry(corners - (x, y), tile_side, (0, 0, width, height), "px", bag.mpp or slide.mpp)


def _compute_voronoi_map(centers: NDArray[np.int64], shape: tuple[int, ...]) -> NDArray[np.int32]:
    """Return an image of `shape` that holds the index of the nearest of `centers` (N, 2) at each pixel."""
    seeds = np.full(shape, -1, np.int32)
    seeds[centers[:, 1], centers[:, 0]] = np.arange(len(centers))
    _, labels = cv2.distanceTransformWithLabels(
        (seeds < 0).view(np.uint8), cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL
    )
    return np.asarray(seeds[seeds >= 0][np.asarray(labels, np.int32) - 1], np.int32)
