"""WiKG (Li et al., CVPR 2024)."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Adam, Optimizer

from dyko.methods.base import ModelDims
from dyko.methods.seeding import SeededDropout
from dyko.methods.tile_features import TileFeatures
from dyko.methods.training import GradientMethod, TrainingSchedule

HIDDEN_DIM = 512
NEIGHBOR_COUNT = 6
BLOCK_ROW_COUNT = 256  # rows of the N × N scores in memory at a time


class Wikg(GradientMethod[TrainingSchedule]):
    """Each tile aggregates messages m from the six tiles whose tail embeddings best match its head embedding.

    H = LeakyReLU(Lin(X)) (N, 512), averaged with its mean; heads h and tails t are linear in H.
    o_i = Dropout(LeakyReLU(W₁(h_i + m_i)) + LeakyReLU(W₂(h_i ⊙ m_i))); logits = Lin(LN(mean_i o_i)).
    """

    max_epochs = 100
    stored_keys: ClassVar = {
        "embed.0": "embedding.0",
        "to_head": "head_projection",
        "to_tail": "tail_projection",
        "of_sum.0": "sum_branch.0",
        "of_product.0": "product_branch.0",
        "head.0": "classifier.0",
        "head.1": "classifier.1",
    }

    def __init__(self, dims: ModelDims, settings: TrainingSchedule) -> None:
        super().__init__(dims, settings)
        self.embedding = nn.Sequential(nn.Linear(dims.feature_dim, HIDDEN_DIM), nn.LeakyReLU())
        self.head_projection = nn.Linear(HIDDEN_DIM, HIDDEN_DIM)
        self.tail_projection = nn.Linear(HIDDEN_DIM, HIDDEN_DIM)
        self.sum_branch = nn.Sequential(nn.Linear(HIDDEN_DIM, HIDDEN_DIM), nn.LeakyReLU())
        self.product_branch = nn.Sequential(nn.Linear(HIDDEN_DIM, HIDDEN_DIM), nn.LeakyReLU())
        self.dropout = SeededDropout(0.3)
        self.classifier = nn.Sequential(nn.LayerNorm(HIDDEN_DIM), nn.Linear(HIDDEN_DIM, dims.class_count))

    def create_optimizer(self) -> Optimizer:
        return Adam(self.parameters(), lr=1e-4, weight_decay=1e-5, fused=True)

    def forward(self, tiles: TileFeatures) -> Tensor:
        rows = self.embedding(tiles.features)
        rows = (rows + rows.mean(0)) / 2
        heads, tails = self.head_projection(rows), self.tail_projection(rows)
        messages = compute_messages(heads, tails)
        rows = self.dropout(self.sum_branch(heads + messages) + self.product_branch(heads * messages))
        logits: Tensor = self.classifier(rows.mean(0))
        return logits


def compute_messages(heads: Tensor, tails: Tensor) -> Tensor:
    """Return m_i = Σ_j softmax_j(t_j·tanh(h_i + r_ij)) t_j (N, 512), for `heads` h and neighbor `tails` t.

    The edge embedding is r_ij = p_ij t_j + (1 − p_ij) h_i, with p_ij = softmax_j(h_i·t_j/√512).
    """
    neighbors = F.embedding(_find_neighbor_indices(heads, tails), tails)
    heads = heads[:, None]
    edge_weights = (heads @ neighbors.mT / HIDDEN_DIM**0.5).softmax(2).mT
    gates = (heads + heads.lerp(neighbors, edge_weights)).tanh()
    return ((neighbors * gates).sum(2).softmax(1)[:, None] @ neighbors)[:, 0]


@torch.no_grad()
def _find_neighbor_indices(heads: Tensor, tails: Tensor) -> Tensor:
    count = min(NEIGHBOR_COUNT, len(tails))
    return torch.cat([(block @ tails.T).topk(count).indices for block in heads.split(BLOCK_ROW_COUNT)])
