"""Marks: named tiles of one bag. A name means evidence for a class, an artifact, or a concept."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.spatial import KDTree

from dyko.cohort.bag import Bag
from dyko.core.errors import InputError, format_truncated_list
from dyko.core.progress import logger
from dyko.knowledge.names import normalize_name
from dyko.slides.regions import Points, PointSet, Region, is_ignored_name

type TileIndices = NDArray[np.intp]
type Marks = Mapping[str, ArrayLike]  # tile indices by name

IGNORE_NAME = "Ignore*"
QUPATH_REGION_NAME = "region*"  # outlines an area of interest, and says nothing about its tissue
MIN_MISSPELLING_SIMILARITY = 0.8


@dataclass(frozen=True)
class MarkRole:
    """What a name means. With neither `class_index` nor `is_ignored`, it names a concept."""

    name: str  # one spelling for all bags
    class_index: int | None = None
    is_ignored: bool = False

    @property
    def is_concept(self) -> bool:
        return self.class_index is None and not self.is_ignored


def resolve_roles(names: Iterable[str], class_spellings: Sequence[Sequence[str]]) -> dict[str, MarkRole]:
    """Return the role of each of `names`. `class_spellings` has each class's label, then its aliases."""
    roles: dict[str, MarkRole] = {}
    canonical_names: dict[str, str] = {}
    labels = [spellings[0] for spellings in class_spellings]
    class_indices = {
        normalize_name(spelling): index
        for index, spellings in enumerate(class_spellings)
        for spelling in spellings
    }
    for name in sorted(set(names)):
        key = normalize_name(name)
        class_index = labels.index(name) if name in labels else class_indices.get(key)
        if class_index is not None:
            roles[name] = MarkRole(labels[class_index], class_index)
            continue
        is_ignored = _is_artifact_name(name)
        if not is_ignored and (similar := [other for other in class_indices if _is_misspelling(key, other)]):
            raise InputError(
                f"`annotations` has the unknown class name {name!r}, which resembles "
                f"{labels[class_indices[similar[0]]]!r}. The classes are "
                f"{format_truncated_list(map(repr, labels), 30)}. Correct the name, or give a concept "
                "a name that is unlike theirs."
            )
        roles[name] = MarkRole(canonical_names.setdefault(key, name.strip()), is_ignored=is_ignored)
    return roles


def validate_marks(marks: Any, tile_count: int, source: object) -> dict[str, TileIndices]:
    """Return the nonempty `marks` of the bag `source` as sorted indices below `tile_count`."""
    if marks is None:
        return {}
    if not isinstance(marks, Mapping):
        raise InputError(
            f"`annotations` has a {type(marks).__name__} for {source}, expected None or a mapping from a "
            "name to tile indices."
        )
    validated: dict[str, TileIndices] = {}
    for name, values in marks.items():
        if not isinstance(name, str | int | np.integer) or not str(name).strip():
            raise InputError(
                f"`annotations` has the name {name!r} for {source}, expected a non-blank string."
            )
        indices = _convert_indices(values, tile_count)
        if indices is None:
            raise InputError(f"The mark {name!r} of {source} is not a list of integer tile indices.")
        if len(outside := indices[(indices < 0) | (indices >= tile_count)]):
            raise InputError(
                f"The mark {name!r} is outside {source}: it has the tile index {outside[0]}, expected "
                f"0 to {tile_count - 1}."
            )
        if len(indices):
            validated[str(name)] = np.union1d(validated.get(str(name), indices), indices)
    return validated


def locate_marks(
    annotations: Iterable[Region | PointSet], bag: Bag, source: object = "The annotation"
) -> dict[str, TileIndices]:
    """Find the tiles that points and polygons mark.

    A polygon marks the tiles whose centers it contains, or else the tiles under its vertices. It does not
    mark a tile that a point or a smaller polygon gives another name.

    Args:
        annotations: Named shapes in level-0 pixels.
        bag: The slide's bag, with tile coordinates.
        source: The shapes' file, for error messages.

    Returns:
        Sorted tile indices by name, which is the bag's entry in the `annotations` of `Classifier.fit`.

    Raises:
        InputError: If `bag` has no coordinates, a shape has no name, or a shape marks no tile.
    """
    shapes = [shape for shape in annotations if normalize_name(shape.name) != QUPATH_REGION_NAME]
    if not shapes:
        return {}
    centers, tile_side = get_tile_centers(bag)
    tree = KDTree(centers)
    polygons = []
    marks: dict[str, list[int]] = defaultdict(list)
    for shape in shapes:
        if not shape.name.strip():
            raise InputError(f"{source} has a point or polygon with no class. Classify it, or delete it.")
        vertices = np.concatenate(shape.rings) if isinstance(shape, Region) else shape.points
        if isinstance(shape, Region) and len(indices := np.flatnonzero(shape.contains(centers))):
            polygons.append((shape.name, indices))
            continue
        distances, nearest = tree.query(vertices, p=np.inf)
        is_on_tile = distances <= tile_side / 2
        is_extended = isinstance(shape, Region) or shape.is_line
        if not (is_on_tile.any() if is_extended else is_on_tile.all()):
            _report_missing_tiles(shape.name, vertices[~is_on_tile], centers, bag.slide_id, source)
        marks[shape.name] += nearest[is_on_tile].tolist()
    is_free = np.ones(len(centers), np.bool_)
    is_free[[index for indices in marks.values() for index in indices]] = False
    for name, indices in sorted(polygons, key=lambda pair: (len(pair[1]), pair[0])):
        marks[name] += indices[is_free[indices]].tolist()
        is_free[indices] = False
    return {name: np.unique(indices) for name, indices in sorted(marks.items()) if indices}


def get_tile_centers(bag: Bag) -> tuple[Points, float]:
    """Return the centers (N, 2) and the side of the tiles of `bag`, in level-0 pixels."""
    geometry = bag.get_pixel_geometry()
    if geometry is None:
        raise InputError(
            f"The features of {bag.slide_id} have no tile coordinates in pixels, so annotations cannot be "
            "matched to tiles. Pass the slides, or feature files that have coordinates."
        )
    corners, tile_side = geometry
    return corners + tile_side / 2, tile_side


def _report_missing_tiles(name: str, points: Points, centers: Points, slide_id: str, source: object) -> None:
    """Refuse `points` that lie on no tile, except an artifact that tissue detection has already excluded."""
    # Feature files do not record the slide's size, so the tiles' extent approximates it.
    is_inside_slide = ((points >= 0) & (points <= 2 * centers.max(0))).all(1)
    if _is_artifact_name(name) and is_inside_slide.all():
        logger.info("%s: a mark %r lies on no tile, so it is already ignored.", source, name)
        return
    x, y = points[is_inside_slide.argmin()]
    raise InputError(
        f"{source}: the mark {name!r} at x={x:.0f}, y={y:.0f} is outside the slide {slide_id}, or outside "
        "its embedded tiles. Move or delete the mark, or check that the file belongs to this slide."
    )


def _is_artifact_name(name: str) -> bool:
    return is_ignored_name(name) or name.rstrip().endswith("*")  # QuPath's convention for ignored classes


def _is_misspelling(name: str, expected: str) -> bool:
    return (
        sorted(name) == sorted(expected)
        or SequenceMatcher(None, name, expected).ratio() >= MIN_MISSPELLING_SIMILARITY
    )


def _convert_indices(values: Any, tile_count: int) -> TileIndices | None:
    """Convert indices or a mask (`tile_count`,) to an array of indices, or return None for other `values`."""
    try:
        array = np.atleast_1d(list(values) if isinstance(values, set | frozenset) else values)
    except TypeError, ValueError:
        return None
    if array.dtype == np.bool_ and array.shape == (tile_count,):
        return np.flatnonzero(array)
    return array.astype(np.intp) if array.ndim == 1 and (array.dtype.kind in "iu" or not array.size) else None
