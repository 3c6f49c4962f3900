"""Find the training slides and training tiles that are most similar to a slide and its tiles."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from sklearn.metrics.pairwise import cosine_similarity

from dyko.classifier.explanation import FloatArray
from dyko.cohort.bag import Bag
from dyko.core.errors import InputError
from dyko.reports.explanation.cards import select_strided
from dyko.reports.explanation.geometry import TileGeometry, compute_slide_geometry
from dyko.reports.explanation.slide_view import CARD_TILE_MAX_PX, read_tile_images
from dyko.reports.page import encode_image
from dyko.slides.opening import open_slide

SIMILAR_SLIDE_COUNT = 3
OVERVIEW_SIZE_PX = 440
SAMPLED_TILE_COUNT = 256  # of each training slide


@dataclass(frozen=True, eq=False)
class TrainingSlide:
    """A slide that the model was trained on, with a sample of its tiles."""

    slide_id: str
    caption: str  # its label, or its prediction if the model stores no label
    mean_features: FloatArray  # (d,)
    tile_indices: NDArray[np.intp]  # (n,)
    tile_features: FloatArray  # (n, d)
    fingerprints: frozenset[str]
    slide_path: Path | None
    geometry: TileGeometry | None

    @classmethod
    def from_bag(cls, bag: Bag, caption: str, slide_path: Path | None) -> Self:
        """Sample `bag`. Keep `slide_path` only if it is the slide of these tiles."""
        verified_path = geometry = None
        if slide_path:
            with suppress(InputError, OSError), open_slide(slide_path, bag.mpp) as slide:
                geometry, verified_path = compute_slide_geometry(slide, bag), slide_path
        features = bag.features
        indices = select_strided(np.arange(len(features)), SAMPLED_TILE_COUNT)
        sample = features.mean(0), indices, features[indices]
        return cls(bag.slide_id, caption, *sample, bag.fingerprints, verified_path, geometry)

    @cached_property
    def overview_jpeg(self) -> bytes | None:
        if self.slide_path:
            with suppress(InputError, OSError), open_slide(self.slide_path) as slide:
                return encode_image(Image.fromarray(slide.read_overview(OVERVIEW_SIZE_PX)))
        return None

    def read_tile_jpeg(self, tile_index: int) -> bytes | None:
        """Return the image of the tile at `tile_index`, or None if its pixels are unavailable."""
        if self.slide_path and self.geometry:
            with suppress(InputError, OSError), open_slide(self.slide_path) as slide:
                images = read_tile_images(slide, self.geometry, {tile_index: CARD_TILE_MAX_PX})
                return encode_image(images[tile_index]) if images else None
        return None


@dataclass(frozen=True)
class TrainingTile:
    """The training tile that is most similar to some tile."""

    slide: TrainingSlide
    tile_index: int
    similarity: float


def find_similar_slides(bag: Bag, training: Sequence[TrainingSlide]) -> list[tuple[TrainingSlide, float]]:
    """Rank `training`, without `bag` itself, by the cosine of mean features centered on the training mean."""
    if not training:
        return []
    means = np.stack([bag.features.mean(0), *(slide.mean_features for slide in training)]).astype(np.float64)
    if len(training) > 1:
        means -= means[1:].mean(0)
    matches = [
        (slide, similarity)
        for slide, similarity in zip(training, cosine_similarity(means[:1], means[1:])[0], strict=True)
        if slide.fingerprints.isdisjoint(bag.fingerprints)
    ]
    return sorted(matches, key=lambda match: -match[1])[:SIMILAR_SLIDE_COUNT]


def find_nearest_tiles(
    bag: Bag, tile_indices: Sequence[int], training: Sequence[TrainingSlide]
) -> dict[int, TrainingTile]:
    """Match each of `tile_indices` of `bag` to a sampled tile of `training`, by cosine around their mean."""
    nearest: dict[int, TrainingTile] = {}
    if not (tile_indices and training):
        return nearest
    # Without centering, one training tile tends to be the nearest to all tiles.
    center = np.mean([slide.mean_features for slide in training], 0)
    queries = bag.features[list(tile_indices)] - center
    for slide in training:
        if slide.fingerprints.isdisjoint(bag.fingerprints):
            similarities = cosine_similarity(queries, slide.tile_features - center)
            for index, row in zip(tile_indices, similarities, strict=True):
                if index not in nearest or row.max() > nearest[index].similarity:
                    nearest[index] = TrainingTile(slide, int(slide.tile_indices[row.argmax()]), row.max())
    return nearest
