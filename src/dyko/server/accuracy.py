"""The two estimates of a model's accuracy: on the blinded test set, and by cross-validation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import isnan

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax

from dyko.evaluation.array_scores import score_arrays
from dyko.evaluation.metrics import METRICS
from dyko.server.entries import Snapshot
from dyko.server.project import format_count
from dyko.server.trainer import NamedModel, TrainerState

DISPLAYED_METRICS = ("accuracy", "balanced_accuracy", "auc")


@dataclass(frozen=True)
class MetricScore:
    metric: str
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Estimate:
    notes: list[str]
    scores: list[MetricScore] = field(default_factory=list)
    slide_count: int = 0
    patient_count: int = 0


def estimate_test_accuracy(snapshot: Snapshot, state: TrainerState) -> Estimate:
    """Score the model of `state` on the labeled test slides, and count those that cannot be scored."""
    model, slide_ids, notes = state.model, sorted(snapshot.test_slides), []
    if not slide_ids or model is None:
        return Estimate(["There is no model yet."] if slide_ids else [])
    training_slides = model.training_set.slides if model.training_set else []
    if state.activity or any(snapshot.is_held_out(entry.slide.id) for entry in training_slides):
        return Estimate(["The model is being updated."])
    predictions = {key: entry for key, entry in state.predictions.items() if entry.model_title == model.title}
    seen_patients = {
        snapshot.get_patient_id(key) for key, entry in predictions.items() if entry.prediction.seen
    }
    exclusions: dict[str, Callable[[str], bool]] = {
        "no label yet": lambda key: key not in snapshot.labels,
        "no prediction": lambda key: key not in predictions,
        "a copy or another slide of the patient is in training": (
            lambda key: snapshot.get_patient_id(key) in seen_patients
        ),
    }
    for reason, is_excluded in exclusions.items():
        if excluded_count := sum(map(is_excluded, slide_ids)):
            notes.append(f"Not scored ({reason}): {format_count(excluded_count, 'test slide')}.")
            slide_ids = [key for key in slide_ids if not is_excluded(key)]
    if all(snapshot.get_patient_id(key) == key for key in snapshot.test_slides):
        notes.append("Each slide counts as a patient. If patients have several slides, import their table.")
    labels = [snapshot.labels[key].name for key in slide_ids]
    # The model gives probability 0 to a class that it has not learned, so those slides count as errors.
    unknown_classes = sorted(set(labels) - set(model.classes))
    if unknown_classes:
        notes.append(f"No training slide is labeled {', '.join(unknown_classes)}, so those count as errors.")
    probabilities = [
        np.pad(predictions[key].prediction.probabilities, (0, len(unknown_classes))) for key in slide_ids
    ]
    patient_ids = list(map(snapshot.get_patient_id, slide_ids))
    return _score_slides(labels, probabilities, model.classes + unknown_classes, patient_ids, notes, False)


def estimate_holdout_accuracy(model: NamedModel | None) -> Estimate:
    """Score the predictions that `model` made for each training slide with its patient held out."""
    if model is None or model.training_set is None:
        return Estimate(["It needs a model of this project's labels."])
    rows = [
        (slide.label, slide.patient_id, softmax(logits))
        for slide, logits in zip(model.training_set.slides, model.classifier.holdout_logits_, strict=True)
        if slide.label and np.isfinite(logits).all()
    ]
    if {label.name for label, _, _ in rows} != set(model.classes):
        return Estimate(["It needs at least two labeled patients in each class."])
    labels, patient_ids, probabilities = zip(*rows, strict=True)
    sources = [label.source for label in labels]
    notes = [
        f"{sources.count(source)} of {len(labels)} labels {text}."
        for source, text in (
            ("suggested", "are of suggested slides, which are not chosen at random"),
            ("assisted", "were given with a prediction in view, which can sway them toward the model"),
        )
        if source in sources
    ]
    names = [label.name for label in labels]
    return _score_slides(names, probabilities, model.classes, patient_ids, notes, True)


def _score_slides(
    labels: Sequence[str],
    probabilities: ArrayLike,
    classes: Sequence[str],
    patient_ids: Sequence[str],
    notes: list[str],
    cross_validated: bool,
) -> Estimate:
    if not labels:
        return Estimate(notes)
    scores = score_arrays(labels, probabilities, classes, patient_ids, cross_validated=cross_validated).scores
    available = [
        MetricScore(METRICS[key], *scores[key]) for key in DISPLAYED_METRICS if not isnan(scores[key].value)
    ]
    if len(available) < len(DISPLAYED_METRICS):
        notes = [*notes, "Balanced accuracy and AUC need a scored slide of each class."]
    return Estimate(notes, available, len(labels), len(set(patient_ids)))
