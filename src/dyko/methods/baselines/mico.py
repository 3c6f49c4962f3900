"""MiCo (Li et al., MICCAI 2025)."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dyko.core.kmeans import fit_kmeans
from dyko.methods.base import FitContext, ModelDims, prefix_stored_keys
from dyko.methods.baselines.layers import GatedAttention, sample_tiles
from dyko.methods.baselines.optimizers import LookaheadRAdam
from dyko.methods.seeding import SeededDropout
from dyko.methods.tile_features import TileFeatures
from dyko.methods.training import GradientMethod, TrainingSchedule

HIDDEN_DIM = 512
ANCHOR_COUNT = 64
DROPOUT = 0.05
_LAYER_KEYS = {
    "norm": "norm",
    "refine.0": "mlp.0",
    "refine.3": "mlp.3",
    "halve.0": "anchor_reducer.0",
    "halve.2": "anchor_reducer.2",
}


class Mico(GradientMethod[TrainingSchedule]):
    """Tiles aggregate context from anchors, which are initialized by k-means on the training tiles.

    H = LeakyReLU(Lin(X)) (N, 512); P = LeakyReLU(Lin(anchors)) (64, 512). Three layers leave 8 anchors.
    U = LN(Dropout(ReLU(Lin([H; P])))); logits = MLP(GatedAttention(U)·U).
    """

    batch_size = 2
    early_stopping_epochs = 8
    max_epochs = 200
    stored_keys: ClassVar = {
        "anchors": "anchors",
        "temperature": "temperature",
        "embed.0": "embedding.0",
        "embed_anchors.0": "anchor_embedding.0",
        **prefix_stored_keys("rounds.0", "layers.0", _LAYER_KEYS),
        **prefix_stored_keys("rounds.1", "layers.1", _LAYER_KEYS),
        **prefix_stored_keys("rounds.2", "layers.2", _LAYER_KEYS),
        "mix.0": "fusion.0",
        "mix.3": "fusion.3",
        "gate.branches": "attention.branches",
        "gate.score": "attention.scorer",
        "head.0": "head.0",
        "head.3": "head.3",
    }

    def __init__(self, dims: ModelDims, settings: TrainingSchedule) -> None:
        super().__init__(dims, settings)
        self.anchors = nn.Parameter(torch.randn(ANCHOR_COUNT, dims.feature_dim))
        self.temperature = nn.Parameter(torch.ones(()))
        self.embedding = nn.Sequential(nn.Linear(dims.feature_dim, HIDDEN_DIM), nn.LeakyReLU())
        self.anchor_embedding = nn.Sequential(nn.Linear(dims.feature_dim, HIDDEN_DIM), nn.LeakyReLU())
        self.layers = nn.ModuleList(ContextLayer(ANCHOR_COUNT >> depth) for depth in range(3))
        self.fusion = nn.Sequential(*_create_hidden_layer(), nn.LayerNorm(HIDDEN_DIM))
        self.attention = GatedAttention(HIDDEN_DIM, HIDDEN_DIM, DROPOUT)
        self.head = nn.Sequential(*_create_hidden_layer(), nn.Linear(HIDDEN_DIM, dims.class_count))

    @torch.no_grad()
    def prepare_training(self, context: FitContext) -> None:
        centers, _ = fit_kmeans(sample_tiles(context.training.bags, 256 * ANCHOR_COUNT), ANCHOR_COUNT)
        self.anchors[: len(centers)] = centers

    def create_optimizer(self) -> Optimizer:
        return LookaheadRAdam(self.parameters(), lr=2e-4, weight_decay=1e-5)

    def forward(self, tiles: TileFeatures) -> Tensor:
        rows, anchors = self.embedding(tiles.features), self.anchor_embedding(self.anchors)
        for layer in self.layers:
            rows, anchors = layer(rows, anchors, self.temperature)
        rows = self.fusion(torch.cat([rows, anchors]))
        logits: Tensor = self.head(self.attention(rows) @ rows)
        return logits


class ContextLayer(nn.Module):
    """W_ik = softmax_k(−‖H_i − P_k‖/τ); H ← LN(H + W P); H ← H + MLP(H); an MLP halves the anchor count."""

    def __init__(self, anchor_count: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(HIDDEN_DIM)
        self.mlp = nn.Sequential(
            *_create_hidden_layer(), nn.Linear(HIDDEN_DIM, HIDDEN_DIM), SeededDropout(DROPOUT)
        )
        self.anchor_reducer = nn.Sequential(
            nn.Linear(anchor_count, anchor_count), nn.ReLU(), nn.Linear(anchor_count, anchor_count // 2)
        )

    def forward(self, rows: Tensor, anchors: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor]:
        distances = torch.cdist(rows, anchors, compute_mode="use_mm_for_euclid_dist")
        rows = self.norm(rows + (-distances / temperature).softmax(1) @ anchors)
        return rows + self.mlp(rows), self.anchor_reducer(anchors.T).T


def _create_hidden_layer() -> list[nn.Module]:
    return [nn.Linear(HIDDEN_DIM, HIDDEN_DIM), nn.ReLU(), SeededDropout(DROPOUT)]
