"""Search a cohort's tiles by cosine: an exact scan, with USearch, of cached 8-bit copies of the features."""

import heapq
import numbers
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from usearch.compiled import MetricKind
from usearch.index import search

from dyko.classifier.tile_shards import TileShard, load_shard, quantize_rows
from dyko.cohort.metadata import Origin
from dyko.core.errors import InputError
from dyko.core.progress import track_progress
from dyko.embedding.provenance import resolve_space
from dyko.embedding.status import ExtractionResult


@dataclass(frozen=True, eq=False)
class SearchQuery:
    """A vector (d,), and the `projection` of stored features into its space, if they need one."""

    vector: Tensor
    projection: Tensor | None = None


@dataclass(frozen=True)
class TileMatch:
    """A tile that a search found.

    Attributes:
        slide_id: The tile's slide.
        tile_index: The tile's row in the feature file, from 0.
        x_px: The left edge in level-0 pixels, or None if the features have no coordinates.
        y_px: The top edge, likewise.
        side_px: The side of the tile, likewise.
        score: The cosine with the query, from the 8-bit copy.
    """

    slide_id: str
    tile_index: int
    x_px: float | None
    y_px: float | None
    side_px: float | None
    score: float


class TileIndex:
    """The tiles of a cohort. Each file is indexed once, and its shard is memory-mapped from the cache.

    Args:
        files: The feature file of each slide id.
        encoder: The encoder of features that do not name theirs.

    Attributes:
        origin: The merged origin of the features.
        feature_dim: The dimension of the features.
        failures: The files that cannot be read, by slide id. They are not searched.

    Raises:
        InputError: If no file can be read, or the files are from different encoders.
    """

    def __init__(self, files: Mapping[str, Path], encoder: str | None = None) -> None:
        self._files = dict(files)
        self.failures: dict[str, ExtractionResult] = {}
        shards = {}
        for slide_id, path in track_progress(self._files.items(), "Indexing tiles", len(self._files)):
            try:
                shards[slide_id] = load_shard(path, None)
            except (InputError, OSError) as error:
                self.failures[slide_id] = ExtractionResult.from_error(error)
        if not shards:
            reasons = (f" {slide_id}: {failure.reason}" for slide_id, failure in self.failures.items())
            raise InputError(f"There is no feature file to search.{next(reasons, '')}")
        self.origin, self.feature_dim = _merge_shard_origins(shards, encoder)
        self._shards_by_projection: dict[Tensor | None, dict[str, TileShard]] = {None: shards}

    def search(
        self,
        query: SearchQuery | Tensor | ArrayLike,
        count: int = 20,
        *,
        exclude: Collection[str] = (),
        max_per_slide: int | None = None,
    ) -> list[TileMatch]:
        """Find the tiles with the largest cosine to `query`.

        Args:
            query: A vector (d,), several vectors (k, d), which are averaged, or a `SearchQuery`.
            count: The number of tiles to return.
            exclude: The ids of slides to skip.
            max_per_slide: The largest number of tiles to return from one slide.

        Returns:
            At most `count` matches, best first.
        """
        for name, value in (
            ("count", count),
            ("max_per_slide", 1 if max_per_slide is None else max_per_slide),
        ):
            if not isinstance(value, numbers.Integral) or value < 1:
                raise InputError(f"`{name}` must be a positive integer, not {value!r}.")
        if not isinstance(query, SearchQuery):
            query = SearchQuery(torch.atleast_2d(torch.asarray(query, dtype=torch.float32)).mean(0))
        vector, projection = query.vector.detach().cpu(), query.projection
        expected_dim = self.feature_dim if projection is None else projection.shape[1]
        if vector.shape != (expected_dim,) or not (vector.isfinite().all() and vector.any()):
            raise InputError(
                f"The query must be a finite, nonzero vector of dimension {expected_dim}. "
                f"It has shape {tuple(vector.shape)}."
            )
        codes, shards = quantize_rows(vector[None]).numpy(), self._load_shards(projection)
        candidates: list[tuple[float, str, int]] = []
        for slide_id, shard in shards.items():
            if slide_id not in exclude:
                slide_count = min(count, max_per_slide or count, len(shard.codes))
                found = search(shard.codes.numpy(), codes, slide_count, MetricKind.Cos, exact=True, threads=1)
                distances, indices = np.ravel(found.distances).tolist(), np.ravel(found.keys).tolist()
                candidates += zip(distances, [slide_id] * len(indices), indices, strict=True)
        return [
            TileMatch(slide_id, index, *shards[slide_id].get_square(index), 1 - distance)
            for distance, slide_id, index in heapq.nsmallest(count, candidates)
        ]

    def _load_shards(self, projection: Tensor | None) -> dict[str, TileShard]:
        if projection not in self._shards_by_projection:  # tensors hash by identity
            slide_ids = self._shards_by_projection[None]
            self._shards_by_projection[projection] = {
                slide_id: load_shard(self._files[slide_id], projection)
                for slide_id in track_progress(slide_ids, "Indexing tiles", len(slide_ids))
            }
        return self._shards_by_projection[projection]


def _merge_shard_origins(shards: Mapping[str, TileShard], encoder: str | None) -> tuple[Origin, int]:
    """Return the origin and the feature dimension of `shards`, and refuse a mismatch."""
    (first_id, first), *others = shards.items()
    origin, feature_dim = resolve_space(first.origin, encoder), first.codes.shape[1]
    for slide_id, shard in others:
        if shard.codes.shape[1] != feature_dim:
            raise InputError(
                f"{slide_id} has feature dimension {shard.codes.shape[1]}, but {first_id} has "
                f"feature dimension {feature_dim}. Use one encoder for all slides."
            )
        if shard.origin != first.origin:
            origin = origin.merge(resolve_space(shard.origin, encoder), "the rest of the cohort", slide_id)
    return origin, feature_dim
