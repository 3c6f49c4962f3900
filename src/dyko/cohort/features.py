"""Reading and writing of feature files, in every supported format."""

import os
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from dyko.cohort.array_files import read_npy, read_npz, read_pt
from dyko.cohort.bag import Bag
from dyko.cohort.hdf5 import read_clam_coords, read_clam_tile_side, read_hdf5, write_hdf5
from dyko.cohort.lazyslide import find_store, read_lazyslide
from dyko.cohort.metadata import FeatureFileContents, FeatureHeader
from dyko.cohort.slide2vec import add_slide2vec_metadata, is_orphaned_metadata, reject_orphaned_metadata
from dyko.core.errors import InputError
from dyko.core.files import StrPath, atomic_write, require_path

_READERS = {
    ".h5": read_hdf5,
    ".hdf5": read_hdf5,
    ".pt": read_pt,
    ".pth": read_pt,
    ".npy": read_npy,
    ".npz": read_npz,
}
FEATURE_SUFFIXES = tuple(_READERS)


def read_bag(path: StrPath, slide_id: str | None = None) -> Bag:
    """Read the bag in a feature file.

    Args:
        path: An HDF5, `.pt`, `.npy` or `.npz` file from dyko, CLAM, TRIDENT, STAMP or slide2vec.
            Or a Zarr store from LazySlide, or one directory in its `tables`.
        slide_id: The bag's id. The default is the file's name without its extension.

    Returns:
        The bag, with features (N, d), and coordinates (N, 2) if they are known.

    Raises:
        InputError: If the file is missing, corrupt or not a bag.
    """
    file = require_path(path)
    contents = _read_contents(file, header_only=False)
    header = contents.header
    try:
        return Bag(
            contents.features,
            read_clam_coords(file, header.tile_count) if contents.coords is None else contents.coords,
            slide_id or (find_store(file) or file).stem,
            header.origin,
            header.tile_side or read_clam_tile_side(file, header.tile_count),
            header.mpp,
            header.slide_fingerprint,
            header.unit,
        )
    except InputError as error:
        raise InputError(f"{file}: {error}") from error


def read_feature_header(path: StrPath) -> FeatureHeader:
    """Read the header of `path`. Raise the same errors as `read_bag`, except those about the values."""
    return _read_contents(require_path(path), header_only=True).header


def write_bag(path: StrPath, bag: Bag, extra: Mapping[str, str | int | float] = MappingProxyType({})) -> None:
    """Write a bag atomically, as an HDF5 file that CLAM and TRIDENT can also read.

    Args:
        path: The file to write. An existing file is replaced only once the new one is complete.
        bag: The features, coordinates and metadata to store.
        extra: Additional metadata, which is stored under the key `extra`.
    """
    with atomic_write(Path(path)) as temporary_path:
        write_hdf5(temporary_path, bag, extra)


def as_bag(value: Any) -> Bag:
    """Convert `value` to a bag. It is a path, an array or tensor (N, d), or a bag."""
    if isinstance(value, Bag):
        return value
    return read_bag(value) if isinstance(value, str | os.PathLike) else Bag(value)


def _read_contents(path: Path, *, header_only: bool) -> FeatureFileContents:
    if not os.access(path, os.R_OK):
        raise InputError(f"{path} is not readable. Check its permissions.")
    try:
        if find_store(path):
            return read_lazyslide(path, header_only=header_only)
        if is_orphaned_metadata(path):
            reject_orphaned_metadata(path)
        reader = _READERS.get(path.suffix.lower())
        if reader is None or not path.is_file():
            raise InputError(f"{path} is not a feature file. Those end in {', '.join(FEATURE_SUFFIXES)}.")
        return add_slide2vec_metadata(path, reader(path, header_only=header_only), header_only=header_only)
    except InputError:
        raise
    except MemoryError as error:
        raise InputError(f"{path} does not fit in memory. Use fewer tiles, or a larger machine.") from error
    except Exception as error:  # the parsers of these formats raise arbitrary exceptions on a corrupt file
        raise InputError(
            f"{path} is truncated, corrupt or not a {path.suffix} file. Copy or create it again."
        ) from error
