"""Marks as QuPath GeoJSON, and the tiles that they cover."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from dyko.core.errors import InputError
from dyko.knowledge.marks import locate_marks, resolve_roles
from dyko.server.cohort import Cohort, CohortSlide
from dyko.server.entries import Area, MarkEntry, Points
from dyko.server.pixels import SlidePixels
from dyko.slides.regions import Region, parse_annotations, read_annotations

type TileMarks = Mapping[str, list[int]]  # tile indices by name


@dataclass(frozen=True)
class LocatedMarks:
    """The marks of one slide, and their tiles."""

    marks: list[MarkEntry]
    tile_counts: list[int]  # of each mark alone
    tiles: TileMarks

    @property
    def usable_marks(self) -> list[MarkEntry]:
        """The marks that cover a tile. Others were drawn before the slide was embedded, or on glass."""
        return list(compress(self.marks, self.tile_counts))


class MarkLocator:
    """Finds the tiles under marks as `dyko train` does."""

    def __init__(self, cohort: Cohort, pixels: SlidePixels) -> None:
        self._cohort, self._pixels = cohort, pixels
        self._located_by_slide: dict[str, LocatedMarks] = {}
        self._tile_counts: dict[int, tuple[MarkEntry, int]] = {}  # by identity; the entry keeps it unique

    def get_offset(self, slide: CohortSlide) -> tuple[int, int]:
        """Return the corner of the bounds of `slide`, from which marks are measured."""
        return self._pixels.open_slide(slide.slide_path).bounds[:2] if slide.slide_path else (0, 0)

    def find_tiles(self, slide: CohortSlide, marks: Iterable[MarkEntry]) -> TileMarks:
        """Return the tiles of `slide` under `marks`, and refuse a mark that is on no tile."""
        annotations = parse_annotations(build_geojson(marks), self.get_offset(slide))
        bag = self._cohort.open_bag(slide).read_bag()
        return {name: indices.tolist() for name, indices in locate_marks(annotations, bag, slide.id).items()}

    def count_tiles(self, slide: CohortSlide, mark: MarkEntry) -> int:
        """Return the number of tiles of `slide` under the stored `mark`."""
        if id(mark) not in self._tile_counts:
            try:
                tile_count = sum(map(len, self.find_tiles(slide, [mark]).values()))
            except InputError:
                tile_count = 0
            self._tile_counts[id(mark)] = mark, tile_count
        return self._tile_counts[id(mark)][1]

    def locate_marks(self, slide: CohortSlide, marks: list[MarkEntry]) -> LocatedMarks:
        """Locate the stored `marks` of `slide`, unless they are those of the last call."""
        located = self._located_by_slide.get(slide.id)
        if located is None or located.marks != marks:
            tile_counts = [self.count_tiles(slide, mark) for mark in marks]
            tiles = self.find_tiles(slide, compress(marks, tile_counts)) if any(tile_counts) else {}
            located = self._located_by_slide[slide.id] = LocatedMarks(marks, tile_counts, tiles)
        return located

    def validate_marks(self, slide: CohortSlide, marks: list[MarkEntry], classes: Iterable[str]) -> None:
        """Refuse `marks` that are malformed, lie outside the tiles of `slide`, or misspell `classes`."""
        resolve_roles([mark.name for mark in marks], [[name] for name in classes])
        if slide.bag:
            self.find_tiles(slide, marks)
            return
        parse_annotations(build_geojson(marks), (0, 0))
        size = self._pixels.open_slide(slide.slide_path).bounds[2:] if slide.slide_path else np.inf
        for mark in marks:
            points = np.vstack(mark.geometry.coordinates)
            if (points.max(0) < 0).any() or (points.min(0) > size).any():
                raise InputError(f"The mark {mark.name!r} is outside the slide {slide.id}.")


def build_geojson(marks: Iterable[MarkEntry], offset: tuple[int, int] = (0, 0)) -> dict[str, Any]:
    """Return `marks` as a collection of QuPath annotations, with `offset` added to each coordinate."""

    def build_feature(mark: MarkEntry) -> dict[str, Any]:
        coordinates = [np.add(part, offset).tolist() for part in mark.geometry.coordinates]
        return {
            "type": "Feature",
            "geometry": {"type": mark.geometry.type, "coordinates": coordinates},
            # QuPath rejects a class without a color.
            "properties": {
                "objectType": "annotation",
                "classification": {"name": mark.name, "color": [61, 58, 140]},
            },
        }

    return {"type": "FeatureCollection", "features": list(map(build_feature, marks))}


def read_marks(path: Path, slide_id: str) -> list[MarkEntry]:
    """Read the named points and polygons of the GeoJSON file at `path`."""
    marks = [
        MarkEntry(
            slide_id=slide_id,
            name=annotation.name,
            geometry=(
                Area(coordinates=[_close_ring(ring.tolist()) for ring in annotation.rings])
                if isinstance(annotation, Region)
                else Points(coordinates=annotation.points.tolist())
            ),
        )
        for annotation in read_annotations(path, (0, 0))
        if annotation.name
    ]
    if not marks:
        raise InputError("It has no named annotation. Give each one a class in QuPath.")
    return marks


def _close_ring(ring: list[Any]) -> list[Any]:
    return ring if ring[0] == ring[-1] else [*ring, ring[0]]
