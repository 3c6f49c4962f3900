"""Cosines of tiles and text, which need an aligned encoder: MI-Zero, TOP, ConcepPath and TQx."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

from dyko.core.kmeans import fit_kmeans
from dyko.core.records import Record
from dyko.encoders.text import TextTower
from dyko.knowledge.grounding import Knowledge
from dyko.methods.base import FitContext, Method, ModelDims
from dyko.methods.baselines.layers import sample_tiles
from dyko.methods.prompts import PromptEmbeddings
from dyko.methods.tile_features import TileFeatures
from dyko.methods.training import Batch, GradientMethod, TrainingSchedule

MIZERO_TOP_COUNTS = (1, 5, 10, 50, 100)
TOP_TISSUE_COUNT = 26
CONCEPPATH_PHRASES_PER_CLASS = 26
CONCEPPATH_LEARNED_CONCEPTS_PER_CLASS = 8
TQX_TERM_COUNT = 1000
TQX_HIDDEN_DIM = 2048
TQX_RANKED_TILE_COUNT = 2048


class ScaledSimilarity(nn.Module):
    """s·A Bᵀ, where s is the encoder's logit scale."""

    scale: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("scale", torch.ones(()))

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return self.scale * a @ b.T


class MiZero(Method[Record]):
    """MI-Zero (Lu et al., CVPR 2023), which uses no labels.

    logit_c = s·(the mean of the k largest cosines x_i·t_c), averaged over five values of k.
    t (C, text_dim) holds the embedded class descriptions.
    """

    text_requirement = "aligned"
    stored_keys: ClassVar = {
        "similarity.scale": "similarity.scale",
        "classes.vectors": "class_prompts.vectors",
    }

    def __init__(self, dims: ModelDims, settings: Record) -> None:
        super().__init__(dims, settings)
        self.similarity = ScaledSimilarity()
        self.class_prompts = PromptEmbeddings(dims.class_count, dims.text_dim)

    def fit(self, context: FitContext) -> None:
        tower = _get_tower(context.knowledge)
        self.similarity.scale.fill_(tower.logit_scale)
        self.class_prompts.attach_tower(tower, context.knowledge.descriptions, token_count=0)

    def forward(self, tiles: TileFeatures) -> Tensor:
        scores = self.similarity(F.normalize(tiles.features), self.class_prompts.vectors)
        top_scores = scores.topk(min(max(MIZERO_TOP_COUNTS), len(scores)), dim=0).values
        return torch.stack([top_scores[:count].mean(0) for count in MIZERO_TOP_COUNTS]).mean(0)


class Top(GradientMethod[TrainingSchedule]):
    """TOP (Qu et al., NeurIPS 2023): tissue prompts v pool the tiles, and class prompts t score each pool.

    A_pi = softmax_i(s·v_p·x_i) (26, N); π_p = softmax_c(s·(A X)_p·t_c); the prediction is mean_p π_p.
    L = −mean_p log(π_p[y] + 1e-5) + 25·Σ_{p<q} (A Aᵀ)_pq/26². Only the prompt tokens are trained.
    """

    text_requirement = "aligned"
    uses_bank = True
    max_epochs = 500
    stored_keys: ClassVar = {
        "similarity.scale": "similarity.scale",
        "tissues.vectors": "tissue_prompts.vectors",
        "classes.vectors": "class_prompts.vectors",
    }

    def __init__(self, dims: ModelDims, settings: TrainingSchedule) -> None:
        super().__init__(dims, settings)
        self.similarity = ScaledSimilarity()
        self.tissue_prompts = PromptEmbeddings(min(TOP_TISSUE_COUNT, dims.concept_count), dims.text_dim)
        self.class_prompts = PromptEmbeddings(dims.class_count, dims.text_dim)

    def prepare_training(self, context: FitContext) -> None:
        knowledge = context.knowledge
        tower, (phrases, vectors) = _get_tower(knowledge), _get_phrases(knowledge)
        self.similarity.scale.fill_(tower.logit_scale)
        tissues = [
            phrases[index] for index in _select_diverse_rows(vectors, len(self.tissue_prompts.vectors))
        ]
        for prompts, texts in (self.tissue_prompts, tissues), (self.class_prompts, knowledge.descriptions):
            prompts.attach_tower(tower, texts, token_count=10, share_tokens=False, initial_word="*")

    def create_optimizer(self) -> Optimizer:
        return SGD(self.parameters(), lr=0.02)

    def classify_pools(self, tiles: TileFeatures) -> tuple[Tensor, Tensor]:
        """Return log π (tissue_count, C) and the attention A (tissue_count, N) of `tiles`."""
        features = F.normalize(tiles.features)
        attention = self.similarity(self.tissue_prompts.vectors, features).softmax(1)
        return self.similarity(attention @ features, self.class_prompts.vectors).log_softmax(1), attention

    def forward(self, tiles: TileFeatures) -> Tensor:
        return self.classify_pools(tiles)[0].logsumexp(0)

    def compute_loss(self, tiles: TileFeatures, label: Tensor) -> Tensor:
        log_p, attention = self.classify_pools(tiles)
        overlap = (attention @ attention.T).triu(1).mean()
        return F.nll_loss((log_p.exp() + 1e-5).log(), label.expand(len(log_p))) + 25 * overlap


def _select_diverse_rows(vectors: Tensor, count: int) -> list[int]:
    """Return the indices of the `vectors` nearest to `count` k-means centers, repeated if too few differ."""
    indices = torch.cdist(fit_kmeans(vectors, count)[0], vectors).argmin(1).tolist()
    return [indices[index % len(indices)] for index in range(count)]


class ConcepPath(GradientMethod[TrainingSchedule]):
    """ConcepPath (Zhao et al., npj Digital Medicine, 2024).

    Tiles are pooled into each class's concepts v (C, K, text_dim), and the concepts into the class t_c.
    With n the L2 normalization: f_ck = n(Σ_i softmax_ck(s·x_i·v_ck) x_i); w_ck = t_c·v_ck/Σ_k t_c·v_ck;
    F_c = n(Σ_k (1 + w_ck) f_ck); logit_c = s·a(F_c)·a(t_c), where a(u) = n(0.2·n(MLP(u)) + 0.8·u).
    L = CE + Σ_c mean_{k≠k'} v_ck·v_ck', which is the published λ = 2 times ½.
    """

    text_requirement = "aligned"
    uses_bank = True
    max_epochs = 200
    stored_keys: ClassVar = {
        "similarity.scale": "similarity.scale",
        "classes.vectors": "class_prompts.vectors",
        "worded.vectors": "phrase_prompts.vectors",
        "wordless.vectors": "learned_prompts.vectors",
        "adapter.0": "adapter.0",
        "adapter.2": "adapter.2",
    }

    def __init__(self, dims: ModelDims, settings: TrainingSchedule) -> None:
        super().__init__(dims, settings)
        text_dim, class_count = dims.text_dim, dims.class_count
        phrases_per_class = min(CONCEPPATH_PHRASES_PER_CLASS, dims.concept_count)
        self.similarity = ScaledSimilarity()
        self.class_prompts = PromptEmbeddings(class_count, text_dim)
        self.phrase_prompts = PromptEmbeddings(class_count * phrases_per_class, text_dim)
        self.learned_prompts = PromptEmbeddings(class_count * CONCEPPATH_LEARNED_CONCEPTS_PER_CLASS, text_dim)
        self.adapter = nn.Sequential(
            nn.Linear(text_dim, text_dim // 4, bias=False),
            nn.ReLU(),
            nn.Linear(text_dim // 4, text_dim, bias=False),
            nn.ReLU(),
        )

    def prepare_training(self, context: FitContext) -> None:
        tower, (phrases, vectors) = _get_tower(context.knowledge), _get_phrases(context.knowledge)
        descriptions = context.knowledge.descriptions
        indices = _select_class_phrases(tower.encode_texts(descriptions).to(vectors), vectors)
        self.similarity.scale.fill_(tower.logit_scale)
        for prompts, texts, token_count in (
            (self.class_prompts, descriptions, 16),
            (self.phrase_prompts, [phrases[index] for index in indices], 16),
            (self.learned_prompts, [""] * len(self.learned_prompts.vectors), 75),
        ):
            prompts.attach_tower(tower, texts, token_count, share_tokens=False)

    def create_optimizer(self) -> Optimizer:
        return SGD(self.parameters(), lr=1e-4, momentum=0.9, weight_decay=5e-4)

    def compute_lr_factor(self, progress: float) -> float:
        return float(0.9 ** (progress * 200 // 15))  # as published: a decay every 15 of 200 epochs

    def stack_concepts(self) -> Tensor:
        """Return v (C, K, text_dim): each class's phrase concepts, followed by its learned ones."""
        groups = self.phrase_prompts.vectors, self.learned_prompts.vectors
        return torch.cat([vectors.unflatten(0, (self.dims.class_count, -1)) for vectors in groups], 1)

    def apply_adapter(self, rows: Tensor) -> Tensor:
        return F.normalize(0.2 * F.normalize(self.adapter(rows)) + 0.8 * rows)

    def forward(self, tiles: TileFeatures) -> Tensor:
        features, concepts = F.normalize(tiles.features), self.stack_concepts()
        prompts = self.class_prompts.vectors
        # Normalizing the weights leaves the unit pool unchanged, and avoids underflow for an absent concept.
        weights = self.similarity(concepts.flatten(0, 1), features).log_softmax(0).softmax(1)
        pools = F.normalize(weights @ features).view_as(concepts)
        affinities = concepts @ prompts[:, :, None]
        bag_vectors = F.normalize(((1 + affinities / affinities.sum(1, keepdim=True)) * pools).sum(1))
        return torch.diagonal(self.similarity(self.apply_adapter(bag_vectors), self.apply_adapter(prompts)))

    def compute_loss(self, tiles: TileFeatures, label: Tensor) -> Tensor:
        concepts = self.stack_concepts()
        pair_count = concepts.shape[1] * (concepts.shape[1] - 1) / 2
        redundancy = (concepts @ concepts.mT).triu(1).sum() / pair_count
        return super().compute_loss(tiles, label) + redundancy


def _select_class_phrases(descriptions: Tensor, phrases: Tensor) -> list[int]:
    """Return the indices of each class's nearest `phrases`, preferring those that no class is nearer to."""
    cosines = descriptions @ phrases.T
    is_nearest_class = cosines == cosines.amax(0)
    count = min(CONCEPPATH_PHRASES_PER_CLASS, len(phrases))
    return (cosines + 2 * is_nearest_class).topk(count).indices.flatten().tolist()


class Tqx(GradientMethod[TrainingSchedule]):
    """TQx (Nguyen et al., MICCAI 2024), a tile classifier, adapted to bags by mean pooling.

    The terms e (1000, text_dim) are the phrases with the best mean rank over the training tiles.
    z = mean_i Σ_k softmax_k(x_i·e_k) e_k; logits = Lin(ReLU(BatchNorm(Lin(z)))).
    As published, every update uses all training bags.
    """

    text_requirement = "aligned"
    uses_bank = True
    max_epochs = 300
    stored_keys: ClassVar = {"terms": "terms", "head.0": "head.0", "head.1": "head.1", "head.3": "head.3"}

    terms: Tensor

    def __init__(self, dims: ModelDims, settings: TrainingSchedule) -> None:
        super().__init__(dims, settings)
        self.register_buffer("terms", torch.zeros(min(TQX_TERM_COUNT, dims.concept_count), dims.text_dim))
        self.head = nn.Sequential(
            nn.Linear(dims.text_dim, TQX_HIDDEN_DIM),
            nn.BatchNorm1d(TQX_HIDDEN_DIM, momentum=1.0),  # the last batch is the whole training set
            nn.ReLU(),
            nn.Linear(TQX_HIDDEN_DIM, dims.class_count),
        )

    def fit(self, context: FitContext) -> None:
        super().fit(context)
        del self._training_embeddings, self._training_labels

    def prepare_training(self, context: FitContext) -> None:
        bags, vectors = context.training.bags, _get_phrases(context.knowledge)[1].to(self.terms)
        tiles = sample_tiles(bags, TQX_RANKED_TILE_COUNT)
        rank_sums = sum((block @ vectors.T).argsort(1).argsort(1).sum(0) for block in tiles.split(64))
        self.terms = vectors[torch.as_tensor(rank_sums).topk(len(self.terms)).indices]
        self._training_embeddings = torch.stack([self.embed_bag(bag) for bag in bags])
        self._training_labels = torch.tensor(context.training.labels, device=vectors.device)

    def create_optimizer(self) -> Optimizer:
        return AdamW(self.parameters(), lr=0.01, fused=True)

    @classmethod
    def count_updates_per_epoch(cls, bag_count: int) -> int:
        return 1

    def run_update(self, optimizer: Optimizer, batch: Batch) -> None:
        optimizer.zero_grad()
        F.cross_entropy(self.head(self._training_embeddings), self._training_labels).backward()
        optimizer.step()

    @torch.no_grad()
    def prepare_inference(self) -> None:
        # Bags differ by less than one update shifts the batch statistics, so those are recomputed.
        self.head.train()(self._training_embeddings)
        super().prepare_inference()

    def embed_bag(self, tiles: TileFeatures) -> Tensor:
        """Return z (text_dim,) of `tiles`."""
        return (F.normalize(tiles.features) @ self.terms.T).softmax(1).mean(0) @ self.terms

    def forward(self, tiles: TileFeatures) -> Tensor:
        logits: Tensor = self.head(self.embed_bag(tiles)[None])[0]
        return logits


def _get_tower(knowledge: Knowledge) -> TextTower:
    assert knowledge.tower is not None  # checked by the classifier
    return knowledge.tower


def _get_phrases(knowledge: Knowledge) -> tuple[tuple[str, ...], Tensor]:
    """Return the phrases of the bank in `knowledge`, and their unit embeddings (concept_count, text_dim)."""
    bank = knowledge.bank
    assert bank is not None  # the classifier has checked that the bank holds phrases
    assert bank.names
    return bank.names, bank.vectors
