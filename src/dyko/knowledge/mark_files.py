"""A directory of QuPath GeoJSON files, one for each annotated slide."""

import json
from collections.abc import Mapping
from pathlib import Path

from dyko.cohort.discovery import index_by_slide_id, walk_files
from dyko.cohort.features import read_bag
from dyko.cohort.ids import create_id_matcher
from dyko.core.errors import InputError, format_truncated_list
from dyko.core.files import StrPath, atomic_write
from dyko.core.progress import logger
from dyko.embedding.inputs import InputFiles
from dyko.knowledge.marks import TileIndices, locate_marks
from dyko.slides.opening import open_slide
from dyko.slides.regions import Points, read_annotations

MARK_FILE_SUFFIXES = (".geojson", ".json")


def match_mark_files(directory: StrPath, inputs: InputFiles) -> tuple[dict[str, Path], list[Path]]:
    """Return the GeoJSON files in `directory` by the slide id of `inputs`, and the files that match none."""
    match_id = create_id_matcher(inputs.files)
    files = [file for file in walk_files(directory) if file.suffix.lower() in MARK_FILE_SUFFIXES]
    pairs = [(match_id(file.stem), file) for file in files]
    matched = index_by_slide_id((slide_id, file) for slide_id, file in pairs if slide_id)
    return matched, [file for slide_id, file in pairs if not slide_id]


def find_mark_files(directory: StrPath, inputs: InputFiles) -> dict[str, Path]:
    """Return the GeoJSON files in `directory` by slide id. Each must be named after one of `inputs`."""
    files, unmatched = match_mark_files(directory, inputs)
    if unmatched:
        raise InputError(
            f"No slide of the input matches {format_truncated_list(unmatched, 3)}. Name each file of "
            "`annotations` <slide_id>.geojson, or move it out of the directory."
        )
    if not files:
        logger.warning("`annotations` has no effect, since %s has no file <slide_id>.geojson.", directory)
    return files


def load_marks(
    directory: StrPath, inputs: InputFiles, feature_files: Mapping[str, Path]
) -> dict[str, dict[str, TileIndices]]:
    """Read the marks of some slides.

    Args:
        directory: The directory of `<slide_id>.geojson` files.
        inputs: All slides or feature files of the command's input.
        feature_files: The feature file of each slide whose marks are needed, by slide id.

    Returns:
        Tile indices by slide id and name, for the slides that have marks.
    """
    marks = {
        slide_id: locate_marks(
            read_annotations(file, read_bounds_offset(inputs, slide_id)),
            read_bag(feature_files[slide_id], slide_id),
            file,
        )
        for slide_id, file in find_mark_files(directory, inputs).items()
        if slide_id in feature_files
    }
    return {slide_id: slide_marks for slide_id, slide_marks in marks.items() if slide_marks}


def read_bounds_offset(inputs: InputFiles, slide_id: str) -> tuple[int, int]:
    """Return the origin of QuPath's coordinates in the slide `slide_id`, or (0, 0) for a feature file."""
    if not inputs.are_slides:
        return 0, 0
    with open_slide(inputs.files[slide_id]) as slide:
        return slide.bounds[:2]


def append_points(path: Path, name: str, points: Points) -> None:
    """Add `points` (n, 2) of the class `name` to the GeoJSON file at `path`, which is created if missing."""
    features: list[object] = []
    if path.exists():
        read_annotations(path)  # refuses a malformed file
        match json.loads(path.read_bytes()):
            case {"type": "FeatureCollection", "features": [*features]} | [*features]:
                pass
            case feature:
                features = [feature]
    addition = {
        "type": "Feature",
        "geometry": {"type": "MultiPoint", "coordinates": points.tolist()},
        "properties": {"objectType": "annotation", "classification": {"name": name}},
    }
    if addition not in features:
        collection = {"type": "FeatureCollection", "features": [*features, addition]}
        with atomic_write(path) as temporary_path:
            temporary_path.write_text(json.dumps(collection), encoding="utf-8")
