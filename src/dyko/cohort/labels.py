"""Label tables, matched to the slides that have a file."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import pandas as pd

from dyko.cohort.ids import create_id_matcher, parse_tcga_patient
from dyko.cohort.label_joins import join_patient_table, join_slides, warn_about_rows
from dyko.cohort.label_validation import describe_missing_files, find_row_problems
from dyko.cohort.patient_columns import resembles_patient_column
from dyko.cohort.slide_table import SLIDE_ROLE, SlideTable
from dyko.cohort.tables import TableSource, get_table_name
from dyko.cohort.values import find_missing_labels, is_continuous
from dyko.core.errors import InputError, format_truncated_list
from dyko.core.progress import logger

type PatientSource = Literal["column", "barcode", "slide"]
type LabelSource = LabelTable | TableSource

NO_PATIENT_COLUMN = "none"


@dataclass(frozen=True)
class LabelTable:
    """A label table, and how to read it. A column that is None is detected.

    Args:
        path: A CSV, TSV or Excel file, or a DataFrame, with a label for each slide or for each patient.
        patients: A table of slides and patients, such as STAMP's slide table.
        slide_column: The name of the column of slide ids.
        label_column: The name of the column of labels.
        patient_column: The name of the column of patient ids, or "none" if no column has them.
    """

    path: TableSource
    patients: TableSource | None = None
    slide_column: str | None = None
    label_column: str | None = None
    patient_column: str | None = None


@dataclass(frozen=True)
class SlideLabels:
    """The labeled slides that have a file, sorted by id, so that no result depends on the row order."""

    slide_ids: tuple[str, ...]
    labels: tuple[str, ...]
    patient_ids: tuple[str, ...]
    patient_source: PatientSource
    missing_ids: tuple[str, ...]  # labeled, but with no file; spelled as in the table
    unlabeled_ids: tuple[str, ...]  # with a file, but no label
    table: SlideTable = field(compare=False, repr=False)  # one row for each of `slide_ids`

    @property
    def classes(self) -> tuple[str, ...]:
        """The distinct labels, sorted."""
        return tuple(sorted(set(self.labels)))

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of all the table's columns."""
        return tuple(self.table.frame.columns)

    def get_column(self, name: str) -> tuple[str, ...]:
        """Return the values of the column `name`, parallel to `slide_ids`."""
        return tuple(self.table.frame[self.table.resolve_column(name)])


def create_label_table(
    labels: TableSource | None,
    patients: TableSource | None = None,
    slide_column: str | None = None,
    label_column: str | None = None,
    patient_column: str | None = None,
) -> LabelTable | None:
    """Return the table of the optional `labels`. Without `labels`, reject the arguments that describe it."""
    table = LabelTable("" if labels is None else labels, patients, slide_column, label_column, patient_column)
    if labels is not None:
        return table
    if names := [f"`{name}`" for name, value in vars(table).items() if name != "path" and value is not None]:
        raise InputError(f"Without `labels`, {' and '.join(names)} would have no effect. Add `labels`.")
    return None


def get_table_paths(table: LabelSource) -> list[Path]:
    """Return the files that `table` is read from. A DataFrame has none."""
    sources = (table.path, table.patients) if isinstance(table, LabelTable) else (table,)
    return [Path(source) for source in sources if source is not None and not isinstance(source, pd.DataFrame)]


def read_labels(
    table: LabelSource, slide_ids: Collection[str], *, skip_missing: bool = False, needs_patients: bool = True
) -> SlideLabels:
    """Read the labels of `slide_ids` from `table`, or raise an `InputError` that lists every problem.

    A labeled slide that is not among `slide_ids` is a problem, or with `skip_missing` only a warning.
    Without `needs_patients`, a column that may identify patients is no problem.
    """
    labels, problems = inspect_labels(
        table, slide_ids, skip_missing=skip_missing, needs_patients=needs_patients
    )
    if problems:
        raise InputError("\n".join(problems))
    return labels


def inspect_labels(
    table: LabelSource, slide_ids: Collection[str], *, skip_missing: bool = False, needs_patients: bool = True
) -> tuple[SlideLabels, list[str]]:
    """Return the readable labels of `slide_ids` and all problems. Raise only if `table` cannot be parsed."""
    source = table if isinstance(table, LabelTable) else LabelTable(table)
    slide_table, columns = _read_columns(source, slide_ids)
    rows = _select_columns(slide_table, columns)
    matched_ids = [slide_table.match_id(name) or "" for name in rows["name"]]
    rows = rows.assign(position=range(len(rows)), slide_id=matched_ids)
    has_label = ~find_missing_labels(rows["label"])
    if len(unlabeled := rows[~has_label & (rows["slide_id"] != "")]):
        warn_about_rows(slide_table.path, "no label", unlabeled["name"])
    rows = rows[has_label]
    # A patient's label counts once, however many slides repeat it.
    if is_continuous(
        list(rows.drop_duplicates(["label", "patient" if "patient" in rows else "name"])["label"])
    ):
        values = rows["label"].unique()
        raise InputError(
            f"{slide_table.path}: column {columns['label']} has {len(values)} different numbers "
            f"({format_truncated_list(values, 3)}), so it is a measurement and not a class. "
            "Group its values into named classes, or choose another column with `label_column`."
        )
    problems = find_row_problems(rows)
    missing = rows[(rows["slide_id"] == "") & (rows["name"] != "")]
    matched = rows[rows["slide_id"] != ""].drop_duplicates("slide_id").sort_values("slide_id")
    unlabeled_ids = tuple(sorted(set(slide_ids) - set(matched["slide_id"])))
    if len(missing) and skip_missing and len(matched):
        logger.warning("%s: %s", slide_table.path, describe_missing_files(missing, ()))
    elif len(missing):
        description = describe_missing_files(missing, unlabeled_ids)
        problems.append(f"{description} Correct the ids, add the files, or remove those rows.")
    elif matched.empty and not problems:
        problems.append("no slide has a label. Fill in the label column.")
    patient_ids, patient_source = _resolve_patients(matched)
    labels = SlideLabels(
        tuple(matched["slide_id"]),
        tuple(matched["label"]),
        patient_ids,
        patient_source,
        tuple(missing["name"].unique()),
        unlabeled_ids,
        replace(slide_table, frame=slide_table.frame.iloc[matched["position"]]),
    )
    if needs_patients and patient_source == "slide" and source.patient_column is None:
        problems += _find_unused_patient_columns(labels, columns.values())
    prefix = str(slide_table.path)
    if source.patients is not None:
        prefix += f", with the slides of {get_table_name(source.patients)}"
    return labels, [f"{prefix}: {problem}" for problem in problems]


def read_label_rows(source: LabelTable, slide_ids: Collection[str]) -> tuple[SlideTable, pd.DataFrame]:
    """Return all rows of `source` unvalidated, and their columns `name`, `label` and, if known, `patient`."""
    table, columns = _read_columns(source, slide_ids)
    return table, _select_columns(table, columns)


def _select_columns(table: SlideTable, columns: Mapping[str, str]) -> pd.DataFrame:
    return pd.DataFrame({role: table.frame[name] for role, name in columns.items()})


def _find_unused_patient_columns(labels: SlideLabels, used_columns: Collection[str]) -> list[str]:
    """Return a problem for each column of `labels` outside `used_columns` that may identify patients."""
    frame = labels.table.frame.drop(columns=list(used_columns))
    return [
        f"column {name} puts {len(frame)} slides into {frame[name].nunique()} groups, as patients would. "
        f"If it identifies patients, set `patient_column` to {name}. "
        f"If no column does, set it to {NO_PATIENT_COLUMN}."
        for name in frame.columns
        if resembles_patient_column(name, list(frame[name]), labels.labels)
    ]


def _resolve_patients(rows: pd.DataFrame) -> tuple[tuple[str, ...], PatientSource]:
    """Return the patient of each of `rows`: from its column, else its TCGA barcode, else its slide id."""
    if "patient" in rows:
        return tuple(rows["patient"]), "column"
    barcodes = {slide_id: parse_tcga_patient(slide_id) for slide_id in rows["slide_id"]}
    patient_ids = tuple(barcode or slide_id for slide_id, barcode in barcodes.items())
    return patient_ids, "barcode" if all(barcodes.values()) else "slide"


def _read_columns(source: LabelTable, slide_ids: Collection[str]) -> tuple[SlideTable, dict[str, str]]:
    """Return a table with a row per slide, and its columns for `name`, `label` and, if known, `patient`."""
    has_no_patients = (source.patient_column or "").casefold() == NO_PATIENT_COLUMN
    if has_no_patients and source.patients is not None:
        raise InputError(f"`patients` is set, but `patient_column` is {NO_PATIENT_COLUMN}. Omit one of them.")
    requested_columns = (
        source.slide_column,
        source.label_column,
        None if has_no_patients else source.patient_column,
    )
    table = SlideTable.read(source.path, create_id_matcher(slide_ids), requested_columns)
    slide_column: str | None
    patient_column: str | None
    if source.patients is not None:
        patient_table = SlideTable.read(
            source.patients, table.match_id, (source.slide_column, source.patient_column)
        )
        table, slide_column, label_column, patient_column = join_patient_table(
            table, patient_table, *requested_columns
        )
        return table, {"name": slide_column, "label": label_column, "patient": patient_column}
    barcodes = {slide_id: patient for slide_id in slide_ids if (patient := parse_tcga_patient(slide_id))}
    patient_column = (
        None if has_no_patients else table.find_patient_column(source.patient_column, {*barcodes.values()})
    )
    slide_column = table.find_slide_column(source.slide_column)
    if slide_column is None and patient_column is None:
        raise InputError(table.describe_missing_column(SLIDE_ROLE))
    label_column = table.find_label_column(source.label_column, (slide_column, patient_column))
    if slide_column is None:
        assert patient_column
        if not table.frame[patient_column].isin(barcodes.values()).any():
            raise InputError(
                f"{table.describe_missing_column(SLIDE_ROLE)} "
                "If it lists patients, add a table of their slides with `patients`."
            )
        slides = pd.DataFrame(barcodes.items(), columns=["slide_id", "barcode"], dtype=object)
        table, slide_column = join_slides(table, patient_column, label_column, slides)
    columns = {"name": slide_column, "label": label_column, "patient": patient_column}
    return table, {role: name for role, name in columns.items() if name}
