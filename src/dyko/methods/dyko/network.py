"""The base of both DyKo variants: prototypes, retrieved concepts, two streams, queries and the loss."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Adam, Optimizer

from dyko.core.kmeans import sample_row_indices
from dyko.knowledge.bank import ConceptBank
from dyko.knowledge.grounding import Knowledge
from dyko.methods.base import FitContext, LabeledBags, ModelDims
from dyko.methods.dyko.concept_retrieval import (
    ConceptRetriever,
    create_text_projection,
    fit_patterns,
    select_concept_indices,
)
from dyko.methods.dyko.consistency import StructuralConsistency
from dyko.methods.dyko.settings import PaperSettings
from dyko.methods.dyko.streams import LogitTerm, LowRankAdapter, SemanticStream, Stream, VisualStream
from dyko.methods.prompts import PromptEmbeddings
from dyko.methods.seeding import get_generator
from dyko.methods.tile_features import Partition, TileFeatures
from dyko.methods.training import GradientMethod

DIAGNOSTIC_TILES_PER_BAG = 64


@dataclass(frozen=True)
class EncodedBag:
    """A bag's partition and streams. `semantic` is None if the setting `waki` is off."""

    partition: Partition
    visual: VisualStream
    semantic: SemanticStream | None

    @property
    def streams(self) -> dict[str, Stream]:
        return {"visual": self.visual} | ({} if self.semantic is None else {"knowledge": self.semantic})


class DyKoNetwork[S: PaperSettings](GradientMethod[S]):
    """The logits are a bias plus named terms, each of which decomposes over the tiles."""

    text_requirement = "optional"
    uses_bank = True
    batch_size = 4
    default_pattern_count: ClassVar[int] = 256  # unnamed concepts, if there is no bank
    stored_keys: ClassVar = {
        "centre": "center",
        "kept": "bank_indices",
        "evidence_scale": "evidence_scale",
        "adapter.down": "adapter.down",
        "adapter.up": "adapter.up",
        "waki.concepts": "retriever.concepts",
        "waki.keys": "retriever.keys",
        "waki.adapter.down": "retriever.adapter.down",
        "waki.adapter.up": "retriever.adapter.up",
        "waki.bridge": "retriever.projection",
        "consistency.visual.0": "consistency.visual_head.0",
        "consistency.visual.2": "consistency.visual_head.2",
        "consistency.semantic.0": "consistency.semantic_head.0",
        "consistency.semantic.2": "consistency.semantic_head.2",
        "prompts.vectors": "prompts.vectors",
        "bridge": "text_projection",
        "learned_queries": "learned_queries",
    }

    center: Tensor  # (d,) subtracted from the tiles
    bank_indices: Tensor  # each concept's index in the bank
    evidence_scale: Tensor

    def __init__(self, dims: ModelDims, settings: S, consistency_hidden_dim: int) -> None:
        super().__init__(dims, settings)
        feature_dim, text_dim = dims.feature_dim, dims.text_dim
        self.register_buffer("center", torch.zeros(feature_dim))
        self.register_buffer("bank_indices", torch.zeros(0, dtype=torch.long))
        self.register_buffer("evidence_scale", torch.ones(()))
        self.adapter = LowRankAdapter(feature_dim)
        unaligned_concept_dim = None if dims.concepts_aligned else dims.concept_dim
        self.retriever = ConceptRetriever(feature_dim, unaligned_concept_dim, settings)
        self.consistency = StructuralConsistency(feature_dim, consistency_hidden_dim, settings.prototypes)
        self.prompts = PromptEmbeddings(dims.class_count, text_dim) if text_dim else None
        self.text_projection = (
            create_text_projection(text_dim, feature_dim) if text_dim and not dims.text_aligned else None
        )
        self.learned_queries = nn.Parameter(F.normalize(torch.randn(dims.class_count, feature_dim)))

    @abstractmethod
    def compute_terms(self, encoded: EncodedBag) -> dict[str, LogitTerm]:
        """Return the logit terms of `encoded`: one under each stream's name, and any others."""

    @abstractmethod
    def compute_bias(self) -> Tensor:
        """Return the part (C,) of the logits that is equal for all bags."""

    def get_tissue_metric(self) -> Tensor | None:
        """Return the matrix (d, d) under which tissue concepts are retrieved, or None for plain cosines."""
        return None

    def compute_queries(self) -> Tensor:
        """Return T (C, d): the embedded class descriptions, or learned vectors without a text tower."""
        if self.prompts is None:
            return self.learned_queries
        vectors = self.prompts.vectors
        return vectors if self.text_projection is None else vectors @ self.text_projection

    def encode_bag(self, tiles: TileFeatures) -> EncodedBag:
        """Cluster `tiles`, retrieve the concepts of their prototypes, and return both streams."""
        partition = tiles.get_partition(self.settings.prototypes)
        visual = VisualStream(tiles.features, self.center, self.adapter)
        semantic = self.retriever(visual, partition, self.get_tissue_metric()) if self.settings.waki else None
        return EncodedBag(partition, visual, semantic)

    def sum_terms(self, terms: dict[str, LogitTerm]) -> Tensor:
        """Return the logits (C,): the sum of `terms` and the bias."""
        return sum((term.logits for term in terms.values()), self.compute_bias())

    def compute_evidence(self, terms: dict[str, LogitTerm]) -> Tensor:
        """Return each tile's contribution (N, C) to `terms`, centered over the classes."""
        evidence = torch.stack([term.compute_evidence() for term in terms.values()]).sum(0)
        return evidence - evidence.mean(1, keepdim=True)

    @torch.no_grad()
    def fit_evidence_scale(self, training: LabeledBags) -> None:
        """Set `evidence_scale` from the peak evidence of two `training` bags of each class."""
        peaks = torch.full((self.dims.class_count,), torch.inf).to(self.center)
        for index in training.select_indices_per_class(2):
            label = training.labels[index]
            evidence = self.compute_evidence(self.compute_terms(self.encode_bag(training.bags[index])))
            # The lower peak, because one outlier would make every other heatmap blank.
            peaks[label] = peaks[label].minimum(len(evidence) * evidence[:, label].max())
        self.evidence_scale = peaks.max().clamp_min(1e-6)

    def forward(self, tiles: TileFeatures) -> Tensor:
        return self.sum_terms(self.compute_terms(self.encode_bag(tiles)))

    def compute_loss(self, tiles: TileFeatures, label: Tensor) -> Tensor:
        """Return cross-entropy + λ·KL(p_sem ‖ p_vis). The KL is a mean, so a sample of tiles estimates it."""
        encoded = self.encode_bag(tiles)
        loss = F.cross_entropy(self.sum_terms(self.compute_terms(encoded)), label)
        if encoded.semantic is None or not self.settings.consistency:
            return loss
        tile_count, sample_size = len(encoded.visual.features), self.settings.consistency_tiles
        index: Tensor | slice = slice(None)
        if tile_count > sample_size:
            device = label.device
            index = torch.randint(tile_count, (sample_size,), generator=get_generator(device), device=device)
        divergence = self.consistency.forward(*self.compute_consistency_inputs(encoded, index))
        return loss + self.settings.consistency * divergence

    def compute_consistency_inputs(self, encoded: EncodedBag, index: Tensor | slice) -> list[Tensor]:
        """Return the rows at `index` of each stream of `encoded`."""
        return [stream.compute_rows(index) for stream in encoded.streams.values()]

    def create_optimizer(self) -> Optimizer:
        return Adam(self.parameters(), self.settings.learning_rate, weight_decay=1e-5, fused=True)

    def prepare_training(self, context: FitContext) -> None:
        self.attach_descriptions(context.knowledge, self.settings.tokens)
        if self.settings.waki:
            self.initialize_concepts(context.knowledge.bank, context.training.bags)

    def attach_descriptions(self, knowledge: Knowledge, token_count: int) -> None:
        """Embed the descriptions of `knowledge`, each followed by `token_count` learned tokens."""
        if self.prompts is not None and knowledge.tower is not None:
            self.prompts.attach_tower(knowledge.tower, knowledge.descriptions, token_count)

    def initialize_concepts(self, bank: ConceptBank | None, bags: Sequence[TileFeatures]) -> None:
        """Take the concepts from `bank`, or without one cluster the tiles of `bags` into patterns."""
        max_count = self.settings.bank_size
        if bank is None:
            concepts = fit_patterns(bags, max_count or self.default_pattern_count)
        else:
            concepts = bank.vectors.to(self.center)
            self.bank_indices = select_concept_indices(concepts, max_count)
            concepts = concepts[self.bank_indices]
        metric, is_tissue = self.get_tissue_metric(), bank is None or bank.kind == "examples"
        if metric is not None and is_tissue and len(concepts) > 1:
            self.center = concepts.mean(0)
            concepts = concepts - self.center
            self.retriever.keys = F.normalize(concepts @ metric)
        self.retriever.concepts = F.normalize(concepts)

    @torch.no_grad()
    def compute_diagnostics(self, bags: Sequence[TileFeatures]) -> dict[str, float]:
        if not self.settings.waki:
            return {}
        samples = []
        for encoded in map(self.encode_bag, bags):
            indices = sample_row_indices(encoded.visual.features, DIAGNOSTIC_TILES_PER_BAG)
            samples.append(self.compute_consistency_inputs(encoded, indices))
        visual, semantic = (torch.cat(rows) for rows in zip(*samples, strict=True))
        return {
            "head_information": float(self.consistency.compute_mutual_information(visual, semantic)),
            "head_divergence": float(self.consistency(visual, semantic)),
        }
