"""Tables and QuPath annotations, read into a project."""

from collections.abc import Collection
from pathlib import Path

from dyko.cohort.ids import create_id_matcher
from dyko.cohort.labels import LabelSource, inspect_labels
from dyko.cohort.patients import merge_cohort_tables, read_patients
from dyko.core.errors import InputError
from dyko.server.database import Change, Client
from dyko.server.marks import read_marks
from dyko.server.session import Session


def read_tables(
    labels: LabelSource | None, patients: LabelSource | None, slide_ids: Collection[str]
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the labels and the patients of `slide_ids`. An unlabeled slide can have a patient."""
    label_table, patient_table = merge_cohort_tables(labels, patients)
    patient_ids = read_patients(patient_table, slide_ids) if patient_table else {}
    if label_table is None:
        return {}, patient_ids
    table, problems = inspect_labels(label_table, slide_ids, skip_missing=True)
    has_only_patients = patient_ids and not (table.slide_ids or table.missing_ids)
    if problems and not has_only_patients:
        raise InputError("\n".join(problems))
    return dict(zip(table.slide_ids, table.labels, strict=True)), patient_ids


def import_labels(session: Session, client: Client, path: Path) -> Change | None:
    return session.project.import_labels(client, *read_tables(path, None, session.cohort.slides))


def import_patients(session: Session, client: Client, path: Path) -> Change | None:
    return session.project.import_labels(client, *read_tables(None, path, session.cohort.slides))


def import_annotations(session: Session, client: Client, path: Path) -> Change | None:
    slide_id = create_id_matcher(session.cohort.slides)(path.stem)
    if slide_id is None:
        raise InputError(f"The project has no slide {path.stem!r}. Name the file <slide id>.geojson.")
    marks = read_marks(path, slide_id)
    session.locator.validate_marks(
        session.cohort.get_slide(slide_id), marks, session.project.snapshot.classes
    )
    return session.project.add_marks(client, marks)
