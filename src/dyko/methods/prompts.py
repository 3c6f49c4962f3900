"""Prompt learning: texts with learned tokens, embedded by a frozen text tower."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dyko.encoders.text import PromptEncoder, TextTower
from dyko.methods.seeding import get_generator


class PromptEmbeddings(nn.Module):
    """`vectors` (text_count, text_dim) depends on `tokens` during a fit, and is constant afterwards."""

    vectors: Tensor

    def __init__(self, text_count: int, text_dim: int) -> None:
        super().__init__()
        self.register_buffer("vectors", torch.zeros(text_count, text_dim))
        self.tokens: nn.Parameter | None = None
        self._encode_tokens: PromptEncoder | None = None

    def attach_tower(
        self,
        tower: TextTower,
        texts: Sequence[str],
        token_count: int,
        *,
        share_tokens: bool = True,
        initial_word: str | None = None,
    ) -> None:
        """Append `token_count` learned tokens to `texts`: copies of `initial_word`, or else random ones."""
        if not token_count:
            self.vectors = tower.encode_texts(texts)
            return
        shape = (1 if share_tokens else len(texts), token_count, tower.token_dim)
        if initial_word is None:
            initial_tokens = 0.02 * torch.randn(shape, generator=get_generator())
        else:
            initial_tokens = tower.embed_tokens(initial_word)[0].expand(shape)
        self.tokens = nn.Parameter(initial_tokens.to(self.vectors).clone())
        self._encode_tokens = tower.build_prompt_encoder(texts, token_count)
        self.update_vectors()

    def update_vectors(self) -> None:
        """Recompute `vectors` from the current `tokens`, if a tower is attached."""
        if self._encode_tokens is not None and self.tokens is not None:
            self.vectors = self._encode_tokens(self.tokens.expand(len(self.vectors), -1, -1))

    def detach_tower(self) -> None:
        """Freeze `vectors`, and drop the tokens and the reference to the tower."""
        self.vectors = self.vectors.detach()
        self.tokens = self._encode_tokens = None
