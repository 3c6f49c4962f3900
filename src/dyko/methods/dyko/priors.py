"""What concepts and descriptions say about each class before any label."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dyko.knowledge.grounding import Knowledge


@dataclass(frozen=True)
class ClassPriors:
    """Text and tiles lie in separate cones, so text contributes only differences between its embeddings."""

    text_directions: Tensor  # (C, d) from descriptions and text concepts; zero without them
    tissue_means: Tensor  # (C, d) of a class's example concepts, or of the rest of the bank if it has none
    has_tissue: Tensor  # (C,) whether the class has example concepts
    has_text: Tensor  # (C,)

    def compute_readout_directions(self, metric: Tensor) -> Tensor:
        """Return directions (C, d) along which each class's bag mean is expected to lie."""
        tissue = F.normalize(self.tissue_means - self.tissue_means.mean(0), eps=1e-30) @ metric
        return normalize_directions(F.normalize(tissue) @ metric.T) + normalize_directions(
            self.text_directions
        )

    def compute_cosine_directions(self) -> Tensor:
        """Return directions (C, d) whose product with a unit tile is a difference of cosines."""
        tissue = F.normalize(self.tissue_means, eps=1e-30)
        return tissue - tissue.mean(0) + self.text_directions


def compute_priors(knowledge: Knowledge, descriptions: Tensor | None, zeros: Tensor) -> ClassPriors:
    """Combine the `like` concepts of `knowledge` with aligned `descriptions` (C, d). `zeros` is (C, d)."""
    bank, no_class = knowledge.bank, zeros.any(1)
    text, tissue, has_text, has_tissue = zeros, zeros, no_class, no_class
    if bank is not None and bank.names is not None and any(knowledge.like):
        selected = torch.tensor([[name in like for name in bank.names] for like in knowledge.like])
        has_concepts = selected.any(1)
        selected[~has_concepts] = ~selected.any(0) | selected.any(0).all()
        weights = selected * (1.0 if bank.tissue_fractions is None else bank.tissue_fractions)
        means = (F.normalize(weights, p=1) @ bank.vectors).to(zeros)
        if bank.kind == "examples":
            tissue, has_tissue = means, has_concepts.to(zeros.device)
        else:
            text, has_text = means - means.mean(0), has_concepts.to(zeros.device)
    if descriptions is not None:
        descriptions = F.normalize(descriptions)
        text, has_text = text + descriptions - descriptions.mean(0), ~no_class
    return ClassPriors(text, tissue, has_tissue, has_text)


def normalize_directions(directions: Tensor) -> Tensor:
    """Center `directions` (C, d) and scale them to unit Frobenius norm, so that priors have equal weight."""
    centered = directions - directions.mean(0)
    return centered.div(centered.norm() + 1e-6 * directions.norm() + 1e-30)
