"""Tile features in the SpatialData Zarr stores of LazySlide."""

import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dyko.cohort.bag import NotABagError, validate_feature_shape, validate_real_dtype
from dyko.cohort.metadata import FeatureFileContents, FeatureHeader
from dyko.core.errors import InputError, format_truncated_list
from dyko.core.files import validate_declared_size

# LazySlide projects CONCH's features into the text space. Every other tool stores them before that.
ENCODER_NAMES = {"conch": "conch-projected", "conch-madeleine": "conch"}
SAFE_COMPRESSORS = ("blosc", "zstd", "zlib", "gzip", "lz4")  # Zarr 2 also has a codec that unpickles

# A box in little-endian well-known binary: one ring of five points.
_WKB_BOX = np.dtype([("header", "V13"), ("points", "<f8", (5, 2))])
_WKB_BOX_HEADER = bytes.fromhex("01 03000000 01000000 05000000")


def find_store(path: Path) -> Path | None:
    """Return the SpatialData store that `path` is, or is a table of. An OME-Zarr slide is not one."""
    store = path.parent.parent if path.parent.name == "tables" else path
    if store.suffix.lower() != ".zarr":
        return None
    return store if (store / "shapes").is_dir() else None


def select_feature_table(path: Path, encoder: str | None) -> Path:
    """Return the table of `encoder` if `path` is a store that has one, or else `path`."""
    if encoder is None or find_store(path) != path:
        return path
    for table in sorted(path.glob("tables/*_tiles")):
        if _normalize_name(_get_encoder_name(table.name, "tiles") or "") == _normalize_name(encoder):
            return table
    return path


def read_lazyslide(path: Path, *, header_only: bool) -> FeatureFileContents:
    """Read the store, or the table of a store, at `path`. With `header_only`, read just its metadata."""
    store = find_store(path)
    assert store is not None
    attributes = _read_attributes(store)
    tile_specs = attributes.get("tile_spec", {})
    table = _find_only_table(store, tile_specs) if path == store else path
    tile_key = _read_attributes(table)["region"]
    spec, features = tile_specs[tile_key], _open_array(table / "X")
    validate_feature_shape(features.shape, path)
    mpp, tile_side = (
        attributes.get("slide_properties", {}).get("mpp"),
        int(spec["width"] * spec["base_downsample"]),
    )
    values = {
        "origin": {
            "encoder": _get_encoder_name(table.name, tile_key),
            "tile_px": spec["width"],
            "tile_um": float(spec["width"]) * spec["mpp"]
            if spec["mpp"]
            else tile_side * mpp
            if mpp
            else None,
        },
        "tile_side": tile_side,
        "mpp": mpp,
    }
    header = FeatureHeader.parse(
        values | {"tile_count": features.shape[0], "feature_dim": features.shape[1]}, path
    )
    if header_only:
        return FeatureFileContents(header)
    tile_ids = _open_array(table / "obs" / "tile_id")[:]
    coords = _read_coords(store / "shapes" / Path(tile_key).name / "shapes.parquet", tile_ids)
    return FeatureFileContents(header, features[:], coords)


def _find_only_table(store: Path, tile_specs: dict[str, Any]) -> Path:
    """Return the table of `store` that has a row of features for each tile in one of `tile_specs`."""
    regions = {table: _read_attributes(table).get("region", "") for table in sorted(store.glob("tables/*/"))}
    regions = {
        table: key for table, key in regions.items() if key in [*tile_specs] and not key.endswith("_dense")
    }
    encoders = {table: name for table, key in regions.items() if (name := _get_encoder_name(table.name, key))}
    tables = list(encoders or regions)  # results derived from features have other names
    if not tables:
        raise NotABagError(
            f"{store} contains no tile features. Run LazySlide's feature_extraction, then write."
        )
    if len(tables) > 1:
        names = format_truncated_list(encoders.get(table, table.name) for table in tables)
        raise InputError(
            f"{store} contains several feature tables: {names}. "
            "Choose one with `encoder`, or write a store that has only one."
        )
    return tables[0]


def _get_encoder_name(table_name: str, tile_key: str) -> str | None:
    name = table_name.removesuffix(f"_{tile_key}")
    return None if name == table_name else ENCODER_NAMES.get(name, name)


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _read_attributes(group: Path) -> dict[str, Any]:
    """Return the attributes of `group` in Zarr format 3 or 2, without importing the Zarr library."""
    if (path := group / "zarr.json").exists():
        return dict(json.loads(path.read_bytes()).get("attributes", {}))
    return dict(json.loads((group / ".zattrs").read_bytes()))


def _open_array(path: Path) -> Any:
    """Open the numeric array at `path`. Reading a missing chunk raises, instead of returning zeros."""
    import zarr

    array: Any = zarr.open_array(path, mode="r")
    validate_real_dtype(array.dtype, path)
    if array.metadata.zarr_format == 2 and (
        array.filters or any(codec.codec_id not in SAFE_COMPRESSORS for codec in array.compressors)
    ):
        raise InputError(f"{path} uses a Zarr filter or an unusual compressor. Write it with the defaults.")
    value_count = max(math.prod(array.shape), math.prod(array.chunks))
    validate_declared_size(path, value_count * array.dtype.itemsize, compressed=True)
    return array.with_config({"read_missing_chunks": array.size == 1})  # a lone id 0 equals the fill value


def _read_coords(path: Path, tile_ids: NDArray[np.integer]) -> NDArray[np.float64] | None:
    """Return the top left corners (N, 2) of `tile_ids`, from the boxes in the Parquet file at `path`."""
    from arro3.io import read_parquet

    if not path.exists():
        return None
    shapes = read_parquet(path).read_all()
    geometries = shapes["geometry"].to_pylist()
    if not all(
        isinstance(geometry, bytes) and geometry.startswith(_WKB_BOX_HEADER) for geometry in geometries
    ):
        raise InputError(
            f"{path} contains tiles that are not boxes. Tile the slide with LazySlide's defaults."
        )
    corners = np.frombuffer(b"".join(geometries), _WKB_BOX)["points"].min(1)
    stored_ids = shapes["tile_id"].to_pylist() if "tile_id" in shapes.column_names else range(len(corners))
    row_by_id = {tile_id: row for row, tile_id in enumerate(stored_ids)}
    if not row_by_id.keys() >= set(tile_ids.tolist()):
        raise InputError(f"{path} lacks tiles that have features. Extract the features again.")
    return np.asarray(corners[[row_by_id[tile_id] for tile_id in tile_ids.tolist()]], np.float64)
