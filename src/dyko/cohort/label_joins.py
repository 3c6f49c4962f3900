"""Joins of a label table with a table of slides and patients."""

from dataclasses import replace

import pandas as pd

from dyko.cohort.slide_table import PATIENT_ROLE, SLIDE_ROLE, SlideTable
from dyko.cohort.tables import find_columns, format_row_numbers
from dyko.cohort.values import find_missing_labels
from dyko.core.errors import InputError, format_truncated_list
from dyko.core.files import StrPath
from dyko.core.progress import logger


def join_patient_table(
    table: SlideTable,
    patient_table: SlideTable,
    requested_slide: str | None,
    requested_label: str | None,
    requested_patient: str | None,
) -> tuple[SlideTable, str, str, str]:
    """Join the label `table` with `patient_table`. Return it with its slide, label and patient columns."""
    slide_key = patient_table.find_slide_column(requested_slide)
    patient_key = patient_table.find_patient_column(requested_patient, set(table.frame.to_numpy().flat))
    if slide_key is None or patient_key is None or slide_key == patient_key:
        raise InputError(
            patient_table.describe_missing_column(PATIENT_ROLE if patient_key is None else SLIDE_ROLE)
        )
    slides = patient_table.frame[
        [slide_key, patient_key, *patient_table.frame.columns.drop([slide_key, patient_key])]
    ]
    listed_patients = set(slides[patient_key]) - {""}
    # The requested names may exist in `patient_table` alone.
    has_patient_key = bool(find_columns(table.frame, [patient_key]))
    patient_column = table.find_patient_column(patient_key if has_patient_key else None, listed_patients)
    slide_names = find_columns(table.frame, [slide_key]) or find_columns(table.frame, SLIDE_ROLE.column_names)
    slide_column = next((name for name in slide_names if any(map(table.match_id, table.frame[name]))), None)
    if slide_column is None and patient_column is None:
        slide_column = table.find_slide_column(None)
    label_column = table.find_label_column(requested_label, (slide_column, patient_column))
    if slide_column is not None:
        table, patient_column = _join_patients(
            table, slide_column, patient_column, slides, patient_table.path
        )
        return table, slide_column, label_column, patient_column
    if patient_column is None:
        raise InputError(table.describe_missing_column(PATIENT_ROLE))
    if listed_patients.isdisjoint(table.frame[patient_column]):
        raise InputError(
            f"{table.path} and {patient_table.path} share no patient: "
            f"one has {format_truncated_list(sorted(set(table.frame[patient_column]) - {''}), 3)}, "
            f"the other {format_truncated_list(sorted(listed_patients), 3) or 'none'}. "
            "Use the same ids in both."
        )
    table, slide_column = join_slides(table, patient_column, label_column, slides)
    return table, slide_column, label_column, patient_column


def _join_patients(
    table: SlideTable,
    slide_column: str,
    patient_column: str | None,
    slides: pd.DataFrame,
    slides_path: StrPath,
) -> tuple[SlideTable, str]:
    """Add the columns of `slides` to `table`, which has a row per slide. Return its patient column too."""
    slide_key, patient_key = slides.columns[:2]

    def match_ids(names: pd.Series[str]) -> pd.Index[str]:
        return pd.Index([table.match_id(name) or name for name in names])

    # Conflicting rows of `slides` repeat the slide's row, and are reported as two patients.
    details = slides.set_axis(match_ids(slides[slide_key])).drop(columns=slide_key)
    details = details.drop(columns=table.frame.columns.drop(patient_key, errors="ignore"), errors="ignore")
    frame = table.frame.assign(**{"": match_ids(table.frame[slide_column])})
    frame = frame.join(details, on="", suffixes=(" (labels)", "")).drop(columns="").fillna("")
    if patient_column is not None:
        own = frame[f"{patient_column} (labels)" if patient_column == patient_key else patient_column]
        if len(conflicts := frame[(own != "") & (frame[patient_key] != "") & (own != frame[patient_key])]):
            raise InputError(
                f"{table.path}, {format_row_numbers(conflicts.index)}: {slides_path} gives another "
                f"patient for {format_truncated_list(conflicts[slide_column])}. "
                "Use the same ids in both, or omit `patients`."
            )
        frame[patient_key] = frame[patient_key].where(own == "", own)
    return replace(table, frame=frame), patient_key


def join_slides(
    table: SlideTable, patient_column: str, label_column: str, slides: pd.DataFrame
) -> tuple[SlideTable, str]:
    """Expand `table` to a row for each of `slides`, and return it with the name of its slide column.

    Each new row keeps the row number of its patient.
    """
    slide_column, join_column = slides.columns[:2]
    slides_by_patient = (
        slides[slides[join_column] != ""]
        .set_index(join_column)
        .drop(columns=table.frame.columns.drop(slide_column, errors="ignore"), errors="ignore")
    )
    frame = table.frame.drop(columns=slide_column, errors="ignore")
    has_slides = frame[patient_column].isin(slides_by_patient.index)
    if len(unmatched := frame[~has_slides & ~find_missing_labels(frame[label_column])]):
        warn_about_rows(table.path, "no slide", unmatched[patient_column])
    return replace(table, frame=frame[has_slides].join(slides_by_patient, on=patient_column)), slide_column


def warn_about_rows(path: StrPath, problem: str, ids: pd.Series[str]) -> None:
    logger.warning(
        "%s, %s: %s for %s.", path, format_row_numbers(ids.index), problem, format_truncated_list(ids)
    )
