"""One slide's tiles and the model's evidence for it, as the viewer draws them."""

from dyko.core.errors import InputError
from dyko.reports.explanation.cards import NO_CLOSE_CONCEPT, NO_DOMINANT_CONCEPT
from dyko.reports.explanation.geometry import TileGeometry, compute_bag_geometry, compute_slide_geometry
from dyko.reports.explanation.overlays import Overlay, build_ignored_overlay
from dyko.reports.explanation.slide_view import SlideView
from dyko.server.cohort import CohortSlide
from dyko.server.session import Session
from dyko.server.trainer import NamedModel
from dyko.server.updates import JSONObject


def compute_geometry(session: Session, slide: CohortSlide) -> tuple[TileGeometry | None, str]:
    """Return the positions of the tiles of `slide`, and the reason if they cannot be shown on its pixels."""
    bag = session.cohort.open_bag(slide).read_bag()
    if slide.slide_path is None:
        return compute_bag_geometry(bag, None), ""
    try:
        return compute_slide_geometry(session.pixels.open_slide(slide.slide_path), bag), ""
    except (InputError, OSError) as error:
        return compute_bag_geometry(bag, None), str(error)


def describe_grid(geometry: TileGeometry, pixel_error: str) -> JSONObject:
    return {
        "corners": geometry.corners.round(1).ravel().tolist(),
        "side": geometry.tile_side,
        "extent": geometry.extent,
        "um_per_unit": geometry.um_per_unit,
        "accepts_marks": geometry.unit == "px" and not pixel_error,
        "pixel_error": pixel_error,
    }


def explain_slide(session: Session, slide: CohortSlide, model: NamedModel) -> SlideView:
    """Explain `slide` unless it is in the test set. Afterwards it can no longer be drawn into that set."""
    if session.project.snapshot.is_held_out(slide.id):
        raise InputError(f"{slide.id} is in the blinded test set, so its prediction is hidden.")
    session.project.database.record_viewed_slide(slide.id)
    bag = session.cohort.open_bag(slide)
    return SlideView.from_bag(bag.read_bag(), model.classes, model.classifier.explain(bag))


def describe_explanation(view: SlideView, model: NamedModel) -> JSONObject:
    explanation, prediction = view.explanation, view.explanation.prediction
    overlays = *view.overlays, build_ignored_overlay(explanation)
    notes = [
        prediction.reason,
        "The model was trained on this slide, so this is no test of it." * prediction.seen,
        "These probabilities are not calibrated." * (not prediction.calibrated),
        f"{prediction.ignored_fraction:.0%} of the tiles are ignored." * (prediction.ignored_fraction > 0),
    ]
    return {
        "model": model.title,
        "prediction": view.classes[view.predicted_index],
        "probabilities": list(zip(view.classes, prediction.probabilities.tolist(), strict=True)),
        "notes": list(filter(None, notes)),
        "overlays": [_describe_overlay(overlay) for overlay in overlays if overlay],
        "patterns": [
            {
                "number": card.number,
                "title": "Unnamed"
                if card.title in ("", NO_CLOSE_CONCEPT, NO_DOMINANT_CONCEPT)
                else card.title,
                "color": card.color,
                "tile_fraction": card.tile_fraction,
                "evidence": card.evidence,
                "tile_indices": card.tile_indices,
            }
            for card in view.cards
        ],
        "members": None if explanation.members is None else (explanation.members + 1).tolist(),
        "top_tiles": view.top_tiles,
    }


def _describe_overlay(overlay: Overlay) -> JSONObject:
    return {
        "title": overlay.title,
        "indices": overlay.palette_indices.tolist(),
        "palette": overlay.palette.tolist(),
        "ticks": overlay.ticks,
        "end_labels": overlay.end_labels,
        "caption": overlay.caption,
    }
