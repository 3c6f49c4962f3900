"""The state that the page mirrors, and the stream of its changes. `frontend/src/types.ts` has its schema."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any

from starlette.concurrency import run_in_threadpool

from dyko.core.errors import render_parameters
from dyko.server.entries import Snapshot
from dyko.server.project import format_count
from dyko.server.session import Session
from dyko.server.trainer import SlidePrediction, TrainerState
from dyko.slides.regions import is_ignored_name

type JSONObject = dict[str, Any]

POLL_INTERVAL_SECONDS = 0.02
PARAMETER_TITLES = {"error_rate": "error rate", "prevalence": "prevalence"}


async def stream_updates(session: Session) -> AsyncIterator[str]:
    """Yield server-sent events with the overview and the slides that have changed, at first all of them."""
    sent_rows: dict[str, JSONObject] = {}
    sent_sources = None

    def build_event() -> str:
        snapshot, state = session.project.snapshot, session.trainer.state
        rows = [row for row in build_slide_rows(session, snapshot, state) if sent_rows.get(row["id"]) != row]
        sent_rows.update((row["id"], row) for row in rows)
        return (
            f"data: {json.dumps({'overview': build_overview(session, snapshot, state), 'slides': rows})}\n\n"
        )

    while not session.is_closing:
        sources = (
            *(session.project.snapshot, session.trainer.state, session.suggester.state),
            *(session.cohort.slides, session.cohort.queued_ids, session.supports_text),
            _describe_embedding(session),
        )
        if sources != sent_sources:
            sent_sources = sources
            yield await run_in_threadpool(build_event)
        await asyncio.sleep(POLL_INTERVAL_SECONDS)


def build_overview(session: Session, snapshot: Snapshot, state: TrainerState) -> JSONObject:
    mark_names = {mark.name for mark in snapshot.marks.values()}
    queued_count = len(session.cohort.queued_ids)
    return {
        "name": session.project.directory.name,
        "revision": snapshot.revision,
        "classes": [
            {"name": name, "index": entry.index, "description": entry.description}
            for name, entry in sorted(snapshot.classes.items(), key=lambda item: item[1].index)
        ],
        "concepts": sorted(
            name for name in mark_names - snapshot.classes.keys() if not is_ignored_name(name)
        ),
        "model": _describe_model(state),
        "has_imported_model": session.trainer.imported_model is not None,
        "supports_text": session.supports_text,
        "activity": (
            f"Reading features, {queued_count:,} left"
            if queued_count
            else state.activity or ("Fitting" if state.revision < snapshot.revision else "")
        ),
        "model_error": state.error or session.suggester.state.error,
        "embedding": _describe_embedding(session),
    }


def build_slide_rows(session: Session, snapshot: Snapshot, state: TrainerState) -> list[JSONObject]:
    """Return a row for each slide. A test slide gets nothing that a model has computed."""
    map_positions, reasons = session.suggester.state.map_positions, session.suggester.state.reasons
    suggested_ids = (key for key in reasons if key not in snapshot.labels and not snapshot.is_held_out(key))
    suggestions = {key: {"rank": rank, "reason": reasons[key]} for rank, key in enumerate(suggested_ids, 1)}
    table = state.table
    confident_ids = set() if table is None else set(table["slide_id"][table["confident"].eq(True)])
    rows = []
    for slide in session.cohort.slides.values():
        label, is_test = snapshot.labels.get(slide.id), snapshot.is_held_out(slide.id)
        prediction = None if is_test else state.predictions.get(slide.id)
        rows.append(
            {
                "id": slide.id,
                "patient": snapshot.get_patient_id(slide.id),
                "status": "ready" if slide.bag else "pending" if slide.is_pending else "failed",
                "reason": slide.failure,
                "has_pixels": slide.slide_path is not None,
                "label": label.name if label else None,
                "is_test": is_test,
                "mark_count": len(snapshot.marks_by_slide.get(slide.id, ())),
                "prediction": prediction and _describe_prediction(prediction, slide.id in confident_ids),
                "suggestion": suggestions.get(slide.id),
                "map_position": None if is_test else map_positions.get(slide.id),
            }
        )
    return rows


def _describe_prediction(entry: SlidePrediction, is_confident: bool) -> JSONObject:
    return {
        "model": entry.model_title,
        "name": entry.class_name,
        "probability": round(float(entry.prediction.probabilities.max()), 4),
        "unfamiliar": entry.prediction.unfamiliar,
        "seen": entry.prediction.seen,
        "confident": is_confident,
        "previous": entry.previous and {"model": entry.previous[0], "name": entry.previous[1]},
    }


def _describe_model(state: TrainerState) -> JSONObject | None:
    if (model := state.model) is None:
        return None
    summary = "imported"
    if training_set := model.training_set:
        mark_count = sum(len(slide.marks) for slide in training_set.slides)
        summary = format_count(len(training_set.labeled_slides), "label")
        summary += f", {format_count(mark_count, 'mark')}" if mark_count else ""
    return {
        "title": model.title,
        "summary": summary,
        "is_imported": training_set is None,
        "notes": []
        if state.table is None
        else [render_parameters(note, PARAMETER_TITLES) for note in state.table.attrs["notes"]],
    }


def _describe_embedding(session: Session) -> JSONObject | None:
    process = session.cohort.embedding
    if process is None:
        return None
    return {"is_running": process.is_running, "message": process.message, "error": process.error}
