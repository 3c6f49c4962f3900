"""The job of embedding one slide, and the checks of its existing output."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from dyko.cohort.features import read_feature_header
from dyko.cohort.hdf5 import open_hdf5
from dyko.cohort.metadata import FeatureHeader, Origin
from dyko.core.errors import InputError
from dyko.embedding.cache import compute_digest
from dyko.embedding.config import ExtractionConfig
from dyko.embedding.inspection import SlideInfo
from dyko.embedding.status import STATE_DIRECTORY_NAME, ExtractionResult
from dyko.slides.fingerprint import compute_checksum, compute_mtime_stamp

HDF5_SIGNATURE = b"\x89HDF"

type ProgressCallback = Callable[[ExtractionJob, float], None]  # a job, and its newly completed fraction


class ExtraKey(StrEnum):
    """The keys of `FeatureHeader.extra` that embedding writes. The values are a stored format."""

    CHECKSUM = "checksum"  # of every byte of the slide
    MTIME_STAMP = "stamp"  # while it matches, the checksum is not computed again
    PATH_DIGEST = "place"
    REGIONS_DIGEST = "regions"
    CANDIDATE_TILE_COUNT = "tiles_found"  # before sampling to `max_tiles`
    DROPPED_TILE_COUNT = "tiles_damaged"
    NOTE = "note"
    PRECISION = "precision"  # the floating-point type that the encoder ran in
    DYKO_VERSION = "dyko_version"  # informational: it is never compared


@dataclass(frozen=True)
class ExtractionJob:
    slide_id: str
    slide: SlideInfo
    config: ExtractionConfig
    feature_path: Path
    preview_path: Path | None = None
    overwrite: bool = False

    @property
    def state_directory(self) -> Path:
        return self.feature_path.parent / STATE_DIRECTORY_NAME

    @property
    def origin(self) -> Origin:
        return self.config.origin.model_copy(update={"area": self.slide.area})

    @property
    def path_digest(self) -> str:
        return compute_path_digest(self.slide.path)

    def find_existing_result(self) -> ExtractionResult | None:
        """Return an earlier run's result, if `feature_path` already holds what this job would write."""
        header = read_dyko_header(self.feature_path)
        if (
            header is None
            or header.slide_fingerprint != self.slide.fingerprint
            or self._describe_differences(header)
            or has_slide_changed(header, self.slide.path)
        ):
            return None
        reason = f"{self.slide.note} {header.extra.get(ExtraKey.NOTE, '')}".strip()
        return ExtractionResult("done", reason, header.tile_count)

    def find_output_conflict(self) -> str | None:
        """Return the reason why the existing file at `feature_path` must not be replaced, if there is one."""
        if self.overwrite or not self.feature_path.exists():
            return None
        header = read_dyko_header(self.feature_path)
        if header is None:
            is_replaceable = self.state_directory.is_dir() and _is_truncated_hdf5(self.feature_path)
            return None if is_replaceable else f"{self.feature_path} is not a feature file of this dyko"
        differences = self._describe_differences(header)
        return f"{self.feature_path} was made with {'; '.join(differences)}" if differences else None

    def _describe_differences(self, header: FeatureHeader) -> list[str]:
        differences = self.config.describe_differences(header.origin)
        if header.slide_fingerprint != self.slide.fingerprint:
            # A slide that changed at the same path is embedded again. Another path may be another patient's.
            if header.extra.get(ExtraKey.PATH_DIGEST) != self.path_digest:
                differences.append("another slide of that name")
            return differences
        if header.mpp != self.slide.mpp:
            differences.append(f"`mpp` {header.mpp}, not {self.slide.mpp}")
        if header.extra.get(ExtraKey.REGIONS_DIGEST) != self.slide.regions_digest:
            differences.append("other `regions`")
        return differences


def compute_path_digest(path: Path) -> str:
    """Hash the location `path` of a slide, because feature files are shared and must store no path."""
    return compute_digest(os.fsencode(path.resolve()))


def has_slide_changed(header: FeatureHeader, path: Path) -> bool:
    """Return whether the slide at `path` differs from the one that `header` records."""
    is_touched = header.extra.get(ExtraKey.MTIME_STAMP) != compute_mtime_stamp(path)
    return is_touched and header.extra.get(ExtraKey.CHECKSUM) != compute_checksum(path)


def read_dyko_header(path: Path) -> FeatureHeader | None:
    """Return the header of `path`, or None unless it is a readable feature file that dyko wrote."""
    try:
        header = read_feature_header(path)
    except InputError:
        return None
    return header if header.written_by_dyko else None


def _is_truncated_hdf5(path: Path) -> bool:
    with path.open("rb") as file:
        if not HDF5_SIGNATURE.startswith(file.read(len(HDF5_SIGNATURE))):
            return False
    try:
        open_hdf5(path).close()
    except OSError:
        return True
    return False
