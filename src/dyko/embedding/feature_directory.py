"""The output directory of `dyko embed`. Its features can take days to compute, so every write is checked."""

import time
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

from filelock import FileLock, Timeout

from dyko.cohort.metadata import Origin
from dyko.core.errors import InputError, format_truncated_list
from dyko.core.files import StrPath, atomic_write, validate_output_file
from dyko.core.progress import logger
from dyko.core.records import StoredRecord, stored_as
from dyko.embedding.cache import compute_digest
from dyko.embedding.config import EmbedOptions, ExtractionConfig, inherit_options
from dyko.embedding.inspection import SlideInfo
from dyko.embedding.job import ExtractionJob, ExtraKey, read_dyko_header
from dyko.embedding.provenance import format_encoder_argument
from dyko.embedding.status import STATE_DIRECTORY_NAME, STATUS_FILE_NAME, is_status_file

STALE_FILE_AGE_SECONDS = 3600  # no file takes this long to write


class RunSettings(StoredRecord):
    """`.dyko/settings.json`: the last run's settings, with the paths that shareable feature files omit."""

    origin: Annotated[Origin, stored_as("origin")]
    encoder: Annotated[str, stored_as("encoder")]
    regions: Annotated[Path | None, stored_as("regions")]


class FeatureDirectory:
    def __init__(self, path: StrPath, overwrite: bool) -> None:
        self.path, self._overwrite = Path(path).expanduser().absolute(), overwrite
        self.status_path = self.path / STATUS_FILE_NAME
        self._state_directory = self.path / STATE_DIRECTORY_NAME
        self._settings_path = self._state_directory / "settings.json"
        validate_output_file(self.status_path, is_replaceable=is_status_file, overwrite=overwrite)
        self._headers = {
            file: header for file in sorted(self.path.glob("*.h5")) if (header := read_dyko_header(file))
        }
        logger.debug("Existing feature files in %s: %d.", self.path, len(self._headers))

    @property
    def stored_mpps(self) -> dict[str, float]:
        """The µm per pixel that each slide was embedded at, by fingerprint."""
        return {
            header.slide_fingerprint: header.mpp
            for header in self._headers.values()
            if header.slide_fingerprint and header.mpp
        }

    def get_feature_path(self, slide_id: str) -> Path:
        return self.path / f"{slide_id}.h5"

    def complete_options(self, options: EmbedOptions) -> EmbedOptions:
        """Fill the unset `options` from the directory, unless both `encoder` and `overwrite` are set."""
        if options.encoder and (self._overwrite or not self._headers):
            return options
        origin_counts = Counter(
            header.origin.model_copy(update={"area": None}) for header in self._headers.values()
        )
        with suppress(OSError, ValueError):
            settings = RunSettings.model_validate_json(self._settings_path.read_bytes())
            if not origin_counts or settings.origin in origin_counts:
                return self._inherit_settings(options, settings)
        return inherit_options(options, origin_counts.most_common(1)[0][0]) if origin_counts else options

    def create_jobs(self, slides: Mapping[str, SlideInfo], config: ExtractionConfig) -> list[ExtractionJob]:
        """Create a job for each of `slides`. Raise if they would replace or mix with incompatible files."""
        jobs = []
        for slide_id, slide in slides.items():
            paths = self.get_feature_path(slide_id), self.path / "previews" / f"{slide_id}.jpg"
            jobs.append(ExtractionJob(slide_id, slide, config, *paths, self._overwrite))
        if not self._overwrite and (conflict := next(self._find_conflicts(jobs, config), None)):
            raise InputError(
                f"{conflict}. Nothing was changed. Choose another directory, omit the options that differ, "
                "or set `overwrite` to replace the existing files."
            )
        return jobs

    def find_changed_slides(self, jobs: Sequence[ExtractionJob]) -> list[str]:
        """Return the slide ids of the `jobs` whose slide has changed since it was embedded."""
        return [
            job.slide_id
            for job in jobs
            if (header := self._headers.get(job.feature_path))
            and header.slide_fingerprint != job.slide.fingerprint
        ]

    @contextmanager
    def acquire_lock(self, jobs: Sequence[ExtractionJob], regions: Path | None) -> Iterator[None]:
        """Lock the directory for the configuration of `jobs`. Runs with an equal one share the lock."""
        config = jobs[0].config
        config_key = compute_digest(f"{config.revision} {config.tiling}".encode())
        self._state_directory.mkdir(parents=True, exist_ok=True)
        run_lock = FileLock(self._state_directory / f"{uuid.uuid4().hex}.{config_key}.run")
        with FileLock(self._state_directory / "settings"):
            lock_files = self._state_directory.glob("*.run")
            if any(_is_locked(file) for file in lock_files if config_key not in file.name):
                raise InputError(
                    f"Another run is writing to {self.path} with other settings. Choose another directory."
                )
            self._write_settings(config, regions)
            run_lock.acquire()
        try:
            self._remove_stale_files()
            self._warn_about_incompatible_files(jobs)
            yield
        finally:
            run_lock.release()
            Path(run_lock.lock_file).unlink(missing_ok=True)

    def _inherit_settings(self, options: EmbedOptions, settings: RunSettings) -> EmbedOptions:
        logger.debug("Unset options are taken from %s.", self._settings_path)
        encoder = options.encoder or settings.encoder
        completed = inherit_options(options.model_copy(update={"encoder": encoder}), settings.origin)
        if options.regions or not settings.regions:
            return completed
        digests = {
            file.stem: str(header.extra.get(ExtraKey.REGIONS_DIGEST))
            for file, header in self._headers.items()
        }
        return completed.model_copy(update={"regions": settings.regions, "regions_digests": digests})

    def _write_settings(self, config: ExtractionConfig, regions: Path | None) -> None:
        source = config.spec.source
        settings = RunSettings(
            origin=config.origin,
            encoder=format_encoder_argument(config.origin, source) if isinstance(source, Path) else source,
            regions=regions and regions.expanduser().absolute(),
        )
        with atomic_write(self._settings_path) as temporary_path:
            temporary_path.write_text(settings.model_dump_json(), "utf-8")

    def _find_conflicts(self, jobs: Sequence[ExtractionJob], config: ExtractionConfig) -> Iterator[str]:
        for header in self._headers.values():
            if differences := config.describe_differences(header.origin):
                yield f"{self.path} contains features made with {'; '.join(differences)}"
        is_dyko_directory = bool(self._headers) or self._state_directory.is_dir()
        for job in jobs:
            if conflict := job.find_output_conflict():
                yield conflict
            if not is_dyko_directory and job.preview_path and job.preview_path.exists():
                yield f"{job.preview_path} was not written by dyko"

    def _remove_stale_files(self) -> None:
        """Remove the temporary files that a killed run left in `atomic_write`."""
        for file in self.path.glob(f".{'[0-9a-f]' * 32}.partial"):
            with suppress(OSError):
                if time.time() - file.stat().st_mtime > STALE_FILE_AGE_SECONDS:
                    file.unlink()
                    logger.debug("Removed the stale temporary file %s.", file)

    def _warn_about_incompatible_files(self, jobs: Sequence[ExtractionJob]) -> None:
        other_files = self._headers.keys() - {job.feature_path for job in jobs}
        config = jobs[0].config
        names = [file.name for file in other_files if config.describe_differences(self._headers[file].origin)]
        if names:
            logger.warning(
                "%s keep their earlier settings, and cannot be used with the new features.",
                format_truncated_list(sorted(names)),
            )


def _is_locked(file: Path) -> bool:
    try:
        with FileLock(file, blocking=False):
            return False
    except Timeout:
        return True
