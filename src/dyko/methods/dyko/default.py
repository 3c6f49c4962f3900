"""The default DyKo, whose queries and readout are solved for instead of learned by gradient descent."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dyko.methods.base import FitContext, ModelDims, prefix_stored_keys
from dyko.methods.dyko.lesion_attention import LesionAttention
from dyko.methods.dyko.lesion_fitting import fit_lesion_attention
from dyko.methods.dyko.network import DyKoNetwork, EncodedBag
from dyko.methods.dyko.priors import ClassPriors, compute_priors
from dyko.methods.dyko.readout import RidgeReadout
from dyko.methods.dyko.settings import DefaultSettings
from dyko.methods.dyko.streams import LogitTerm, compute_linear_term, create_uniform_attention
from dyko.methods.dyko.tissue_metric import fit_tissue_metric
from dyko.methods.tile_features import PartitionBatch, TileFeatures, partition_bags, stack_partitions

BATCH_SIZE = 128
MAX_UNLABELED_BAGS = 1024  # the kernel is quadratic in them


class DyKo(DyKoNetwork[DefaultSettings]):
    """A readout of the pooled streams serves diffuse differences, and lesion attention serves focal ones."""

    settings_class = DefaultSettings
    default_pattern_count = 64
    uses_marks = uses_unlabeled = supports_zero_shot = True
    algorithm_version = 2
    stored_keys: ClassVar = {
        **DyKoNetwork.stored_keys,
        "spreads": "stream_stds",
        "keys": "key_weights",
        **prefix_stored_keys(
            "readout",
            "readout",
            {
                "metric": "metric",
                "references": "references",
                "mean_reference": "mean_reference",
                "directions": "directions",
                "bias": "bias",
                "contrast.rows": "contrast_rows",
                "contrast.coefficients": "contrast_coefficients",
                "contrast.reference": "contrast_reference",
            },
        ),
        **prefix_stored_keys(
            "focus",
            "lesion_attention",
            {
                "directions": "queries",
                "centering": "centering",
                "max_offsets": "max_offsets",
                "uses_cosines": "uses_cosines",
                "gates": "gates",
                "limits": "limits",
                "slopes": "slopes",
                "thresholds": "thresholds",
                "usual": "negative_means",
            },
        ),
    }

    stream_stds: Tensor  # (S,) the standard deviation of a stream's rows along one direction

    def __init__(self, dims: ModelDims, settings: DefaultSettings) -> None:
        super().__init__(dims, settings, consistency_hidden_dim=32)
        feature_dim, stream_count = dims.feature_dim, 1 + settings.waki
        self.register_buffer("stream_stds", torch.full((stream_count,), feature_dim**-0.5))
        # The diagonal of W_k for pooling. It stays zero, so attention stays uniform, unless `updates` is set.
        self.key_weights = nn.Parameter(torch.zeros(stream_count, feature_dim))
        self.readout = RidgeReadout(feature_dim, dims.class_count, settings)
        self.lesion_attention = LesionAttention(feature_dim, dims.class_count, settings)

    @property
    def focal_classes(self) -> list[int]:
        is_focal = (self.lesion_attention.gates > 0.5) & ~self.lesion_attention.uses_cosines
        return is_focal.nonzero()[:, 0].tolist()

    def compute_terms(self, encoded: EncodedBag) -> dict[str, LogitTerm]:
        attention, pooled = self._pool_streams(encoded)
        directions, partition = self.readout.compute_stream_directions(pooled[None])[0], encoded.partition
        terms = {
            name: compute_linear_term(
                stream,
                attention[index],
                pooled[index],
                directions[index, :, None],
                self.readout.references[index],
            )
            for index, (name, stream) in enumerate(encoded.streams.items())
        }
        if len(self.readout.contrast_rows):
            rows = self.readout.compute_contrast_logits(stack_partitions([partition]))[0]
            by_tile = (rows[:-1] / partition.fractions[:, None] + rows[-1]) / len(partition.assignments)
            terms["contrast"] = LogitTerm(rows.sum(0), lambda: by_tile[partition.assignments])
        if self.lesion_attention.gates.any():
            terms["focus"] = self.lesion_attention.forward(encoded.visual.features, partition.mean)
            if self.lesion_attention.gates.max() > 0.5 and not self.settings.updates:
                terms["visual"] = replace(terms["visual"], attention=terms["focus"].attention)
        return terms

    def compute_bias(self) -> Tensor:
        return self.readout.bias + self.lesion_attention.compute_bias()

    def get_tissue_metric(self) -> Tensor:
        return self.readout.metric

    def forward(self, tiles: TileFeatures) -> Tensor:
        return self.forward_batch([tiles])[0]

    def forward_batch(self, bags: Sequence[TileFeatures]) -> Tensor:
        """Return the sum of `compute_terms` for each of `bags`. Only lesion attention reads the tiles."""
        has_lesions, blocks = bool(self.lesion_attention.gates.any()), []
        has_knowledge = bool(self.readout.directions[1:].any())
        for block in itertools.batched(bags, BATCH_SIZE, strict=False):
            batch, pooled = self._pool_bags(block, has_knowledge)
            directions = self.readout.compute_stream_directions(pooled)
            logits = torch.einsum("bscd,bsd->bc", directions, pooled - self.readout.references)
            if len(self.readout.contrast_rows):
                logits = logits + self.readout.compute_contrast_logits(batch).sum(1)
            if has_lesions:
                pairs = zip(block, batch.means, strict=True)
                terms = [self.lesion_attention.forward(tiles.features, mean).logits for tiles, mean in pairs]
                logits = logits + torch.stack(terms)
            blocks.append(logits)
        return torch.cat(blocks) + self.compute_bias()

    def _pool_bags(self, bags: Sequence[TileFeatures], has_knowledge: bool) -> tuple[PartitionBatch, Tensor]:
        """Return the partitions of `bags`, and their pooled streams (B, S, d)."""
        settings = self.settings
        batch = partition_bags(bags, settings.prototypes)
        if settings.updates or (settings.waki and settings.tile_attention):
            return batch, torch.stack([self._pool_streams(self.encode_bag(tiles))[1] for tiles in bags])
        # Attention is uniform and the adapters are the identity, so the prototypes determine both streams.
        streams = [batch.means - self.center]
        if has_knowledge:
            streams.append(self.retriever.pool_concepts(batch, self.center, self.readout.metric))
        elif settings.waki:
            streams.append(torch.zeros_like(batch.means))  # its weight is zero
        return batch, torch.stack(streams, 1)

    def _pool_streams(self, encoded: EncodedBag) -> tuple[list[Tensor], Tensor]:
        """Return each stream's attention (1, N), softmax(T W_k Xᵀ) averaged, and the pooled rows (S, d)."""
        streams, settings = encoded.streams.values(), self.settings
        attention = [create_uniform_attention(encoded.visual.features)] * len(streams)
        if settings.dsca and settings.updates:
            columns = torch.arange(self.dims.feature_dim, device=self.center.device)
            head_masks = settings.key_gain * F.one_hot(columns % settings.heads, settings.heads).T
            queries = (self.compute_queries()[:, None] * head_masks).flatten(0, 1)
            attention = [
                stream.compute_scores(queries * key_weight).softmax(1).mean(0, keepdim=True)
                for stream, key_weight in zip(
                    streams, self.key_weights / self.stream_stds[:, None], strict=True
                )
            ]
        return attention, torch.cat(
            [it.pool_rows(weights) for it, weights in zip(streams, attention, strict=True)]
        )

    def compute_consistency_inputs(self, encoded: EncodedBag, index: Tensor | slice) -> list[Tensor]:
        inputs = super().compute_consistency_inputs(encoded, index)
        return [rows / std for rows, std in zip(inputs, self.stream_stds, strict=True)]

    def compute_diagnostics(self, bags: Sequence[TileFeatures]) -> dict[str, float]:
        return super().compute_diagnostics(bags) if self.settings.updates else {}

    @torch.no_grad()
    def fit(self, context: FitContext) -> None:
        training, settings = context.training, self.settings
        step = max(1, math.ceil(len(context.unlabeled) / MAX_UNLABELED_BAGS))
        bags = [*training.bags, *context.unlabeled[::step]]
        summaries = [tiles.get_summary(settings.prototypes) for tiles in training.bags]
        if summaries:
            self.readout.metric = fit_tissue_metric(summaries, context.knowledge.bank, settings)
        self.attach_descriptions(context.knowledge, token_count=0)
        if settings.waki:
            self.initialize_concepts(context.knowledge.bank, [TileFeatures(it.sample) for it in summaries])
        descriptions = self.compute_queries() if self.dims.text_aligned else None
        priors = compute_priors(
            context.knowledge, descriptions, torch.zeros_like(self.lesion_attention.queries)
        )
        if not training.bags:
            self.lesion_attention.set_zero_shot_queries(priors.compute_cosine_directions())
            return
        if settings.updates:
            self._fit_readout(context, training.bags, priors)
            self._run_gradient_updates(context)
        self.holdout_logits = self._fit_readout(context, bags, priors)
        if settings.dsca:
            lesion_logits = fit_lesion_attention(self.lesion_attention, training, priors, self.holdout_logits)
            projection = _compute_gate_projection(self.lesion_attention.gates)
            self.readout.transform_logits(projection)
            self.holdout_logits = self.holdout_logits @ projection + lesion_logits
        if not self.lesion_attention.gates.any():  # diffuse evidence shows in a sample, which spares a read
            pairs = zip(training.bags, summaries, strict=True)
            samples = [TileFeatures(it.sample) if len(it.outliers) else tiles for tiles, it in pairs]
            training = replace(training, bags=samples)
        self.fit_evidence_scale(training)

    def prepare_training(self, context: FitContext) -> None:
        self.attach_descriptions(context.knowledge, self.settings.tokens)

    def _fit_readout(self, context: FitContext, bags: Sequence[TileFeatures], priors: ClassPriors) -> Tensor:
        settings, weights = self.settings, [1.0]
        if settings.waki:
            # Patterns of the training tiles only repeat the visual stream, and a few concepts say little.
            extra_count = len(self.bank_indices) - 1 if self.dims.concepts_aligned else 0
            weights.append(
                settings.knowledge_weight * max(extra_count, 0) / (extra_count + 2 * settings.retrieved)
            )
        kernel_weights = F.normalize(
            self.center.new_tensor([*weights, settings.contrast * settings.contrast_weight]), 1, 0
        )
        prior_directions = priors.compute_readout_directions(self.readout.metric)
        return self.readout.fit(
            context.training, *self._pool_bags(bags, any(weights[1:])), prior_directions, kernel_weights
        )

    def _run_gradient_updates(self, context: FitContext) -> None:
        """Train the adapters, the pooling attention and the tokens under the current readout."""
        settings = self.settings
        samples = [
            tiles.subsample(settings.training_tiles, settings.prototypes) for tiles in context.training.bags
        ]
        variances = [
            (tiles.features - tiles.get_partition(settings.prototypes).mean).square().mean()
            for tiles in samples
        ]
        self.stream_stds[0] = torch.stack(variances).mean().sqrt() + 1e-12
        # Two classes have opposite directions, whose gradients would cancel without the random start.
        self.learned_queries.lerp_(F.normalize(self.readout.directions[0]), 0.5)
        with torch.enable_grad():
            super().fit(replace(context, training=replace(context.training, bags=samples), validation=None))


def _compute_gate_projection(gates: Tensor) -> Tensor:
    """Return the matrix (C, C) that shrinks each class's contrast with the others by the factor 1 − gate.

    The readout would call a slide with a small lesion negative. Where every gate is open, though, no class
    is the background of the others, and the readout stays.
    """
    identity, excess = torch.eye(len(gates)).to(gates), gates - gates.min()
    contrasts = F.normalize(identity - 1 / len(gates))
    penalties = excess / (1 - excess).clamp_min(1e-3)
    projection: Tensor = torch.linalg.inv(identity + contrasts.T * penalties @ contrasts)
    return projection
