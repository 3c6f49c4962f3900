"""Load the cohort of an evaluation: embed and read its slides, check them, and fix the design."""

from dataclasses import dataclass

from dyko.classifier.feature_scale import check_feature_scales
from dyko.classifier.inputs import CachedBag, merge_bag_origins
from dyko.cohort.labels import LabelTable, SlideLabels, read_labels
from dyko.core.errors import InputError
from dyko.core.progress import logger, suppress_logs
from dyko.embedding.config import EmbedOptions
from dyko.embedding.confounding import require_unconfounded_extraction
from dyko.embedding.status import ExtractionResult
from dyko.evaluation.candidates import Candidate
from dyko.evaluation.design import Design, DesignConfig, build_design
from dyko.evaluation.leakage import check_leakage, merge_duplicate_patients
from dyko.evaluation.sources import BagInputs, BagSource, LoadedBags, read_bags
from dyko.evaluation.unlabeled import CohortLinks, link_unlabeled_slides


@dataclass(frozen=True)
class Cohort:
    table: LabelTable
    labels: SlideLabels  # with the patients of the table; `design` has them after merging duplicates
    design: Design
    loaded: LoadedBags  # the slides of `design`, in its order


def load_cohort(
    inputs: BagInputs,
    table: LabelTable,
    labels: SlideLabels,
    design: Design,
    config: DesignConfig,
    options: EmbedOptions,
    candidates: list[Candidate],
) -> Cohort:
    """Read the slides of `design`, and rebuild it if slides fail or turn out to be near duplicates."""
    sources, failures = inputs.load_sources(labels.slide_ids, options)
    warnings = _report_failures(failures)
    if not sources:
        raise InputError("No labeled slide could be embedded or read. Fix the errors, and run again.")
    if failures:
        with suppress_logs():
            labels = read_labels(table, sources, skip_missing=True)
        design = build_design(labels, config)
    sources = {slide_id: sources[slide_id] for slide_id in design.slides}
    bags = read_bags(sources, options.device)

    merge_bag_origins(bags.values(), options.encoder)
    check_leakage({slide_id: bag.fingerprints for slide_id, bag in bags.items()}, design.slides, candidates)
    slide_labels = [slide.label for slide in design.slides.values()]
    check_feature_scales(list(bags.values()), slide_labels)
    require_unconfounded_extraction([bag.origin for bag in bags.values()], slide_labels)
    merged_labels, merge_warnings = merge_duplicate_patients(labels, bags)
    if merge_warnings:
        logger.warning("%s", *merge_warnings)
        design = build_design(merged_labels, config)
    return Cohort(table, labels, design, LoadedBags(sources, bags, failures, warnings + merge_warnings))


def load_unlabeled(
    inputs: BagInputs, cohort: Cohort, holdout_column: str | None, options: EmbedOptions
) -> tuple[LoadedBags, dict[str, CohortLinks]]:
    """Read the unlabeled `inputs`, and return those that can be related to `cohort`, with their links."""
    sources, failures = inputs.load_sources(inputs.slide_ids, options)
    try:
        bags = read_bags(sources, options.device, cohort.loaded)
    except InputError:  # an unreadable labeled file is refused, but a pool does not need every file
        failures |= _find_unreadable(sources)
        sources = {slide_id: source for slide_id, source in sources.items() if slide_id not in failures}
        bags = read_bags(sources, options.device, cohort.loaded)
    warnings = _report_failures(failures)
    merge_bag_origins([*cohort.loaded.bags.values(), *bags.values()], options.encoder)
    links, link_warnings = link_unlabeled_slides(
        bags, cohort.loaded.bags, cohort.design.slides, cohort.labels, cohort.table, holdout_column
    )
    if link_warnings:
        logger.warning("%s", *link_warnings)
    sources = {slide_id: sources[slide_id] for slide_id in links}
    bags = {slide_id: bags[slide_id] for slide_id in links}
    return LoadedBags(sources, bags, failures, warnings + link_warnings), links


def _find_unreadable(sources: dict[str, BagSource]) -> dict[str, ExtractionResult]:
    failures = {}
    for slide_id, source in sources.items():
        try:
            CachedBag(source)
        except InputError as error:
            failures[slide_id] = ExtractionResult.from_error(error)
    return failures


def _report_failures(failures: dict[str, ExtractionResult]) -> list[str]:
    warnings = [
        f"Excluded {slide_id}: {failure.status}. {failure.reason}" for slide_id, failure in failures.items()
    ]
    for warning in warnings:
        logger.warning("%s", warning)
    return warnings
