"""The unlabeled slides that a draw may use: none that is related to its test or validation slides."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from dyko.classifier.inputs import CachedBag
from dyko.cohort.duplicates import find_near_duplicates
from dyko.cohort.ids import parse_tcga_patient
from dyko.cohort.labels import LabelTable, SlideLabels, read_label_rows
from dyko.core.errors import InputError, format_truncated_list
from dyko.core.progress import suppress_logs
from dyko.evaluation.folds import Draw, LabeledSlide
from dyko.evaluation.sites import parse_barcode_site, uses_barcode_sites


@dataclass(frozen=True)
class CohortLinks:
    """How one unlabeled slide is related to the labeled cohort."""

    copy_ids: frozenset[str]  # the cohort's slides that it is, or is a near duplicate of
    patients: frozenset[str]  # the cohort's patients that it belongs to
    groups: frozenset[str]  # its values of the held-out column


def select_unlabeled(
    links: Mapping[str, CohortLinks], slides: Mapping[str, LabeledSlide], draw: Draw
) -> list[str]:
    """Return the ids in `links` that are neither training slides of `draw` nor from its held-out patients."""
    patients = {slides[slide_id].patient for slide_id in draw.test + draw.validation}
    groups, training_ids = {slides[slide_id].group for slide_id in draw.test}, set(draw.train)
    return [
        slide_id
        for slide_id, link in links.items()
        if link.patients.isdisjoint(patients)
        and link.groups.isdisjoint(groups)
        and link.copy_ids.isdisjoint(training_ids)
    ]


def link_unlabeled_slides(
    bags: Mapping[str, CachedBag],
    cohort_bags: Mapping[str, CachedBag],
    slides: Mapping[str, LabeledSlide],
    labels: SlideLabels,
    table: LabelTable,
    holdout_column: str | None,
) -> tuple[dict[str, CohortLinks], list[str]]:
    """Relate each of the unlabeled `bags` to the cohort's `slides`, by content, table row and barcode.

    A slide whose patient or held-out group is unknown might belong to a test set, so it is excluded with a
    warning. `labels` is what `table` gave for the cohort, before any patients were merged.
    """
    copies = _find_copies(bags, cohort_bags)
    row_patients, row_groups = _read_table_rows(table, {*bags, *labels.slide_ids}, labels, holdout_column)
    patients_by_name = defaultdict(set)
    for slide_id, patient in zip(labels.slide_ids, labels.patient_ids, strict=True):
        if slide_id in slides:
            for name in filter(None, (patient, parse_tcga_patient(slide_id))):
                patients_by_name[name].add(slides[slide_id].patient)
    links = {}
    for slide_id in bags:
        related = [slides[other] for other in (*copies[slide_id], slide_id) if other in slides]
        names = {*filter(None, (row_patients.get(slide_id), parse_tcga_patient(slide_id)))}
        patients = {slide.patient for slide in related}.union(*(patients_by_name[name] for name in names))
        groups = {*filter(None, (row_groups.get(slide_id), *(slide.group for slide in related)))}
        if (related or names or labels.patient_source == "slide") and (groups or not holdout_column):
            links[slide_id] = CohortLinks(frozenset(copies[slide_id]), frozenset(patients), frozenset(groups))
    unknown_ids = [slide_id for slide_id in bags if slide_id not in links]
    if not unknown_ids:
        return links, []
    columns = f"patient and {holdout_column}" if holdout_column else "patient"
    problem = (
        f"The table does not give the {columns} of {len(unknown_ids)} unlabeled slides, which might belong "
        f"to a test set: {format_truncated_list(unknown_ids, 3)}."
    )
    fix = f"Add a row for each, with its {columns} and an empty label."
    if not links:
        raise InputError(f"{problem} {fix}")
    return links, [f"{problem} They were not used. {fix}"]


def _find_copies(bags: Mapping[str, CachedBag], cohort_bags: Mapping[str, CachedBag]) -> dict[str, set[str]]:
    """Return the ids in `cohort_bags` of the copies and near duplicates of each of `bags`."""
    ids_by_fingerprint = defaultdict(set)
    for slide_id, bag in cohort_bags.items():
        for fingerprint in bag.fingerprints:
            ids_by_fingerprint[fingerprint].add(slide_id)
    copies = {
        slide_id: set[str]().union(*(ids_by_fingerprint[fingerprint] for fingerprint in bag.fingerprints))
        for slide_id, bag in bags.items()
    }
    # Exact copies are left out: a rescan is recognized by the distance to its neighbors.
    other_ids, cohort_ids = [slide_id for slide_id in bags if not copies[slide_id]], list(cohort_bags)
    signatures = [bags[slide_id].signature for slide_id in other_ids]
    for index, cohort_index in find_near_duplicates(
        signatures, [bag.signature for bag in cohort_bags.values()]
    ):
        copies[other_ids[index]].add(cohort_ids[cohort_index])
    return copies


def _read_table_rows(
    table: LabelTable, slide_ids: Collection[str], labels: SlideLabels, holdout_column: str | None
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the known patients of `slide_ids`, and their known values of `holdout_column`."""
    with suppress_logs():  # reading the labels logged the same notes
        slide_table, rows = read_label_rows(table, slide_ids)
    row_ids = [slide_table.match_id(name) or "" for name in rows["name"]]
    patients = dict(zip(row_ids, rows["patient"], strict=True)) if "patient" in rows else {}
    if not holdout_column:
        return patients, {}
    if holdout_column == "site" and uses_barcode_sites(labels):
        return patients, {slide_id: parse_barcode_site(slide_id) for slide_id in slide_ids}
    groups = slide_table.frame[slide_table.resolve_column(holdout_column)]
    return patients, dict(zip(row_ids, groups, strict=True))
