"""Write GeoJSON for QuPath: tiles with measurements, and prototypes as classified regions."""

import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ImageColor

from dyko.reports.explanation.cards import PrototypeCard, get_member_indices
from dyko.reports.explanation.geometry import TileGeometry
from dyko.reports.explanation.slide_view import SlideView

type TileBoxes = NDArray[np.int64]  # (n, 4) left, top, right, bottom
type Polygon = list[list[list[float]]]  # closed rings of x, y: the exterior, then its holes

GEOJSON_SIGNATURE = '{"type":"FeatureCollection","generator":"dyko"'
# String formatting is several times faster than serializing a dictionary for each tile.
TILE_TEMPLATE = (
    '{"type":"Feature","geometry":{"type":"Polygon","coordinates":[[[%d,%d],[%d,%d],[%d,%d],[%d,%d],[%d,%d]]]},'
    '"properties":{"objectType":"tile","measurements":{MEASUREMENTS}}}'
)
RING_COLUMNS = [0, 1, 2, 1, 2, 3, 0, 3, 0, 1]  # the columns of a box that form its closed ring
TILES_PER_CHUNK = 10_000
OUTLINE_INSET_PX = 0.25  # separates boxes that touch only at a corner
MAX_EDGE_COUNT = 2000  # along an axis; tiles on no common lattice are snapped to this many


def write_geojson(path: Path, view: SlideView, geometry: TileGeometry) -> None:
    """Write the prototypes and tiles of `view` to `path`. `geometry` must be in pixels."""
    corners = geometry.corners
    boxes = np.hstack([corners, corners + max(geometry.tile_side, 1)]).round().astype(np.int64)
    prototypes = (
        _serialize_prototype(view, card, boxes[get_member_indices(view.explanation, card.number)])
        for card in sorted(view.cards, key=lambda card: card.number)
    )
    with path.open("w", encoding="utf-8") as file:
        file.write(f'{GEOJSON_SIGNATURE},"features":[')
        for index, chunk in enumerate(chain(prototypes, _serialize_tiles(view, boxes))):
            file.write((",\n" if index else "\n") + chunk)
        file.write("\n]}\n")


def trace_outlines(boxes: TileBoxes) -> list[Polygon]:
    """Return the union of `boxes` as valid polygons: no ring touches itself or another.

    Contours are traced on a raster with three pixels for each edge interval: the edge and both insets.
    """
    (x_edges, left, right), (y_edges, top, bottom) = (
        _index_edges(boxes[:, 0::2]),
        _index_edges(boxes[:, 1::2]),
    )
    differences = np.zeros((len(y_edges), len(x_edges)), np.int32)
    for rows, columns, sign in ((top, left, 1), (top, right, -1), (bottom, left, -1), (bottom, right, 1)):
        np.add.at(differences, (rows, columns), sign)
    covered = (differences.cumsum(0).cumsum(1) > 0).view(np.uint8).repeat(3, 0).repeat(3, 1)
    # An edge pixel remains only where the cells on both sides of it are covered.
    interior = cv2.erode(covered, np.ones((2, 2), np.uint8), borderValue=(0,))
    contours, hierarchy = cv2.findContours(interior, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    x, y = (
        np.stack([edges, edges + OUTLINE_INSET_PX, np.roll(edges, -1) - OUTLINE_INSET_PX], 1).ravel()
        for edges in (x_edges, y_edges)
    )
    points = np.concatenate(contours, dtype=np.intp)[:, 0]
    vertices = np.stack([x[points[:, 0]], y[points[:, 1]]], 1).tolist()
    polygons: dict[int, Polygon] = {}
    start = 0
    for index, (contour, parent) in enumerate(zip(contours, hierarchy[0, :, 3].tolist(), strict=True)):
        ring = [*vertices[start : start + len(contour)], vertices[start]]
        polygons.setdefault(index if parent < 0 else parent, []).append(ring)
        start += len(contour)
    return list(polygons.values())


def _index_edges(spans: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.intp], NDArray[np.intp]]:
    """Return the distinct edges of `spans` (n, 2), and the edge index at which each span starts and ends."""
    edges = np.unique(spans)
    if len(edges) > MAX_EDGE_COUNT:
        edges = np.unique(np.linspace(edges[0], edges[-1], MAX_EDGE_COUNT).round().astype(np.int64))
    return edges, edges.searchsorted(spans[:, 0], "right") - 1, edges.searchsorted(spans[:, 1])


def _serialize_tiles(view: SlideView, boxes: TileBoxes) -> Iterator[str]:
    """Yield the GeoJSON features of `boxes` in comma-separated chunks."""
    explanation = view.explanation
    measurements: dict[str, NDArray[np.generic]] = {}
    for prefix, values in (("Evidence", explanation.evidence), ("Strength", explanation.strengths)):
        if values is not None:
            measurements |= {f"{prefix}: {name}": values[:, index] for index, name in enumerate(view.classes)}
    for stream_name, attention in explanation.relative_attention.items():
        measurements[f"Attention: {stream_name}"] = attention
    measurements |= {f"Concept: {name}": scores for name, scores in explanation.concept_scores.items()}
    if explanation.members is not None:
        measurements["Prototype"] = np.where(explanation.ignored, 0, explanation.members + 1)
    if explanation.ignored.any():
        measurements["Ignored"] = explanation.ignored
    template = TILE_TEMPLATE.replace(
        "MEASUREMENTS", ",".join(json.dumps(name).replace("%", "%%") + ":%.6g" for name in measurements)
    )
    columns = [*boxes.T[RING_COLUMNS], *measurements.values()]
    for start in range(0, len(boxes), TILES_PER_CHUNK):
        rows = zip(*(column[start : start + TILES_PER_CHUNK].tolist() for column in columns), strict=True)
        yield ",\n".join(template % row for row in rows)


def _serialize_prototype(view: SlideView, card: PrototypeCard, boxes: TileBoxes) -> str:
    evidence = view.explanation.prototypes[card.number - 1].evidence.tolist()
    name = f"Prototype {card.number}"
    properties = {
        "objectType": "annotation",
        "name": f"{name}: {card.title}" if card.title else name,
        # QuPath rejects a class without a color.
        "classification": {"name": name, "color": ImageColor.getrgb(card.color)},
        "measurements": {
            "Share": card.tile_fraction,
            **{f"Evidence: {label}": value for label, value in zip(view.classes, evidence, strict=True)},
        },
    }
    geometry = {"type": "MultiPolygon", "coordinates": trace_outlines(boxes)}
    return json.dumps(
        {"type": "Feature", "geometry": geometry, "properties": properties}, separators=(",", ":")
    )
