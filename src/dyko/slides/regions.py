"""Read annotated regions from GeoJSON, and test which points they contain."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dyko.core.errors import InputError
from dyko.core.files import StrPath, require_path
from dyko.core.progress import logger

type Points = NDArray[np.float64]  # (n, 2) x, y in level-0 pixels

MAX_GEOJSON_BYTES = 256 * 2**20
# These words mark an exclusion anywhere in a name, unless they are negated.
_EXCLUSION_PATTERN = re.compile(r"\b(ignored?|exclu(ded?|sions?)|art[ei]fa[ck]t(s|e|ual)?)\b")
_NEGATION_PATTERN = re.compile(r"\b(no|non|not|without|free)\b")
# These must be the whole name: "vocal fold" and "tumor at ink" are tissue.
_ARTIFACT_NAME_PATTERN = re.compile(
    r"((pen|ink|marker) ?(mark(s|ings?|er)?|ink|pen)?|(tissue )?folds?|(air )?bubbles?|blur(red|ry)?"
    r"|out of focus|dust|dirt|glass|background|coverslip( edge)?)( ?\d+)?"
)


def is_ignored_name(name: str) -> bool:
    """Test whether the annotation class `name` marks an area to exclude, like `Ignore*` or `Artefact`."""
    words = " ".join(re.findall(r"[^\W\d_]+|\d+", name.casefold()))
    if _EXCLUSION_PATTERN.search(words):
        return not _NEGATION_PATTERN.search(words)
    return _ARTIFACT_NAME_PATTERN.fullmatch(words) is not None


@dataclass(frozen=True, eq=False)
class Region:
    name: str  # the annotation's class, or else its name, or else ""
    rings: tuple[Points, ...]  # exterior and interior rings

    @property
    def is_ignored(self) -> bool:
        """Whether this is an area to exclude."""
        return is_ignored_name(self.name)

    def contains(self, points: ArrayLike) -> NDArray[np.bool_]:
        """Return the mask (n,) of the `points` (n, 2) that are inside, by the even-odd rule."""
        xy = np.asarray(points, np.float64).reshape(-1, 2)
        edge_starts = np.concatenate(self.rings)
        edge_ends = np.concatenate([np.roll(ring, 1, axis=0) for ring in self.rings])
        candidates = np.flatnonzero(((xy >= edge_starts.min(0)) & (xy <= edge_starts.max(0))).all(1))
        candidates = candidates[np.argsort(xy[candidates, 1])]
        # Points with equal y share one scanline.
        scanline_ys, first_indices = np.unique(xy[candidates, 1], return_index=True)
        is_inside = np.zeros(len(xy), np.bool_)
        for y, indices in zip(scanline_ys, np.split(candidates, first_indices)[1:], strict=True):
            is_crossing = (edge_starts[:, 1] <= y) != (edge_ends[:, 1] <= y)
            (x0, y0), (x1, y1) = edge_starts[is_crossing].T, edge_ends[is_crossing].T
            crossing_xs = np.sort(x0 + (y - y0) * (x1 - x0) / (y1 - y0))
            is_inside[indices] = np.searchsorted(crossing_xs, xy[indices, 0], side="right") % 2 == 1
        return is_inside


@dataclass(frozen=True, eq=False)
class PointSet:
    name: str  # as for `Region`
    points: Points
    is_line: bool = False  # the points are the vertices of an open line


type Annotation = Region | PointSet


def read_regions(geojson: StrPath, offset: tuple[float, float] = (0, 0)) -> list[Region]:
    """Read the areas of a GeoJSON file, skipping points and open lines.

    Args:
        geojson: The file's path.
        offset: The x and y to add to each vertex. QuPath's coordinates are relative to the slide's bounds.

    Returns:
        One region for each Polygon, MultiPolygon or closed LineString. There is at least one.

    Raises:
        InputError: The file has no polygon, or any of its geometries is malformed.
    """
    annotations = read_annotations(geojson, offset)
    regions = [annotation for annotation in annotations if isinstance(annotation, Region)]
    if not regions:
        raise InputError(f"{geojson} contains no polygon. Draw areas, not points or lines.")
    if skipped_count := len(annotations) - len(regions):
        logger.info("%s: skipping %d points and lines, which have no area.", geojson, skipped_count)
    return regions


def read_annotations(geojson: StrPath, offset: tuple[float, float] = (0, 0)) -> list[Annotation]:
    """Read all geometries of the file `geojson`, adding `offset` to each vertex."""
    path = require_path(geojson)
    if path.stat().st_size > MAX_GEOJSON_BYTES:
        raise InputError(f"{path} is larger than {MAX_GEOJSON_BYTES >> 20} MB. Export only the annotations.")
    with _report_invalid_geojson(str(path)):
        return list(_parse_geometries(json.loads(path.read_bytes()), "", offset))


def parse_annotations(
    geojson: object, offset: tuple[float, float] = (0, 0), source: str = "The annotation"
) -> list[Annotation]:
    """Return all geometries of the decoded `geojson`, moved by `offset`. An error names `source`."""
    with _report_invalid_geojson(source):
        return list(_parse_geometries(geojson, "", offset))


@contextmanager
def _report_invalid_geojson(source: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise InputError(f"{source} is not valid GeoJSON ({error!r}). Export it again.") from error


def _parse_geometries(node: Any, name: str, offset: tuple[float, float]) -> Iterator[Annotation]:
    """Yield the geometries under the GeoJSON `node`. `name` is that of the enclosing feature."""
    match node:
        case (
            [*children]
            | {"type": "FeatureCollection", "features": [*children]}
            | {"type": "GeometryCollection", "geometries": [*children]}
        ):
            for child in children:
                yield from _parse_geometries(child, name, offset)
        case {"type": "Feature"}:
            feature_name = _parse_name(node.get("properties") or {})
            yield from _parse_geometries(node.get("geometry"), feature_name, offset)
        case {"type": "MultiPolygon", "coordinates": [*polygons]}:
            yield _create_region(name, [ring for polygon in polygons for ring in polygon], offset)
        case {"type": "Polygon", "coordinates": [*rings]}:
            yield _create_region(name, rings, offset)
        case {"type": "LineString", "coordinates": [first, _, _, *_, last] as ring} if first == last:
            yield _create_region(name, [ring], offset)
        case {"type": "LineString", "coordinates": line}:
            yield PointSet(name, _parse_points(line, offset), is_line=True)
        case {"type": "MultiLineString", "coordinates": [_, *_] as lines}:
            yield from (PointSet(name, _parse_points(line, offset), is_line=True) for line in lines)
        case {"type": "MultiPoint", "coordinates": points}:
            yield PointSet(name, _parse_points(points, offset))
        case {"type": "Point", "coordinates": point}:
            yield PointSet(name, _parse_points([point], offset))
        case _:
            raise ValueError(f"the geometry of {name or 'an annotation'} is malformed: {node!s:.60}")


def _parse_points(coordinates: Any, offset: tuple[float, float]) -> Points:
    points = np.array([(x, y) for x, y, *_ in coordinates], np.float64)
    if points.shape[1:] != (2,) or not np.isfinite(points).all():
        raise ValueError("expected a list of finite x, y coordinates")
    return np.add(points, offset, dtype=np.float64)


def _create_region(name: str, coordinates: list[Any], offset: tuple[float, float]) -> Region:
    rings = [_parse_points(ring, offset) for ring in coordinates]
    if not rings or min(map(len, rings)) < 3 or np.linalg.matrix_rank(np.vstack(rings) - rings[0][0]) < 2:
        raise ValueError(f"a polygon of {name or 'an annotation'} has no area")
    return Region(name, tuple(rings))


def _parse_name(properties: dict[str, Any]) -> str:
    classification = properties.get("classification")
    if isinstance(classification, dict):
        classification = classification.get("name") or ": ".join(classification.get("names", []))
    return str(classification or properties.get("name") or "")
