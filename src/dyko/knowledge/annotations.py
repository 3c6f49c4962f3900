"""Read annotated example tissue, which a label table or QuPath regions name, into a concept bank."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from dyko.cohort.bag import Bag
from dyko.cohort.features import read_bag
from dyko.cohort.labels import LabelTable, read_labels
from dyko.core.errors import InputError, format_truncated_list
from dyko.core.files import StrPath
from dyko.core.progress import logger, track_progress
from dyko.embedding.config import EmbedOptions
from dyko.embedding.inputs import InputFiles, load_inputs
from dyko.embedding.inspection import find_region_files
from dyko.embedding.provenance import resolve_space
from dyko.knowledge.bank import ConceptBank
from dyko.knowledge.examples import ExampleBankBuilder
from dyko.knowledge.mark_files import read_bounds_offset
from dyko.knowledge.names import normalize_name
from dyko.slides.regions import Region, read_regions

type SlideAnnotation = str | list[Region]  # one name for the whole slide, or named regions


def build_annotated_bank(
    inputs: InputFiles, labels: LabelTable | StrPath | None, options: EmbedOptions, size: int
) -> tuple[ConceptBank, dict[str, str]]:
    """Return a bank from `inputs` named by `labels`, or else by `options.regions`, and errors by slide id."""
    annotations, failures = (
        _read_region_annotations(inputs, options)
        if labels is None
        else (_read_table_annotations(inputs, labels), {})
    )
    loaded = load_inputs(
        inputs.select(annotations),
        options if inputs.are_slides else options.model_copy(update={"regions": None}),
    )
    failures |= {slide_id: failure.reason for slide_id, failure in loaded.failures.items()}
    builder, resolve_cached_space = ExampleBankBuilder(), cache(resolve_space)
    for slide_id, file in track_progress(loaded.files.items(), "Reading examples", len(loaded.files)):
        annotation = annotations[slide_id]
        try:
            bag = read_bag(file, slide_id)
            selections = (
                {annotation: slice(None)}
                if isinstance(annotation, str)
                else compute_region_masks(bag, annotation)
            )
        except InputError as error:
            failures[slide_id] = str(error)
        else:
            builder.add_bag(
                replace(bag, origin=resolve_cached_space(bag.origin, options.encoder)), selections
            )
    if failures.keys() >= annotations.keys():
        reasons = (f"{slide_id}: {reason}" for slide_id, reason in failures.items())
        raise InputError(f"No example can be used. {format_truncated_list(reasons, 3)}")
    for slide_id, reason in sorted(failures.items()):
        logger.warning("Skipped %s: %s", slide_id, reason)
    bank = builder.build(size)
    _warn_about_empty_regions(annotations, bank)
    return bank, failures


def compute_region_masks(bag: Bag, regions: Sequence[Region]) -> dict[str, NDArray[np.bool_]]:
    """Return a mask (N,) of `bag` by name. A tile takes the name of the smallest region around its center."""
    geometry = bag.get_pixel_geometry()
    if geometry is None:
        raise InputError("Its features have no tile coordinates in pixels. Pass the slide instead.")
    corners, tile_side = geometry
    centers = corners + tile_side / 2
    contents = [(region.name, np.flatnonzero(region.contains(centers))) for region in regions if region.name]
    tile_names = np.full(len(centers), "", dtype=object)
    for name, indices in sorted(contents, key=lambda pair: -len(pair[1])):
        tile_names[indices] = name
    masks = {name: tile_names == name for name in sorted(set(tile_names)) if _is_concept_name(name)}
    if not masks:
        raise InputError("No tile's center lies in a named region. Classify the regions, or enlarge them.")
    return masks


def _is_concept_name(name: str) -> bool:
    """Return whether `name` is neither empty nor one of QuPath's ignored classes, which end in *."""
    return bool(name) and not name.endswith("*")


def _read_table_annotations(inputs: InputFiles, table: LabelTable | StrPath) -> Mapping[str, SlideAnnotation]:
    labels = read_labels(table, inputs.files, needs_patients=False)
    if labels.unlabeled_ids:
        logger.info("Not used, since the table lacks them: %s.", format_truncated_list(labels.unlabeled_ids))
    return dict(zip(labels.slide_ids, labels.labels, strict=True))


def _read_region_annotations(
    inputs: InputFiles, options: EmbedOptions
) -> tuple[Mapping[str, SlideAnnotation], dict[str, str]]:
    """Return the regions of `inputs` with one spelling of each name, and errors by slide id."""
    region_files = find_region_files(options.regions, inputs.files)
    if unannotated_ids := sorted(inputs.files.keys() - region_files.keys()):
        logger.info("Not used, since they have no regions: %s.", format_truncated_list(unannotated_ids))
    if not inputs.are_slides:
        logger.info(
            "Regions are measured from the image's corner. For MIRAX or Leica scans, pass the slides."
        )
    annotations: dict[str, SlideAnnotation] = {}
    spellings: dict[str, str] = {}
    failures = {}
    for slide_id, file in sorted(region_files.items()):
        try:
            regions = read_regions(file, read_bounds_offset(inputs, slide_id))
        except InputError as error:
            failures[slide_id] = str(error)
        else:
            annotations[slide_id] = [
                replace(region, name=spellings.setdefault(normalize_name(region.name), region.name.strip()))
                for region in regions
            ]
    return annotations, failures


def _warn_about_empty_regions(annotations: Mapping[str, SlideAnnotation], bank: ConceptBank) -> None:
    region_names = {
        region.name for regions in annotations.values() if not isinstance(regions, str) for region in regions
    }
    if missing := sorted(filter(_is_concept_name, region_names.difference(bank.names or ()))):
        logger.warning("No tile's center lies in a region named %s.", format_truncated_list(missing))
