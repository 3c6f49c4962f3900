"""What a predicted cohort shares with the model's training set, and whether that is known in full."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from dyko.classifier.estimator import Classifier
from dyko.classifier.inference import CohortPredictions
from dyko.classifier.training_patients import load_training_patients
from dyko.cohort.duplicates import find_near_duplicates

type OverlapStatus = Literal["excluded", "declared absent", "unverified"]


@dataclass(frozen=True)
class TrainingOverlap:
    """The cohort's `slide_ids` and the `patient_ids` that the model was trained on.

    `status` is "excluded" if `patient_ids` is complete, and "unverified" if it may not be.
    """

    slide_ids: frozenset[str] = frozenset()
    patient_ids: frozenset[str] = frozenset()
    status: OverlapStatus = "unverified"


def find_training_overlap(
    model: Classifier,
    cohort: CohortPredictions,
    patients: Mapping[str, str],
    labeled_ids: Collection[str],
    new_patients: bool,
) -> TrainingOverlap:
    """Find the training patients of `model` from their slides in `cohort`, and from the cache's record.

    Args:
        model: The fitted classifier.
        cohort: Its predictions.
        patients: The patient of each slide id whose patient is known.
        labeled_ids: The slides to score.
        new_patients: Whether the user declares that no patient was in training. It overrides the record.

    Returns:
        The overlap.
    """
    seen_ids = frozenset(slide_id for slide_id, prediction in cohort.predictions.items() if prediction.seen)
    located_ids = seen_ids & patients.keys()
    patient_ids = frozenset(patients[slide_id] for slide_id in located_ids)
    if new_patients:
        return TrainingOverlap(seen_ids, patient_ids, "declared absent")
    recorded_ids, header = load_training_patients(model), model.state_.header
    if header.training is None:  # the model does not say which fingerprints belong to one patient
        found = frozenset[str]().union(*(cohort.fingerprints[slide_id] for slide_id in located_ids))
        is_complete = found.issuperset(header.fingerprints)
    else:
        slides = header.training.slides
        indices = {cohort.predictions[slide_id].training_index for slide_id in located_ids}
        located = {slides[index].patient_index for index in indices if index is not None}
        is_complete = located == {slide.patient_index for slide in slides}
    has_patients = all(slide_id in patients for slide_id in labeled_ids)
    is_verified = not header.calibrated or (has_patients and (is_complete or recorded_ids is not None))
    return TrainingOverlap(
        seen_ids, patient_ids.union(recorded_ids or ()), "excluded" if is_verified else "unverified"
    )


def find_copies(cohort: CohortPredictions, labeled_ids: Collection[str]) -> set[str]:
    """Return those of `labeled_ids` that are copies or rescans of one with a lower id in `cohort`."""
    slide_ids, labeled = sorted(cohort.predictions), set(labeled_ids)
    pairs = find_near_duplicates([cohort.signatures[slide_id] for slide_id in slide_ids])
    copy_ids = {slide_ids[second] for first, second in pairs if slide_ids[first] in labeled}
    fingerprints: set[str] = set()
    for slide_id in filter(labeled.__contains__, slide_ids):
        if not fingerprints.isdisjoint(cohort.fingerprints[slide_id]):
            copy_ids.add(slide_id)
        fingerprints |= cohort.fingerprints[slide_id]
    return copy_ids & labeled
