"""RRT-MIL (Tang et al., CVPR 2024)."""

import math
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Adam, Optimizer

from dyko.methods.base import ModelDims, prefix_stored_keys
from dyko.methods.baselines.layers import TokenConvolution, merge_heads, split_heads
from dyko.methods.baselines.optimizers import compute_cosine_decay
from dyko.methods.seeding import SeededDropout
from dyko.methods.tile_features import TileFeatures
from dyko.methods.training import GradientMethod, TrainingSchedule

HIDDEN_DIM = 512
HEAD_COUNT = 8
REGIONS_PER_SIDE = 8
SUMMARIES_PER_REGION = 3
KERNEL_SIZE = 15
_BLOCK_KEYS = {"norm": "norm", "query": "query", "key": "key", "value": "value", "out.0": "output.0"}


class RrtMil(GradientMethod[TrainingSchedule]):
    """Tiles attend within 8 × 8 regions of a square grid, then across the regions, and are pooled.

    H = Dropout(ReLU(Lin(X))) (N, 512); H ← H + Regional(LN(H)); H ← LN(H + CrossRegion(LN(H))).
    a = softmax_i(w·tanh(V H_i)); logits = Lin(Σ a_i H_i).
    """

    max_epochs = 200
    stored_keys: ClassVar = {
        "embed.0": "embedding.0",
        **prefix_stored_keys("within", "regional", _BLOCK_KEYS),
        "within.taps.kernels": "regional.convolution.kernels",
        **prefix_stored_keys("between", "cross_region", _BLOCK_KEYS),
        "between.phi": "cross_region.phi",
        "norm": "norm",
        "score.0": "scorer.0",
        "score.2": "scorer.2",
        "head": "head",
    }

    def __init__(self, dims: ModelDims, settings: TrainingSchedule) -> None:
        super().__init__(dims, settings)
        self.embedding = nn.Sequential(
            _create_xavier_linear(dims.feature_dim, HIDDEN_DIM), nn.ReLU(), SeededDropout(0.25)
        )
        self.regional, self.cross_region = RegionalAttention(), CrossRegionAttention()
        self.norm = nn.LayerNorm(HIDDEN_DIM)
        self.scorer = nn.Sequential(
            _create_xavier_linear(HIDDEN_DIM, 128, bias=False),
            nn.Tanh(),
            _create_xavier_linear(128, 1, bias=False),
        )
        self.head = _create_xavier_linear(HIDDEN_DIM, dims.class_count)

    def create_optimizer(self) -> Optimizer:
        return Adam(self.parameters(), lr=2e-4, weight_decay=1e-5, fused=True)

    def compute_lr_factor(self, progress: float) -> float:
        return compute_cosine_decay(progress)

    def encode_tiles(self, tiles: TileFeatures) -> tuple[Tensor, Tensor]:
        """Return the attention a (N,) and the rows H (N, 512) of `tiles`."""
        rows = self.norm(self.cross_region(self.regional(self.embedding(tiles.features))))
        return self.scorer(rows)[:, 0].softmax(0), rows

    def forward(self, tiles: TileFeatures) -> Tensor:
        attention, rows = self.encode_tiles(tiles)
        logits: Tensor = self.head(attention @ rows)
        return logits

    def compute_attention(self, tiles: TileFeatures) -> Tensor:
        return self.encode_tiles(tiles)[0]


class _SelfAttentionBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(HIDDEN_DIM)
        gain = 0.5**0.5  # matches the initialization of one fused QKV layer
        self.query, self.key, self.value = (
            _create_xavier_linear(HIDDEN_DIM, HIDDEN_DIM, gain=gain) for _ in range(3)
        )
        self.output = nn.Sequential(_create_xavier_linear(HIDDEN_DIM, HIDDEN_DIM), SeededDropout(0.1))

    def project_qkv(self, rows: Tensor, padded_length: int) -> list[Tensor]:
        """Return Q, K and V of `rows` (..., n, 512), zero-padded to `padded_length` before the bias."""
        padding = (0, 0, 0, padded_length - rows.shape[-2])
        layers = self.query, self.key, self.value
        return [F.pad(F.linear(rows, layer.weight), padding) + layer.bias for layer in layers]


class RegionalAttention(_SelfAttentionBlock):
    """Self-attention within each region, whose scores M become M + conv(M) along the queries.

    That equals (Q + conv(Q))·Kᵀ, so M is never materialized.
    """

    def __init__(self) -> None:
        super().__init__()
        self.convolution = TokenConvolution(HEAD_COUNT, KERNEL_SIZE)

    def forward(self, rows: Tensor) -> Tensor:
        side, padded_length = _compute_region_layout(len(rows))
        if side == 1:  # a single tile attends only to itself
            attended = self.value(self.norm(rows))
        else:
            qkv = self.project_qkv(self.norm(rows), padded_length)
            q, k, v = (_split_regions(projection, side) for projection in qkv)
            attended = _merge_regions(_apply_attention(q + self.convolution(q), k, v), side)[: len(rows)]
        residual: Tensor = self.output(attended)
        return rows + residual


class CrossRegionAttention(_SelfAttentionBlock):
    """Each region's three summaries attend to those of all 64 regions, and are added to its tiles u_p.

    l_kp = φ_k·u_p; r_k = Σ_p softmax_p(l_kp) u_p; tile p gains Σ_k softmax_k(l_kp)·minmax_p(l_kp)·r'_k.
    """

    def __init__(self) -> None:
        super().__init__()
        phi = torch.empty(SUMMARIES_PER_REGION, HIDDEN_DIM).uniform_(-1, 1)
        self.phi = nn.Parameter(phi / SUMMARIES_PER_REGION**0.5)

    def forward(self, rows: Tensor) -> Tensor:
        side, padded_length = _compute_region_layout(len(rows))
        if side == 1:  # min-max scaling maps a single tile to 0
            return rows
        regions = _split_regions(F.pad(self.norm(rows), (0, 0, 0, padded_length - len(rows))), side)
        scores = F.linear(regions, self.phi).mT
        q, k, v = self.project_qkv((scores.softmax(2) @ regions).transpose(0, 1), REGIONS_PER_SIDE**2)
        summaries = self.output(_apply_attention(q[:, : len(regions)], k, v)).transpose(0, 1)
        shifted = scores - scores.amin(2, keepdim=True)
        weights = scores.softmax(1) * shifted / (shifted.amax(2, keepdim=True) + 1e-8)
        return rows + _merge_regions(weights.mT @ summaries, side)[: len(rows)]


def _compute_region_layout(tile_count: int) -> tuple[int, int]:
    """Return a region's side, and `tile_count` rounded up to whole rows of regions."""
    side = math.ceil(math.sqrt(tile_count) / REGIONS_PER_SIDE)
    tiles_per_region_row = REGIONS_PER_SIDE * side**2
    return side, tiles_per_region_row * math.ceil(tile_count / tiles_per_region_row)


def _split_regions(rows: Tensor, side: int) -> Tensor:
    grid = rows.reshape(-1, side, REGIONS_PER_SIDE, side, HIDDEN_DIM)
    return grid.transpose(1, 2).reshape(-1, side**2, HIDDEN_DIM)


def _merge_regions(regions: Tensor, side: int) -> Tensor:
    grid = regions.reshape(-1, REGIONS_PER_SIDE, side, side, HIDDEN_DIM)
    return grid.transpose(1, 2).reshape(-1, HIDDEN_DIM)


def _apply_attention(*qkv: Tensor) -> Tensor:
    q, k, v = (split_heads(projection, HEAD_COUNT) for projection in qkv)
    return merge_heads(F.scaled_dot_product_attention(q, k, v))


def _create_xavier_linear(input_dim: int, output_dim: int, bias: bool = True, gain: float = 1.0) -> nn.Linear:
    layer = nn.Linear(input_dim, output_dim, bias)
    nn.init.xavier_normal_(layer.weight, gain)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer
