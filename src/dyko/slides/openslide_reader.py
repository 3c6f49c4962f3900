"""Read scanner vendors' formats through OpenSlide."""

import subprocess
import sys
from functools import lru_cache
from pathlib import Path

import numpy as np
from openslide import OpenSlide, OpenSlideError

from dyko.slides.slide import Box, Color, CorruptSlideError, PyramidLevel, RGBImage, composite_alpha


@lru_cache(maxsize=100_000)
def crashes_openslide(path: Path, _mtime_ns: int) -> bool:
    """Test in a subprocess whether opening `path` crashes. `_mtime_ns` only invalidates the cache."""
    script = "import openslide, sys; openslide.OpenSlide(sys.argv[1])"
    process = subprocess.run([sys.executable, "-P", "-c", script, path], capture_output=True, check=False)
    return process.returncode not in (0, 1)


class OpenSlideReader:
    """An OpenSlide handle that remains usable after a read error."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._handle = OpenSlide(path)
        properties = dict(self._handle.properties)
        red, green, blue = bytes.fromhex(properties.get("openslide.background-color", "ffffff"))
        self.background_color: Color = red, green, blue
        self.mpp_xy = tuple(float(properties.get(f"openslide.mpp-{axis}", 0)) for axis in "xy")
        self.objective_power = float(properties.get("openslide.objective-power", 0))
        image_box = Box(0, 0, *self._handle.dimensions)
        stored_bounds = (
            int(properties.get(f"openslide.bounds-{key}") or default)
            for key, default in zip(("x", "y", "width", "height"), image_box, strict=True)
        )
        self.bounds = Box(*stored_bounds).intersect(image_box)
        geometries = zip(self._handle.level_dimensions, self._handle.level_downsamples, strict=True)
        self.levels: list[PyramidLevel] = [
            _OpenSlideLevel(self, index, size, downsample)
            for index, (size, downsample) in enumerate(geometries)
        ]

    def read_region(self, location: tuple[int, int], level_index: int, size: tuple[int, int]) -> RGBImage:
        """Read `size` pixels of level `level_index`, starting at the level-0 coordinates `location`."""
        try:
            image = self._handle.read_region(location, level_index, size)
        except OpenSlideError:
            # An error permanently invalidates a handle, and may come from another thread: retry on a new one.
            new_handle = OpenSlide(self._path)
            try:
                image = new_handle.read_region(location, level_index, size)
            except OpenSlideError as error:
                raise CorruptSlideError(f"{self._path} is corrupt at {location}: {error}.") from error
            self._handle = new_handle
        return composite_alpha(np.asarray(image), self.background_color)

    def close(self) -> None:
        self._handle.close()


class _OpenSlideLevel(PyramidLevel):
    def __init__(self, reader: OpenSlideReader, index: int, size: tuple[int, int], downsample: float) -> None:
        self._reader, self._index = reader, index
        self.size, self.downsample, self.background_color = size, downsample, reader.background_color

    def _read_pixels(self, box: Box) -> RGBImage:
        level0_box = box.scale(self.downsample)
        return self._reader.read_region((level0_box.x, level0_box.y), self._index, (box.width, box.height))
