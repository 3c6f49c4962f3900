"""Match a method to the available text tower and concept bank, and derive the model's dimensions."""

from dataclasses import replace
from typing import Any

import torch.nn.functional as F

from dyko.core.errors import InputError
from dyko.knowledge.grounding import Knowledge
from dyko.methods.base import Method, ModelDims

# Projected features have unit norm, so a mean of them has norm 1 at most, up to rounding.
MAX_PROJECTED_NORM = 1.02


class UnsupportedMethodError(InputError):
    """The features do not support this method. They may support other methods."""


def check_method_support(name: str, method_class: type[Method[Any]], knowledge: Knowledge) -> None:
    """Raise `UnsupportedMethodError` if `knowledge` lacks something that `method_class` requires."""
    if method_class.text_requirement in ("required", "aligned") and knowledge.tower is None:
        raise UnsupportedMethodError(
            f"{name} needs a text tower, and these features have none. "
            "If their encoder has one, name it with `encoder`."
        )
    if method_class.text_requirement != "aligned":
        return
    if not knowledge.aligned:
        raise UnsupportedMethodError(
            f"{name} compares tiles with text, and this encoder's tiles and text lie in different spaces."
        )
    bank = knowledge.bank
    if method_class.uses_bank and not (bank and bank.kind == "text" and bank.names):
        raise UnsupportedMethodError(
            f"{name} needs a bank of phrases. Omit `concepts`, or pass a bank that was built from a corpus."
        )


def check_zero_shot_support(name: str, method_class: type[Method[Any]], knowledge: Knowledge) -> None:
    """Raise `UnsupportedMethodError` unless `method_class` can separate the classes by `knowledge` alone."""
    if not method_class.supports_zero_shot:
        raise UnsupportedMethodError(
            f"{name} needs labeled slides. Pass `labels`, or choose another `method`."
        )
    has_text = knowledge.tower is not None and knowledge.aligned
    # One class can be the tissue that is like no other class.
    if not has_text and sum(not names for names in knowledge.like) > 1:
        raise UnsupportedMethodError(
            "Without `labels`, training needs an encoder that aligns tiles with text, or `concepts` "
            "and a `task` that says which concepts each class is like."
        )


def project_example_bank(knowledge: Knowledge) -> Knowledge:
    """Apply the tower's tile projection, if `knowledge` has one, to its bank of example tiles too."""
    bank, projection = knowledge.bank, knowledge.tower.projection if knowledge.tower else None
    if projection is None or bank is None or bank.kind != "examples":
        return knowledge
    if bank.vectors.norm(dim=1).max() < MAX_PROJECTED_NORM:  # built from features that were stored projected
        return knowledge
    projection = projection.to(bank.vectors)
    within, between = (
        None if covariance is None else projection.T @ covariance @ projection
        for covariance in (bank.within_covariance, bank.between_covariance)
    )
    vectors = F.normalize(bank.vectors @ projection)
    return replace(
        knowledge, bank=replace(bank, vectors=vectors, within_covariance=within, between_covariance=between)
    )


def compute_model_dims(knowledge: Knowledge, feature_dim: int, class_count: int) -> ModelDims:
    """Return the dimensions of a model that uses `knowledge` on stored features of `feature_dim`."""
    bank, tower = knowledge.bank, knowledge.tower
    concept_count, concept_dim = (0, 0) if bank is None else bank.vectors.shape
    return ModelDims(
        feature_dim=feature_dim if tower is None or tower.projection is None else tower.embedding_dim,
        class_count=class_count,
        text_dim=0 if tower is None else tower.embedding_dim,
        concept_count=concept_count,
        concept_dim=concept_dim,
        text_aligned=tower is not None and knowledge.aligned,
        concepts_aligned=bank is None or bank.kind == "examples" or knowledge.aligned,
    )
