"""Layers and tensor operations that several baselines share."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dyko.methods.seeding import SeededDropout, get_generator
from dyko.methods.tile_features import TileFeatures


class GatedAttention(nn.Module):
    """Weights (N,) for rows H (N, input_dim): a = softmax_i(w·(tanh(V H_i) ⊙ σ(U H_i)))."""

    def __init__(self, input_dim: int, hidden_dim: int, dropout: float) -> None:
        super().__init__()
        self.branches = nn.Linear(input_dim, 2 * hidden_dim)
        self.dropout = SeededDropout(dropout)
        self.scorer = nn.Linear(hidden_dim, 1, bias=False)  # a bias would cancel in the softmax

    def forward(self, rows: Tensor) -> Tensor:
        v, u = self.branches(rows).chunk(2, -1)
        scores: Tensor = self.scorer(self.dropout(v.tanh()) * self.dropout(u.sigmoid()))
        return scores[:, 0].softmax(0)


class TokenConvolution(nn.Module):
    """A convolution along the tokens of (batch, token_count, dim), with one kernel per head and no bias."""

    def __init__(self, head_count: int, kernel_size: int) -> None:
        super().__init__()
        self.kernels = nn.Parameter(torch.empty(head_count, kernel_size).uniform_(-1, 1) / kernel_size**0.5)

    def forward(self, rows: Tensor) -> Tensor:
        head_count, kernel_size = self.kernels.shape
        dim, padding = rows.shape[-1], kernel_size // 2
        # A padded, channels-last image of one column: other layouts are up to 30 times slower.
        kernels = self.kernels.repeat_interleave(dim // head_count, 0)[:, None, :, None]
        image = F.pad(rows, (0, 0, padding, padding))[:, :, None].permute(0, 3, 1, 2)
        return F.conv2d(image, kernels, groups=dim)[..., 0].mT


def split_heads(rows: Tensor, head_count: int) -> Tensor:
    """Reshape `rows` from (..., n, head_count·k) to (..., head_count, n, k)."""
    return torch.unflatten(rows, -1, (head_count, -1)).transpose(-2, -3)


def merge_heads(rows: Tensor) -> Tensor:
    """Reshape `rows` from (..., head_count, n, k) to (..., n, head_count·k)."""
    return rows.transpose(-2, -3).flatten(-2)


def sample_tiles(bags: Sequence[TileFeatures], total_count: int) -> Tensor:
    """Return up to about `total_count` random tiles, with an equal quota for each of the `bags`."""
    quota, samples = math.ceil(total_count / len(bags)), []
    for bag in bags:
        features = bag.features
        order = torch.randperm(
            len(features), generator=get_generator(features.device), device=features.device
        )
        samples.append(features[order[:quota]])
    return torch.cat(samples)
