"""The published recipe: a linear layer on Attn₁(T, X, X) + Attn₂(T, X', X'), averaged over the queries."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from dyko.core.errors import InputError
from dyko.methods.base import FitContext, ModelDims, prefix_stored_keys
from dyko.methods.dyko.dsca import CrossAttention
from dyko.methods.dyko.network import DyKoNetwork, EncodedBag
from dyko.methods.dyko.ridge import compute_sample_weights
from dyko.methods.dyko.settings import PaperSettings
from dyko.methods.dyko.streams import LogitTerm, compute_linear_term, create_uniform_attention

_ATTENTION_KEYS = {"query": "query", "key": "key", "value": "value", "out": "output"}


class PaperDyKo(DyKoNetwork[PaperSettings]):
    settings_class = PaperSettings
    early_stopping_epochs = 40
    max_epochs = 1000
    stored_keys: ClassVar = {
        **DyKoNetwork.stored_keys,
        **prefix_stored_keys("dsca.0", "dsca.0", _ATTENTION_KEYS),
        **prefix_stored_keys("dsca.1", "dsca.1", _ATTENTION_KEYS),
        "references": "references",
        "classify": "head",
    }

    references: Tensor  # (stream_count, d) the training mean, at which the evidence is zero

    def __init__(self, dims: ModelDims, settings: PaperSettings) -> None:
        if dims.feature_dim % settings.heads:
            raise InputError(
                f"Features of dimension {dims.feature_dim} cannot be split into {settings.heads} heads. "
                f"Change the setting 'heads' to a divisor of {dims.feature_dim}."
            )
        super().__init__(dims, settings, consistency_hidden_dim=dims.feature_dim)
        self.register_buffer("references", torch.zeros(1 + settings.waki, dims.feature_dim))
        # nn.ModuleList erases the element type, so a plain list holds the same layers.
        self.attention_layers = [CrossAttention(dims.feature_dim, settings.heads) for _ in self.references]
        self.dsca = nn.ModuleList(self.attention_layers)
        self.head = nn.Linear(dims.feature_dim, dims.class_count)

    def compute_terms(self, encoded: EncodedBag) -> dict[str, LogitTerm]:
        terms = {}
        for (name, stream), layer, reference in zip(
            encoded.streams.items(), self.attention_layers, self.references, strict=True
        ):
            if self.settings.dsca:
                attention = layer.compute_attention(self.compute_queries(), stream)
            else:
                attention = create_uniform_attention(encoded.visual.features)
            pooled, (directions, _) = stream.pool_rows(attention), self._compose_readout(layer)
            terms[name] = compute_linear_term(stream, attention, pooled, directions, reference)
        return terms

    def compute_bias(self) -> Tensor:
        bias = self.head.bias
        for layer, reference in zip(self.attention_layers, self.references, strict=True):
            directions, layer_bias = self._compose_readout(layer)
            bias = bias + layer_bias + directions.sum(1) @ reference
        return bias

    def _compose_readout(self, layer: CrossAttention) -> tuple[Tensor, Tensor]:
        if self.settings.dsca:
            return layer.compose_readout(self.head.weight)
        return self.head.weight[:, None], torch.zeros_like(self.head.bias)

    def compute_validation_score(self, logits: Tensor, labels: Tensor) -> float:
        return float((logits.argmax(1) == labels).float().mean())

    def fit(self, context: FitContext) -> None:
        super().fit(context)
        # The references do not change the logits; they only shift the zero of the evidence.
        stream_means = []
        with torch.no_grad():
            for encoded in map(self.encode_bag, context.training.bags):
                attention = create_uniform_attention(encoded.visual.features)
                stream_means.append(
                    torch.cat([stream.pool_rows(attention) for stream in encoded.streams.values()])
                )
        sample_weights = compute_sample_weights(context.training).to(self.center)
        self.references = torch.tensordot(sample_weights, torch.stack(stream_means), 1)
        self.fit_evidence_scale(context.training)
