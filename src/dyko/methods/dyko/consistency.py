"""Structural consistency (SC): both streams should assign a tile to the same cluster."""

import torch
from torch import Tensor, nn


class StructuralConsistency(nn.Module):
    """One cluster-assignment head for each stream."""

    def __init__(self, feature_dim: int, hidden_dim: int, cluster_count: int) -> None:
        super().__init__()
        self.visual_head, self.semantic_head = (
            nn.Sequential(
                nn.Linear(feature_dim, hidden_dim),
                nn.ReLU(),
                nn.Linear(hidden_dim, cluster_count),
                nn.LogSoftmax(1),
            )
            for _ in range(2)
        )

    def forward(self, visual_rows: Tensor, semantic_rows: Tensor) -> Tensor:
        """Return KL(p_sem ‖ p_vis), averaged over the rows. The gradient flows to both heads."""
        return _compute_kl_divergence(self.semantic_head(semantic_rows), self.visual_head(visual_rows))

    def compute_mutual_information(self, visual_rows: Tensor, semantic_rows: Tensor) -> Tensor:
        """Return the heads' mean mutual information of row and cluster, in nats; 0 for collapsed heads."""
        divergences = [
            _compute_kl_divergence(log_p, log_p.exp().mean(0).clamp_min(1e-30).log())
            for log_p in (self.visual_head(visual_rows), self.semantic_head(semantic_rows))
        ]
        return torch.stack(divergences).mean()


def _compute_kl_divergence(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(1).mean()
