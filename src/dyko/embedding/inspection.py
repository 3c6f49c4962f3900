"""Inspection of slide headers, which finds unusable slides before an encoder is loaded."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import isclose
from pathlib import Path

import pandas as pd

from dyko.cohort.discovery import index_by_slide_id, walk_files
from dyko.cohort.ids import create_id_matcher
from dyko.cohort.metadata import Area
from dyko.cohort.slide_table import read_mpp_table
from dyko.core.errors import InputError, format_truncated_list
from dyko.core.files import require_path
from dyko.core.prefetch import prefetch_map
from dyko.core.progress import logger, track_progress
from dyko.embedding.config import EmbedOptions, ExtractionConfig, InheritedOptions
from dyko.embedding.status import ExtractionResult
from dyko.slides.discovery import list_slide_files
from dyko.slides.fingerprint import compute_fingerprint, compute_regions_digest
from dyko.slides.opening import open_slide
from dyko.slides.regions import read_regions
from dyko.slides.resolution import MAX_MPP, MIN_MPP
from dyko.slides.tiling import compute_tile_side

INSPECTION_THREAD_COUNT = 4  # on a network file system, inspection is I/O-bound


@dataclass(frozen=True)
class SlideInfo:
    """A slide that can be tiled, with every property that its features depend on."""

    path: Path
    fingerprint: str
    mpp: float
    regions: Path | None
    regions_digest: str  # empty without regions
    size_bytes: int
    note: str
    area: Area = "tissue"


def inspect_slides(
    slides: Mapping[str, Path],
    options: EmbedOptions,
    config: ExtractionConfig | None = None,
    stored_mpps: Mapping[str, float] | None = None,
) -> tuple[dict[str, SlideInfo], dict[str, ExtractionResult]]:
    """Return the usable `slides` and the failures, by slide id.

    `config` is that of `options`, if already resolved. `stored_mpps` has earlier runs' scales by fingerprint.
    """
    tiling = (config or ExtractionConfig.from_options(options)).tiling
    given_mpps, region_files = resolve_mpps(options.mpp, slides), _resolve_region_files(options, slides)

    def inspect_slide(slide_id: str) -> SlideInfo | ExtractionResult:
        path = slides[slide_id].absolute()
        given_mpp, region_file = given_mpps.get(slide_id), region_files.get(slide_id)
        try:
            fingerprint = compute_fingerprint(path)
            # A row of a table names this slide, and an earlier run may have been given one.
            earlier_mpp = (stored_mpps or {}).get(fingerprint)
            override_mpp = (None if isinstance(options.mpp, float) else given_mpp) or earlier_mpp
            with open_slide(path, override_mpp or given_mpp, override_mpp=bool(override_mpp)) as slide:
                if slide.stored_mpp is None and given_mpp:
                    slide = replace(slide, mpp=given_mpp)
                elif earlier_mpp and f" {earlier_mpp:.3g} µm" in (slide.resolution_problem or ""):
                    slide = replace(slide, mpp=None)  # version 1 used the value that is now rejected
                tile_side = compute_tile_side(slide, tiling)
            assert slide.mpp
            logger.debug("%s: %g µm per pixel, tile side %d px, %s", slide_id, slide.mpp, tile_side, path)
            notes = []
            if slide.stored_mpp and not isclose(slide.stored_mpp, slide.mpp, rel_tol=0.01):
                notes.append(
                    f"The given {slide.mpp:.4g} µm per pixel was used, not its stored {slide.stored_mpp:.4g}."
                )
            elif given_mpp and not isclose(given_mpp, slide.mpp, rel_tol=0.01):
                notes.append(
                    f"Its stored {slide.mpp:.4g} µm per pixel was used, not the given {given_mpp:g}. "
                    "To override it, set `mpp` to a table that lists this slide."
                )
            if options.regions and not region_file:
                notes.append("It has no regions file, so all its tissue was used.")
            size_bytes = sum(file.stat().st_size for file in list_slide_files(path))
            regions = read_regions(region_file) if region_file else ()
            digest = compute_regions_digest(region_file) if region_file else ""
            if any(region.is_ignored and region.name != "Ignore*" for region in regions):
                digest += "-2"  # version 1 tiled these regions, so its files and cache keys must not match
            area: Area = "tissue" if all(region.is_ignored for region in regions) else "regions"
            note = " ".join(notes)
            return SlideInfo(path, fingerprint, slide.mpp, region_file, digest, size_bytes, note, area)
        except (InputError, OSError) as error:
            return ExtractionResult.from_error(error)

    usable: dict[str, SlideInfo] = {}
    failures: dict[str, ExtractionResult] = {}
    results = prefetch_map(inspect_slide, slides, INSPECTION_THREAD_COUNT)
    for slide_id, result in zip(slides, track_progress(results, "Opening slides", len(slides)), strict=True):
        if isinstance(result, ExtractionResult):
            failures[slide_id] = result
            continue
        usable[slide_id] = result
        if result.note:
            logger.warning("%s: %s", slide_id, result.note)
    return usable, failures


def resolve_mpps(mpp: float | Path | pd.DataFrame | None, slides: Mapping[str, Path]) -> dict[str, float]:
    """Return the µm per pixel that `mpp`, a number or a table, gives for each of `slides`."""
    if mpp is None:
        return {}
    if isinstance(mpp, Path) and not mpp.expanduser().is_file():
        raise InputError(f"`mpp` is {mpp}, which is neither a number, such as 0.5, nor a table.")
    mpps = dict.fromkeys(slides, mpp) if isinstance(mpp, float | int) else read_mpp_table(mpp, slides)
    if out_of_range := sorted({value for value in mpps.values() if not MIN_MPP <= value <= MAX_MPP}):
        raise InputError(
            f"`mpp` gives {format_truncated_list(out_of_range)} µm per pixel, expected {MIN_MPP:g} to "
            f"{MAX_MPP:g}. Scans have about 0.5 at 20×, 0.25 at 40×."
        )
    return mpps


def find_region_files(path: Path | None, slides: Mapping[str, Path]) -> dict[str, Path]:
    """Return the GeoJSON files at `path` by slide id. The only file of a single slide may have any name."""
    if path is None or not slides:
        return {}
    root = require_path(path).absolute()
    if root.is_file() and len(slides) == 1:
        return dict.fromkeys(slides, root)
    if not (files := _match_region_files(root, slides)):
        raise InputError(f"{path} contains no regions for these slides. Name each file <slide_id>.geojson.")
    return files


def _resolve_region_files(options: EmbedOptions, slides: Mapping[str, Path]) -> dict[str, Path]:
    digests = options.regions_digests if isinstance(options, InheritedOptions) else None
    if options.regions is None or digests is None:
        return find_region_files(options.regions, slides)
    root, matched_by_digest = options.regions, {}
    if root.is_file():  # it may have any name, and applies only to the slide that it was given for
        digest = compute_regions_digest(root)
        matched_by_digest = {
            slide_id: root for slide_id in slides if digests.get(slide_id, "").startswith(digest)
        }
    return matched_by_digest | _match_region_files(root, slides)


def _match_region_files(path: Path, slides: Mapping[str, Path]) -> dict[str, Path]:
    match_id = create_id_matcher(slides)
    files = [file for file in walk_files(path) if file.suffix.lower() in (".geojson", ".json")]
    return index_by_slide_id((slide_id, file) for file in files if (slide_id := match_id(file.stem)))
