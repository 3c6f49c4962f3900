"""The visual rows X and the knowledge rows X', in factored form, and the logit terms read from them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

ADAPTER_RANK = 4


class LowRankAdapter(nn.Module):
    """x + (x·downᵀ)·up. It is initialized to the identity, which preserves a pretrained alignment."""

    def __init__(self, feature_dim: int) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.randn(ADAPTER_RANK, feature_dim) / feature_dim**0.5)
        self.up = nn.Parameter(torch.zeros(ADAPTER_RANK, feature_dim))

    def forward(self, rows: Tensor) -> Tensor:
        return rows + rows @ self.down.T @ self.up

    def apply_transpose(self, directions: Tensor) -> Tensor:
        """Map each r of `directions` to r' with x·r' = adapter(x)·r, so that no tile needs adapting."""
        return directions + directions @ self.up.T @ self.down


class Stream(Protocol):
    """A matrix (N, d) with one row per tile, which is never materialized in full."""

    def compute_scores(self, directions: Tensor) -> Tensor:
        """Return the dot products (R, N) of `directions` (R, d) with the rows."""

    def pool_rows(self, attention: Tensor) -> Tensor:
        """Return the weighted means (R, d) of the rows; each row of `attention` (R, N) sums to 1."""

    def compute_rows(self, index: Tensor | slice) -> Tensor:
        """Return the rows at `index`."""


@dataclass(frozen=True)
class VisualStream:
    """Rows X = adapter(features − center)."""

    features: Tensor
    center: Tensor
    adapter: LowRankAdapter

    def compute_scores(self, directions: Tensor) -> Tensor:
        directions = self.adapter.apply_transpose(directions)
        return torch.addmm(-directions @ self.center, self.features, directions.T).T

    def pool_rows(self, attention: Tensor) -> Tensor:
        return self.adapter.forward(attention @ self.features - self.center)

    def compute_rows(self, index: Tensor | slice) -> Tensor:
        return self.adapter.forward(self.features[index] - self.center)


@dataclass(frozen=True)
class SemanticStream:
    """Rows X' = A·C', where C' holds the concepts that the bag's prototypes retrieved."""

    weights: Tensor  # A (N, M·K): α in the K columns of the tile's prototype, and 0 elsewhere
    concepts: Tensor  # C' (M·K, d)
    concept_indices: Tensor  # (M, K) into the model's concepts
    similarities: Tensor  # (M, K) cosine of prototype and concept

    def compute_scores(self, directions: Tensor) -> Tensor:
        return directions @ self.concepts.T @ self.weights.T

    def pool_rows(self, attention: Tensor) -> Tensor:
        return attention @ self.weights @ self.concepts

    def compute_rows(self, index: Tensor | slice) -> Tensor:
        return self.weights[index] @ self.concepts


@dataclass(frozen=True)
class LogitTerm:
    """An additive term of the logits, which decomposes into a sum over tiles."""

    logits: Tensor  # (C,)
    compute_evidence: Callable[[], Tensor]  # (N, C) with column sums `logits`; lazy, for explanations only
    attention: Tensor | None = None  # (H, N)


def compute_linear_term(
    stream: Stream, attention: Tensor, pooled: Tensor, directions: Tensor, reference: Tensor
) -> LogitTerm:
    """Return Σ_h directions[c, h]·(pooled[h] − reference), where `pooled` is `stream.pool_rows(attention)`.

    A head's attention sums to 1, so this is Σ_i Σ_h attention[h, i] directions[c, h]·(x_i − reference).
    """

    def compute_evidence() -> Tensor:
        class_scores = (stream.compute_scores(heads) - (heads @ reference)[:, None] for heads in directions)
        return torch.stack([(attention * scores).sum(0) for scores in class_scores], 1)

    return LogitTerm((directions * (pooled - reference)).sum((1, 2)), compute_evidence, attention)


def create_uniform_attention(features: Tensor) -> Tensor:
    """Return equal weights (1, N) for the rows of `features`."""
    return features.new_full((1, len(features)), 1 / len(features))
