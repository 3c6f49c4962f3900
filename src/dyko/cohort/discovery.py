"""Discovery of a cohort's files in the directory layouts of dyko and of other tools."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from dyko.cohort import slide2vec
from dyko.cohort.bag import NotABagError
from dyko.cohort.features import FEATURE_SUFFIXES, read_feature_header
from dyko.cohort.hdf5 import open_hdf5
from dyko.cohort.ids import strip_extensions
from dyko.cohort.input_paths import InputPaths, format_input_paths, resolve_input_paths
from dyko.cohort.lazyslide import find_store
from dyko.core.errors import InputError, format_truncated_list

IGNORED_DIRECTORIES = {
    *("previews", "explanations"),  # dyko
    *("__MACOSX", "lost+found"),
    *("masks", "stitches"),  # CLAM
    *("thumbnails", "contours", "contours_geojson", "visualization"),  # TRIDENT
    *("wsi_states", "patch_images"),  # TRIDENT
}
SIDECAR_SUFFIXES = (".csv", ".tsv", ".xlsx", ".txt", ".md", ".json", ".geojson", ".lock")


def walk_files(source: InputPaths) -> Iterator[Path]:
    """Yield the paths under `source` that could be slides or bags, in a fixed order. Follow each link once.

    A Zarr store, a dangling link and a subdirectory that cannot be listed are each yielded as one path.
    A file under several of the paths of `source` is yielded once.
    """
    roots = resolve_input_paths(source)
    # A shell pattern such as `features/*` also matches the directories that a walk of `features` skips.
    auxiliary_roots = {root for root in roots if root.is_dir() and _is_ignored_directory(root.name)}
    input_parents = {root.parent for root in roots if root not in auxiliary_roots}
    resolve_directory = cache(Path.resolve)
    seen = set()
    for root in roots:
        if root not in auxiliary_roots or root.parent not in input_parents:
            for file in _walk_root(root):
                if (key := resolve_directory(file.parent) / file.name) not in seen:
                    seen.add(key)
                    yield file


def _walk_root(root: Path) -> Iterator[Path]:
    if not root.is_dir() or is_zarr_store(root):
        yield root
        return
    visited = set()
    errors: list[OSError] = []
    for name, subdirectories, file_names in os.walk(root, onerror=errors.append, followlinks=True):
        directory = Path(name)
        if (resolved := directory.resolve()) in visited:
            subdirectories.clear()
            continue
        visited.add(resolved)
        if slide2vec.FEATURE_DIRECTORY in subdirectories:
            subdirectories[:] = {*subdirectories}.difference(slide2vec.OTHER_DIRECTORIES)
        stores = {name for name in subdirectories if is_zarr_store(Path(name))}
        subdirectories[:] = sorted(
            name for name in {*subdirectories} - stores if not _is_ignored_directory(name)
        )
        visible = {name for name in (*file_names, *stores) if not name.startswith(".")}
        yield from (directory / name for name in sorted(visible - _find_stamp_previews(directory, visible)))
    if not visited:
        raise InputError(f"{root} cannot be listed: {errors[0].strerror}. Check its permissions.")
    yield from (Path(error.filename) for error in errors)


def is_zarr_store(path: Path) -> bool:
    """Return whether `path` is named as a Zarr store: a directory that is one slide or one bag."""
    return path.suffix.lower() == ".zarr"


def is_unreachable_directory(path: Path) -> bool:
    """Return whether `path`, from `walk_files`, is a directory that cannot be listed, or a dangling link.

    A link whose name ends like a file's is that file, and is reported when it is read.
    """
    if path.is_dir():
        return not is_zarr_store(path)
    has_extension = strip_extensions(path.name) != path.name or path.suffix.lower() in SIDECAR_SUFFIXES
    return not path.exists() and not has_extension


def find_feature_files(source: InputPaths) -> dict[str, Path]:
    """Return the feature files under `source`, sorted by slide id. Reject several feature sets."""
    files = list(walk_files(source))
    files_by_directory: dict[Path, list[Path]] = defaultdict(list)
    for file in files:
        if _is_feature_file(file):
            files_by_directory[file.parent].append(file)
    _remove_clam_duplicates(files_by_directory)
    feature_sets: dict[str, list[Path]] = defaultdict(list)
    feature_files: list[Path] = []
    last_error = None
    for directory, directory_files in files_by_directory.items():
        try:
            description = _describe_feature_set(directory_files, hdf5_only=len(files_by_directory) == 1)
        except NotABagError as error:
            last_error = error
            continue
        feature_files += directory_files
        if description:
            feature_sets[description].append(directory)
    if len(feature_sets) > 1:
        listing = "".join(
            f"\n  {format_truncated_list(directories, 3)} ({description})"
            for description, directories in feature_sets.items()
        )
        raise InputError(
            f"{format_input_paths(source)} contains several feature sets. Give the directory of one:{listing}"
        )
    non_slide_suffixes = FEATURE_SUFFIXES + SIDECAR_SUFFIXES
    if (
        last_error
        and not feature_files
        and all(file.suffix.lower() in non_slide_suffixes or find_store(file) for file in files)
    ):
        raise last_error
    pairs = [(file.stem, file) for file in feature_files]
    if feature_files:
        # These are inputs that fail when they are read, so that no slide is left out without a word.
        pairs += [(file.name, file) for file in files if is_unreachable_directory(file)]
        pairs += [(Path(file.stem).stem, file) for file in files if slide2vec.is_orphaned_metadata(file)]
    return index_by_slide_id(pairs)


def index_by_slide_id(pairs: Iterable[tuple[str, Path]]) -> dict[str, Path]:
    """Return `pairs` of slide id and file as a sorted mapping. Reject two files with one id."""
    files_by_id = defaultdict(list)
    for slide_id, file in pairs:
        files_by_id[slide_id].append(file)
    if collisions := [files for files in files_by_id.values() if len(files) > 1]:
        raise InputError(describe_id_collisions(collisions))
    return {slide_id: files_by_id[slide_id][0] for slide_id in sorted(files_by_id)}


def describe_id_collisions(collisions: Iterable[Iterable[Path]]) -> str:
    """Return the message for `collisions`, each of which is the files that share one slide id."""
    listing = format_truncated_list((" and ".join(map(str, files)) for files in collisions), 3)
    return (
        f"Two files have one slide id: {listing}. "
        "Rename or move one of each, or give the directory of one set."
    )


def _is_feature_file(path: Path) -> bool:
    """Return whether `path` may be a bag. An `.npz` file counts only with slide2vec's metadata."""
    if path.suffix.lower() == ".npz":
        return slide2vec.get_metadata_path(path).exists() and not path.stem.endswith(".coordinates")
    return path.suffix.lower() in FEATURE_SUFFIXES or find_store(path) is not None


def _is_ignored_directory(name: str) -> bool:
    return name in IGNORED_DIRECTORIES or (name != ".." and name.startswith((".", "slide_features_")))


def _find_stamp_previews(directory: Path, file_names: set[str]) -> set[str]:
    """Return the JPEGs in `file_names` that accompany STAMP's feature files. Other JPEGs may be slides."""
    candidates = {name for name in file_names if name.endswith(".jpg") and f"{name[:-4]}.h5" in file_names}
    for name in sorted(candidates):
        with suppress(OSError), open_hdf5(directory / f"{name[:-4]}.h5") as file:
            return candidates if "feats" in list(file) else set()
    return set()


def _remove_clam_duplicates(files_by_directory: dict[Path, list[Path]]) -> None:
    """Remove each `.pt` file of CLAM from `files_by_directory` if its HDF5 copy, with coordinates, exists."""
    for directory, files in files_by_directory.items():
        if directory.name == "pt_files":
            hdf5_ids = {file.stem for file in files_by_directory.get(directory.with_name("h5_files"), [])}
            files[:] = [file for file in files if file.stem not in hdf5_ids]


def _describe_feature_set(files: list[Path], *, hdf5_only: bool) -> str | None:
    """Describe the first valid bag in `files`, or raise `NotABagError` if they are all of another kind."""
    errors = []
    for file in files:
        if hdf5_only and file.suffix.lower() not in (".h5", ".hdf5"):
            return None  # with no other set to compare, this avoids importing PyTorch
        try:
            header = read_feature_header(file)
        except NotABagError as error:
            errors.append(error)
        except InputError:
            continue  # reported when the file is read
        else:
            scale = f", tiles of {header.origin.tile_um:.0f} µm" if header.origin.tile_um else ""
            return f"{header.origin.encoder or 'unknown encoder'}, width {header.feature_dim}{scale}"
    if errors:
        raise errors[0]
    return None
