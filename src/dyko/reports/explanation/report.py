"""Write the report one slide at a time, so that memory does not grow with the cohort."""

import json
from base64 import b64encode
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import Image

from dyko.classifier.explanation import FloatArray
from dyko.classifier.explanation_display import format_probability
from dyko.cohort.tables import write_table
from dyko.reports.explanation.directory import (
    ASSET_PREFIX,
    ASSETS_DIRECTORY,
    COHORT_SCRIPT,
    INDEX_FILE,
    PREDICTIONS_FILE,
    get_slide_file,
)
from dyko.reports.explanation.drift import project_streams, sample_stream_features
from dyko.reports.explanation.figure import render_background, render_map, write_figure
from dyko.reports.explanation.geojson import write_geojson
from dyko.reports.explanation.geometry import TileGeometry
from dyko.reports.explanation.overlays import OVERLAY_OPACITY, build_ignored_overlay, select_positive_class
from dyko.reports.explanation.similarity import TrainingSlide, TrainingTile
from dyko.reports.explanation.slide_view import SlideView
from dyko.reports.page import encode_data_uri, write_page

THUMBNAIL_SIZE_PX = 168, 112


@dataclass(frozen=True)
class IndexEntry:
    """What the index page shows of a slide besides its prediction."""

    tile_count: int
    leading_concept: str
    thumbnail_uri: str | None
    pixel_error: str


@dataclass(frozen=True)
class ExplanationWriter:
    """Writes the report's files into `directory`."""

    directory: Path
    method: str
    classes: Sequence[str]
    slide_ids: Collection[str]
    note: str = ""  # shown on every page
    labels: Mapping[str, str] = field(default_factory=dict)  # by slide id
    _entries: dict[str, IndexEntry] = field(default_factory=dict)
    _drift_samples: list[FloatArray] = field(default_factory=list)

    def write_slide(
        self,
        view: SlideView,
        similar_slides: Sequence[tuple[TrainingSlide, float]] = (),
        nearest_tiles: Mapping[int, TrainingTile] | None = None,
    ) -> None:
        """Write the page of `view`, and its PNG and GeoJSON files if it has the coordinates for them."""
        slide_id, explanation, predicted_index = view.slide_id, view.explanation, view.predicted_index
        thumbnail_uri = None
        if geometry := view.geometry:
            map_image = render_map(view, geometry)
            write_figure(self.directory / get_slide_file(slide_id, ".png"), view, geometry, map_image)
            map_image.thumbnail(THUMBNAIL_SIZE_PX, Image.Resampling.BOX)
            thumbnail_uri = encode_data_uri(map_image)
            if geometry.unit == "px":
                write_geojson(self.directory / get_slide_file(slide_id, ".geojson"), view, geometry)
        self._write_page(
            get_slide_file(slide_id, ".html"),
            "slide.html",
            view=view,
            similar_slides=similar_slides,
            nearest_tiles=nearest_tiles or {},
            ignored_overlay=build_ignored_overlay(explanation),
            attention=explanation.relative_attention,
            write_shared_image=self._write_shared_image,
            strengths=None if (strengths := explanation.strengths) is None else strengths[:, predicted_index],
            is_positive_class=select_positive_class(self.classes, predicted_index) == predicted_index,
            viewer_data=geometry and _build_viewer_data(view, geometry),
            background=geometry and render_background(view, geometry),
            opacity=OVERLAY_OPACITY,
        )
        self._entries[slide_id] = IndexEntry(
            view.tile_count, view.leading_concept, thumbnail_uri, view.pixel_error
        )
        if (sample := sample_stream_features(explanation.stream_features, len(self.slide_ids))) is not None:
            self._drift_samples.append(sample)

    def write_index(self, predictions: pd.DataFrame) -> None:
        """Write the `predictions` table and the index page, after the last slide."""
        write_table(self.directory / PREDICTIONS_FILE, predictions)
        rows = predictions.to_dict("records")
        script = f"const cohort = {json.dumps([self._describe_slide(row) for row in rows])};\n"
        (self.directory / ASSETS_DIRECTORY / COHORT_SCRIPT).write_text(script, encoding="ascii")
        self._write_page(
            Path(INDEX_FILE),
            "index.html",
            rows=rows,
            notes=predictions.attrs["notes"],
            is_calibrated=predictions["calibrated"].all(),
            entries=self._entries,
            drift=project_streams(self._drift_samples),
        )

    def _describe_slide(self, row: Mapping[Any, Any]) -> dict[str, Any]:
        """Return the page of the slide in `row`, and its sort key for each column of the index."""
        slide_id = row["slide_id"]
        label = self.labels.get(slide_id)
        keys = {"slide": slide_id, "status": row["status"], "label": label}
        if (entry := self._entries.get(slide_id)) is None:
            return keys
        return keys | {
            "page": quote(get_slide_file(slide_id, ".html").name),
            "prediction": row["prediction"],
            "probability": row[f"p_{row['prediction']}"],
            "correct": label and label == row["prediction"],
            "confident": row["confident"],
            "seen": row["seen_in_training"],
            "tiles": entry.tile_count,
            "concept": entry.leading_concept or None,
        }

    def _write_shared_image(self, jpeg: bytes) -> str:
        """Write `jpeg` once for all pages, and return its URL relative to a slide's page."""
        name = f"{ASSET_PREFIX}{sha256(jpeg).hexdigest()[:16]}.jpg"
        (self.directory / ASSETS_DIRECTORY / name).write_bytes(jpeg)
        return f"{ASSETS_DIRECTORY.name}/{name}"

    def _write_page(self, file: Path, template: str, **context: object) -> None:
        write_page(
            self.directory / file,
            f"explanation/{template}",
            report=self,
            index_file=INDEX_FILE,
            cohort_script=(ASSETS_DIRECTORY / COHORT_SCRIPT).relative_to(file.parent).as_posix(),
            predictions_file=PREDICTIONS_FILE,
            get_slide_file=get_slide_file,
            encode_data_uri=encode_data_uri,
            format_probability=format_probability,
            **context,
        )


def _build_viewer_data(view: SlideView, geometry: TileGeometry) -> dict[str, Any]:
    """Return the JSON for the page's script. Per-tile arrays are binary: they can hold millions of values."""
    explanation = view.explanation
    return {
        "extent": geometry.extent,
        "tileSide": geometry.tile_side,
        "unit": "µm" if geometry.unit == "um" else "px",
        "umPerUnit": geometry.um_per_unit,
        "classes": list(view.classes),
        "evidenceScale": explanation.evidence_scale,
        "usedTileCount": explanation.used_tile_count,
        "prototypes": {card.number: {"title": card.title, "color": card.color} for card in view.cards},
        "corners": _encode_float32(geometry.corners),
        "evidence": _encode_float32(explanation.evidence),
        "attention": [(name, _encode_float32(weights)) for name, weights in explanation.attention.items()],
        "members": _encode_float32(explanation.members),
        "ignored": b64encode(np.packbits(explanation.ignored, bitorder="little").tobytes()).decode(),
    }


def _encode_float32(values: NDArray[Any] | None) -> str | None:
    return None if values is None else b64encode(values.astype("<f4").tobytes()).decode()
