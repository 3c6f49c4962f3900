"""A command's input: feature files, or slides that are embedded into the cache on demand."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from dyko.cohort.discovery import SIDECAR_SUFFIXES, describe_id_collisions, find_feature_files
from dyko.cohort.input_paths import InputPaths, format_input_paths, resolve_input_paths
from dyko.cohort.lazyslide import select_feature_table
from dyko.cohort.metadata import Origin
from dyko.core.errors import InputError, format_truncated_list
from dyko.core.files import create_cache_directory
from dyko.core.progress import logger, suppress_logs
from dyko.embedding.cache import get_cached_feature_path, record_access
from dyko.embedding.config import TILING_FIELDS, EmbedOptions, ExtractionConfig, inherit_options
from dyko.embedding.inspection import SlideInfo, inspect_slides
from dyko.embedding.job import ExtractionJob, read_dyko_header
from dyko.embedding.outdated import find_outdated_features
from dyko.embedding.refinement import Refinement
from dyko.embedding.runner import create_runner, run_jobs
from dyko.embedding.status import ExtractionResult
from dyko.slides.discovery import group_slides_by_id, list_slide_files
from dyko.slides.fingerprint import compute_checksum

INCIDENTAL_SUFFIXES = (".png", ".jpg", ".jpeg", ".pt", ".pth", ".npy")  # also those of figures and weights
REGIONS_FAILURE = ExtractionResult(
    "unsupported",
    "Its features cover only drawn regions, but the model was trained on whole slides. Embed it without "
    "regions. If they only outline its tissue, give the slide itself, and set `regions`.",
)


@dataclass(frozen=True)
class InputFiles:
    files: dict[str, Path]  # by slide id
    are_slides: bool
    failures: dict[str, ExtractionResult] = field(default_factory=dict)  # outdated, or with a shared id

    def select(self, slide_ids: Iterable[str]) -> Self:
        """Return the subset with `slide_ids`."""
        selected_ids = set(slide_ids)
        files = {slide_id: file for slide_id, file in self.files.items() if slide_id in selected_ids}
        failures = {slide_id: failure for slide_id, failure in self.failures.items() if slide_id in files}
        return replace(self, files=files, failures=failures)

    def inspect_slides(
        self,
        options: EmbedOptions,
        config: ExtractionConfig | None = None,
        stored_mpps: Mapping[str, float] | None = None,
    ) -> tuple[dict[str, SlideInfo], dict[str, ExtractionResult]]:
        """Return the usable slides and all failures. The parameters are those of `inspect_slides`."""
        slides, failures = inspect_slides(self.files, options, config, stored_mpps)
        usable = {slide_id: slide for slide_id, slide in slides.items() if slide_id not in self.failures}
        return usable, failures | self.failures


@dataclass(frozen=True)
class LoadedInputs:
    files: dict[str, Path]  # feature files by slide id; a cached file is named by its key, not by the id
    failures: dict[str, ExtractionResult] = field(default_factory=dict)


def find_slide_inputs(source: InputPaths) -> InputFiles:
    """Find the slides under `source`, of which there must be at least one."""
    inputs = _index_slides(source)
    if not inputs.files:
        raise InputError(
            f"{format_input_paths(source)} contains no slide. Give a slide (.svs, .tif, .png and others) or "
            "a directory of them."
        )
    _warn_about_unused_paths(source, inputs)
    return inputs


def find_inputs(source: InputPaths) -> InputFiles:
    """Find the slides or the feature files under `source`. If it has both, use the more numerous kind."""
    feature_files, inputs = find_feature_files(source), _index_slides(source)
    slides, path = inputs.files, format_input_paths(source)
    if not feature_files and not slides:
        raise InputError(
            f"{path} contains no slide (.svs, .tif, .png and others) and no feature file (.h5, .pt, .npy)."
        )
    logger.debug("Found in %s: %d slides, %d feature files.", path, len(slides), len(feature_files))
    are_slides = len(slides) > len(feature_files)
    selected, other = (slides, feature_files) if are_slides else (feature_files, slides)
    if ignored := [file.name for slide_id, file in other.items() if slide_id not in selected]:
        kind, other_kind = ("slides", "feature files") if are_slides else ("feature files", "slides")
        if omitted := [name for name in ignored if not name.lower().endswith(INCIDENTAL_SUFFIXES)]:
            raise InputError(
                f"{path} contains {kind}, and {other_kind} with other ids: {format_truncated_list(omitted)}. "
                "Give a directory of one kind, so that no input is left out."
            )
        logger.warning("Using the %s in %s, and ignoring %s.", kind, path, format_truncated_list(ignored))
    if not are_slides:
        inputs = InputFiles(feature_files, are_slides, find_outdated_features(feature_files, slides))
    _warn_about_unused_paths(source, inputs)
    return inputs


def load_inputs(
    inputs: InputFiles,
    options: EmbedOptions,
    reference_origin: Origin | None = None,
    refinement: Refinement | None = None,
) -> LoadedInputs:
    """Return a feature file or a failure for each of `inputs`. Embed slides to match `reference_origin`."""
    if refinement and (options.scheduler or options.max_tiles or not inputs.are_slides):
        raise InputError(
            "`fast` applies only to slides, and cannot be combined with `scheduler` or `max_tiles`."
        )
    if not inputs.are_slides:
        return _select_feature_files(inputs, options, reference_origin)
    if reference_origin is not None:
        _require_repeatable_origin(reference_origin)
        if options.regions is None:
            reference_origin.require_area(Origin(area="tissue"), "Without `regions`, each slide")
        # A sample can miss a small lesion, so only an explicit `max_tiles` samples new slides.
        reference_origin = reference_origin.model_copy(update={"max_tiles": options.max_tiles})
        options = inherit_options(options, reference_origin)
    config = replace(ExtractionConfig.from_options(options), refinement=refinement)
    _require_matching_origin(config, reference_origin)
    slides, failures = inputs.inspect_slides(options, config)
    if reference_origin is not None:
        areas = {slide_id: Origin(area=slide.area) for slide_id, slide in slides.items()}
        failures |= _find_area_failures(areas, reference_origin)
        slides = {slide_id: slide for slide_id, slide in slides.items() if slide_id not in failures}
    loaded = _embed_into_cache(slides, config, options, reference_origin)
    return LoadedInputs(loaded.files, dict(sorted((failures | loaded.failures).items())))


class Preflight:
    """Cheap checks that precede the embedding of a cohort, which can take days.

    Attributes:
        fingerprints: The fingerprints of each usable slide, by slide id.
        failures: The slides that inspection rejects, by slide id.
    """

    def __init__(self, slides: InputFiles, options: EmbedOptions) -> None:
        with suppress_logs():  # the full run logs the same notes
            self._usable, self.failures = slides.inspect_slides(options)
        self.fingerprints = {slide_id: [slide.fingerprint] for slide_id, slide in self._usable.items()}
        self._options = options

    def embed_smallest_slide(self) -> LoadedInputs:
        """Embed one slide into the cache. Its features show which banks, tasks and methods fit the cohort."""
        if not self._usable:
            return LoadedInputs({})
        logger.info("Trying the options on the smallest slide first.")
        slide_id, slide = min(self._usable.items(), key=lambda item: item[1].size_bytes)
        config = ExtractionConfig.from_options(self._options)
        return _embed_into_cache({slide_id: slide}, config, self._options)


def _index_slides(source: InputPaths) -> InputFiles:
    """Find the slides under `source`. An id that several share is a failure, since none can be preferred."""
    files_by_id = group_slides_by_id(source)
    failures = {
        slide_id: ExtractionResult("failed", describe_id_collisions([files]))
        for slide_id, files in files_by_id.items()
        if len(files) > 1
    }
    return InputFiles({slide_id: files[0] for slide_id, files in files_by_id.items()}, True, failures)


def _warn_about_unused_paths(source: InputPaths, inputs: InputFiles) -> None:
    """Log the paths of `source` that gave none of `inputs`, such as the mount point of a missing disk."""
    paths = resolve_input_paths(source)
    if len(paths) == 1:
        return
    files = [
        file for main_file in inputs.files.values() for file in (main_file, *list_slide_files(main_file))
    ]
    used_paths = {path for file in files for path in (file.absolute(), *file.absolute().parents)}
    if unused_paths := [
        path
        for path in paths
        if path.absolute() not in used_paths
        and path.suffix.lower() not in SIDECAR_SUFFIXES
        and path.stem not in inputs.files
    ]:
        logger.warning("No input was taken from %s.", format_truncated_list(unused_paths))


def _select_feature_files(
    inputs: InputFiles, options: EmbedOptions, reference_origin: Origin | None
) -> LoadedInputs:
    """Return the files of `inputs` that are up to date and cover the same area as `reference_origin`."""
    if names := [f"`{name}`" for name in (*TILING_FIELDS, "regions") if getattr(options, name)]:
        raise InputError(f"These are feature files, which are already tiled. Omit {', '.join(names)}.")
    failures = dict(inputs.failures)
    encoder = options.encoder or (reference_origin.encoder if reference_origin else None)
    tables = {slide_id: select_feature_table(file, encoder) for slide_id, file in inputs.files.items()}
    if reference_origin is not None and reference_origin.repeatable:
        headers = {slide_id: read_dyko_header(file) for slide_id, file in tables.items()}
        origins = {slide_id: header.origin for slide_id, header in headers.items() if header}
        failures = _find_area_failures(origins, reference_origin) | failures
        if reference_origin.area == "tissue":
            region_ids = [slide_id for slide_id, origin in origins.items() if origin.area == "regions"]
            failures = dict.fromkeys(region_ids, REGIONS_FAILURE) | failures
        _report_tiling_differences(origins, reference_origin)
    files = {slide_id: file for slide_id, file in tables.items() if slide_id not in failures}
    return LoadedInputs(files, dict(sorted(failures.items())))


def _find_area_failures(origins: Mapping[str, Origin], reference: Origin) -> dict[str, ExtractionResult]:
    """Return a failure for each of `origins` whose area the model with the `reference` origin rejects."""
    failures = {}
    for slide_id, origin in origins.items():
        try:
            reference.require_area(origin, "It")
        except InputError as error:
            failures[slide_id] = ExtractionResult("unsupported", str(error))
    return failures


def _report_tiling_differences(origins: Mapping[str, Origin], reference: Origin) -> None:
    """Log which of `origins` are samples, and which have another tiling version than `reference`."""
    if slide_ids := [slide_id for slide_id, origin in origins.items() if origin.max_tiles]:
        logger.warning(
            "Embedded with `max_tiles`, and a sample of tiles can miss a small lesion: %s.",
            format_truncated_list(slide_ids),
        )
    version = reference.tiling_version
    if slide_ids := [slide_id for slide_id, origin in origins.items() if origin.tiling_version != version]:
        logger.warning(
            "Tiled with another version of tissue detection than the model's, version %d: %s. "
            "Give the slides to have them tiled with the model's.",
            version,
            format_truncated_list(slide_ids),
        )


def _embed_into_cache(
    slides: Mapping[str, SlideInfo],
    config: ExtractionConfig,
    options: EmbedOptions,
    reference_origin: Origin | None = None,
) -> LoadedInputs:
    """Return the cached feature file or the failure of each of `slides`, and embed the missing ones."""
    files, failures = {}, {}
    if reference_origin is not None:  # its revision locates cached files without loading the encoder
        for job in _create_cache_jobs(slides, replace(config, revision=reference_origin.revision)):
            with suppress(OSError):
                if job.find_existing_result():
                    files[job.slide_id] = job.feature_path
    if len(files) < len(slides):
        create_cache_directory()
        with create_runner(config.spec, options) as runner:
            config = replace(config, revision=runner.revision)
            _require_matching_origin(config, reference_origin)
            for job, result in run_jobs(runner, _create_cache_jobs(slides, config)):
                if result.status == "done":
                    files[job.slide_id] = job.feature_path
                else:
                    failures[job.slide_id] = result
    for file in files.values():
        record_access(file)
    return LoadedInputs(dict(sorted(files.items())), failures)


def _require_repeatable_origin(origin: Origin) -> None:
    if origin.repeatable:
        return
    required = {"encoder": origin.encoder, "encoder's weights": origin.revision, "tile size": origin.tile_um}
    missing = [name for name, value in required.items() if value is None] or ["tiling algorithm"]
    raise InputError(
        "The model or bank was made from features that dyko did not make, and has no record of their "
        f"{', '.join(missing)}, so slides cannot be embedded to match. Give features made in the same way."
    )


def _require_matching_origin(config: ExtractionConfig, origin: Origin | None) -> None:
    if origin is not None and (differences := config.describe_differences(origin)):
        raise InputError(
            f"The model or bank was made with {'; '.join(differences)}. Omit the options that differ. "
            "For a local copy of the same weights, set `encoder` to its directory."
        )


def _create_cache_jobs(slides: Mapping[str, SlideInfo], config: ExtractionConfig) -> list[ExtractionJob]:
    jobs = []
    first_paths: dict[str, Path] = {}  # by fingerprint
    for slide_id, slide in slides.items():
        # A fingerprint samples the file, so two slides that share one may still differ.
        content_digest = slide.fingerprint
        first_path = first_paths.setdefault(slide.fingerprint, slide.path)
        if first_path != slide.path and (
            (checksum := compute_checksum(slide.path)) != compute_checksum(first_path)
        ):
            content_digest = checksum
        if config.refinement:
            content_digest += config.refinement.digest
        feature_path = get_cached_feature_path(config.origin, content_digest, slide.mpp, slide.regions_digest)
        jobs.append(ExtractionJob(slide_id, slide, config, feature_path, overwrite=True))
    return jobs
