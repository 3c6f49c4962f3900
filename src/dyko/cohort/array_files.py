"""Feature files from `numpy.save` and `torch.save`. No code in them runs."""

import math
import pickle
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from dyko.cohort.bag import NotABagError, validate_feature_shape, validate_real_dtype
from dyko.cohort.metadata import FeatureFileContents, FeatureHeader
from dyko.core.errors import InputError
from dyko.core.files import validate_declared_size, validate_zip_size

BLOCK_VALUE_COUNT = 2**20


class _NumpyPlaceholder:
    """Records a call to a NumPy constructor, which a pickle could give any size or a raw pointer."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


_NUMPY_PLACEHOLDERS = [
    (type("Placeholder", (_NumpyPlaceholder,), {}), f"numpy.{name}")
    for name in ("ndarray", "dtype", "core.multiarray._reconstruct", "_core.multiarray._reconstruct")
]


def read_npy(path: Path, *, header_only: bool) -> FeatureFileContents:
    """Read the `.npy` file at `path`, or with `header_only` just its shape."""
    with path.open("rb") as file:
        shape, fortran_order, dtype = _read_npy_header(file, path)
        validate_feature_shape(shape, path)
        validate_declared_size(path, file.tell() + math.prod(shape) * dtype.itemsize)
        header = FeatureHeader(tile_count=shape[0], feature_dim=shape[1])
        if header_only:
            return FeatureFileContents(header)
        if dtype == np.float32 and not fortran_order:
            return FeatureFileContents(header, np.fromfile(file, dtype, math.prod(shape)).reshape(shape))
        # Convert in blocks, so that the bag is never in memory twice.
        features = np.empty(shape, np.float32)
        file_order_view = features.T if fortran_order else features
        with np.errstate(over="ignore"):
            for block in np.array_split(file_order_view, math.ceil(features.size / BLOCK_VALUE_COUNT)):
                block[:] = np.fromfile(file, dtype, block.size).reshape(block.shape)
        return FeatureFileContents(header, features)


def read_npz(path: Path, *, header_only: bool) -> FeatureFileContents:
    """Read the array `features` of the `.npz` file at `path`, or with `header_only` just its shape."""
    with zipfile.ZipFile(path) as archive:
        if "features.npy" not in archive.namelist():
            raise NotABagError(f"{path} contains no array named features.")
        has_coords = "coords.npy" in archive.namelist()
        with archive.open("features.npy") as file:
            shape = _read_npy_header(file, path)[0]
    validate_feature_shape(shape, path)
    header = FeatureHeader(tile_count=shape[0], feature_dim=shape[1])
    if header_only:
        return FeatureFileContents(header)
    coords = read_npz_array(path, "coords") if has_coords else None
    return FeatureFileContents(header, read_npz_array(path, "features"), coords)


def read_npz_array(path: Path, name: str) -> NDArray[Any]:
    """Read the numeric array `name` from the `.npz` file at `path`."""
    with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as file:
        shape, _, dtype = _read_npy_header(file, path)
        validate_declared_size(path, math.prod(shape) * dtype.itemsize, compressed=True)
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)


def read_pt(path: Path, *, header_only: bool) -> FeatureFileContents:
    """Read CLAM's tensor or TRIDENT's NumPy array from `path`. `header_only` memory-maps the values."""
    from dyko.core.pickles import load_torch_file  # the other formats need no PyTorch

    if zipfile.is_zipfile(path):
        validate_zip_size(path)
    try:
        loaded = load_torch_file(path, mmap=header_only, placeholders=_NUMPY_PLACEHOLDERS)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} contains something other than a plain array, and loading it could run code. "
            "Save only the features, with torch.save(tensor, path)."
        ) from error
    entries = loaded if isinstance(loaded, dict) else {"features": loaded}
    features = _extract_array(entries.get("features"), path)
    validate_feature_shape(tuple(features.shape), path)
    coords = _extract_array(entries["coords"], path) if "coords" in entries else None
    header = FeatureHeader(tile_count=features.shape[0], feature_dim=features.shape[1])
    return FeatureFileContents(header, features, coords)


def _read_npy_header(file: IO[bytes], path: Path) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Return the shape, Fortran order and real type of the array that starts in `file`."""
    read_header = npy.read_array_header_1_0 if npy.read_magic(file)[0] == 1 else npy.read_array_header_2_0
    shape, fortran_order, dtype = read_header(file)
    validate_real_dtype(dtype, path)
    return shape, fortran_order, dtype


def _extract_array(value: Any, path: Path) -> Any:
    import torch

    if isinstance(value, _NumpyPlaceholder):
        return _rebuild_array(value, path)
    if not isinstance(value, torch.Tensor | np.ndarray):
        raise InputError(f"{path} contains no array of features. Save one tensor of tiles × width in it.")
    validate_declared_size(path, value.nbytes)  # a view can repeat one stored value any number of times
    return value


def _rebuild_array(placeholder: _NumpyPlaceholder, path: Path) -> NDArray[Any]:
    _, shape, dtype_placeholder, fortran_order, buffer = placeholder.state
    dtype = np.dtype(dtype_placeholder.arguments[0]).newbyteorder(dtype_placeholder.state[1])
    validate_real_dtype(dtype, path)
    return np.frombuffer(buffer, dtype).reshape(shape, order="F" if fortran_order else "C")
