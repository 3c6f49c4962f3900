"""Attention-weighted means of the tiles: ABMIL, CLAM and DSMIL."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt
from torch import Tensor, nn
from torch.optim import Adam, Optimizer

from dyko.methods.base import ModelDims
from dyko.methods.baselines.layers import GatedAttention
from dyko.methods.baselines.optimizers import compute_cosine_decay
from dyko.methods.seeding import SeededDropout
from dyko.methods.tile_features import TileFeatures
from dyko.methods.training import GradientMethod, TrainingSchedule


class Abmil[S: TrainingSchedule](GradientMethod[S]):
    """Gated ABMIL (Ilse et al., ICML 2018), with CLAM's layer sizes.

    H = Dropout(ReLU(Lin(X))) (N, 512); a = GatedAttention(H) (N,); logits = Lin(Σ a_i H_i).
    """

    max_epochs = 200
    stored_keys: ClassVar = {
        "embed.0": "embedding.0",
        "gate.branches": "attention.branches",
        "gate.score": "attention.scorer",
        "head": "head",
    }

    def __init__(self, dims: ModelDims, settings: S) -> None:
        super().__init__(dims, settings)
        self.embedding = nn.Sequential(nn.Linear(dims.feature_dim, 512), nn.ReLU(), SeededDropout(0.25))
        self.attention = GatedAttention(512, 256, 0.25)
        self.head = nn.Linear(512, dims.class_count)

    def create_optimizer(self) -> Optimizer:
        return Adam(self.parameters(), lr=2e-4, weight_decay=1e-5, fused=True)

    def forward(self, tiles: TileFeatures) -> Tensor:
        rows = self.embedding(tiles.features)
        logits: Tensor = self.head(self.attention(rows) @ rows)
        return logits

    def compute_attention(self, tiles: TileFeatures) -> Tensor:
        return self.attention.forward(self.embedding(tiles.features))


class ClamSettings(TrainingSchedule):
    subtyping: bool = True  # the classes are mutually exclusive; False for tumor versus normal


class Clam(Abmil[ClamSettings]):
    """Single-branch CLAM (Lu et al., Nature Biomedical Engineering, 2021).

    ABMIL whose rows H (N, 512) also train a binary instance classifier for each class.
    For the true class, the 8 most attended tiles are positive and the 8 least attended are negative.
    With `subtyping`, the 8 most attended are negative for every other class, and the classes are averaged.
    L = 0.7·CE + 0.3·L_instance, with the smooth SVM loss log(1 + exp(1 + o_wrong − o_right)).
    """

    settings_class = ClamSettings
    stored_keys: ClassVar = {**Abmil.stored_keys, "tile_heads": "instance_heads"}

    def __init__(self, dims: ModelDims, settings: ClamSettings) -> None:
        super().__init__(dims, settings)
        self.instance_heads = nn.Linear(512, 2 * dims.class_count)

    def compute_loss(self, tiles: TileFeatures, label: Tensor) -> Tensor:
        rows = self.embedding(tiles.features)
        attention = self.attention(rows)
        bag_loss = F.cross_entropy(self.head(attention @ rows), label)
        return 0.7 * bag_loss + 0.3 * self.compute_instance_loss(rows, attention, label)

    def compute_instance_loss(self, rows: Tensor, attention: Tensor, label: Tensor) -> Tensor:
        """Return L_instance of the `rows` with the highest and the lowest `attention`."""
        count = min(8, len(rows))
        indices = torch.stack([attention.topk(count).indices, attention.topk(count, largest=False).indices])
        negative, positive = self.instance_heads(rows[indices]).chunk(2, -1)
        top_margins, bottom_margins = positive - negative  # (count, C) each
        in_class_loss = (F.softplus(1 - top_margins) + F.softplus(1 + bottom_margins)).mean(0) / 2
        is_true_class = F.one_hot(label, self.dims.class_count).bool()
        if self.settings.subtyping:
            return torch.where(is_true_class, in_class_loss, F.softplus(1 + top_margins).mean(0)).mean()
        return (in_class_loss * is_true_class).sum()


class DsmilSettings(TrainingSchedule):
    # With its low learning rate, its training accuracy rises more slowly.
    updates: NonNegativeInt = 8 * TrainingSchedule().updates


class Dsmil(GradientMethod[DsmilSettings]):
    """Single-scale DSMIL (Li et al., CVPR 2021): each class attends to tiles like its critical instance.

    S = Lin(X) (N, C); m_c = argmax_i S_ic; q = tanh(MLP(X)) (N, 128).
    A_ci = softmax_i(q_i·q_{m_c}/√128); the bag scores are Lin(flatten(A X)).
    L = ½·BCE(bag scores) + ½·BCE(max_i S_i). The prediction is σ(bag scores), normalized to sum to 1.
    """

    settings_class = DsmilSettings
    algorithm_version = 2
    early_stopping_epochs = 10
    max_epochs = 50
    stored_keys: ClassVar = {
        "tile_head": "instance_head",
        "query.0": "query.0",
        "query.2": "query.2",
        "head": "head",
    }

    def __init__(self, dims: ModelDims, settings: DsmilSettings) -> None:
        super().__init__(dims, settings)
        feature_dim, class_count = dims.feature_dim, dims.class_count
        self.instance_head = nn.Linear(feature_dim, class_count)
        self.query = nn.Sequential(nn.Linear(feature_dim, 128), nn.ReLU(), nn.Linear(128, 128), nn.Tanh())
        self.head = nn.Linear(class_count * feature_dim, class_count)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.orthogonal_(layer.weight)
                nn.init.zeros_(layer.bias)
        # The head reads raw features. A few hundred steps of 1e-4 cannot move weights of about 0.05, so the
        # published orthogonal start would remain in every prediction as a random projection.
        nn.init.zeros_(self.head.weight)

    def create_optimizer(self) -> Optimizer:
        return Adam(self.parameters(), lr=1e-4, betas=(0.5, 0.9), weight_decay=1e-3, fused=True)

    def compute_lr_factor(self, progress: float) -> float:
        return compute_cosine_decay(progress, min_factor=0.05)

    def compute_scores(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the bag scores and the critical instances' scores of `features`, (C,) each."""
        critical_scores, critical_indices = self.instance_head(features).max(0)
        queries = self.query(features)
        attention = (queries[critical_indices] @ queries.T / 128**0.5).softmax(1)
        return self.head((attention @ features).flatten()), critical_scores

    def forward(self, tiles: TileFeatures) -> Tensor:
        return F.logsigmoid(self.compute_scores(tiles.features)[0])

    def compute_loss(self, tiles: TileFeatures, label: Tensor) -> Tensor:
        scores = torch.stack(self.compute_scores(tiles.features))
        targets = F.one_hot(label, self.dims.class_count).to(scores).expand_as(scores)
        return F.binary_cross_entropy_with_logits(scores, targets)
