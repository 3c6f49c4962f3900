"""Class prompts that cross-attend to the tiles, with any text tower: ViLa-MIL and FOCUS."""

import math
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Adam, Optimizer

from dyko.methods.base import FitContext, ModelDims
from dyko.methods.baselines.layers import GatedAttention
from dyko.methods.prompts import PromptEmbeddings
from dyko.methods.seeding import SeededDropout
from dyko.methods.tile_features import TileFeatures
from dyko.methods.training import GradientMethod, TrainingSchedule

FOCUS_WINDOW_SIZE = 8
FOCUS_MAX_TILE_COUNT = 8192
FOCUS_DUPLICATE_COSINE = 0.8


class _ClassPromptMethod(GradientMethod[TrainingSchedule]):
    """The training recipe of ViLa-MIL and FOCUS: class prompts T (C, text_dim) with 16 shared tokens."""

    text_requirement = "required"
    max_epochs = 200

    def __init__(self, dims: ModelDims, settings: TrainingSchedule) -> None:
        super().__init__(dims, settings)
        self.class_prompts = PromptEmbeddings(dims.class_count, dims.text_dim)

    def prepare_training(self, context: FitContext) -> None:
        knowledge = context.knowledge
        assert knowledge.tower is not None  # checked by the classifier
        self.class_prompts.attach_tower(knowledge.tower, knowledge.descriptions, token_count=16)

    def create_optimizer(self) -> Optimizer:
        return Adam(self.parameters(), lr=1e-4, weight_decay=1e-5, fused=True)


class VilaMil(_ClassPromptMethod):
    """Single-scale ViLa-MIL (Shi et al., CVPR 2024): class prompts attend to tiles and learned prototypes.

    P' = LN(P + MHA₁(P, X)) (16, text_dim); z = GatedAttention(P')·P';
    T' = T + MHA₂(T, [P'; X]) (C, text_dim); logits = T' z. Both attention layers have one head.
    """

    stored_keys: ClassVar = {
        "classes.vectors": "class_prompts.vectors",
        "embed": "embedding",
        "prototypes": "prototypes",
        "summarise": "prototype_attention",
        "summarise.out_proj": "prototype_attention.out_proj",
        "read": "text_attention",
        "read.out_proj": "text_attention.out_proj",
        "norm": "norm",
        "gate.branches": "attention.branches",
        "gate.score": "attention.scorer",
    }

    def __init__(self, dims: ModelDims, settings: TrainingSchedule) -> None:
        super().__init__(dims, settings)
        feature_dim, text_dim = dims.feature_dim, dims.text_dim
        self.embedding = nn.Identity() if feature_dim == text_dim else nn.Linear(feature_dim, text_dim)
        self.prototypes = nn.Parameter(0.02 * torch.randn(16, text_dim))
        self.prototype_attention = nn.MultiheadAttention(text_dim, 1)
        self.text_attention = nn.MultiheadAttention(text_dim, 1)
        self.norm = nn.LayerNorm(text_dim)
        self.attention = GatedAttention(text_dim, 192, dropout=0)

    def forward(self, tiles: TileFeatures) -> Tensor:
        rows, prompts = self.embedding(tiles.features), self.class_prompts.vectors
        prototypes = self.norm(self.prototypes + self.prototype_attention(self.prototypes, rows, rows)[0])
        keys = torch.cat([prototypes, rows])
        prompts = prompts + self.text_attention(prompts, keys, keys)[0]
        logits: Tensor = prompts @ (self.attention(prototypes) @ prototypes)
        return logits


class Focus(_ClassPromptMethod):
    """FOCUS (Guo et al., CVPR 2025): class prompts attend to relevant tiles that duplicate no neighbor.

    H = Dropout(ReLU(LN(Lin(X)))) (N, text_dim); logits = Lin(mean_c MHA(T, the selected rows)), with 8 heads.
    """

    stored_keys: ClassVar = {
        "classes.vectors": "class_prompts.vectors",
        "embed.0": "embedding.0",
        "embed.1": "embedding.1",
        "read": "text_attention",
        "read.out_proj": "text_attention.out_proj",
        "head": "head",
    }

    def __init__(self, dims: ModelDims, settings: TrainingSchedule) -> None:
        super().__init__(dims, settings)
        text_dim = dims.text_dim
        self.embedding = nn.Sequential(
            nn.Linear(dims.feature_dim, text_dim), nn.LayerNorm(text_dim), nn.ReLU(), SeededDropout(0.25)
        )
        self.text_attention = nn.MultiheadAttention(text_dim, math.gcd(8, text_dim))
        self.head = nn.Linear(text_dim, dims.class_count)

    def forward(self, tiles: TileFeatures) -> Tensor:
        rows, prompts = self.embedding(tiles.features), self.class_prompts.vectors
        if len(rows) > FOCUS_MAX_TILE_COUNT:
            rows = rows[select_relevant_indices(rows, prompts, FOCUS_MAX_TILE_COUNT)]
        attended = self.text_attention(prompts, rows, rows, key_padding_mask=compute_duplicate_mask(rows))[0]
        logits: Tensor = self.head(attended.mean(0))
        return logits


@torch.no_grad()
def select_relevant_indices(rows: Tensor, prompts: Tensor, count: int) -> Tensor:
    """Return the sorted indices of the `count` `rows` with the highest mean dot product with `prompts`.

    A row scores 0 if its mean cosine in its window exceeds the window's mean by a standard deviation.
    """
    remainder = len(rows) % FOCUS_WINDOW_SIZE
    windows = F.normalize(rows[: len(rows) - remainder]).unflatten(0, (-1, FOCUS_WINDOW_SIZE))
    cosines = windows @ windows.mT
    std, mean = torch.std_mean(cosines.flatten(1), 1, correction=0, keepdim=True)
    is_redundant = F.pad((cosines.mean(2) > mean + std).flatten(), (0, remainder))
    return (rows @ prompts.mean(0)).masked_fill(is_redundant, 0).topk(count).indices.sort().values


@torch.no_grad()
def compute_duplicate_mask(rows: Tensor) -> Tensor:
    """Return a mask (N,) of the `rows` that are near-duplicates of the previous row in their window."""
    is_duplicate = F.cosine_similarity(rows, rows.roll(1, 0)) >= FOCUS_DUPLICATE_COSINE
    is_duplicate[::FOCUS_WINDOW_SIZE] = False
    return is_duplicate
