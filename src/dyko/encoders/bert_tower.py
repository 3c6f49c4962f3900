"""A text tower on the layers of transformers' BERT.

It returns `pooler_output`, but skips the padding, and computes only the first token in the last layer.
"""

from typing import Any

import torch
from torch import Tensor

from dyko.encoders.attention import PackedSequences, compute_attention
from dyko.encoders.text import PromptEncoder, TextTokenizer, TextTower, TokenIds


class BertTower(TextTower):
    def __init__(self, model: Any, tokenizer: TextTokenizer, context_length: int) -> None:
        """`model` is a `transformers.BertModel`."""
        super().__init__(tokenizer, min(context_length, model.config.max_position_embeddings))
        self.model = model

    @property
    def token_embeddings(self) -> Tensor:
        weight: Tensor = self.model.get_input_embeddings().weight
        return weight

    def _build_encoder(self, sequences: list[TokenIds], learned_token_count: int) -> PromptEncoder:
        start_ids, end_ids = self.tokenizer.start_ids, self.tokenizer.end_ids
        device, placeholders = self.token_embeddings.device, [0] * learned_token_count
        packed = PackedSequences(
            [start_ids + token_ids + placeholders + end_ids for token_ids in sequences], device, causal=False
        )
        offsets = torch.arange(learned_token_count, device=device) - learned_token_count - len(end_ids)
        learned_rows = packed.row_indices.gather(1, packed.lengths[:, None] + offsets)
        inputs, token_type_ids = self.token_embeddings[packed.token_ids], torch.zeros_like(packed.token_ids)

        def encode_prompts(learned_tokens: Tensor) -> Tensor:
            states = self.model.embeddings(
                inputs_embeds=inputs.index_put((learned_rows,), learned_tokens)[None],
                position_ids=packed.positions[None],
                token_type_ids=token_type_ids[None],
            )
            pooled: Tensor = self.model.pooler(self._compute_first_token_states(states[0], packed))
            return pooled

        return encode_prompts

    def _compute_first_token_states(self, states: Tensor, packed: PackedSequences) -> Tensor:
        """Run the layers on the `states` (R, d) of `packed`, and return each first token (B, 1, d)."""
        layers, head_count = self.model.encoder.layer, self.model.config.num_attention_heads
        for layer in layers:
            attention, rows = layer.attention.self, packed.row_indices
            key, value = attention.key(states), attention.value(states)
            if layer is layers[-1]:
                states, mask = states[rows[:, :1]], packed.token_mask[:, None]
                attended = compute_attention(
                    attention.query(states), key[rows], value[rows], head_count, mask
                )
            else:
                attended = packed.compute_self_attention(attention.query(states), key, value, head_count)
            states = layer.feed_forward_chunk(layer.attention.output(attended, states))
        return states
