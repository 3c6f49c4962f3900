"""A patient's prediction and label, from those of the patient's slides."""

from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from dyko.evaluation.folds import LabeledSlide


def aggregate_probabilities(
    probabilities: NDArray[np.float64],
    patient_indices: NDArray[np.int64],
    focal_classes: Collection[int] = (),
) -> NDArray[np.float64]:
    """Combine slides into patients: by the mean, except that one positive slide makes a positive patient.

    Args:
        probabilities: The slides' probabilities (slides, classes).
        patient_indices: Each slide's patient (slides,). Every index up to the largest must occur.
        focal_classes: The indices of the classes whose lesions may be absent from a patient's other slides.

    Returns:
        Probabilities (patients, classes). With focal classes, a patient has those of its most positive
        slide, unless every slide is negative and several other classes remain to be distinguished.
    """
    slide_counts = np.bincount(patient_indices)
    sums = np.zeros((len(slide_counts), probabilities.shape[1]))
    np.add.at(sums, patient_indices, probabilities)
    means = sums / slide_counts[:, None]
    is_focal = np.isin(np.arange(probabilities.shape[1]), list(focal_classes))
    if is_focal.all() or not is_focal.any():
        return means
    margins = probabilities[:, is_focal].max(1) - probabilities[:, ~is_focal].max(1)
    top_indices = np.lexsort((margins, patient_indices))[slide_counts.cumsum() - 1]
    use_top_slide = (margins[top_indices] > 0) | ((~is_focal).sum() == 1)
    return np.where(use_top_slide[:, None], probabilities[top_indices], means)


def relabel_focal_patients(
    slides: Sequence[LabeledSlide], focal_labels: Collection[str]
) -> list[LabeledSlide]:
    """Give the negative `slides` of a patient who has a slide with one of `focal_labels` that label."""
    labels = {slide.patient: slide.label for slide in sorted(slides) if slide.label in focal_labels}
    return [
        slide if slide.label in focal_labels else slide._replace(label=labels.get(slide.patient, slide.label))
        for slide in slides
    ]
