"""The routes that read one slide. A request names it by id, never by path."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Response
from fastapi import Path as PathParameter
from fastapi.responses import JSONResponse

from dyko.cohort.ids import encode_file_stem
from dyko.core.errors import InputError
from dyko.reports.explanation.figure import render_map, write_figure
from dyko.server.evidence import compute_geometry, describe_explanation, describe_grid, explain_slide
from dyko.server.exports import format_file_stem
from dyko.server.pixels import VIEWER_TILE_PX
from dyko.server.routes.dependencies import CurrentSession, create_download
from dyko.server.session import Session
from dyko.server.updates import JSONObject
from dyko.slides.regions import is_ignored_name

router = APIRouter(prefix="/slides/{slide_id}")
Index = Annotated[int, PathParameter(ge=0, lt=2**31)]

CROP_PX = 224
MAX_LEVEL = 12  # one viewer tile then covers the largest supported slide


class JPEGResponse(Response):
    media_type = "image/jpeg"


@router.get("/image")
def get_image(session: CurrentSession, slide_id: str) -> JSONObject:
    slide = session.pixels.open_slide(_get_slide_path(session, slide_id))
    _, _, width, height = slide.bounds
    return {"width": width, "height": height, "tile_px": VIEWER_TILE_PX, "mpp": slide.mpp}


@router.get("/tiles/{level}/{column}/{row}")
def get_viewer_tile(
    session: CurrentSession,
    slide_id: str,
    level: Annotated[int, PathParameter(ge=0, le=MAX_LEVEL)],
    column: Index,
    row: Index,
) -> Response:
    return JPEGResponse(
        session.pixels.read_viewer_tile(_get_slide_path(session, slide_id), level, column, row)
    )


@router.get("/thumbnail")
def get_thumbnail(session: CurrentSession, slide_id: str) -> Response:
    slide = session.cohort.get_slide(slide_id)
    return JPEGResponse(session.pixels.read_thumbnail(slide.slide_path, slide.feature_path))


@router.get("/crops/{tile_index}")
def get_crop(session: CurrentSession, slide_id: str, tile_index: Index) -> Response:
    geometry, pixel_error = compute_geometry(session, session.get_ready_slide(slide_id))
    if geometry is None or pixel_error or tile_index >= len(geometry.corners):
        raise InputError(pixel_error or f"{slide_id} has no position for tile {tile_index}.")
    path, (x, y) = _get_slide_path(session, slide_id), geometry.corners[tile_index]
    return JPEGResponse(session.pixels.read_crop(path, x, y, geometry.tile_side, CROP_PX))


@router.get("/grid")
def get_grid(session: CurrentSession, slide_id: str) -> Response:
    geometry, pixel_error = compute_geometry(session, session.get_ready_slide(slide_id))
    return JSONResponse(geometry and describe_grid(geometry, pixel_error))


@router.get("/explanation")
def get_explanation(session: CurrentSession, slide_id: str) -> Response:
    slide, model = session.get_ready_slide(slide_id), session.get_model()
    return JSONResponse(describe_explanation(explain_slide(session, slide, model), model))


@router.get("/figure")
def download_figure(session: CurrentSession, slide_id: str) -> Response:
    slide, model = session.get_ready_slide(slide_id), session.get_model()
    view = replace(explain_slide(session, slide, model), slide_id=f"{slide_id} ({model.title})")
    if slide.slide_path:
        view = view.load_pixels(session.cohort.open_bag(slide).read_bag(), slide.slide_path)
    if (geometry := view.geometry) is None:
        raise InputError(f"The features of {slide_id} have no tile coordinates.")

    def write_file(directory: Path) -> Path:
        path = directory / f"{encode_file_stem(slide_id)}-{format_file_stem(model)}.png"
        write_figure(path, view, geometry, render_map(view, geometry))
        return path

    return create_download(write_file)


@router.get("/marks")
def list_marks(session: CurrentSession, slide_id: str) -> list[JSONObject]:
    slide = session.cohort.get_slide(slide_id)
    return [
        {
            **mark.model_dump(include={"name", "geometry", "is_pattern"}),
            "id": mark_id,
            "is_ignored": is_ignored_name(mark.name),
            "tile_count": session.locator.count_tiles(slide, mark) if slide.bag else None,
        }
        for mark_id, mark in session.project.snapshot.marks_by_slide.get(slide_id, {}).items()
    ]


def _get_slide_path(session: Session, slide_id: str) -> Path:
    if (path := session.cohort.get_slide(slide_id).slide_path) is None:
        raise InputError(f"There is no slide file for {slide_id}.")
    return path
