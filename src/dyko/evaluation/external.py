"""External validation: a saved model's predictions, scored against the labels of another cohort."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from dyko.cohort.ids import parse_tcga_patient
from dyko.cohort.labels import SlideLabels
from dyko.core.errors import format_truncated_list
from dyko.evaluation.aggregation import aggregate_probabilities, relabel_focal_patients
from dyko.evaluation.bootstrap import average_draws
from dyko.evaluation.class_scores import compute_class_scores
from dyko.evaluation.diagnostics import generate_patient_notes
from dyko.evaluation.folds import LabeledSlide
from dyko.evaluation.intervals import compute_intervals
from dyko.evaluation.metrics import LEVELS, METRICS, ScoringUnits
from dyko.evaluation.overlap import TrainingOverlap
from dyko.evaluation.reliability import compute_reliability

PATIENT_COLUMNS = ("patient_id", "label", "slides", "prediction")
COHORT_SCORE_COLUMNS = ("level", "count", "metric", "value", "low", "high", "training_patients")
COHORT_CLASS_COLUMNS = ("level", "class", "metric", "value", "low", "high", "training_patients")
UNVERIFIED_NOTE = (
    "These scores are unverified: they may include patients that the model was trained on, and then they are "
    "too high. To exclude those patients, give each slide's patient, and add the training slides to the "
    "input and the table. If no patient was in training, set `new_patients`."
)


@dataclass(frozen=True, eq=False)
class CohortScores:
    """The scores of a labeled cohort. The tables are empty if no slide could be scored.

    Attributes:
        patients: `PATIENT_COLUMNS`, then p_<class>: a row for each scored patient and label.
        scores: `COHORT_SCORE_COLUMNS`, with 95% intervals, and NaN where a class is absent.
        class_scores: `COHORT_CLASS_COLUMNS`: each class's sensitivity, specificity and predictive values.
        notes: Which slides were excluded, and why.
        table: `scores` as text, with a row for each metric and a column for each level.
        reliability: The accuracy in each bin of confidence, by the title of each level.
    """

    patients: pd.DataFrame
    scores: pd.DataFrame
    class_scores: pd.DataFrame
    notes: tuple[str, ...]
    table: pd.DataFrame = field(default_factory=pd.DataFrame)
    reliability: Mapping[str, pd.DataFrame] = field(default_factory=dict)


def score_cohort(
    labels: SlideLabels,
    classes: Sequence[str],
    probabilities: Mapping[str, ArrayLike],
    overlap: TrainingOverlap,
    copy_ids: Collection[str] = (),
    focal_classes: Collection[int] = (),
) -> CohortScores:
    """Score one model's predictions per slide and per patient.

    Args:
        labels: The cohort's labels and patients.
        classes: The model's classes.
        probabilities: A row (classes,) for each slide id that has a prediction.
        overlap: The slides and patients that the model was trained on, which are excluded.
        copy_ids: Slides that repeat another slide, which are excluded.
        focal_classes: The indices of the classes for which one positive slide makes a positive patient.

    Returns:
        The patients' predictions, the scores and the notes.
    """
    slides, notes = _select_scorable_slides(labels, classes, probabilities, overlap, copy_ids)
    patient_slides = relabel_focal_patients(slides, [classes[index] for index in focal_classes])
    patient_keys = {slide.id: (slide.patient, slide.label) for slide in patient_slides}
    patients = build_patient_table(patient_keys, classes, probabilities, focal_classes)
    if not slides:
        return CohortScores(
            patients,
            pd.DataFrame(columns=list(COHORT_SCORE_COLUMNS)),
            pd.DataFrame(columns=list(COHORT_CLASS_COLUMNS)),
            (*notes, "No labeled slide is left to score."),
        )
    if absent_classes := sorted(set(classes) - {slide.label for slide in slides}):
        notes.append(
            f"No slide of class {format_truncated_list(absent_classes)} was scored: "
            "AUC, F1 and balanced accuracy are missing."
        )

    slide_ids = [slide.id for slide in slides]
    slide_probabilities = np.array([probabilities[slide_id] for slide_id in slide_ids], float)
    is_unverified = overlap.status == "unverified"
    score_rows, class_tables, text_columns, reliability = [], [], {}, {}
    for level in LEVELS:
        units = ScoringUnits(level, patient_slides if level == "patient" else slides, classes)
        predictions = [units.aggregate_predictions(slide_ids, slide_probabilities, focal_classes)]
        scores = compute_intervals(average_draws(units, predictions))
        score_rows += [
            (level, len(units.ids), metric, *score, overlap.status) for metric, score in scores.items()
        ]
        class_tables.append(compute_class_scores(units, predictions).assign(level=level))
        title = f"per {level} ({len(units.ids)}){', unverified' * is_unverified}"
        text_columns[title] = {METRICS[metric]: score.format_text() for metric, score in scores.items()}
        reliability[title] = compute_reliability(units, predictions)
    class_scores = pd.concat(class_tables, ignore_index=True).assign(training_patients=overlap.status)
    return CohortScores(
        patients,
        pd.DataFrame(score_rows, columns=list(COHORT_SCORE_COLUMNS)),
        class_scores[list(COHORT_CLASS_COLUMNS)],
        (*notes, *generate_patient_notes(labels), *[UNVERIFIED_NOTE] * is_unverified),
        pd.DataFrame(text_columns),
        reliability,
    )


def build_patient_table(
    patient_keys: Mapping[str, tuple[str, str]],
    classes: Sequence[str],
    probabilities: Mapping[str, ArrayLike],
    focal_classes: Collection[int],
) -> pd.DataFrame:
    """Return a row for each (patient, label) in `patient_keys`, from the `probabilities` of its slide ids."""
    columns = [*PATIENT_COLUMNS, *(f"p_{label}" for label in classes)]
    if not patient_keys:
        return pd.DataFrame(columns=columns)
    index_by_key = {key: index for index, key in enumerate(sorted(set(patient_keys.values())))}
    indices = np.array([index_by_key[key] for key in patient_keys.values()])
    slide_rows = np.array([probabilities[slide_id] for slide_id in patient_keys], float)
    patient_rows = aggregate_probabilities(slide_rows, indices, focal_classes)
    rows = [
        (*key, slide_count, classes[row.argmax()], *row)
        for key, slide_count, row in zip(index_by_key, np.bincount(indices), patient_rows, strict=True)
    ]
    return pd.DataFrame(rows, columns=columns)


def _select_scorable_slides(
    labels: SlideLabels,
    classes: Sequence[str],
    predicted_ids: Collection[str],
    overlap: TrainingOverlap,
    copy_ids: Collection[str],
) -> tuple[list[LabeledSlide], list[str]]:
    """Return the slides of `labels` that may be scored, and a note for each reason of exclusion."""
    slides = list(
        map(
            LabeledSlide, labels.slide_ids, labels.labels, labels.patient_ids, labels.patient_ids, strict=True
        )
    )
    # Barcodes identify a training patient even if the table spells patients in another way.
    barcodes = set(filter(None, map(parse_tcga_patient, overlap.slide_ids))) | overlap.patient_ids
    unknown_classes = sorted(set(labels.classes) - set(classes))
    excluded_by_reason = {
        "the model was trained on them": overlap.slide_ids,
        "the model was trained on their patients": {
            slide.id
            for slide in slides
            if slide.patient in overlap.patient_ids or parse_tcga_patient(slide.id) in barcodes
        },
        "they are copies of other slides in the table": set(copy_ids),
        "they have no prediction": set(labels.slide_ids) - set(predicted_ids),
        f"the model knows {format_truncated_list(classes)}, not {format_truncated_list(unknown_classes)}": {
            slide.id for slide in slides if slide.label in unknown_classes
        },
    }
    notes = []
    for reason, slide_ids in excluded_by_reason.items():
        if excluded := [slide.id for slide in slides if slide.id in slide_ids]:
            notes.append(
                f"Slides not scored, since {reason} ({len(excluded)}): {format_truncated_list(excluded, 3)}."
            )
            slides = [slide for slide in slides if slide.id not in slide_ids]
    return slides, notes
