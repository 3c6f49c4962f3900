"""A literal implementation of DyKo's equations: the oracle of the tests, and the speed baseline."""

import faiss
import torch
import torch.nn.functional as F
from torch import nn


def cluster_with_faiss(features, cluster_count):
    """Return each row's cluster by Faiss's k-means: one start, 20 iterations, 256 sampled rows per center."""
    kmeans = faiss.Kmeans(features.shape[1], cluster_count, niter=20, min_points_per_centroid=1)
    kmeans.train(features.numpy())
    return torch.from_numpy(kmeans.assign(features.numpy())[1]).unique(return_inverse=True)[1]


def compute_semantic_rows(frozen, adapted, assignments, retrieved_count, temperature):
    """Return X'. Retrieval uses the `frozen` (tiles, bank) pair, and attention the `adapted` pair."""
    (features, bank), (adapted_features, adapted_bank) = frozen, adapted
    rows = torch.zeros_like(adapted_features)
    for cluster in assignments.unique():
        mask = assignments == cluster
        nearest = (F.normalize(bank) @ features[mask].mean(0)).topk(min(retrieved_count, len(bank))).indices
        concepts = adapted_bank[nearest]
        alpha = (F.normalize(adapted_features[mask]) @ F.normalize(concepts).T / temperature).softmax(1)
        rows[mask] = alpha @ concepts
    return rows


class DenseAdapter(nn.Module):
    def __init__(self, feature_dim, rank=4):
        super().__init__()
        self.down = nn.Linear(feature_dim, rank, bias=False)
        self.up = nn.Linear(rank, feature_dim, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, rows):
        return rows + self.up(self.down(rows))


class DenseDyKo(nn.Module):
    """The keyword parameters have the names of the method's settings."""

    def __init__(
        self, bank, class_count, prototypes=10, retrieved=10, temperature=0.1, consistency=1.0, heads=8
    ):
        super().__init__()
        dim = bank.shape[1]
        self.register_buffer("bank", bank)
        self.prototype_count, self.retrieved_count = prototypes, retrieved
        self.temperature, self.consistency_weight = temperature, consistency
        self.queries = nn.Parameter(torch.randn(class_count, dim))
        self.tile_adapter, self.concept_adapter = DenseAdapter(dim), DenseAdapter(dim)
        self.attention_layers = nn.ModuleList(nn.MultiheadAttention(dim, heads) for _ in range(2))
        self.consistency_heads = nn.ModuleList(
            nn.Sequential(nn.Linear(dim, dim), nn.ReLU(), nn.Linear(dim, prototypes)) for _ in range(2)
        )
        self.head = nn.Linear(dim, class_count)

    def compute_streams(self, features, assignments=None):
        if assignments is None:
            assignments = cluster_with_faiss(features, self.prototype_count)
        frozen, adapted = (
            (features, self.bank),
            (self.tile_adapter(features), self.concept_adapter(self.bank)),
        )
        semantic = compute_semantic_rows(frozen, adapted, assignments, self.retrieved_count, self.temperature)
        return adapted[0], semantic

    def compute_logits(self, streams):
        fused = sum(
            layer(self.queries, rows, rows, need_weights=False)[0]
            for layer, rows in zip(self.attention_layers, streams, strict=True)
        )
        return self.head(fused.mean(0))

    def forward(self, features, assignments=None):
        return self.compute_logits(self.compute_streams(features, assignments))

    def compute_loss(self, features, label, assignments=None):
        streams = self.compute_streams(features, assignments)
        visual, semantic = (
            head(rows).log_softmax(1) for head, rows in zip(self.consistency_heads, streams, strict=True)
        )
        divergence = F.kl_div(visual, semantic, reduction="batchmean", log_target=True)
        return F.cross_entropy(self.compute_logits(streams), label) + self.consistency_weight * divergence
