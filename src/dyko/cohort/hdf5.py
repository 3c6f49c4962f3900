"""Feature files in HDF5: dyko's own format, and those of CLAM, TRIDENT and STAMP."""

import io
import json
import math
from collections.abc import Buffer, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import DTypeLike, NDArray

from dyko.cohort.bag import (
    Bag,
    NotABagError,
    infer_tile_stride,
    validate_coords_shape,
    validate_feature_shape,
    validate_real_dtype,
)
from dyko.cohort.metadata import FeatureFileContents, FeatureHeader, FeatureMetadata
from dyko.core.errors import InputError, format_truncated_list
from dyko.core.files import validate_declared_size

type Attributes = Mapping[str, Any]

FORMAT_VERSION = 1
FEATURE_DATASETS = ("features", "feats", "patch_embeddings")
BLOCK_ROW_COUNT = 512
CLAM_FEATURE_DIRECTORIES = ("h5_files", "pt_files")
MPP_AT_1X = 10.0
LEGACY_STAMP_TILE_UM, LEGACY_STAMP_TILE_PX = 256.0, 224


def open_hdf5(path: Path) -> h5py.File:
    """Open `path` for reading."""
    # Locks fail on many cluster file systems, and a cache only slows chunks that are read once.
    return h5py.File(path, "r", locking=False, rdcc_nbytes=0)


def read_hdf5(path: Path, *, header_only: bool) -> FeatureFileContents:
    """Read the feature file at `path`, or with `header_only` just its shape and metadata."""
    with open_hdf5(path) as file:
        metadata = _parse_dyko_attributes(file.attrs, path)
        features = _find_features(file, path)
        coords = _find_dataset(file, path, "coords")
        tile_count, feature_dim = features.shape
        if coords is not None:
            validate_coords_shape(coords.shape, tile_count, path)
        is_stamp = features.name == "/feats"
        if metadata is None and is_stamp and _get_text(file.attrs, "unit") == "um":
            metadata = _parse_stamp_attributes(file.attrs)
        elif metadata is None:
            attributes = file.attrs if is_stamp else features.attrs
            metadata = _parse_trident_attributes(attributes, {} if coords is None else coords.attrs)
        header = FeatureHeader.parse(metadata | {"tile_count": tile_count, "feature_dim": feature_dim}, path)
        if header_only:
            return FeatureFileContents(header)
        coord_values = None if coords is None else _read_dataset(coords, np.float64)
        contents = FeatureFileContents(header, _read_dataset(features, np.float32), coord_values)
        return _convert_legacy_stamp(contents) if is_stamp and header.unit == "px" else contents


def read_clam_coords(path: Path, tile_count: int) -> NDArray[np.float64] | None:
    """Return the coordinates (`tile_count`, 2) of `path` in `pt_files`, from its copy in `h5_files`."""
    return _read_clam_sibling(path, "h5_files", tile_count, lambda coords: _read_dataset(coords, np.float64))


def read_clam_tile_side(path: Path, tile_count: int) -> float | None:
    """Return the level-0 tile side of `path`, which CLAM stores only in its `patches` directory."""
    return _read_clam_sibling(path, "patches", tile_count, lambda coords: _get_level0_side(coords.attrs))


def write_hdf5(path: Path, bag: Bag, extra: Mapping[str, str | int | float]) -> None:
    """Write `bag` and `extra` to `path`. A failed write raises a plain `OSError`."""
    metadata = FeatureMetadata(
        origin=bag.origin,
        tile_side=bag.tile_side,
        mpp=bag.mpp,
        slide_fingerprint=bag.slide_fingerprint,
        unit=bag.unit,
        extra=dict(extra),
    )
    with _DeferredErrorFile(path, "w+") as stream, h5py.File(stream, "w") as file:
        file.attrs.update(dyko_format=FORMAT_VERSION, dyko=metadata.model_dump_json())
        # The datasets' attributes duplicate the metadata under the names that TRIDENT reads.
        _write_dataset(file, "features", bag.features, encoder=bag.origin.encoder)
        if bag.coords is not None:
            integer_coords = bag.coords.astype(np.int64)
            _write_dataset(
                file,
                "coords",
                integer_coords if np.array_equal(integer_coords, bag.coords) else bag.coords,
                patch_size=bag.origin.tile_px,
                patch_size_level0=round(bag.tile_side) if bag.tile_side and bag.unit == "px" else None,
                mpp=bag.mpp,
            )


class _DeferredErrorFile(io.FileIO):
    """A file that skips all writes after the first failure, and raises that failure when its context exits.

    HDF5 keeps calling a file object after a call has raised, with the exception still pending, which
    turns a full disk or Ctrl-C into a `SystemError`. So no call from HDF5 may raise.
    """

    _error: BaseException | None = None

    def write(self, data: Buffer, /) -> int:
        remaining = view = memoryview(data).cast("B")
        with self._defer_errors():
            while remaining and self._error is None:
                remaining = remaining[super().write(remaining) :]
        return len(view)

    def truncate(self, size: int | None = None, /) -> int:
        with self._defer_errors():
            return super().truncate(size)
        return 0

    def __exit__(self, *exception_info: Any) -> None:
        super().__exit__(*exception_info)
        if self._error is not None:
            raise self._error

    @contextmanager
    def _defer_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            # The traceback refers to a buffer that HDF5 frees.
            self._error = self._error or error.with_traceback(None)


def _write_dataset(file: h5py.File, name: str, values: NDArray[Any], **attributes: object) -> None:
    dataset = file.create_dataset(name, data=values)
    dataset.attrs.update({key: value for key, value in attributes.items() if value is not None})


def _find_features(file: h5py.File, path: Path) -> h5py.Dataset:
    features = _find_dataset(file, path, *FEATURE_DATASETS)
    if features is None and "coords" in list(file):
        raise NotABagError(
            f"{path} contains tile coordinates only, and no features. "
            "Give the output directory of feature extraction, or the slides."
        )
    if features is None:
        raise InputError(
            f"{path} has no dataset named features or feats. It has: {format_truncated_list(file) or 'none'}."
        )
    if features.name == "/feats" and _get_text(file.attrs, "feat_type") not in (None, "tile"):
        validate_feature_shape((1,), path)  # rejects STAMP's pooled vector, whatever its stored shape
    validate_feature_shape(features.shape, path)
    return features


def _find_dataset(file: h5py.File, path: Path, *names: str) -> h5py.Dataset | None:
    """Return the first of `names` that exists in `file`. Reject a dataset whose data is stored elsewhere."""
    name = next((name.encode() for name in names if file.id.links.exists(name.encode())), None)
    if name is None:
        return None
    if file.id.links.get_info(name).type == h5py.h5l.TYPE_HARD:
        dataset = h5py.Dataset(h5py.h5d.open(file.id, name), readonly=True)
        if not dataset.is_virtual and not dataset.external:
            validate_real_dtype(dataset.dtype, path)
            value_count = max(
                math.prod(dataset.shape), math.prod(dataset.chunks or ()) * bool(dataset.compression)
            )
            has_filters = dataset.id.get_create_plist().get_nfilters() > 0
            validate_declared_size(path, value_count * dataset.dtype.itemsize, compressed=has_filters)
            return dataset
    raise InputError(f"{path} only links to its {name.decode()}. Save the values in the file itself.")


def _read_dataset(dataset: h5py.Dataset, dtype: DTypeLike) -> NDArray[Any]:
    """Read `dataset` as `dtype` in blocks: HDF5 allocates kilobytes per chunk, and a conversion copies."""
    values = np.empty(dataset.shape, dtype)
    if not dataset.chunks and dataset.dtype == values.dtype:
        dataset.id.read(h5py.h5s.ALL, h5py.h5s.ALL, values)
        return values
    chunk_row_count = dataset.chunks[0] if dataset.chunks else 1
    step = math.ceil(BLOCK_ROW_COUNT / chunk_row_count) * chunk_row_count
    with np.errstate(over="ignore"):
        for start in range(0, len(values), step):
            values[start : start + step] = dataset[start : start + step]
    return values


def _read_clam_sibling[T](
    path: Path, directory_name: str, tile_count: int, read_value: Callable[[h5py.Dataset], T]
) -> T | None:
    """Apply `read_value` to the coordinates of `path`'s slide in the sibling `directory_name`."""
    directory = path.absolute().parent
    if directory.name not in CLAM_FEATURE_DIRECTORIES:
        return None
    if (sibling := directory.with_name(directory_name) / f"{path.stem}.h5").is_file():
        with suppress(OSError, ValueError), open_hdf5(sibling) as file:  # the bag is valid without it
            coords = _find_dataset(file, sibling, "coords")
            if coords is not None and coords.shape == (tile_count, 2):
                return read_value(coords)
    return None


def _parse_dyko_attributes(attributes: Attributes, path: Path) -> dict[str, Any] | None:
    if "dyko_format" not in attributes:
        return None
    if (version := attributes["dyko_format"]) > FORMAT_VERSION:
        raise InputError(
            f"{path} has feature format version {version}, and this dyko reads up to version "
            f"{FORMAT_VERSION}. Upgrade dyko."
        )
    return {**json.loads(attributes["dyko"]), "written_by_dyko": True}


def _parse_stamp_attributes(attributes: Attributes) -> dict[str, Any]:
    """Return the metadata in STAMP's root `attributes`. It stores coordinates in µm, and no resolution."""
    tile_um = _get_number(attributes, "tile_size_um") or _get_number(attributes, "tile_size")
    origin = {
        "encoder": _get_text(attributes, "extractor"),
        "tile_um": tile_um,
        "tile_px": _get_number(attributes, "tile_size_px"),
    }
    return {"origin": origin, "tile_side": tile_um, "unit": "um"}


def _convert_legacy_stamp(contents: FeatureFileContents) -> FeatureFileContents:
    """Convert `contents` to µm if it is from early STAMP, which counted pixels of 224 px, 256 µm tiles."""
    if contents.coords is None or round(infer_tile_stride(contents.coords) or 0) != LEGACY_STAMP_TILE_PX:
        return contents
    header = contents.header.model_copy(update={"unit": "um", "tile_side": LEGACY_STAMP_TILE_UM})
    coords_um = contents.coords * (LEGACY_STAMP_TILE_UM / LEGACY_STAMP_TILE_PX)
    return FeatureFileContents(header, contents.features, coords_um)


def _parse_trident_attributes(feature_attributes: Attributes, coord_attributes: Attributes) -> dict[str, Any]:
    """Return the metadata in TRIDENT's attributes. CLAM has the same layout, without attributes."""
    tile_px = _get_number(coord_attributes, "patch_size")
    magnification = _get_number(coord_attributes, "target_magnification")
    # Nominal, since TRIDENT rounds resolutions to magnifications. It still distinguishes 10× from 20×.
    tile_um = tile_px * MPP_AT_1X / magnification if tile_px and magnification else None
    origin = {
        "encoder": _get_text(feature_attributes, "encoder") or _get_text(feature_attributes, "extractor"),
        "tile_um": tile_um,
        "tile_px": tile_px,
    }
    return {"origin": origin, "tile_side": _get_level0_side(coord_attributes)}


def _get_level0_side(attributes: Attributes) -> float | None:
    if side := _get_number(attributes, "patch_size_level0"):
        return side
    tile_px, downsample = _get_number(attributes, "patch_size"), _get_number(attributes, "downsample")
    return tile_px * downsample if tile_px and downsample else None


def _get_text(attributes: Attributes, name: str) -> str | None:
    value = attributes.get(name)
    text = value.decode() if isinstance(value, bytes) else str(value)
    return None if text in ("", "None") else text


def _get_number(attributes: Attributes, name: str) -> float | None:
    return float(np.ravel(attributes[name])[0]) if _get_text(attributes, name) else None
