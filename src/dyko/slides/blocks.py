"""A pyramid level that is stored as a grid of separately compressed blocks.

A block is a TIFF tile, a DICOM frame or a Zarr chunk, as distinct from a tile that is passed to an encoder.
"""

from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from threading import Lock

import numpy as np

from dyko.slides.slide import Box, CorruptSlideError, PyramidLevel, RGBImage, UnsupportedSlideError

MAX_BLOCK_PX = 8192
MAX_CACHE_BYTES = 80 * 2**20


class BlockCache:
    """A thread-safe LRU cache of decoded blocks. Concurrent requests for a block share one decoding."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, tuple[Future[RGBImage], int]] = OrderedDict()
        self._total_bytes = 0
        self._lock = Lock()

    def get_or_decode(self, key: Hashable, size_bytes: int, decode: Callable[[], RGBImage]) -> RGBImage:
        """Return the block of `size_bytes` that is cached under `key`, calling `decode` on a miss."""
        with self._lock:
            if is_miss := key not in self._entries:
                self._entries[key] = Future(), size_bytes
                self._total_bytes += size_bytes
            self._entries.move_to_end(key)
            future, _ = self._entries[key]
            while self._total_bytes > MAX_CACHE_BYTES:
                _, (_, evicted_bytes) = self._entries.popitem(last=False)
                self._total_bytes -= evicted_bytes
        if is_miss:
            try:
                future.set_result(decode())
            except BaseException as error:
                future.set_exception(error)
        return future.result()


class BlockLevel(PyramidLevel):
    """A level of the file at `path` with blocks of `block_size` (width, height), decoded through `cache`."""

    def __init__(self, path: Path, block_size: tuple[int, int], cache: BlockCache) -> None:
        if max(block_size) > MAX_BLOCK_PX:
            raise UnsupportedSlideError(f"its stored tiles are larger than {MAX_BLOCK_PX} px")
        self.path, self.block_size, self._cache = path, block_size, cache

    def read_block(self, column: int, row: int) -> RGBImage:
        """Return the block at `column` and `row`, or raise `ValueError`, `RuntimeError` or `IndexError`."""
        width, height = self.block_size
        decode = partial(self._decode_block, column, row)
        return self._cache.get_or_decode((id(self), column, row), 3 * width * height, decode)

    def _read_pixels(self, box: Box) -> RGBImage:
        pixels = np.empty((box.height, box.width, 3), np.uint8)
        width, height = self.block_size
        for row in range(box.y // height, (box.y + box.height - 1) // height + 1):
            for column in range(box.x // width, (box.x + box.width - 1) // width + 1):
                block_box = Box(column * width, row * height, width, height)
                overlap = block_box.intersect(box)
                try:
                    block = self.read_block(column, row)
                    pixels[overlap.relative_to(box).slices] = block[overlap.relative_to(block_box).slices]
                except (ValueError, RuntimeError, IndexError) as error:
                    raise CorruptSlideError(
                        f"{self.path} is corrupt in block {column}, {row}: {error}."
                    ) from error
        return pixels

    def _create_blank_block(self) -> RGBImage:
        return np.full((*self.block_size[::-1], 3), self.background_color, np.uint8)

    @abstractmethod
    def _decode_block(self, column: int, row: int) -> RGBImage:
        """Decode the block at `column` and `row`, or raise `ValueError` or `RuntimeError`."""


def compute_downsample(base_size: tuple[int, int], size: tuple[int, int]) -> float:
    """Return the downsample of a level of `size` relative to `base_size`, as OpenSlide defines it."""
    return (base_size[0] / size[0] + base_size[1] / size[1]) / 2
