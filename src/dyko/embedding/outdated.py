"""Detection of feature files that no longer describe their slide.

A failed run never deletes an earlier feature file, so every reader must check that a file is still current.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from dyko.core.errors import InputError
from dyko.embedding.job import ExtraKey, compute_path_digest, has_slide_changed, read_dyko_header
from dyko.embedding.status import STATUS_FILE_NAME, ExtractionResult, read_failures, round_trip_id


def find_outdated_features(
    feature_files: Mapping[str, Path], slides: Mapping[str, Path]
) -> dict[str, ExtractionResult]:
    """Return a failure for each of `feature_files` whose last run failed, or whose slide has changed.

    Both mappings are by slide id. `slides` has those that are available, which may be none.
    """
    read_cached_failures = cache(read_failures)
    failures = {}
    for slide_id, file in feature_files.items():
        for path in (file, file.resolve()) if file.is_symlink() else (file,):
            if failure := read_cached_failures(path.parent).get(round_trip_id(path.stem)):
                reason = (
                    f"Its feature file is from an earlier run. {STATUS_FILE_NAME} says: {failure.reason} "
                    "Fix the slide, and run `dyko embed` again."
                )
                failures[slide_id] = replace(failure, reason=reason)
        if slide_id not in failures and slide_id in slides and _is_of_changed_slide(file, slides[slide_id]):
            reason = "The slide has changed since its feature file was written. Run `dyko embed` again."
            failures[slide_id] = ExtractionResult("failed", reason)
    return failures


def _is_of_changed_slide(feature_file: Path, slide: Path) -> bool:
    """Return whether `feature_file` was made from an earlier content of the path `slide`."""
    header = read_dyko_header(feature_file)
    if header and header.extra.get(ExtraKey.PATH_DIGEST) == compute_path_digest(slide):
        with suppress(InputError, OSError):  # features are usable without their slide
            return has_slide_changed(header, slide)
    return False
