"""Find the slides in a directory, and the files that each consists of, without decoding pixels."""

import os
import re
from collections import defaultdict
from collections.abc import Container, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from dyko.cohort.discovery import index_by_slide_id, is_unreachable_directory, is_zarr_store, walk_files
from dyko.cohort.input_paths import InputPaths
from dyko.cohort.lazyslide import find_store
from dyko.core.errors import InputError
from dyko.core.files import StrPath, require_path
from dyko.core.progress import logger

WHOLE_SLIDE_SUFFIXES = (
    *(".svs", ".ndpi", ".mrxs", ".scn", ".bif", ".svslide", ".vms", ".vmu", ".czi", ".avs", ".qptiff"),
    *(".tif", ".tiff", ".btf", ".tf2", ".tf8", ".zarr"),
)
PLAIN_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg")
# No reader supports these. They are listed so that they are reported rather than silently skipped.
UNSUPPORTED_SUFFIXES = (
    *(".isyntax", ".i2syntax", ".vsi", ".sdpc", ".kfb", ".mds", ".mdsx", ".tmap", ".ibl", ".zif", ".ozx"),
    *(".nd2", ".lif", ".lsm", ".zvi", ".oir", ".oib", ".ims"),
    *(".jp2", ".j2k", ".jxl", ".bmp", ".webp", ".avif", ".heic"),
)
SLIDE_SUFFIXES = WHOLE_SLIDE_SUFFIXES + PLAIN_IMAGE_SUFFIXES + UNSUPPORTED_SUFFIXES
DICOM_INDEX_NAME = "DICOMDIR"
_ASSOCIATED_IMAGE_PATTERN = re.compile(r"(.+)[-_. ](label|macro|thumb|thumbnail)", re.IGNORECASE)


def find_slides(source: InputPaths) -> dict[str, Path]:
    """Return the main file of each slide under `source`, by slide id. Reject two slides with one id."""
    files_by_id = group_slides_by_id(source)
    return index_by_slide_id((slide_id, file) for slide_id, files in files_by_id.items() for file in files)


def group_slides_by_id(source: InputPaths) -> dict[str, list[Path]]:
    """Find slides recursively, excluding their exported label, macro and thumbnail images.

    Args:
        source: Slide files and directories, or a text file that lists them.

    Returns:
        The main file of each slide that has an id, sorted by id. It is empty if there are no slides. An input
        that cannot be read, such as a dangling link, is included, and raises an error when it is opened.
    """
    files = list(walk_files(source))
    slides = [*_find_image_slides(files), *_qualify_dicom_ids(list(_find_dicom_slides(files)))]
    files_by_id = defaultdict(list)
    for slide_id, file in slides:
        files_by_id[slide_id].append(file)
    return {
        slide_id: _remove_redundant_copies(candidates)
        for slide_id, candidates in sorted(files_by_id.items())
        if not _is_associated_image(slide_id, files_by_id)
    }


def require_slide_path(path: StrPath) -> Path:
    """Return `path` with `~` expanded, or raise `InputError` if it is neither a file nor a Zarr store."""
    file = Path(path).expanduser()
    if file.is_symlink() and not file.exists():
        raise InputError(f"{path} is a symbolic link to {file.readlink()}, which does not exist.")
    if require_path(file).is_dir() and not _is_zarr(file):
        problem = "is a directory" if os.access(file, os.R_OK | os.X_OK) else "cannot be listed"
        raise InputError(f"{path} {problem}. Check the path and its permissions.")
    if not (file.is_dir() or file.is_file()):  # reading a pipe would block
        raise InputError(f"{path} is not a regular file.")
    return file


def list_slide_files(path: Path) -> list[Path]:
    """Return all files of the slide at `path`. Stored digests depend on their order."""
    suffix = path.suffix.lower()
    if _is_zarr(path):
        return sorted(directory / name for directory, _, names in path.walk() for name in names)
    if suffix == ".mrxs":
        return [path, *sorted(path.with_suffix("").glob("*.[dD][aA][tT]"))]
    # An unreadable index file is reported when that slide is opened, so it does not abort discovery.
    if suffix in (".vms", ".vmu") and path.is_file() and os.access(path, os.R_OK):
        values = [line.partition("=")[2].strip() for line in path.read_text(errors="replace").splitlines()]
        return [path, *sorted(file for file in path.parent.iterdir() if file.name in values)]
    if is_dicom(path):
        return next((series for series in _group_dicom_series(path.parent) if path in series), [path])
    return [path]


def _is_associated_image(slide_id: str, slide_ids: Container[str]) -> bool:
    match = _ASSOCIATED_IMAGE_PATTERN.fullmatch(slide_id)
    return match is not None and match[1] in slide_ids


def _remove_redundant_copies(files: list[Path]) -> list[Path]:
    """Remove from `files`, which share a slide id, an unreadable original and a preview of another file."""
    if len(files) == 1:
        return files
    readable = list(filter(_has_reader, files)) or files[:1]
    directories = {file.parent for file in readable if file.suffix.lower() not in PLAIN_IMAGE_SUFFIXES}
    selected = [
        file
        for file in readable
        if file.suffix.lower() not in PLAIN_IMAGE_SUFFIXES or file.parent not in directories
    ]
    if len(selected) == 1:
        others = ", ".join(str(file) for file in files if file not in selected)
        logger.info("Using %s, and not %s with the same slide id.", selected[0], others)
    return selected


def _has_reader(path: Path) -> bool:
    """Test whether `path` exists in a supported format. Not every Zarr store is an image."""
    if not _is_zarr(path):
        return path.is_file() and path.suffix.lower() not in UNSUPPORTED_SUFFIXES
    for name in (".zattrs", "zarr.json"):
        with suppress(OSError):
            return (
                re.search(rb'"(multiscales|bioformats2raw\.layout)"', (path / name).read_bytes()) is not None
            )
    return False


def _is_zarr(path: Path) -> bool:
    return is_zarr_store(path) and path.is_dir()


def _find_image_slides(files: list[Path]) -> Iterator[tuple[str, Path]]:
    """Yield the id and main file of each non-DICOM slide among `files`, and each unreachable directory."""
    images = [file for file in files if file.suffix.lower() in SLIDE_SUFFIXES]
    multi_file_images = (image for image in images if not _is_zarr(image))
    data_files = {data_file for image in multi_file_images for data_file in list_slide_files(image)[1:]}
    for image in images:
        if image not in data_files and not find_store(image):
            yield re.sub(r"(?<=.)\.ome$", "", image.stem, flags=re.IGNORECASE), image
    for file in set(filter(is_unreachable_directory, files)).difference(images):
        if not is_dicom(file):
            yield file.name, file


def _find_dicom_slides(files: list[Path]) -> Iterator[tuple[str, Path]]:
    """Yield the id and largest file of each DICOM series that has a member in `files`."""
    dicom_files = set(filter(is_dicom, files))
    yield from ((file.stem, file) for file in dicom_files if not file.is_file())  # dangling links
    for directory in sorted({file.parent for file in dicom_files}):
        all_series = _group_dicom_series(directory)
        for series in filter(dicom_files.intersection, all_series):
            largest = series[0]
            if len(all_series) == 1 and len(series) > 1:
                yield directory.resolve().name, largest
            else:
                yield largest.stem if largest.suffix.lower() == ".dcm" else largest.name, largest


def _qualify_dicom_ids(slides: list[tuple[str, Path]]) -> Iterator[tuple[str, Path]]:
    """Rename different series in `slides` that share an id after the directories that distinguish them.

    Archives reuse names, as in `case-1/DICOM/IM0001` and `case-2/DICOM/IM0001`.
    """
    files_by_id = defaultdict(list)
    for slide_id, file in slides:
        files_by_id[slide_id].append(file)
    for slide_id, files in files_by_id.items():
        uids = {_get_series_uid(file) for file in files}
        if len(files) == 1 or len(uids) < len(files):  # two copies of a series are refused
            yield from ((slide_id, file) for file in files)
            continue
        root = os.path.commonpath(files)
        for file in files:
            case_directory = Path(root, file.relative_to(root).parts[0])
            if sum(other.is_relative_to(case_directory) for _, other in slides) == 1:
                yield case_directory.name, file
            else:
                yield "_".join(file.relative_to(root).with_name(slide_id).parts), file


def is_dicom(path: Path) -> bool:
    """Test whether `path` is a DICOM instance, as opposed to a DICOMDIR index or another file."""
    if path.stem.upper() == DICOM_INDEX_NAME:
        return False
    # Archives often name DICOM files by a UID, with no extension.
    if (path.suffix[1:].isdigit() or not path.suffix) and path.is_file():
        try:
            with path.open("rb") as file:
                return file.read(132)[128:] == b"DICM"
        except OSError:
            return False
    return path.suffix.lower() == ".dcm"


def _group_dicom_series(directory: Path) -> list[list[Path]]:
    """Group the DICOM files in `directory` by series, each sorted by descending file size."""
    files_by_uid = defaultdict(list)
    for path in sorted(directory.iterdir()):
        if not path.name.startswith(".") and path.is_file() and is_dicom(path):
            files_by_uid[_get_series_uid(path)].append(path)
    return [sorted(files, key=lambda file: -file.stat().st_size) for files in files_by_uid.values()]


def _get_series_uid(path: Path) -> str:
    return _read_series_uid(path.absolute(), path.stat().st_mtime_ns) if path.is_file() else str(path)


@lru_cache(maxsize=100_000)
def _read_series_uid(path: Path, _mtime_ns: int) -> str:
    """Return the series UID of `path`. `_mtime_ns` only invalidates the cache."""
    from pydicom import dcmread

    try:
        dataset = dcmread(path, stop_before_pixels=True, specific_tags=["SeriesInstanceUID"])
        return str(dataset.SeriesInstanceUID)
    except Exception:  # an unreadable file forms its own series, and is reported when it is opened
        return str(path)
