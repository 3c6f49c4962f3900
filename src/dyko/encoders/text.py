"""The base class of text towers, with tokenization, the context limit and batching."""

import textwrap
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn import functional as F

from dyko.core.errors import InputError

type TokenIds = list[int]
# Maps learned tokens (text_count, learned_token_count, token_dim) to embeddings (text_count, embedding_dim).
type PromptEncoder = Callable[[Tensor], Tensor]

MAX_BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}
UNIT_NORM_TOLERANCE = 0.02


@dataclass(frozen=True)
class TextTokenizer:
    tokenize: Callable[[Sequence[str]], list[TokenIds]]  # without special tokens, padding or truncation
    start_ids: TokenIds
    end_ids: TokenIds
    vocabulary_size: int

    @classmethod
    def from_backend(cls, backend: Tokenizer) -> Self:
        """Wrap `backend`, a tokenizer of the `tokenizers` library."""
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True  # "[SEP]" in a description is ordinary text
        start_id, end_id = backend.encode("").ids
        return cls(partial(_tokenize_texts, backend), [start_id], [end_id], backend.get_vocab_size())


def _tokenize_texts(backend: Tokenizer, texts: Sequence[str]) -> list[TokenIds]:
    return [encoding.ids for encoding in backend.encode_batch_fast(list(texts), add_special_tokens=False)]


class TextTower(nn.Module, ABC):
    """A frozen text encoder that can append learned tokens to a text."""

    embedding_dim: int
    token_dim: int
    # (feature_dim, embedding_dim): maps stored tile features to the text space, if they are not in it.
    projection: Tensor | None

    def __init__(self, tokenizer: TextTokenizer, context_length: int) -> None:
        """`context_length` includes the start and end tokens of `tokenizer`."""
        super().__init__()
        self.tokenizer = tokenizer
        self.max_token_count = context_length - len(tokenizer.start_ids) - len(tokenizer.end_ids)
        self.logit_scale = 1 / 0.07  # CLIP's initial value, for a checkpoint that has none
        self.register_buffer("projection", None)

    @property
    @abstractmethod
    def token_embeddings(self) -> Tensor:
        """The input embedding matrix (vocabulary_size, token_dim)."""

    @abstractmethod
    def _build_encoder(self, sequences: list[TokenIds], learned_token_count: int) -> PromptEncoder:
        """Implement `build_prompt_encoder` for valid `sequences`, without normalizing the embeddings."""

    def _get_batch_sort_key(self, token_ids: TokenIds) -> list[int]:
        """Return a key for `token_ids` such that adjacent sequences are cheap to encode in one batch."""
        return [len(token_ids)]

    def freeze(self, device: torch.device) -> Self:
        """Disable gradients, move the tower to `device`, and set `token_dim` and `embedding_dim`."""
        if self.tokenizer.vocabulary_size > len(self.token_embeddings):
            raise ValueError("its tokenizer has more tokens than its text tower")
        self.eval().requires_grad_(False).to(device)
        self.token_dim = self.token_embeddings.shape[1]
        self.embedding_dim = self._encode_sequences([[]]).shape[1]
        return self

    def fits_context(self, text: str, learned_token_count: int = 0) -> bool:
        """Return whether `text` and `learned_token_count` more tokens are within the context length."""
        return len(self.tokenizer.tokenize([text])[0]) + learned_token_count <= self.max_token_count

    def encode_texts(self, texts: Sequence[str]) -> Tensor:
        """Return the unit embeddings (len(texts), embedding_dim) of `texts`, without gradient."""
        sequences = self._tokenize_within_context(texts, 0)
        embeddings = self.token_embeddings.new_empty(len(sequences), self.embedding_dim)
        for indices in self._split_batches(sequences):
            batch = [sequences[index] for index in indices]
            embeddings[indices] = F.normalize(self._encode_sequences(batch), dim=-1)
        return embeddings

    def embed_tokens(self, text: str) -> Tensor:
        """Return the input embeddings (token_count, token_dim) of `text`, without special tokens."""
        return self.token_embeddings[self.tokenizer.tokenize([text])[0]]

    def build_prompt_encoder(self, texts: Sequence[str], learned_token_count: int) -> PromptEncoder:
        """Return a differentiable map from learned tokens, appended to `texts`, to unit embeddings."""
        sequences = self._tokenize_within_context(texts, learned_token_count)
        encode_prompts = self._build_encoder(sequences, learned_token_count)
        return lambda learned_tokens: F.normalize(encode_prompts(learned_tokens), dim=-1)

    def _encode_sequences(self, sequences: list[TokenIds]) -> Tensor:
        no_tokens = self.token_embeddings.new_empty(len(sequences), 0, self.token_dim)
        return self._build_encoder(sequences, 0)(no_tokens)

    def _tokenize_within_context(self, texts: Sequence[str], learned_token_count: int) -> list[TokenIds]:
        """Tokenize `texts`, and raise `InputError` if `learned_token_count` more tokens do not fit."""
        sequences, limit = self.tokenizer.tokenize(texts), self.max_token_count - learned_token_count
        for text, token_ids in zip(texts, sequences, strict=True):
            if len(token_ids) > limit:
                suffix = (
                    f" in addition to {learned_token_count} learned tokens" if learned_token_count else ""
                )
                raise InputError(
                    f'"{textwrap.shorten(text, 70, placeholder="…")}" is too long: it has {len(token_ids)} '
                    f"tokens, and this encoder takes {max(limit, 0)}{suffix}. Shorten it."
                )
        return sequences

    def _split_batches(self, sequences: list[TokenIds]) -> Iterator[list[int]]:
        """Yield the indices of `sequences` in batches of about `MAX_BATCH_TOKENS` padded tokens."""
        indices: list[int] = []
        max_length = 0
        for index in sorted(range(len(sequences)), key=lambda i: self._get_batch_sort_key(sequences[i])):
            indices.append(index)
            max_length = max(max_length, len(sequences[index]) + 2)
            if len(indices) * max_length >= MAX_BATCH_TOKENS[self.token_embeddings.device.type]:
                yield indices
                indices, max_length = [], 0
        if indices:
            yield indices


def project_to_text_space(features: Tensor, projection: Tensor) -> Tensor:
    """Map stored `features` (N, d) to unit vectors with a tower's `projection` (d, embedding_dim).

    CONCH's features are stored before this projection. They come from a layer norm, so their norm is near √d.
    Rows of unit norm are already projected and are returned unchanged, so do not normalize `features` first.
    """
    projected = F.normalize(features @ projection.to(features), dim=-1)
    if projected.shape != features.shape:
        return projected
    is_projected = (features.norm(dim=-1, keepdim=True) - 1).abs() < UNIT_NORM_TOLERANCE
    return torch.where(is_projected, features, projected)
