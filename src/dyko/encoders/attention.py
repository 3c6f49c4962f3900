"""Fused multi-head attention, over dense batches and over token sequences that are packed without padding."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F


def compute_attention(
    query: Tensor, key: Tensor, value: Tensor, head_count: int, mask: Tensor | None = None
) -> Tensor:
    """Attend from `query` (B, Q, d) to `key` and `value` (B, K, d) where `mask` (B, Q, K) is true."""
    query, key, value = (x.unflatten(-1, (head_count, -1)).transpose(1, 2) for x in (query, key, value))
    attended = F.scaled_dot_product_attention(query, key, value, None if mask is None else mask[:, None])
    return attended.transpose(1, 2).flatten(2)


class PackedSequences:
    """B sequences stored as R rows, one per token, so that linear layers process no padding.

    With causal attention a token's state depends only on its prefix, so sequences share the rows of a common
    prefix.

    Attributes:
        token_ids: The token of each row (R,).
        positions: The position of each row in its sequence (R,).
        row_indices: The row of each token (B, max_length), or -1 for padding.
        token_mask: False for padding (B, max_length).
        lengths: The length of each sequence (B,).
    """

    def __init__(self, sequences: Sequence[Sequence[int]], device: torch.device, *, causal: bool) -> None:
        max_length = max(map(len, sequences))
        trie: dict[tuple[int, int], int] = {}  # (previous row, token id) -> row
        rows: list[tuple[int, int, int]] = []
        row_indices = []
        for sequence_index, token_ids in enumerate(sequences):
            path = [-1 if causal else -1 - sequence_index]  # a separate root prevents sharing
            for position, token_id in enumerate(token_ids):
                path.append(trie.setdefault((path[-1], token_id), len(trie)))
                if len(trie) > len(rows):
                    rows.append((token_id, sequence_index, position))
            row_indices.append(path[1:] + [-1] * (max_length - len(token_ids)))
        self.token_ids, self._sequence_indices, self.positions = torch.tensor(rows, device=device).T
        self.row_indices = torch.tensor(row_indices, device=device)
        self.token_mask = self.row_indices >= 0
        self.lengths = self.token_mask.sum(1)
        key_mask = self.token_mask[:, None]
        self._attention_mask = key_mask.expand(-1, max_length, -1).tril() if causal else key_mask

    def compute_self_attention(self, query: Tensor, key: Tensor, value: Tensor, head_count: int) -> Tensor:
        """Attend within each sequence. `query`, `key`, `value` and the result are (R, d)."""
        rows = self.row_indices
        attended = compute_attention(query[rows], key[rows], value[rows], head_count, self._attention_mask)
        return attended[self._sequence_indices, self.positions]
