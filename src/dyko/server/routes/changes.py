"""The routes that change a project. Each returns its entry in the history, once that is on disk."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Literal

from fastapi import APIRouter, Body, Query
from fastapi import Path as PathParameter

from dyko.core.errors import InputError
from dyko.server.database import Change
from dyko.server.entries import Geometry, MarkEntry
from dyko.server.imports import import_annotations, import_labels, import_patients
from dyko.server.routes.dependencies import CurrentClient, CurrentSession

router = APIRouter()
IMPORTERS = {"labels": import_labels, "patients": import_patients, "annotations": import_annotations}


@router.get("/changes")
def list_changes(session: CurrentSession, count: Annotated[int, Query(ge=1, le=10**9)] = 100) -> list[Change]:
    return session.project.database.read_changes(count)


@router.post("/changes/{revision}/revert")
def revert_change(
    session: CurrentSession, client: CurrentClient, revision: Annotated[int, PathParameter(ge=1, lt=2**62)]
) -> Change:
    return session.project.revert_change(client, revision)


@router.post("/classes")
def save_class(
    session: CurrentSession,
    client: CurrentClient,
    name: Annotated[str, Body()],
    description: Annotated[str, Body(max_length=2000)] = "",
    old_name: Annotated[str | None, Body()] = None,
) -> Change:
    return session.project.save_class(client, name, description, old_name)


@router.post("/classes/delete")
def delete_class(
    session: CurrentSession, client: CurrentClient, name: Annotated[str, Body(embed=True)]
) -> Change:
    return session.project.delete_class(client, name)


@router.post("/slides/{slide_id}/label")
def set_label(
    session: CurrentSession,
    client: CurrentClient,
    slide_id: str,
    name: Annotated[str | None, Body(embed=True)] = None,
) -> Change | None:
    slide = session.cohort.get_slide(slide_id)
    return session.project.set_label(client, slide.id, name, session.get_label_source(slide.id))


@router.post("/slides/{slide_id}/marks")
def add_mark(
    session: CurrentSession,
    client: CurrentClient,
    slide_id: str,
    name: Annotated[str, Body()],
    geometry: Annotated[Geometry, Body()],
    is_pattern: Annotated[bool, Body()] = False,
) -> Change | None:
    marks = [MarkEntry(slide_id=slide_id, name=name, geometry=geometry, is_pattern=is_pattern)]
    session.locator.validate_marks(
        session.cohort.get_slide(slide_id), marks, session.project.snapshot.classes
    )
    return session.project.add_marks(client, marks)


@router.post("/marks/{mark_id}/geometry")
def reshape_mark(
    session: CurrentSession,
    client: CurrentClient,
    mark_id: str,
    geometry: Annotated[Geometry, Body(embed=True)],
) -> Change:
    mark = session.project.get_mark(mark_id).model_copy(update={"geometry": geometry})
    session.locator.validate_marks(session.cohort.get_slide(mark.slide_id), [mark], ())
    return session.project.replace_mark(client, mark_id, mark)


@router.post("/marks/{mark_id}/delete")
def delete_mark(session: CurrentSession, client: CurrentClient, mark_id: str) -> Change:
    return session.project.replace_mark(client, mark_id, None)


@router.post("/test-set")
def draw_test_set(
    session: CurrentSession, client: CurrentClient, patient_count: Annotated[int, Body(embed=True)]
) -> Change:
    return session.project.draw_test_set(client, session.list_test_candidates(), patient_count)


@router.post("/imports/{kind}")
def import_file(
    session: CurrentSession,
    client: CurrentClient,
    kind: Literal["labels", "patients", "annotations"],
    name: Annotated[str, Query(min_length=1, max_length=255, pattern=r"^[^/\\\x00]*[^./\\\x00]$")],
    content: Annotated[bytes, Body(media_type="application/octet-stream")],
) -> Change | None:
    with TemporaryDirectory() as directory:
        path = Path(directory, name)
        path.write_bytes(content)
        try:
            return IMPORTERS[kind](session, client, path)
        except InputError as error:
            raise InputError(str(error).replace(str(path), name)) from error
