"""`dyko embed`: from slides to a directory of feature files."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from typing import Any

import pandas as pd

from dyko.cohort.input_paths import InputPaths
from dyko.core.errors import InputError
from dyko.core.files import StrPath
from dyko.core.progress import logger
from dyko.embedding.config import EmbedOptions, ExtractionConfig
from dyko.embedding.feature_directory import FeatureDirectory
from dyko.embedding.inputs import InputFiles, find_slide_inputs
from dyko.embedding.runner import create_runner, run_jobs
from dyko.embedding.status import ExtractionResult, build_status_table, open_status_writer, update_status_file

INTERRUPTED = ExtractionResult("failed", "The slide has changed, and the run ended before it was embedded.")


def embed(slides: InputPaths, output: StrPath, *, overwrite: bool = False, **options: Any) -> pd.DataFrame:
    """Write `<slide_id>.h5`, a preview and a row of `status.csv` for each slide, skipping finished slides.

    Args:
        slides: A slide, a directory that is searched recursively, a list of these, or a `.txt` file of them.
        output: The feature directory. Options that are omitted take the values of its last run.
        overwrite: Whether to replace files that were made with other options, or by another program.
        **options: Any of the following.
            encoder: A registered name, a hub id, or a local directory.
            mpp: µm per pixel: a number for the slides that store none, or a table with an mpp column,
                which overrides the stored value of the slides that it lists.
            tile_px: A tile's side in pixels. The default is the encoder's.
            tile_um: A tile's side in µm. The default is the encoder's.
            max_tiles: The maximum number of tiles per slide, which are sampled evenly.
            regions: The areas to tile: a GeoJSON file, or a directory of `<slide_id>.geojson`.
            scheduler: The address of a Dask scheduler to run on.
            device: "cpu", "cuda", "cuda:N" or "mps". The default is the best one available.

    Returns:
        One row per slide, with the columns slide_id, status, tiles and reason.

    Raises:
        InputError: An option is invalid or conflicts with the files in `output`, or no slide is supported.
    """
    requested_options = EmbedOptions.parse(options, "dyko embed")
    inputs = find_slide_inputs(slides)
    directory = FeatureDirectory(output, overwrite)
    results = {}
    with (
        open_status_writer(directory.path) as record_result,
        closing(_embed_slides(inputs, directory, requested_options)) as completed,
    ):
        for slide_id, result in completed:
            if result.status != "done" and directory.get_feature_path(slide_id).exists():
                result = replace(result, reason=f"{result.reason} Its earlier feature file was kept.")
            results[slide_id] = result
            record_result(slide_id, result)
    failures = {slide_id: result for slide_id, result in sorted(results.items()) if result.status != "done"}
    if all(result.status == "unsupported" for result in results.values()):
        suffix = (
            f" No other slide can be used either: see {directory.status_path}." if len(results) > 1 else ""
        )
        raise InputError(next(iter(failures.values())).reason + suffix)
    for slide_id, result in failures.items():
        logger.warning("%s: %s. %s", slide_id, result.status, result.reason)
    return build_status_table(results)


def _embed_slides(
    inputs: InputFiles, directory: FeatureDirectory, requested_options: EmbedOptions
) -> Generator[tuple[str, ExtractionResult]]:
    """Embed `inputs` into `directory`, and yield each slide id with its result."""
    options = directory.complete_options(requested_options)
    config = ExtractionConfig.from_options(options)
    slides, failures = inputs.inspect_slides(options, config, directory.stored_mpps)
    directory.create_jobs(slides, config)  # raises on most conflicts before an encoder is downloaded
    if not slides:
        yield from failures.items()
        return
    with create_runner(config.spec, options) as runner:
        jobs = directory.create_jobs(slides, replace(config, revision=runner.revision))
        with directory.acquire_lock(jobs, options.regions):
            # If the run is killed, these rows keep other commands from using the earlier files.
            if changed_ids := directory.find_changed_slides(jobs):
                update_status_file(directory.path, dict.fromkeys(changed_ids, INTERRUPTED))
            yield from failures.items()
            for job, result in run_jobs(runner, jobs):
                yield job.slide_id, result
