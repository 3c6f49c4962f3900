"""The content of one slide's report: its top tiles, a card for each prototype, and their pixels."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dyko.classifier.explanation import Explanation
from dyko.cohort.bag import Bag
from dyko.reports.explanation.cards import PrototypeCard, build_cards, select_strided, sum_concept_evidence
from dyko.reports.explanation.geometry import (
    MAP_SIZE_PX,
    TileGeometry,
    compute_bag_geometry,
    compute_slide_geometry,
)
from dyko.reports.explanation.overlays import Overlay, build_overlays
from dyko.slides.opening import open_slide
from dyko.slides.slide import CorruptSlideError, Slide

TOP_TILE_COUNT = 6
TOP_TILE_MAX_PX = 1024
CARD_TILE_MAX_PX = 224
MARKER_RADIUS = 0.012  # as a fraction of the map's longer side
MIN_MARKER_STRENGTH = 0.5


@dataclass(frozen=True, eq=False)
class SlideView:
    """The data that a slide's page, PNG and GeoJSON file are rendered from."""

    slide_id: str
    tile_count: int
    classes: Sequence[str]
    explanation: Explanation
    cards: list[PrototypeCard]  # by decreasing evidence for the predicted class
    geometry: TileGeometry | None
    overview: Image.Image | None = None
    tile_images: dict[int, Image.Image] = field(default_factory=dict)  # none if `is_overview_complete`
    ood_contributions: NDArray[np.float64] | None = None  # (N,), if the OOD score exceeds its threshold
    pixel_error: str = ""  # why the slide's pixels, which were requested, are not shown

    @classmethod
    def from_bag(
        cls, bag: Bag, classes: Sequence[str], explanation: Explanation, mpp: float | None = None
    ) -> Self:
        """Build the view of `bag` and its `explanation`, without pixels."""
        cards = build_cards(explanation, bag.features)
        return cls(
            bag.slide_id, len(bag.features), classes, explanation, cards, compute_bag_geometry(bag, mpp)
        )

    def load_pixels(self, bag: Bag, slide_path: Path, mpp: float | None = None) -> Self:
        """Return a copy with the overview and the tile images of the slide at `slide_path`."""
        with open_slide(slide_path, bag.mpp or mpp) as slide:
            geometry = compute_slide_geometry(slide, bag)
            view = replace(
                self, geometry=geometry, overview=Image.fromarray(slide.read_overview(MAP_SIZE_PX))
            )
            if geometry is None or view.is_overview_complete:
                return view
            card_tiles = chain.from_iterable(card.tile_indices for card in self.cards)
            max_sizes = dict.fromkeys(
                [*card_tiles, *self.unusual_tiles, *self.ignored_tiles], CARD_TILE_MAX_PX
            )
            max_sizes |= dict.fromkeys(chain.from_iterable(self.top_tiles.values()), TOP_TILE_MAX_PX)
            return replace(view, tile_images=read_tile_images(slide, geometry, max_sizes))

    @property
    def is_overview_complete(self) -> bool:
        """Whether the overview has level 0's resolution, so that tiles are shown as crops of it."""
        return bool(self.overview and self.geometry and self.overview.size == self.geometry.extent[2:])

    def has_tile_pixels(self, tile_index: int) -> bool:
        return self.is_overview_complete or tile_index in self.tile_images

    @property
    def predicted_index(self) -> int:
        return int(self.explanation.logits.argmax())

    @cached_property
    def concept_evidence(self) -> dict[str, float]:
        """The evidence for the predicted class by concept label, in decreasing order."""
        return sum_concept_evidence(self.cards)

    @property
    def leading_concept(self) -> str:
        """The concept with most evidence for the predicted class, or "" if none has any."""
        return next((label for label, evidence in self.concept_evidence.items() if evidence > 0), "")

    @property
    def unusual_tiles(self) -> list[int]:
        """The indices of the tiles that add most to the OOD score of an unfamiliar slide."""
        return [] if self.ood_contributions is None else _select_top_tiles(self.ood_contributions)

    @property
    def ignored_tiles(self) -> list[int]:
        """The indices of a sample of the ignored tiles."""
        return list(map(int, select_strided(np.flatnonzero(self.explanation.ignored), TOP_TILE_COUNT)))

    def get_card(self, tile_index: int) -> PrototypeCard | None:
        """Return the card of the prototype of the tile at `tile_index`, if the method has prototypes."""
        members = self.explanation.members
        return next(
            (card for card in self.cards if members is not None and card.number == members[tile_index] + 1),
            None,
        )

    @cached_property
    def top_tiles(self) -> dict[str, list[int]]:
        """Tile indices by heading, strongest first. The sign of a tile's evidence decides its heading."""
        evidence, attention = self.explanation.evidence, self.explanation.attention
        if evidence is None:
            return {"Most attended tiles": _select_top_tiles(attention["visual"])} if attention else {}
        class_name, values = self.classes[self.predicted_index], evidence[:, self.predicted_index]
        return {
            f"Strongest tiles for {class_name}": _select_top_tiles(values),
            f"Strongest tiles against {class_name}": _select_top_tiles(-values),
        }

    @cached_property
    def markers(self) -> list[tuple[float, float, float]]:
        """The x, y and radius of a circle around each top tile that is too small to notice on the map."""
        geometry, strengths = self.geometry, self.explanation.strengths
        if geometry is None or strengths is None:
            return []
        radius = MARKER_RADIUS * max(geometry.extent[2:])
        marked_indices = [
            index
            for indices in self.top_tiles.values()
            for index in indices
            if abs(strengths[index, self.predicted_index]) >= MIN_MARKER_STRENGTH
        ]
        centers = (geometry.corners[marked_indices] + geometry.tile_side / 2).tolist()
        return [(x, y, radius) for x, y in centers] if geometry.tile_side < radius else []

    @cached_property
    def overlays(self) -> list[Overlay]:
        return build_overlays(self.explanation, self.classes)


def _select_top_tiles(values: NDArray[np.floating]) -> list[int]:
    """Return the indices of the largest positive `values`, in decreasing order."""
    return [int(index) for index in np.argsort(-values, kind="stable")[:TOP_TILE_COUNT] if values[index] > 0]


def read_tile_images(
    slide: Slide, geometry: TileGeometry, max_sizes: Mapping[int, int]
) -> dict[int, Image.Image]:
    """Read each tile in `max_sizes` at level 0's resolution, up to its size in pixels. Skip corrupt tiles."""
    images = {}
    # From top to bottom, since an untiled image is fast only for sequential access.
    for index in sorted(max_sizes, key=lambda index: geometry.corners[index, 1]):
        x, y = geometry.corners[index] + slide.bounds[:2]
        with suppress(CorruptSlideError):
            size_px = max(1, min(max_sizes[index], round(geometry.tile_side)))
            images[index] = Image.fromarray(slide.read_tile(x, y, geometry.tile_side, size_px))
    return images
