"""Checks that no test slide reaches a fit under another name: as a copy, a rescan or part of a bank."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from dyko.classifier.inputs import CachedBag
from dyko.cohort.duplicates import group_near_duplicates
from dyko.cohort.labels import SlideLabels
from dyko.core.errors import InputError, format_truncated_list
from dyko.evaluation.candidates import Candidate
from dyko.evaluation.folds import LabeledSlide
from dyko.knowledge.bank import ConceptBank


def merge_duplicate_patients(
    labels: SlideLabels, bags: Mapping[str, CachedBag]
) -> tuple[SlideLabels, list[str]]:
    """Return `labels` with one patient for slides whose `bags` are near duplicates, and a warning if any."""
    patients = dict(zip(labels.slide_ids, labels.patient_ids, strict=True))
    slide_ids = list(bags)
    first_indices = group_near_duplicates(
        [bag.signature for bag in bags.values()], [patients[slide_id] for slide_id in slide_ids]
    )
    merges = {
        patients[slide_id]: patients[slide_ids[first_index]]
        for slide_id, first_index in zip(slide_ids, first_indices, strict=True)
        if patients[slide_id] != patients[slide_ids[first_index]]
    }
    if not merges:
        return labels, []
    patient_ids = tuple(merges.get(patient, patient) for patient in labels.patient_ids)
    pairs = format_truncated_list(f"{patient} with {target}" for patient, target in merges.items())
    warning = (
        "Some slides are near duplicates, such as two scans of one section, so their patients were merged "
        f"and stay on one side of every split ({len(merges)}): {pairs}."
    )
    return replace(labels, patient_ids=patient_ids), [warning]


def check_leakage(
    fingerprints: Mapping[str, Collection[str]],
    slides: Mapping[str, LabeledSlide],
    candidates: Iterable[Candidate],
) -> None:
    """Refuse one slide under two patients, and a concept bank built from `slides`, by `fingerprints`."""
    id_by_fingerprint: dict[str, str] = {}
    for slide_id, slide_fingerprints in fingerprints.items():
        for fingerprint in slide_fingerprints:
            first_id = id_by_fingerprint.setdefault(fingerprint, slide_id)
            if slides[first_id].patient != slides[slide_id].patient:
                raise InputError(
                    f"{first_id} and {slide_id} are one slide under two names, so a fit could be tested on "
                    "its training data. Remove one from the table."
                )
    for bank_path in {candidate.concepts for candidate in candidates if candidate.concepts}:
        shared = ConceptBank.load(bank_path).fingerprints & id_by_fingerprint.keys()
        if leaked_ids := sorted({id_by_fingerprint[fingerprint] for fingerprint in shared}):
            raise InputError(
                f"{bank_path} was made from slides of the cohort under test: "
                f"{format_truncated_list(leaked_ids, 3)}. "
                "Build the bank from other slides, or remove these from the table."
            )
