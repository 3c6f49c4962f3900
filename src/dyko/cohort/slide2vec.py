"""The output directory of slide2vec: metadata beside each feature file, and coordinates in `tiles`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dyko.cohort.array_files import read_npz_array
from dyko.cohort.bag import EmptyBagError, NotABagError
from dyko.cohort.metadata import FeatureFileContents, FeatureHeader
from dyko.core.errors import InputError

FEATURE_DIRECTORY = "tile_embeddings"
OTHER_DIRECTORIES = (
    *("tiles", "preview", "slide_embeddings", "slide_latents", "patient_embeddings"),
    *("hierarchical_embeddings", "dense_embeddings"),
)
METADATA_SUFFIX = ".meta.json"
MAX_METADATA_BYTES = 2**20


def get_metadata_path(path: Path) -> Path:
    """Return where slide2vec stores the metadata of the feature file at `path`."""
    return path.with_name(path.stem + METADATA_SUFFIX)


def is_orphaned_metadata(path: Path) -> bool:
    """Return whether `path` is metadata without features, as for a slide with no tiles."""
    stem = path.name.removesuffix(METADATA_SUFFIX)
    return (
        stem != path.name
        and FEATURE_DIRECTORY in path.absolute().parts[-3:-1]
        and not any(path.with_name(stem + suffix).exists(follow_symlinks=False) for suffix in (".pt", ".npz"))
    )


def reject_orphaned_metadata(path: Path) -> None:
    """Raise the reason why the metadata at `path` has no features."""
    if _read_json(path).get("num_tiles") == 0:
        raise EmptyBagError(f"{path} is an empty bag: slide2vec found no tiles. Check the slide for tissue.")
    raise InputError(f"{path} has no feature file beside it. Copy the file, or run slide2vec again.")


def add_slide2vec_metadata(
    path: Path, contents: FeatureFileContents, *, header_only: bool
) -> FeatureFileContents:
    """Add the encoder, scale and coordinates to the `contents` of `path`, if slide2vec wrote it."""
    metadata = _read_json(get_metadata_path(path))
    if "artifact_type" not in metadata:
        return contents
    if metadata["artifact_type"] != FEATURE_DIRECTORY:
        raise NotABagError(
            f"{path} contains {metadata['artifact_type']}. Give the directory {FEATURE_DIRECTORY}."
        )
    shape = (contents.header.tile_count, contents.header.feature_dim)
    if (expected_shape := (metadata["num_tiles"], metadata["feature_dim"])) != shape:
        raise InputError(
            f"{path} has shape {shape}, but {get_metadata_path(path).name} says {expected_shape}. "
            "Run slide2vec again."
        )
    coords_path = _get_coords_path(path)
    tile_px, requested_mpp = metadata.get("requested_tile_size_px"), metadata.get("requested_spacing_um")
    values = {
        "origin": {
            "encoder": metadata.get("encoder_name"),
            "tile_px": tile_px,
            "tile_um": float(tile_px) * requested_mpp if tile_px and requested_mpp else None,
        },
        "tile_side": metadata.get("tile_size_lv0"),
        "mpp": _read_json(get_metadata_path(coords_path)).get("slide", {}).get("base_spacing_um"),
    }
    header = FeatureHeader.parse(values | {"tile_count": shape[0], "feature_dim": shape[1]}, path)
    if header_only or not coords_path.is_file():
        return replace(contents, header=header)
    coords = np.stack([read_npz_array(coords_path, axis) for axis in "xy"], 1)
    return FeatureFileContents(header, contents.features, coords)


def _get_coords_path(path: Path) -> Path:
    """Locate the coordinates from the layout: the path in the metadata is wrong once a directory is moved."""
    directory, name = path.absolute().parent, f"{path.stem}.coordinates.npz"
    if directory.parent.name == FEATURE_DIRECTORY:  # a subdirectory per annotation class
        return directory.parent.with_name("tiles") / directory.name / name
    return directory.parent / "tiles" / name


def _read_json(path: Path) -> dict[str, Any]:
    """Return the object in the JSON file at `path`, or an empty one if there is no such file."""
    if not path.is_file():
        return {}
    try:
        with path.open("rb") as file:
            value = json.loads(file.read(MAX_METADATA_BYTES))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON of at most 1 MiB. Copy or create it again.") from error
    return value if isinstance(value, dict) else {}
