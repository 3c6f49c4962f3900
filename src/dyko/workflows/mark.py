"""`dyko mark`: name or ignore a pattern that a model discovered, by writing its tiles as annotations."""

from pathlib import Path
from typing import Any

import numpy as np

from dyko.classifier.estimator import Classifier, load
from dyko.classifier.patterns import mark_pattern
from dyko.cohort.features import read_bag
from dyko.cohort.input_paths import InputPaths
from dyko.core.errors import InputError
from dyko.core.files import StrPath
from dyko.core.progress import logger, track_progress
from dyko.embedding.config import EmbedOptions
from dyko.embedding.inputs import find_inputs, load_inputs
from dyko.knowledge.mark_files import append_points, match_mark_files, read_bounds_offset
from dyko.knowledge.marks import IGNORE_NAME, get_tile_centers, resolve_roles

MAX_SLIDE_COUNT = 4  # training embeds every marked slide, and a few generalize
MAX_POINT_COUNT = 256  # in one slide


def mark(
    model: Classifier | StrPath,
    source: InputPaths,
    output: StrPath,
    *,
    pattern: int,
    name: str | None = None,
    ignore: bool = False,
    **options: Any,
) -> list[Path]:
    """Mark a pattern in the slides that show most of it. Pass `output` to `dyko.train` as `annotations`.

    Args:
        model: A fitted classifier or its file.
        source: Slides, or feature files with coordinates, from the input of the next training.
        output: The directory of annotations. The marks are added to any files that it has.
        pattern: The pattern's number in the explanations of `model`, such as 7 for "pattern 7".
        name: The pattern's name.
        ignore: Whether the pattern is an artifact to ignore, instead of having a `name`.
        **options: The fields of `EmbedOptions`, such as `encoder`, `mpp` and `device`.

    Returns:
        The GeoJSON files that hold the new marks.
    """
    if ignore == (name is not None) or (name is not None and not name.strip()):
        raise InputError("Give the pattern a `name`, or set `ignore`, but not both.")
    mark_name, directory = name or IGNORE_NAME, Path(output).expanduser()
    embed_options = EmbedOptions.parse(options, "dyko mark")
    classifier = model if isinstance(model, Classifier) else load(model, device=embed_options.device)
    header = classifier.state_.header
    resolve_roles(
        [mark_name], [(str(label), *header.aliases.get(str(label), ())) for label in header.classes]
    )
    inputs = find_inputs(source)
    existing_files = match_mark_files(directory, inputs)[0] if directory.exists() else {}
    loaded = load_inputs(inputs, embed_options, reference_origin=classifier.origin_)
    for slide_id, failure in loaded.failures.items():
        logger.warning("Skipped %s: %s", slide_id, failure.reason)
    files = track_progress(loaded.files.values(), "Slides", len(loaded.files))
    annotations = mark_pattern(
        [classifier.explain(file).patterns for file in files], pattern, mark_name, None
    )
    indices = {
        slide_id: np.asarray(marks[mark_name])
        for slide_id, marks in zip(loaded.files, annotations, strict=True)
        if marks
    }
    points_by_path = {}
    for slide_id in sorted(indices, key=lambda slide_id: -len(indices[slide_id]))[:MAX_SLIDE_COUNT]:
        centers = get_tile_centers(read_bag(loaded.files[slide_id], slide_id))[0][indices[slide_id]]
        path = existing_files.get(slide_id, directory / f"{slide_id}.geojson")
        points_by_path[path] = centers[:: -(-len(centers) // MAX_POINT_COUNT)] - read_bounds_offset(
            inputs, slide_id
        )
    for path, points in points_by_path.items():
        append_points(path, mark_name, points)
    return sorted(points_by_path)
