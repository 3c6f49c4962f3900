"""Concept retrieval (WAKI): each prototype retrieves concepts, and its tiles attend to them."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dyko.core.kmeans import fit_kmeans, sample_row_indices
from dyko.methods.dyko.settings import PaperSettings
from dyko.methods.dyko.streams import LowRankAdapter, SemanticStream, VisualStream
from dyko.methods.tile_features import Partition, PartitionBatch, TileFeatures

TILES_PER_PATTERN = 32
MAX_UNBLOCKED_TILE_COUNT = 1024
BLOCK_ELEMENT_COUNT = 2**19


class ConceptRetriever(nn.Module):
    """Builds the semantic stream. Give `concept_dim` only for concepts outside the tiles' space."""

    concepts: Tensor  # (concept_count, concept_dim) unit rows
    keys: Tensor  # (concept_count, d) unit rows in the tissue metric; empty if retrieval uses `concepts`

    def __init__(self, feature_dim: int, concept_dim: int | None, settings: PaperSettings) -> None:
        super().__init__()
        self.settings = settings
        self.register_buffer("concepts", torch.zeros(0, concept_dim or feature_dim))
        self.register_buffer("keys", torch.zeros(0, feature_dim))
        self.adapter = LowRankAdapter(feature_dim)
        self.projection = None if concept_dim is None else create_text_projection(concept_dim, feature_dim)

    def forward(self, visual: VisualStream, partition: Partition, metric: Tensor | None) -> SemanticStream:
        similarities, concept_indices = self.retrieve_concepts(partition.prototypes - visual.center, metric)
        concepts = self.concepts[concept_indices.flatten()]
        concepts = self.adapter(concepts if self.projection is None else concepts @ self.projection)
        k = concept_indices.shape[1]
        columns = partition.assignments[:, None] * k + torch.arange(k, device=concept_indices.device)
        # α_ic = softmax_c(cos(x_i, c) / τ), over the concepts of the tile's prototype.
        if self.settings.tile_attention:
            cosines = _compute_cosines(visual, F.normalize(concepts), columns, partition)
        else:
            prototypes = visual.adapter.forward(partition.prototypes - visual.center)
            cosines = _compute_prototype_cosines(prototypes, concepts.unflatten(0, (-1, k)))[
                partition.assignments
            ]
        alpha = (cosines / self.settings.temperature).softmax(1)
        weights = alpha.new_zeros(len(alpha), len(concepts)).scatter_(1, columns, alpha)
        return SemanticStream(weights, concepts, concept_indices, similarities)

    def pool_concepts(self, batch: PartitionBatch, center: Tensor, metric: Tensor) -> Tensor:
        """Return the mean (B, d) of each bag's semantic stream, for prototype attention without adapters."""
        prototypes = batch.prototypes - center
        concepts = self.concepts[self.retrieve_concepts(prototypes, metric)[1]]
        concepts = concepts if self.projection is None else concepts @ self.projection
        alpha = (_compute_prototype_cosines(prototypes, concepts) / self.settings.temperature).softmax(2)
        return torch.einsum("bmk,bmkd->bd", batch.fractions[..., None] * alpha, concepts)

    @torch.no_grad()
    def retrieve_concepts(self, prototypes: Tensor, metric: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the cosines and the indices, (..., M, K) each, of the concepts nearest to `prototypes`.

        No adapter is applied, so training cannot change which tissue a named concept matches.
        """
        keys = self.concepts
        if metric is not None and len(self.keys):
            prototypes, keys = prototypes @ metric, self.keys
        elif self.projection is not None:
            prototypes = prototypes @ self.projection.T
        nearest = (F.normalize(prototypes, dim=-1) @ keys.T).topk(min(self.settings.retrieved, len(keys)))
        return nearest.values, nearest.indices


def create_text_projection(text_dim: int, feature_dim: int) -> nn.Parameter:
    """Return a learnable map (text_dim, feature_dim) from a text space to an unaligned tile space."""
    return nn.Parameter(nn.init.orthogonal_(torch.empty(text_dim, feature_dim)))


def fit_patterns(bags: Sequence[TileFeatures], pattern_count: int) -> Tensor:
    """Cluster the tiles of `bags` into at most `pattern_count` unnamed concepts, to replace a bank."""
    tiles_per_bag = math.ceil(TILES_PER_PATTERN * pattern_count / len(bags))
    samples = [
        features if len(features) <= tiles_per_bag else features[sample_row_indices(features, tiles_per_bag)]
        for features in (bag.features for bag in bags)
    ]
    return fit_kmeans(torch.cat(samples), pattern_count)[0]


def select_concept_indices(vectors: Tensor, max_count: int | None) -> Tensor:
    """Return the indices of at most `max_count` representative rows of `vectors`."""
    if max_count is None or max_count >= len(vectors):
        return torch.arange(len(vectors), device=vectors.device)
    unit_vectors = F.normalize(vectors)
    indices: Tensor = (fit_kmeans(unit_vectors, max_count)[0] @ unit_vectors.T).argmax(1).unique()
    return indices


def _compute_prototype_cosines(prototypes: Tensor, concepts: Tensor) -> Tensor:
    """Return the cosines (..., M, K) of `prototypes` (..., M, d) with their `concepts` (..., M, K, d)."""
    products = (concepts @ F.normalize(prototypes, dim=-1)[..., None])[..., 0]
    cosines: Tensor = products / concepts.norm(dim=-1).clamp_min(1e-12)
    return cosines


def _compute_cosines(visual: VisualStream, concepts: Tensor, columns: Tensor, partition: Partition) -> Tensor:
    """Return cos(adapter(y), c) for y = x − center and the unit `concepts` in `columns` (N, K)."""
    adapter = visual.adapter
    adapter_rows = torch.cat([adapter.down, adapter.up])
    concept_products, adapter_products, norms = _compute_products(
        visual, adapter.apply_transpose(concepts), adapter_rows, columns, partition
    )
    down, up = adapter_products.chunk(2, 1)
    # With h = y·downᵀ, ‖y + h·up‖² = ‖y‖² + 2 h·(up y) + h (up upᵀ) hᵀ, so no tile needs adapting.
    correction = (down * (2 * up + down @ (adapter.up @ adapter.up.T))).sum(1, keepdim=True)
    return concept_products * (norms.square() + correction).clamp_min(1e-24).rsqrt()


def _compute_products(
    visual: VisualStream, concepts: Tensor, adapter_rows: Tensor, columns: Tensor, partition: Partition
) -> Sequence[Tensor]:
    """Return each centered tile's products with its `concepts` and with `adapter_rows`, and its norm."""
    features, k = visual.features, columns.shape[1]
    if len(features) <= MAX_UNBLOCKED_TILE_COUNT:
        y = features - visual.center
        return (y @ concepts.T).gather(1, columns), y @ adapter_rows.T, y.norm(dim=1, keepdim=True)
    # Iterating over clusters skips the other prototypes' concepts, and a block fits in the CPU cache.
    block_size = BLOCK_ELEMENT_COUNT // features.shape[1] if features.is_cpu else len(features)
    # Preallocated, because a list of small results would fragment the heap.
    products = features.new_zeros(len(features), k + len(adapter_rows) + 1)
    for tile_indices, cluster_concepts in zip(partition.cluster_indices, concepts.split(k), strict=True):
        directions = torch.cat([cluster_concepts, adapter_rows])
        for indices in tile_indices.split(block_size):
            y = features.index_select(0, indices).sub_(visual.center)
            # The backward pass of index_copy_ would clone the whole gradient for each block.
            products.index_add_(0, indices, torch.cat([y @ directions.T, y.norm(dim=1, keepdim=True)], 1))
    return products.split_with_sizes([k, len(adapter_rows), 1], 1)
