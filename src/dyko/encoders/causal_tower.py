"""The causal text tower of CLIP, CONCH and TITAN, with a key-value cache.

Learned tokens follow the text, so the text's keys and values are computed once. An update runs only the
learned tokens and the special tokens that end the sequence.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dyko.encoders.attention import PackedSequences, compute_attention
from dyko.encoders.text import PromptEncoder, TextTokenizer, TextTower, TokenIds
from dyko.encoders.weights import Weights

# From open_clip's keys to those of `nn.TransformerEncoderLayer`.
OPEN_CLIP_KEYS = {
    r"^transformer\.resblocks": "layers",
    r"\.attn\.": ".self_attn.",
    r"ln_(\d)": r"norm\1",
    r"mlp\.c_fc": "linear1",
    r"mlp\.c_proj": "linear2",
}
PAD_TOKEN_ID = 0


def quick_gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(1.702 * x)


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"gelu": F.gelu, "quick_gelu": quick_gelu}


@dataclass(frozen=True)
class CausalTowerConfig:
    hidden_dim: int
    layer_count: int
    head_count: int
    mlp_dim: int
    activation: str = "gelu"
    norm_eps: float = 1e-5


class TextPooling(Enum):
    END_TOKEN = auto()
    # A class token at the last position, which attends to the text and to itself.
    CLASS_TOKEN = auto()
    # CONCH was trained with that mask shifted by one: the class token attends to the first pad, not itself.
    SHIFTED_CLASS_TOKEN = auto()


class CausalTower(TextTower):
    def __init__(
        self,
        config: CausalTowerConfig,
        tokenizer: TextTokenizer,
        pooling: TextPooling,
        *,
        vocabulary_size: int,
        context_length: int,
        embedding_dim: int,
    ) -> None:
        pad_ids = [PAD_TOKEN_ID] if pooling is TextPooling.SHIFTED_CLASS_TOKEN else []
        has_class_token, hidden_dim = pooling is not TextPooling.END_TOKEN, config.hidden_dim
        super().__init__(tokenizer, context_length - len(pad_ids) - has_class_token)
        self.pooling, self.suffix_ids = pooling, tokenizer.end_ids + pad_ids
        self.head_count = config.head_count
        # The attribute names are open_clip's checkpoint keys.
        self.token_embedding = nn.Embedding(vocabulary_size, hidden_dim)
        self.positional_embedding = nn.Parameter(torch.randn(context_length, hidden_dim))
        self.cls_emb = nn.Parameter(torch.randn(hidden_dim)) if has_class_token else None
        self.layers = nn.ModuleList(_build_layer(config) for _ in range(config.layer_count))
        self.ln_final = nn.LayerNorm(hidden_dim, config.norm_eps)
        self.text_projection = nn.Parameter(torch.randn(hidden_dim, embedding_dim))

    @property
    def token_embeddings(self) -> Tensor:
        return self.token_embedding.weight

    def _get_batch_sort_key(self, token_ids: TokenIds) -> list[int]:
        return token_ids  # groups common prefixes, which are computed once

    def _build_encoder(self, sequences: list[TokenIds], learned_token_count: int) -> PromptEncoder:
        prefixes = [self.tokenizer.start_ids + token_ids for token_ids in sequences]
        packed = PackedSequences(prefixes, self.token_embeddings.device, causal=True)
        cache, suffix = self._compute_key_value_cache(packed), self._embed_suffix(packed, learned_token_count)
        suffix_length = suffix.shape[1]
        suffix_mask = packed.token_mask.new_ones(len(sequences), suffix_length, suffix_length).tril()
        suffix_mask[:, -1, -1] = self.pooling is not TextPooling.SHIFTED_CLASS_TOKEN
        mask = torch.cat([packed.token_mask[:, None].expand(-1, suffix_length, -1), suffix_mask], 2)

        def encode_prompts(learned_tokens: Tensor) -> Tensor:
            states = suffix + F.pad(learned_tokens, (0, 0, 0, suffix_length - learned_token_count))
            for layer, (cached_key, cached_value) in zip(self.layers, cache, strict=True):
                query, key, value = _project_qkv(layer, states)
                key = torch.cat([cached_key[packed.row_indices], key], 1)
                value = torch.cat([cached_value[packed.row_indices], value], 1)
                rows = slice(-1 if layer is self.layers[-1] else 0, None)  # only the last token is pooled
                attended = compute_attention(query[:, rows], key, value, self.head_count, mask[:, rows])
                states = _compute_layer_output(layer, states[:, rows], attended)
            pooled: Tensor = self.ln_final(states[:, -1])
            return pooled @ self.text_projection

        return encode_prompts

    def _compute_key_value_cache(self, packed: PackedSequences) -> list[tuple[Tensor, Tensor]]:
        """Return each layer's keys and values (R, hidden_dim) for `packed`."""
        states = self.token_embeddings[packed.token_ids] + self.positional_embedding[packed.positions]
        cache = []
        for layer in self.layers:
            query, key, value = _project_qkv(layer, states)
            cache.append((key, value))
            if layer is not self.layers[-1]:
                attended = packed.compute_self_attention(query, key, value, self.head_count)
                states = _compute_layer_output(layer, states, attended)
        return cache

    def _embed_suffix(self, packed: PackedSequences, learned_token_count: int) -> Tensor:
        """Return the inputs (B, length, hidden_dim) that follow `packed`, with zeros as learned tokens."""
        offsets = torch.arange(learned_token_count + len(self.suffix_ids), device=packed.lengths.device)
        suffix = self.positional_embedding[packed.lengths[:, None] + offsets]
        suffix[:, learned_token_count:] += self.token_embeddings[self.suffix_ids]
        if self.cls_emb is None:
            return suffix
        class_token = self.cls_emb + self.positional_embedding[-1]
        return torch.cat([suffix, class_token.expand(len(suffix), 1, -1)], 1)


def load_causal_tower(
    weights: Weights, config: CausalTowerConfig, tokenizer: TextTokenizer, pooling: TextPooling
) -> CausalTower:
    """Load `weights`, which have open_clip's keys, into a tower for `config`."""
    with torch.device("meta"):
        tower = CausalTower(
            config,
            tokenizer,
            pooling,
            vocabulary_size=len(weights["token_embedding.weight"]),
            context_length=len(weights["positional_embedding"]),
            embedding_dim=weights["text_projection"].shape[1],
        )
    return weights.rename_keys(OPEN_CLIP_KEYS).load_into(tower)


def _build_layer(config: CausalTowerConfig) -> nn.Module:
    return nn.TransformerEncoderLayer(
        config.hidden_dim,
        config.head_count,
        config.mlp_dim,
        activation=ACTIVATIONS[config.activation],
        layer_norm_eps=config.norm_eps,
        norm_first=True,
    )


def _project_qkv(layer: Any, states: Tensor) -> tuple[Tensor, ...]:
    """Return the queries, keys and values of `layer` for `states` (..., hidden_dim)."""
    attention = layer.self_attn
    return F.linear(layer.norm1(states), attention.in_proj_weight, attention.in_proj_bias).chunk(3, dim=-1)


def _compute_layer_output(layer: Any, states: Tensor, attended: Tensor) -> Tensor:
    """Apply the output projection of `layer` to `attended`, add `states`, and apply the MLP."""
    states = states + layer.self_attn.out_proj(attended)
    output: Tensor = states + layer.linear2(layer.activation(layer.linear1(layer.norm2(states))))
    return output
