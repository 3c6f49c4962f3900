"""Search queries from a phrase or from a bank's concept, checked against the space of the tiles."""

from difflib import get_close_matches
from functools import lru_cache

import torch

from dyko.classifier.tile_index import SearchQuery, TileIndex
from dyko.cohort.metadata import Origin
from dyko.core.errors import InputError, format_truncated_list
from dyko.core.files import StrPath
from dyko.knowledge.bank import ConceptBank
from dyko.knowledge.grounding import Knowledge, resolve_knowledge
from dyko.knowledge.names import normalize_name
from dyko.knowledge.phrases import embed_phrases

UNALIGNED_MESSAGE = (
    "A search by text needs an encoder whose tiles and text lie in one space, such as keep, but these "
    "features are from {encoder}. Search by tile, by region, or by a concept of example tissue."
)


def embed_phrase(phrase: str, index: TileIndex, encoder: str | None = None) -> SearchQuery:
    """Return the query for `phrase`, from the text tower of the encoder of `index` or of `encoder`."""
    if not phrase.strip():
        raise InputError("`phrase` is empty.")
    knowledge = _load_text_knowledge(index.origin, index.feature_dim, encoder)
    if knowledge.tower is None or not knowledge.aligned:
        raise InputError(UNALIGNED_MESSAGE.format(encoder=index.origin.encoder or "an unknown encoder"))
    return SearchQuery(embed_phrases([phrase], knowledge.tower)[0], knowledge.tower.projection)


def build_concept_query(
    concept: str, concepts: ConceptBank | StrPath, index: TileIndex, encoder: str | None = None
) -> SearchQuery:
    """Return the query for the mean of the vectors named `concept` in the bank `concepts`."""
    bank = concepts if isinstance(concepts, ConceptBank) else ConceptBank.load(concepts)
    is_named = torch.tensor([normalize_name(name) == normalize_name(concept) for name in bank.names or ()])
    if not is_named.any():
        names = get_close_matches(concept, sorted(set(bank.names or ())), 10, cutoff=0)
        choices = f"Choose from: {format_truncated_list(names, 10)}." if names else "It has no names."
        raise InputError(f"`concept` is {concept!r}, which is not in the bank. {choices}")
    knowledge = _resolve_knowledge(index.origin, index.feature_dim, encoder, bank)
    if bank.kind != "examples" and not knowledge.aligned:
        raise InputError(UNALIGNED_MESSAGE.format(encoder=index.origin.encoder))
    weights = is_named * (1.0 if bank.tissue_fractions is None else bank.tissue_fractions)
    return SearchQuery(weights @ bank.vectors, knowledge.tower.projection if knowledge.tower else None)


@lru_cache(maxsize=1)  # an interactive user searches for many phrases
def _load_text_knowledge(origin: Origin, feature_dim: int, encoder: str | None) -> Knowledge:
    return _resolve_knowledge(origin, feature_dim, encoder, None)


def _resolve_knowledge(
    origin: Origin, feature_dim: int, encoder: str | None, bank: ConceptBank | None
) -> Knowledge:
    """Check `bank` against the features of `origin`, and load their text tower unless `bank` has no text."""
    return resolve_knowledge(
        (),
        origin,
        feature_dim,
        encoder=encoder,
        task=None,
        concepts=bank,
        use_text=bank is None or bank.kind != "examples",
        use_bank=bank is not None,
        device=torch.device("cpu"),
    )
