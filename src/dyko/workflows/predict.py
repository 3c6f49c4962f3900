"""`dyko predict`: apply a model to slides, and write a CSV row for each."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from dyko.classifier.confidence import DEFAULT_ERROR_RATE, validate_confidence_options
from dyko.classifier.estimator import Classifier, load
from dyko.classifier.inference import build_prediction_table, predict_inputs, resolve_label_aliases
from dyko.classifier.prevalence import PrevalenceOption
from dyko.cohort.input_paths import InputPaths
from dyko.cohort.labels import LabelSource, read_labels
from dyko.cohort.patients import merge_cohort_tables, read_patients
from dyko.core.files import StrPath
from dyko.embedding.config import EmbedOptions
from dyko.embedding.inputs import find_inputs
from dyko.evaluation.external import CohortScores, build_patient_table, score_cohort
from dyko.evaluation.overlap import find_copies, find_training_overlap
from dyko.reports.prediction import COMPANION_FILES, validate_prediction_paths, write_prediction_files


@dataclass(frozen=True, eq=False)
class PredictResult:
    """The result of `predict`.

    Attributes:
        slides: The content of the output CSV, a row for each input.
        patients: The patient rows, if patients are known or `labels` was given.
        scores: The scored patients and the metrics, if `labels` was given.
        prevalence: The fraction of each class that the adjusted columns and `confident` assume.
        notes: Sentences on the prevalence and on the confident predictions.
        files: The files that were written.
    """

    slides: pd.DataFrame
    patients: pd.DataFrame | None
    scores: CohortScores | None
    prevalence: Mapping[str, float]
    notes: tuple[str, ...]
    files: tuple[Path, ...]


def predict(
    model: Classifier | StrPath,
    source: InputPaths,
    output: StrPath,
    *,
    labels: LabelSource | None = None,
    patients: LabelSource | None = None,
    prevalence: PrevalenceOption = None,
    error_rate: float = DEFAULT_ERROR_RATE,
    new_patients: bool = False,
    fast: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> PredictResult:
    """Write a CSV with a row for each input. Slides are tiled and embedded as the training slides were.

    Args:
        model: A fitted classifier or a model file.
        source: A slide, a feature file or a directory, a list of these, or a `.txt` file of them.
        output: The CSV file. Predictions from an earlier run are replaced.
        labels: A label table. With it, scores and a reliability plot are written beside `output`.
        patients: A table of slides and patients. Known patients get rows in `<name>-patients.csv`.
        prevalence: The fraction of each class in the cohort, or "equal". By default, it is estimated.
        error_rate: The largest estimated probability of error of a confident prediction.
        new_patients: Whether to declare that no patient in `labels` was in training, even with an equal id.
        fast: Whether to embed only a sample of each slide and the surroundings of its strongest evidence.
            That can miss a lesion of less than three tiles a side.
        overwrite: Whether to replace existing output files that have other content.
        **options: The fields of `EmbedOptions`, such as `encoder`, `mpp` and `device`.

    Returns:
        The predictions, the scores and the paths of the written files.
    """
    embed_options = EmbedOptions.parse(options, "dyko predict")
    model = model if isinstance(model, Classifier) else load(model, device=embed_options.device)
    header, focal_classes = model.state_.header, model.state_.method.focal_classes
    validate_confidence_options(header, prevalence, error_rate)
    inputs, classes = find_inputs(source), [str(label) for label in header.classes]
    label_table, patient_table = merge_cohort_tables(labels, patients)
    table = label_table and resolve_label_aliases(
        read_labels(label_table, inputs.files, skip_missing=True), header
    )
    patient_ids = read_patients(patient_table, inputs.files)
    if table and table.patient_source == "column":
        patient_ids |= zip(table.slide_ids, table.patient_ids, strict=True)
    has_patient_rows = bool(table or patient_ids)
    paths = validate_prediction_paths(
        output, COMPANION_FILES if table else ["patients"] * has_patient_rows, overwrite
    )

    cohort = predict_inputs(model, inputs, embed_options, fast=fast)
    slides = build_prediction_table(
        model, cohort.predictions | cohort.failures, prevalence=prevalence, error_rate=error_rate
    )
    probabilities = {slide_id: result.probabilities for slide_id, result in cohort.predictions.items()}
    labeled_patients = set(table.patient_ids if table else ())
    unlabeled_keys = {
        slide_id: (patient, "")
        for slide_id, patient in patient_ids.items()
        if slide_id in probabilities and patient not in labeled_patients
    }
    patient_tables, scores = (
        [build_patient_table(unlabeled_keys, classes, probabilities, focal_classes)],
        None,
    )
    if table:
        overlap = find_training_overlap(model, cohort, patient_ids, table.slide_ids, new_patients)
        copy_ids = find_copies(cohort, table.slide_ids)
        scores = score_cohort(table, classes, probabilities, overlap, copy_ids, focal_classes)
        patient_tables.insert(0, scores.patients)
    patient_rows = pd.concat(patient_tables, ignore_index=True).infer_objects() if has_patient_rows else None
    write_prediction_files(paths, slides, patient_rows, scores)
    return PredictResult(
        slides, patient_rows, scores, slides.attrs["prevalence"], slides.attrs["notes"], tuple(paths.values())
    )
