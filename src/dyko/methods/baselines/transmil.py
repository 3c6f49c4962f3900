"""TransMIL (Shao et al., NeurIPS 2021)."""

import math
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from dyko.methods.base import ModelDims, prefix_stored_keys
from dyko.methods.baselines.layers import TokenConvolution, merge_heads, split_heads
from dyko.methods.baselines.optimizers import LookaheadRAdam
from dyko.methods.seeding import SeededDropout
from dyko.methods.tile_features import TileFeatures
from dyko.methods.training import GradientMethod, TrainingSchedule

HIDDEN_DIM = 512
HEAD_COUNT = 8
LANDMARK_COUNT = 256
KERNEL_SIZE = 33
PSEUDOINVERSE_ITERATIONS = 6
_LAYER_KEYS = {
    "project.0": "qkv_projection.0",
    "project.1": "qkv_projection.1",
    "taps.kernels": "convolution.kernels",
    "out.0": "output.0",
}


class TransMil(GradientMethod[TrainingSchedule]):
    """Two layers of Nyström self-attention, with a convolutional position encoding between them.

    H = ReLU(Lin(X)), padded to g² rows by repeating its first rows, after a class token: (1 + g², 512).
    H ← H + Nyström(LN(H)); depthwise convolutions of sizes 7, 5 and 3 are added to the g × g tile grid;
    H ← H + Nyström(LN(H)); logits = Lin(LN(H_class)).
    """

    batch_size = 2
    early_stopping_epochs = 10
    max_epochs = 200
    stored_keys: ClassVar = {
        "embed.0": "embedding.0",
        "token": "class_token",
        **prefix_stored_keys("first", "first_layer", _LAYER_KEYS),
        "position.large": "position_encoding.conv7",
        "position.middle": "position_encoding.conv5",
        "position.small": "position_encoding.conv3",
        **prefix_stored_keys("second", "second_layer", _LAYER_KEYS),
        "head.0": "head.0",
        "head.1": "head.1",
    }

    def __init__(self, dims: ModelDims, settings: TrainingSchedule) -> None:
        super().__init__(dims, settings)
        self.embedding = nn.Sequential(nn.Linear(dims.feature_dim, HIDDEN_DIM), nn.ReLU())
        self.class_token = nn.Parameter(torch.randn(1, HIDDEN_DIM))
        self.first_layer = NystromLayer()
        self.position_encoding = PyramidPositionEncoding()
        self.second_layer = NystromLayer()
        self.head = nn.Sequential(nn.LayerNorm(HIDDEN_DIM), nn.Linear(HIDDEN_DIM, dims.class_count))

    def create_optimizer(self) -> Optimizer:
        return LookaheadRAdam(self.parameters(), lr=2e-4, weight_decay=1e-5)

    def forward(self, tiles: TileFeatures) -> Tensor:
        rows = self.embedding(tiles.features)
        side = math.isqrt(len(rows) - 1) + 1
        rows = torch.cat([self.class_token, rows, rows[: side**2 - len(rows)]])
        rows = self.first_layer(rows, len(rows))
        rows = torch.cat([rows[:1], self.position_encoding(rows[1:].view(side, side, HIDDEN_DIM))])
        logits: Tensor = self.head(self.second_layer(rows, 1)[0])
        return logits


class PyramidPositionEncoding(nn.Module):
    """A grid (g, g, 512) plus its three convolutions, as rows (g², 512). They are fused into one."""

    def __init__(self) -> None:
        super().__init__()
        self.conv7, self.conv5, self.conv3 = (
            nn.Conv2d(HIDDEN_DIM, HIDDEN_DIM, kernel_size, groups=HIDDEN_DIM) for kernel_size in (7, 5, 3)
        )

    def forward(self, grid: Tensor) -> Tensor:
        kernels = self.conv7.weight + F.pad(self.conv5.weight, [1] * 4) + F.pad(self.conv3.weight, [2] * 4)
        bias = torch.stack([layer.get_parameter("bias") for layer in self.children()]).sum(0)
        residual = F.conv2d(grid[None].permute(0, 3, 1, 2), kernels, bias, padding=3, groups=HIDDEN_DIM)
        return (grid + residual[0].permute(1, 2, 0)).flatten(0, 1)


class NystromLayer(nn.Module):
    """The first `query_count` rows of H + Dropout(Lin(Nyström(Q, K, V) + conv(V))); Q, K, V = Lin(LN(H))."""

    def __init__(self) -> None:
        super().__init__()
        self.qkv_projection = nn.Sequential(
            nn.LayerNorm(HIDDEN_DIM), nn.Linear(HIDDEN_DIM, 3 * HIDDEN_DIM, bias=False)
        )
        self.convolution = TokenConvolution(HEAD_COUNT, KERNEL_SIZE)
        self.output = nn.Sequential(nn.Linear(HIDDEN_DIM, HIDDEN_DIM), SeededDropout(0.1))

    def forward(self, rows: Tensor, query_count: int) -> Tensor:
        qkv = self.qkv_projection(rows)
        values = qkv[None, : query_count + KERNEL_SIZE // 2, -HIDDEN_DIM:]
        convolved = self.convolution(values)[0, :query_count]
        residual: Tensor = self.output(compute_nystrom_attention(qkv, query_count) + convolved)
        return rows[:query_count] + residual


def compute_nystrom_attention(qkv: Tensor, query_count: int) -> Tensor:
    """Return `query_count` rows of softmax(Q K̃ᵀ)·softmax(Q̃ K̃ᵀ)⁺·softmax(Q̃ Kᵀ)·V.

    The landmarks Q̃ and K̃ are the means of 256 segments of `qkv`, which is zero-padded at the front, as
    published. All-zero segments are identical, so one of them is kept, and each softmax weights it by
    their count. A small bag thus gives small matrices.
    """
    segment_length = math.ceil(len(qkv) / LANDMARK_COUNT)
    segment_count = min(LANDMARK_COUNT, math.ceil(len(qkv) / segment_length) + 1)
    padding, omitted_count = segment_count * segment_length - len(qkv), LANDMARK_COUNT - segment_count
    padded = F.pad(qkv, (0, 0, padding, 0))
    q, k, v = split_heads(padded, 3 * HEAD_COUNT).chunk(3)
    landmarks = padded[:, :-HIDDEN_DIM].unflatten(0, (segment_count, segment_length)).mean(1)
    q_landmarks, k_landmarks = split_heads(landmarks, 2 * HEAD_COUNT).chunk(2)
    landmark_counts = F.pad(qkv.new_ones(segment_count - 1), (1, 0), value=1 + omitted_count)
    key_counts = F.pad(qkv.new_ones(len(padded) - 1), (1, 0), value=1 + omitted_count * segment_length)
    landmark_values = _compute_weighted_softmax(q_landmarks, k, key_counts) @ v
    attention = _compute_weighted_softmax(q[:, padding : padding + query_count], k_landmarks, landmark_counts)
    landmark_attention = _compute_weighted_softmax(q_landmarks, k_landmarks, landmark_counts)
    initial_inverse, error = _initialize_pseudoinverse(landmark_attention, landmark_counts)
    if query_count < landmark_values.shape[-1]:  # apply the refinement to the smaller operand
        return merge_heads(_apply_refinement(error.mT, (attention @ initial_inverse).mT).mT @ landmark_values)
    return merge_heads(attention @ (initial_inverse @ _apply_refinement(error, landmark_values)))


def _compute_weighted_softmax(queries: Tensor, keys: Tensor, key_counts: Tensor) -> Tensor:
    return torch.baddbmm(key_counts.log(), queries, keys.mT, alpha=keys.shape[-1] ** -0.5).softmax(-1)


def _initialize_pseudoinverse(matrix: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Return Z₀, which is Aᵀ divided by its largest row sum, and the error E = I − A Z₀, for `matrix` A."""
    inverse = matrix.mT * (counts / counts[:, None])  # the transpose, if row i represents counts[i] rows
    inverse = inverse / inverse.sum(-1).max()
    return inverse, torch.eye(len(counts), dtype=matrix.dtype, device=matrix.device) - matrix @ inverse


def _apply_refinement(error: Tensor, values: Tensor) -> Tensor:
    """Return R·`values`, where A⁺ = Z₀ R after six iterations of Z ← ¼Z(13 − AZ(15 − AZ(7 − AZ))).

    With `error` E, an iteration is Z ← Z(1 + E + E² + ¼E³) and E ← ¾E³ + ¼E⁴. These factors commute, so
    each is applied directly to `values`, which halves the number of square matrix products.
    """
    for remaining in reversed(range(PSEUDOINVERSE_ITERATIONS)):
        squared_error, product = error @ error, error @ values
        values = torch.baddbmm(values + product, squared_error, values.add(product, alpha=0.25))
        if remaining:
            error = squared_error @ error.lerp(squared_error, 0.25)
    return values
