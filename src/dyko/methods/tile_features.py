"""A bag's features as a tensor, with its cached k-means partition and summary."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dyko.core.kmeans import fit_kmeans, fit_kmeans_batch, sample_row_indices

SUMMARY_VERSION = 2  # part of the key of a cached summary; increment it when the content changes
SAMPLE_TILE_COUNT = 256
OUTLIER_TILE_COUNT = 96
MAX_BATCHED_TILE_COUNT = 256
KMEANS_BATCH_SIZE = 32
REFERENCE_TILE_COUNT = 128  # of the sample, against which outliers are measured


@dataclass(frozen=True)
class Partition:
    """N tiles of dimension d in M clusters."""

    prototypes: Tensor  # (M, d) cluster means
    assignments: Tensor  # (N,) each tile's cluster index
    fractions: Tensor  # (M,) each cluster's fraction of the tiles
    mean: Tensor  # (d,) over all tiles

    @cached_property
    def cluster_indices(self) -> list[Tensor]:
        """The tile indices of each cluster."""
        return [(self.assignments == cluster).nonzero()[:, 0] for cluster in range(len(self.fractions))]


@dataclass(frozen=True)
class PartitionBatch:
    """The partitions of B bags. A bag with fewer than M clusters is padded with empty ones."""

    prototypes: Tensor  # (B, M, d)
    fractions: Tensor  # (B, M)
    means: Tensor  # (B, d)


def stack_partitions(partitions: Sequence[Partition]) -> PartitionBatch:
    """Combine `partitions` into one batch."""
    return PartitionBatch(
        pad_sequence([partition.prototypes for partition in partitions], batch_first=True),
        pad_sequence([partition.fractions for partition in partitions], batch_first=True),
        torch.stack([partition.mean for partition in partitions]),
    )


@dataclass(frozen=True)
class BagSummary:
    """What the default method needs of a bag. It depends on the tiles' values, and not on their order."""

    prototype_count: int  # as requested; the partition may have fewer clusters
    partition: Partition
    sample: Tensor  # (≤ SAMPLE_TILE_COUNT, d) in pseudo-random order, so a prefix is a sample too
    outliers: Tensor  # (≤ OUTLIER_TILE_COUNT, d) the tiles that are least like the sample

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the content under its stored keys."""
        return {
            "prototype_count": torch.tensor(self.prototype_count),
            "prototypes": self.partition.prototypes,
            "assignments": self.partition.assignments.to(torch.uint8),
            "sample": self.sample,
            "outliers": self.outliers,
        }

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> BagSummary:
        """Invert `to_tensors`."""
        partition = _create_partition(tensors["prototypes"], tensors["assignments"].long())
        return cls(int(tensors["prototype_count"]), partition, tensors["sample"], tensors["outliers"])


class TileFeatures:
    """The features of one bag, from a `source` that is a tensor (N, d) or a function that reads one."""

    def __init__(self, source: Tensor | Callable[[], Tensor]) -> None:
        self._source = source
        self._summaries: dict[int, BagSummary] = {}
        self._partitions: dict[int, Partition] = {}

    @property
    def features(self) -> Tensor:
        """Shape (N, d), on the model's device. A bag that is not in memory is read on each access."""
        return self._source if isinstance(self._source, Tensor) else self._source()

    @cached_property
    def mean(self) -> Tensor:
        """The mean feature vector (d,)."""
        partition = next(iter(self._partitions.values()), None)
        return self.features.mean(0) if partition is None else partition.mean

    @property
    def tile_count(self) -> int:
        """N."""
        partition = next(iter(self._partitions.values()), None)
        return len(self.features if partition is None else partition.assignments)

    def load(self) -> TileFeatures:
        """Return this bag with its features in memory. Partitions that the result computes are shared."""
        loaded = TileFeatures(self.features)
        loaded._partitions = self._partitions
        return loaded

    def get_partition(self, prototype_count: int) -> Partition:
        """Return the partition into at most `prototype_count` clusters, computing it on first use."""
        if prototype_count not in self._partitions:
            self._partitions[prototype_count] = _create_partition(*fit_kmeans(self.features, prototype_count))
        return self._partitions[prototype_count]

    def get_summary(self, prototype_count: int) -> BagSummary:
        """Return the summary with at most `prototype_count` prototypes, computing it on first use."""
        if prototype_count not in self._summaries:
            loaded = self.load()
            features, partition = loaded.features, loaded.get_partition(prototype_count)
            indices = sample_row_indices(features, SAMPLE_TILE_COUNT)
            outliers = _select_outliers(features, indices, partition.mean)
            self._summaries[prototype_count] = BagSummary(
                prototype_count, partition, features[indices], outliers
            )
        return self._summaries[prototype_count]

    def subsample(self, max_tile_count: int, prototype_count: int) -> TileFeatures:
        """Return at most `max_tile_count` tiles that keep the whole bag's `prototype_count` prototypes."""
        partition, features = self.get_partition(prototype_count), self.features
        if len(features) <= max_tile_count:
            return self
        indices = sample_row_indices(features, max_tile_count)
        subset = TileFeatures(features[indices])
        subset._partitions[prototype_count] = replace(partition, assignments=partition.assignments[indices])
        return subset


def partition_bags(bags: Sequence[TileFeatures], prototype_count: int) -> PartitionBatch:
    """Return the partitions of `bags`. Small bags in memory are clustered together, which is much faster."""
    pending = [
        bag
        for bag in bags
        if prototype_count not in bag._partitions
        and isinstance(bag._source, Tensor)
        and len(bag._source) <= MAX_BATCHED_TILE_COUNT
    ]
    pending.sort(key=lambda bag: len(bag.features))
    for block in itertools.batched(pending, KMEANS_BATCH_SIZE, strict=False):
        results = fit_kmeans_batch([bag.features for bag in block], prototype_count)
        for bag, result in zip(block, results, strict=True):
            bag._partitions[prototype_count] = _create_partition(*result)
    return stack_partitions([bag.get_partition(prototype_count) for bag in bags])


def _create_partition(prototypes: Tensor, assignments: Tensor) -> Partition:
    fractions = assignments.bincount().to(prototypes) / len(assignments)
    return Partition(prototypes, assignments, fractions, fractions @ prototypes)


def _select_outliers(features: Tensor, sample_indices: Tensor, mean: Tensor) -> Tensor:
    """Return the tiles that the sample represents worst: those farthest from their nearest sampled tile."""
    count = min(OUTLIER_TILE_COUNT, len(features) - len(sample_indices))
    if not count:
        return features.new_zeros(0, features.shape[1])
    references = features[sample_indices[:REFERENCE_TILE_COUNT]] - mean
    distances = features.new_empty(len(features))
    for block, output in zip(features.split(1024), distances.split(1024), strict=True):
        output.copy_(torch.cdist(block - mean, references).amin(1))
    distances[sample_indices] = -1
    return features[distances.topk(count).indices]
