"""Build a concept bank from named example tissue."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dyko.cohort.bag import Bag
from dyko.cohort.features import as_bag
from dyko.cohort.metadata import Origin
from dyko.core.errors import InputError
from dyko.core.files import StrPath
from dyko.core.kmeans import fit_kmeans
from dyko.core.progress import track_progress
from dyko.knowledge import DEFAULT_BANK_SIZE
from dyko.knowledge.bank import ConceptBank

MAX_TILES_PER_SLIDE = 4096
MAX_RESIDENT_TILES = 100_000


def bank_from_examples(
    names: Iterable[str], bags: Iterable[Bag | StrPath | NDArray[Any] | Tensor], size: int = DEFAULT_BANK_SIZE
) -> ConceptBank:
    """Build a bank from bags that each show one kind of tissue.

    Args:
        names: The name of the tissue in each bag.
        bags: Feature files, arrays or tensors of shape (tiles, width), or `Bag`s. A generator is consumed
            one bag at a time.
        size: The maximum number of concepts, which is divided equally among the distinct names.

    Returns:
        A bank of the kind "examples", whose vectors are the cluster centers of each name's tiles.
    """
    builder = ExampleBankBuilder()
    for name, bag in zip(names, bags, strict=True):
        builder.add_bag(as_bag(bag), {name: slice(None)})
    return builder.build(size)


class ExampleBankBuilder:
    """Accumulates bags one at a time, and keeps only their means and a uniform sample of their tiles."""

    def __init__(self) -> None:
        self._samples: dict[str, list[Tensor]] = defaultdict(list)  # by name, one for each slide
        self._means: dict[str, list[Tensor]] = defaultdict(list)
        self._sample_size = MAX_TILES_PER_SLIDE
        self._covariance_sum: Tensor | None = None
        self._covariance_count = 0
        self._fingerprints: set[str] = set()
        self._first_id_and_dim: tuple[str, int] | None = None
        self._origin = Origin()

    def add_bag(self, bag: Bag, selections: Mapping[str, NDArray[np.bool_] | slice]) -> None:
        """Add `bag`, in which `selections` gives the tiles of each name. No selection may be empty."""
        self._merge_metadata(bag)
        self._accumulate_covariance(_sample_tiles(bag.features, MAX_TILES_PER_SLIDE))
        for name, selection in selections.items():
            tiles = bag.features[selection]
            self._means[name].append(torch.from_numpy(tiles.mean(0, dtype=np.float64)))
            self._samples[name].append(_sample_tiles(tiles, self._sample_size))
        sample_count = sum(map(len, self._samples.values()))
        while self._sample_size > 1 and self._sample_size * sample_count > MAX_RESIDENT_TILES:
            self._sample_size //= 2
            for samples in self._samples.values():
                samples[:] = [sample[: self._sample_size].clone() for sample in samples]

    def build(self, size: int) -> ConceptBank:
        """Give each name an equal part of `size` concepts, or one concept a tile if it has fewer tiles."""
        name_count = len(self._samples)
        if not name_count:
            raise InputError("There is no example tissue to build a bank from.")
        if size < name_count:
            raise InputError(
                f"The examples have {name_count} names, so `size` must be at least {name_count}."
            )
        vectors, fractions, names, sources = [], [], [], []
        for index, name in enumerate(track_progress(sorted(self._samples), "Clustering", name_count)):
            cluster_count = size // name_count + (index < size % name_count)
            centers, tile_counts = _cluster_samples(self._samples[name], cluster_count)
            vectors.append(centers)
            fractions.append(tile_counts.sum(0) / tile_counts.sum())
            names += [name] * len(centers)
            sources += [
                f"tiles from {slide_count} of {len(tile_counts)} example slides"
                for slide_count in (tile_counts > 0).sum(0).tolist()
            ]
        covariance_sum = self._covariance_sum
        return ConceptBank(
            torch.cat(vectors),
            "examples",
            self._origin,
            tuple(names),
            tuple(sources),
            frozenset(self._fingerprints),
            slide_count=self._covariance_count,
            tissue_fractions=torch.cat(fractions),
            within_covariance=(
                None if covariance_sum is None else (covariance_sum / self._covariance_count).float()
            ),
            between_covariance=_compute_between_covariance(self._means.values()),
        )

    def _merge_metadata(self, bag: Bag) -> None:
        """Record the origin and fingerprints of `bag`, which must be compatible with the earlier bags."""
        feature_dim = bag.features.shape[1]
        if self._first_id_and_dim is None:
            self._first_id_and_dim, self._origin = (bag.slide_id, feature_dim), bag.origin
        first_id, expected_dim = self._first_id_and_dim
        if feature_dim != expected_dim:
            raise InputError(
                f"{bag.slide_id} has features of width {feature_dim}, but {first_id} has {expected_dim}. "
                "Use one encoder for both."
            )
        self._origin = self._origin.merge(bag.origin, "an earlier example", bag.slide_id)
        self._fingerprints |= bag.fingerprints

    def _accumulate_covariance(self, tiles: Tensor) -> None:
        if len(tiles) > 1:
            covariance, total = torch.atleast_2d(tiles.T.cov()).double(), self._covariance_sum
            self._covariance_sum = covariance if total is None else total.add_(covariance)
            self._covariance_count += 1


def _sample_tiles(tiles: NDArray[Any], max_count: int) -> Tensor:
    """Copy up to `max_count` of `tiles` in shuffled order, so that any prefix is a uniform sample too."""
    return torch.from_numpy(tiles[np.random.default_rng(0).permutation(len(tiles))[:max_count]])


def _cluster_samples(samples: list[Tensor], cluster_count: int) -> tuple[Tensor, Tensor]:
    """Return centers (k, d) and tile counts (slides, k). Short `samples` repeat, to weight slides equally."""
    row_count = max(map(len, samples))
    tiles = torch.cat([sample[torch.arange(row_count) % len(sample)] for sample in samples])
    centers, assignments = fit_kmeans(tiles, cluster_count)
    counts = [row.bincount(minlength=len(centers)) for row in assignments.view(-1, row_count)]
    return centers, torch.stack(counts)


def _compute_between_covariance(means_by_name: Iterable[list[Tensor]]) -> Tensor | None:
    """Return the covariance (d, d) of slide means, pooled over names, or None if no name has two slides."""
    groups = [torch.stack(means) for means in means_by_name]
    residuals = torch.cat([group - group.mean(0) for group in groups])
    degrees_of_freedom = len(residuals) - len(groups)
    return (residuals.T @ residuals / degrees_of_freedom).float() if degrees_of_freedom else None
