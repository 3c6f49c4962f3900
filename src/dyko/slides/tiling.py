"""Select a slide's tiles from a regular grid, and write a preview of the selection."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from dyko.core.files import atomic_write
from dyko.slides import tissue_detection, tissue_detection_v1
from dyko.slides.colors import validate_brightfield
from dyko.slides.regions import Region
from dyko.slides.slide import Box, Mask, RGBImage, Slide, UnsupportedSlideError, resize_by_area

type TileCoords = NDArray[np.int64]  # (n, 2) top-left x, y in level-0 pixels, in row-major order
type RelativeCoords = NDArray[np.float64]  # (n, 2) x, y as fractions of the slide's bounds

TILING_VERSION = 2  # increment it when a slide would get different tiles, to invalidate cached features
TISSUE_DETECTORS = {1: tissue_detection_v1.detect_tissue, TILING_VERSION: tissue_detection.detect_tissue}
MIN_TISSUE_FRACTION = 0.25  # of a tile's area
MIN_SPECIMEN_FRACTION = 0.001  # of an image's area
MAX_INK_FRACTION = 0.25
MAX_UPSAMPLING = 2.5
MAX_GRID_CELLS = 4_000_000
MASK_PX_PER_TILE = 8
MIN_OVERVIEW_PX, MAX_OVERVIEW_PX = 1024, 4096
PREVIEW_PX = 1024
PREVIEW_OUTLINE_COLOR = (0, 110, 60)


@dataclass(frozen=True)
class TilingConfig:
    tile_um: float  # a tile's side on the slide
    tile_px: int  # a tile's side after resizing
    max_tiles: int | None = None
    version: int = TILING_VERSION  # an earlier one extends the features that were made with it


@dataclass(frozen=True, eq=False)
class TileGrid:
    coords: TileCoords
    side_px: int  # a tile's side in level-0 pixels
    tile_px: int  # a tile's side after resizing
    candidate_count: int  # the tile count before sampling down to `max_tiles`
    overview: RGBImage


def compute_tile_side(slide: Slide, config: TilingConfig) -> int:
    """Validate `config` against the size and resolution of `slide`, and return the side in level-0 pixels."""
    if slide.mpp is None:
        raise UnsupportedSlideError(
            f"{slide.path} {slide.resolution_problem}. Set `mpp` to its µm per pixel: "
            "a number (about 0.5 for 20×, 0.25 for 40×), or a table with slide_id and mpp columns."
        )
    exact_side = config.tile_um / slide.mpp
    _, _, width, height = slide.bounds
    if exact_side * MAX_UPSAMPLING < config.tile_px:
        raise UnsupportedSlideError(
            f"{slide.path} has {slide.mpp:.3g} µm per pixel, too coarse for tiles at "
            f"{config.tile_um / config.tile_px:.3g}. Use a finer scan, or increase `tile_um`. "
            "If that resolution is wrong, correct it in an `mpp` table with slide_id and mpp columns."
        )
    if min(width, exact_side) * min(height, exact_side) < MIN_TISSUE_FRACTION * exact_side**2:
        raise UnsupportedSlideError(
            f"{slide.path} spans {width * slide.mpp:.0f} × {height * slide.mpp:.0f} µm, too small for a "
            f"tile of {config.tile_um:.0f} µm. Check its resolution, or decrease `tile_um`."
        )
    if width * height > MAX_GRID_CELLS * exact_side**2:
        raise UnsupportedSlideError(
            f"{slide.path} spans more than {MAX_GRID_CELLS:,} tiles. "
            "Check its resolution, or increase `tile_um`."
        )
    # Round to whole pixels of the level that is read, so that each tile is exactly at its coordinates.
    downsample = slide.select_level(exact_side / config.tile_px).downsample
    return round(round(exact_side / downsample) * downsample)


def plan_tiles(slide: Slide, config: TilingConfig, regions: Sequence[Region] = ()) -> TileGrid:
    """Select the tiles to embed.

    Args:
        slide: An open slide.
        config: The tile size and the maximum tile count.
        regions: Annotated regions. Ignored ones are cut out, and any others replace tissue detection.

    Returns:
        The selected tiles, of which there may be none, and the slide's overview.
    """
    side_px = compute_tile_side(slide, config)
    x, y, width, height = slide.bounds
    origin = np.array([x, y])
    axes = compute_tile_offsets(width, side_px), compute_tile_offsets(height, side_px)
    offsets = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 2)
    mask_px = max(1, round(MASK_PX_PER_TILE * max(width, height) / side_px))
    overview_px = int(np.clip(mask_px, MIN_OVERVIEW_PX, MAX_OVERVIEW_PX))
    overview, corrupt_mask = slide.read_overview_with_mask(overview_px)
    validate_brightfield(overview, slide.path)
    if not all(region.is_ignored for region in regions):
        is_included, is_ignored = _probe_regions(offsets + origin, side_px, regions)
        is_selected = (is_included & ~is_ignored).mean(1) >= MIN_TISSUE_FRACTION
    else:
        starts, ends = offsets / (width, height), (offsets + side_px) / (width, height)
        is_selected = _select_tissue_tiles(overview, mask_px, starts, ends, config.version)
        # A corrupt area may be tissue. Selecting its tiles makes `read_batches` count them as corrupt.
        is_selected |= _compute_mask_coverage(corrupt_mask, starts, ends) >= MIN_TISSUE_FRACTION
        if regions:
            _, is_ignored = _probe_regions(offsets + origin, side_px, regions)
            is_selected &= is_ignored.mean(1) <= MAX_INK_FRACTION
    candidates = offsets[is_selected]
    sample = candidates[_sample_evenly(candidates // side_px, config.max_tiles)]
    return TileGrid(sample + origin, side_px, config.tile_px, len(candidates), overview)


def write_preview(path: Path, grid: TileGrid, coords: TileCoords, bounds: Box) -> None:
    """Write the overview of `grid`, which shows `bounds`, to `path` as a JPEG with `coords` outlined."""
    image = Image.fromarray(grid.overview)
    image.thumbnail((PREVIEW_PX, PREVIEW_PX))
    scale = max(image.size) / max(bounds.width, bounds.height)
    side = grid.side_px * scale
    alpha = 255 if side > 12 else 90  # opaque outlines of small tiles would hide the tissue
    draw = ImageDraw.Draw(image, "RGBA")
    for x, y in (coords - (bounds.x, bounds.y)) * scale:
        draw.rectangle((x, y, x + side, y + side), outline=(*PREVIEW_OUTLINE_COLOR, alpha))
    with atomic_write(path) as temporary_path:
        image.save(temporary_path, "JPEG", quality=85)


def _select_tissue_tiles(
    overview: RGBImage, mask_px: int, starts: RelativeCoords, ends: RelativeCoords, version: int
) -> Mask:
    """Mask the tiles from `starts` to `ends` that contain tissue in `overview`, reduced to `mask_px`."""
    scale = min(1.0, mask_px / max(overview.shape[:2]))
    height, width = (max(1, round(length * scale)) for length in overview.shape[:2])
    tissue, ink = TISSUE_DETECTORS[version](resize_by_area(overview, width, height))
    is_ink_free = _compute_mask_coverage(ink, starts, ends) <= MAX_INK_FRACTION
    coverage = _compute_mask_coverage(tissue, starts, ends) * is_ink_free
    # A fragment that would be debris on a whole slide is the specimen in a small image: keep its best tile.
    is_small_specimen = (
        tissue.mean() >= MIN_SPECIMEN_FRACTION
        and MIN_TISSUE_FRACTION / 4 <= coverage.max() < MIN_TISSUE_FRACTION
    )
    return np.asarray(coverage >= (coverage.max() if is_small_specimen else MIN_TISSUE_FRACTION))


def compute_tile_offsets(length_px: int, side_px: int) -> NDArray[np.int64]:
    """Return the offsets of tiles of `side_px` along an axis of `length_px`."""
    offsets = np.arange(max(1, length_px // side_px)) * side_px
    # A wide remainder is a large part of a small image, so it gets a last, overlapping tile.
    last_offset = (length_px - side_px) // 4 * 4  # aligned with the pixels of coarser levels
    return np.append(offsets, last_offset) if length_px - offsets[-1] - side_px >= side_px / 3 else offsets


def _compute_mask_coverage(mask: Mask, starts: RelativeCoords, ends: RelativeCoords) -> NDArray[np.float64]:
    """Return the mean of `mask` in each box from `starts` to `ends`."""
    sums = cv2.integral(mask.view(np.uint8))
    size = np.array(mask.shape[::-1])
    starts_px = np.minimum(np.round(starts * size), size - 1).astype(int)
    ends_px = np.clip(np.round(ends * size), starts_px + 1, size).astype(int)
    (x0, y0), (x1, y1) = starts_px.T, ends_px.T
    return np.asarray((sums[y1, x1] - sums[y0, x1] - sums[y1, x0] + sums[y0, x0]) / ((x1 - x0) * (y1 - y0)))


def _probe_regions(coords: TileCoords, side_px: int, regions: Sequence[Region]) -> tuple[Mask, Mask]:
    """Mask (n, 16) the points of each tile at `coords` that are in included, and in ignored, `regions`."""
    steps = (np.arange(4) + 0.5) * side_px / 4
    probes = np.stack(np.meshgrid(steps, steps), axis=-1).reshape(-1, 2)
    is_included, is_ignored = np.zeros((2, len(coords), len(probes)), np.bool_)
    for region in regions:
        vertices = np.concatenate(region.rings)
        in_bounds = ((coords + side_px > vertices.min(0)) & (coords < vertices.max(0))).all(1)
        is_inside = region.contains(coords[in_bounds, None] + probes).reshape(-1, len(probes))
        (is_ignored if region.is_ignored else is_included)[in_bounds] |= is_inside
    return is_included, is_ignored


def _sample_evenly(cells: NDArray[np.int64], max_count: int | None) -> NDArray[np.intp]:
    """Return the sorted indices of at most `max_count` spatially even `cells` (n, 2)."""
    if max_count is None or len(cells) <= max_count:
        return np.arange(len(cells))
    # Stride along a Z-order curve: in row-major order, all samples could be in one column.
    z_codes = sum(((cells[:, axis] >> bit) & 1) << (2 * bit + axis) for bit in range(24) for axis in (0, 1))
    ranks = ((np.arange(max_count) + 0.5) * len(cells) / max_count).astype(int)
    return np.sort(np.argsort(z_codes, kind="stable")[ranks])
