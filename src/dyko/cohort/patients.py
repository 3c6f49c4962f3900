"""The patients of all of a cohort's slides, labeled or not."""

from collections.abc import Collection
from dataclasses import replace

from dyko.cohort.ids import create_id_matcher, parse_tcga_patient
from dyko.cohort.labels import NO_PATIENT_COLUMN, LabelSource, LabelTable, create_label_table
from dyko.cohort.slide_table import PATIENT_ROLE, SLIDE_ROLE, SlideTable
from dyko.cohort.tables import TableSource
from dyko.core.errors import InputError


def create_cohort_tables(
    labels: TableSource | None,
    patients: TableSource | None,
    slide_column: str | None,
    label_column: str | None,
    patient_column: str | None,
) -> tuple[LabelTable | None, LabelTable | None]:
    """Return the arguments `labels` and `patients` of a workflow for which either table is optional."""
    if labels is None and patients is not None:
        create_label_table(None, label_column=label_column)  # refuses it
        return None, LabelTable(patients, slide_column=slide_column, patient_column=patient_column)
    return create_label_table(labels, patients, slide_column, label_column, patient_column), None


def merge_cohort_tables(
    labels: LabelSource | None, patients: LabelSource | None
) -> tuple[LabelTable | None, LabelTable | None]:
    """Return `labels` with `patients` as its patient table, and the table to pass to `read_patients`."""
    label_table, patient_table = (
        source if source is None or isinstance(source, LabelTable) else LabelTable(source)
        for source in (labels, patients)
    )
    if patient_table is None:
        return label_table, label_table
    patient_table = replace(patient_table, patients=patient_table.path)
    if label_table is None:
        return None, patient_table
    if label_table.patients is not None:
        raise InputError("`labels` already has a table of patients. Omit `patients`.")
    merged = replace(
        label_table,
        patients=patient_table.path,
        slide_column=patient_table.slide_column or label_table.slide_column,
        patient_column=patient_table.patient_column or label_table.patient_column,
    )
    return merged, merged


def read_patients(source: LabelTable | None, slide_ids: Collection[str]) -> dict[str, str]:
    """Return the patient of each of `slide_ids` that `source` or a TCGA barcode gives one."""
    barcodes = {slide_id: patient for slide_id in slide_ids if (patient := parse_tcga_patient(slide_id))}
    if source is None or (source.patient_column or "").casefold() == NO_PATIENT_COLUMN:
        return barcodes
    table = SlideTable.read(
        source.path if source.patients is None else source.patients,
        create_id_matcher(slide_ids),
        (source.slide_column, source.patient_column),
    )
    slide_column = table.find_slide_column(source.slide_column)
    patient_column = table.find_patient_column(source.patient_column, set(barcodes.values()))
    if slide_column is None or patient_column is None:
        if source.patients is None:
            return barcodes
        raise InputError(table.describe_missing_column(PATIENT_ROLE if slide_column else SLIDE_ROLE))
    patients: dict[str, str] = {}
    for name, patient in zip(table.frame[slide_column], table.frame[patient_column], strict=True):
        slide_id = table.match_id(name)
        if slide_id and patient and patients.setdefault(slide_id, patient) != patient:
            raise InputError(
                f"{table.path} gives {slide_id} two patients: {patients[slide_id]} and {patient}."
            )
    if source.patients is not None and not patients:
        raise InputError(f"{table.path} gives no slide of the input a patient. Check column {slide_column}.")
    return barcodes | patients
