"""One stream of the dual-stream cross-attention (DSCA), as published, without projecting any tile."""

import torch
from torch import Tensor, nn

from dyko.methods.dyko.streams import Stream


class CrossAttention(nn.Module):
    """Multi-head attention of a few queries over a stream, averaged over the queries.

    A key bias would add a constant to each head's scores and cancel in the softmax, so it is omitted.
    """

    def __init__(self, feature_dim: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.query, self.value, self.output = (nn.Linear(feature_dim, feature_dim) for _ in range(3))
        self.key = nn.Linear(feature_dim, feature_dim, bias=False)
        bound = (1.5 / feature_dim) ** 0.5  # the initialization of nn.MultiheadAttention
        for layer in (self.query, self.key, self.value):
            nn.init.uniform_(layer.weight, -bound, bound)
        for layer in (self.query, self.value, self.output):
            nn.init.zeros_(layer.bias)

    def compute_attention(self, queries: Tensor, stream: Stream) -> Tensor:
        """Return the attention (H, N) of `queries` over `stream`, computing q·(W_k x) as (W_kᵀ q)·x."""
        q = self.query(queries).unflatten(1, (self.head_count, -1)).transpose(0, 1)
        directions = q @ self.key.weight.unflatten(0, (self.head_count, -1)) / q.shape[2] ** 0.5
        scores = stream.compute_scores(directions.flatten(0, 1))
        return scores.softmax(1).reshape(self.head_count, len(queries), -1).mean(1)

    def compose_readout(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Compose `weight` (C, d) with W_o and W_v. Return directions (C, H, d) and a bias (C,)."""
        composed = weight @ self.output.weight
        directions = torch.einsum(
            "che,hed->chd",
            composed.unflatten(1, (self.head_count, -1)),
            self.value.weight.unflatten(0, (self.head_count, -1)),
        )
        return directions, composed @ self.value.bias + weight @ self.output.bias
