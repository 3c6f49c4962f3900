"""The routes about the whole cohort: its state, search, accuracy and exports."""

from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Body, Response
from fastapi.responses import StreamingResponse

from dyko.classifier.search_queries import embed_phrase
from dyko.core.errors import InputError
from dyko.server import exports
from dyko.server.accuracy import estimate_holdout_accuracy, estimate_test_accuracy
from dyko.server.entries import Geometry, MarkEntry
from dyko.server.routes.dependencies import CurrentSession, create_download
from dyko.server.updates import JSONObject, build_overview, build_slide_rows, stream_updates

router = APIRouter()

MATCH_COUNT = 48
MAX_MATCHES_PER_SLIDE = 4
EXPORTERS = {
    "labels": exports.export_labels,
    "annotations": exports.export_annotations,
    "predictions": exports.export_predictions,
    "model": exports.export_model,
    "project": exports.export_project,
}


@router.get("/state")
def get_state(session: CurrentSession) -> JSONObject:
    arguments = session, session.project.snapshot, session.trainer.state
    return {"overview": build_overview(*arguments), "slides": build_slide_rows(*arguments)}


@router.get("/events")
async def stream_events(session: CurrentSession) -> Response:
    return StreamingResponse(stream_updates(session), media_type="text/event-stream")


@router.post("/model")
def select_model(session: CurrentSession, is_imported: Annotated[bool, Body(embed=True)]) -> None:
    session.trainer.uses_imported_model = is_imported and session.trainer.imported_model is not None


@router.post("/search")
def search_tiles(
    session: CurrentSession,
    phrase: Annotated[str, Body(max_length=2000)] = "",
    slide_id: Annotated[str, Body()] = "",
    geometry: Annotated[Geometry | None, Body()] = None,
) -> list[JSONObject]:
    """Search for `phrase`, or for the tiles of `slide_id` under `geometry`. Test slides take no part."""
    snapshot, cohort = session.project.snapshot, session.cohort
    if snapshot.is_held_out(slide_id):
        raise InputError(f"{slide_id} is in the blinded test set. Similar slides would hint at its label.")
    index = session.get_tile_index()
    excluded_ids = {slide_id, *filter(snapshot.is_held_out, cohort.slides)}
    search = partial(
        index.search, count=MATCH_COUNT, exclude=excluded_ids, max_per_slide=MAX_MATCHES_PER_SLIDE
    )
    if geometry is None:
        matches = search(embed_phrase(phrase, index, cohort.encoder))
    else:
        slide = session.get_ready_slide(slide_id)
        query = MarkEntry(slide_id=slide_id, name="query", geometry=geometry)
        indices = session.locator.find_tiles(slide, [query])[query.name]
        matches = search(cohort.open_bag(slide).read_bag().features[indices])
    return [{"slide_id": m.slide_id, "tile_index": m.tile_index, "score": m.score} for m in matches]


@router.get("/accuracy")
def get_accuracy(session: CurrentSession) -> JSONObject:
    state = session.trainer.state
    return {
        "model": state.model and state.model.title,
        "test": estimate_test_accuracy(session.project.snapshot, state),
        "cross_validation": estimate_holdout_accuracy(state.model),
        "candidate_count": len(session.list_test_candidates()),
    }


@router.get("/exports/{kind}")
def download_export(
    session: CurrentSession, kind: Literal["labels", "annotations", "predictions", "model", "project"]
) -> Response:
    return create_download(partial(EXPORTERS[kind], session))
