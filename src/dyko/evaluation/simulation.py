"""Simulated labeling: a user labels the slides that `dyko suggest` picks from a fold's training pool."""

from collections.abc import Mapping, Sequence

from dyko.classifier.inputs import CachedBag
from dyko.classifier.selection import compute_similarity, rank_bags
from dyko.evaluation.folds import LabeledSlide


def simulate_labeling(
    pool: Sequence[LabeledSlide], bags: Mapping[str, CachedBag], patient_count: int
) -> list[str]:
    """Return the patients of `pool` in the order in which they would be labeled.

    Each round suggests as many patients as there are classes, and reveals only their labels. It stops at
    `patient_count` patients, or later if a class has not been found by then.
    """
    similarity = compute_similarity([bags[slide.id] for slide in pool])
    classes, pool_patients = {slide.label for slide in pool}, [slide.patient for slide in pool]
    patients: list[str] = []
    while True:
        labeled_patients = set(patients)
        labels = [slide.label if slide.patient in labeled_patients else None for slide in pool]
        if len(patients) >= min(patient_count, len(set(pool_patients))) and classes <= set(labels):
            return patients
        suggestions = rank_bags(similarity, labels, len(classes), pool_patients)
        patients += [pool_patients[suggestion.index] for suggestion in suggestions]


def select_labeled_slides(
    pool: Sequence[LabeledSlide], patients: Sequence[str], patient_count: int
) -> tuple[str, ...]:
    """Return the slides in `pool` of the first `patient_count` `patients`, and more if a class is absent."""
    ranks = {patient: rank for rank, patient in enumerate(patients)}
    slides = [slide for slide in pool if slide.patient in ranks]
    for label in {slide.label for slide in slides}:
        first_rank = min(ranks[slide.patient] for slide in slides if slide.label == label)
        patient_count = max(patient_count, first_rank + 1)
    return tuple(slide.id for slide in slides if ranks[slide.patient] < patient_count)
