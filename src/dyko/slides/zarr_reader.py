"""Read OME-Zarr (NGFF 0.1 to 0.5, on Zarr 2 or 3), including the layout that bioformats2raw writes."""

from math import ceil, prod
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.storage import LocalStore

from dyko.cohort.lazyslide import SAFE_COMPRESSORS
from dyko.slides.blocks import MAX_BLOCK_PX, BlockCache, BlockLevel, compute_downsample
from dyko.slides.resolution import UM_PER_UNIT
from dyko.slides.slide import RGBImage, UnsupportedSlideError

MIN_BLOCK_PX = 256  # smaller chunks are read together, since each call has a fixed cost
# Zarr 2 metadata can name any codec of numcodecs, including `pickle`, which would run code.
_SAFE_CODECS = (*SAFE_COMPRESSORS, "delta", "shuffle")
_RGB_COLORS = ["FF0000", "00FF00", "0000FF"]
_DEFAULT_AXES = "tczyx"  # before version 0.3


class ZarrLevel(BlockLevel):
    """The first time point and focal plane of `array`, whose dimensions are named in `axes`."""

    def __init__(
        self, path: Path, array: zarr.Array[Any], axes: list[str], rgb_indices: list[int], cache: BlockCache
    ) -> None:
        _validate_storage(array)
        lengths, chunks = (dict(zip(axes, values, strict=True)) for values in (array.shape, array.chunks))
        if lengths.get("c") != 3 or array.dtype.kind != "u" or array.dtype.itemsize > 2:
            raise UnsupportedSlideError("it is not a brightfield color image")
        width, height = (chunks[axis] * ceil(MIN_BLOCK_PX / chunks[axis]) for axis in "xy")
        self.size = lengths["x"], lengths["y"]
        super().__init__(path, (min(width, self.size[0]), min(height, self.size[1])), cache)
        self._array, self._axes, self._rgb_indices = array, axes, rgb_indices

    def _decode_block(self, column: int, row: int) -> RGBImage:
        width, height = self.block_size
        slices = {
            "y": slice(row * height, (row + 1) * height),
            "x": slice(column * width, (column + 1) * width),
            "c": slice(None),
        }
        try:
            block = np.asarray(self._array[tuple(slices.get(axis, 0) for axis in self._axes)])
        except Exception as error:  # each codec has its own exception type
            raise ValueError(error) from error
        block_axes = [axis for axis in self._axes if axis in slices]
        pixels = block.transpose([block_axes.index(axis) for axis in "yxc"])[..., self._rgb_indices]
        return np.ascontiguousarray(pixels >> 8 * (pixels.itemsize - 1), np.uint8)


def open_zarr_pyramid(path: Path) -> tuple[list[ZarrLevel], tuple[float, ...]]:
    """Return the levels of the largest image at `path`, and its µm per pixel in x and y (0 if unknown)."""
    root = zarr.open(LocalStore(path, read_only=True), mode="r")
    groups = [root] if isinstance(root, zarr.Group) else []
    if groups and "bioformats2raw.layout" in _get_metadata(groups[0]):
        groups = [group for name, group in groups[0].groups() if name.isdigit()]
    images = [group for group in groups if "multiscales" in _get_metadata(group)]
    if not images:
        raise UnsupportedSlideError("it is a Zarr store, but not an OME-Zarr image")
    return _build_pyramid(path, max(images, key=lambda group: _open_arrays(group)[0].size))


def _open_arrays(group: zarr.Group) -> list[zarr.Array[Any]]:
    datasets = _get_metadata(group)["multiscales"][0]["datasets"]
    return [zarr.open_array(group.store_path / dataset["path"], mode="r") for dataset in datasets]


def _validate_storage(array: zarr.Array[Any]) -> None:
    if prod(array.chunks) > 3 * MAX_BLOCK_PX**2:
        raise UnsupportedSlideError(f"its chunks are larger than {MAX_BLOCK_PX} × {MAX_BLOCK_PX} px")
    codecs: list[Any] = [*array.filters, *array.compressors] if array.metadata.zarr_format == 2 else []
    if names := [codec.codec_id for codec in codecs if codec.codec_id not in _SAFE_CODECS]:
        raise UnsupportedSlideError(f"it uses the codec {names[0]}. Write it with Blosc, Zstandard or zlib")


def _get_rgb_indices(group: zarr.Group) -> list[int]:
    """Return the indices of the red, green and blue channels of `group`, which some scanners reverse."""
    channels = _get_metadata(group).get("omero", {}).get("channels", [])
    colors = [channel.get("color", "").upper() for channel in channels]
    return list(map(colors.index, _RGB_COLORS)) if sorted(colors) == sorted(_RGB_COLORS) else [0, 1, 2]


def _get_metadata(group: zarr.Group) -> Any:
    return group.attrs.get("ome", group.attrs)  # version 0.5 has a namespace


def _build_pyramid(path: Path, group: zarr.Group) -> tuple[list[ZarrLevel], tuple[float, ...]]:
    multiscale = _get_metadata(group)["multiscales"][0]
    axes = [
        {"name": axis} if isinstance(axis, str) else axis for axis in multiscale.get("axes", _DEFAULT_AXES)
    ]
    names = ["c" if axis.get("type") == "channel" else axis["name"].lower() for axis in axes]
    cache = BlockCache()
    levels = [ZarrLevel(path, array, names, _get_rgb_indices(group), cache) for array in _open_arrays(group)]
    for level in levels:
        level.downsample = compute_downsample(levels[0].size, level.size)
    scales = [
        transformation["scale"]
        for node in (multiscale, multiscale["datasets"][0])
        for transformation in node.get("coordinateTransformations", ())
        if "scale" in transformation
    ]
    return levels, tuple(
        prod(scale[index] for scale in scales)
        * UM_PER_UNIT.get(axes[index].get("unit", ""), 0)
        * bool(scales)
        for index in map(names.index, "xy")
    )
