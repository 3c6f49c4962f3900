"""Add marked tissue to the concept bank."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from dyko.core.kmeans import fit_kmeans
from dyko.knowledge.bank import ConceptBank
from dyko.knowledge.grounding import Knowledge
from dyko.knowledge.names import normalize_name

MAX_VECTORS_PER_NAME = 4
TILES_PER_VECTOR = 8
PATTERN_COUNT = 64


def add_marked_concepts(
    knowledge: Knowledge, marked_tiles: Mapping[str, Tensor], samples: Sequence[Tensor]
) -> Knowledge:
    """Return `knowledge` with `marked_tiles` (n, d) by name in its bank. `samples` are tiles of each bag."""
    bank = knowledge.bank
    # Tiles cannot join a bank of text from another space. Their detectors still name them in explanations.
    if marked_tiles and (bank is None or bank.kind == "examples" or knowledge.aligned):
        bank = _extend_bank(bank, marked_tiles, torch.cat(list(samples)))
    spellings = {normalize_name(name): name for name in (bank.names if bank else None) or ()}
    like = tuple(
        tuple(spellings[key] for key in map(normalize_name, names) if key in spellings)
        for names in knowledge.like
    )
    return replace(knowledge, bank=bank, like=like)


def _extend_bank(bank: ConceptBank | None, marked_tiles: Mapping[str, Tensor], sample: Tensor) -> ConceptBank:
    if bank is None:  # without unnamed patterns, every prototype would retrieve the marked concepts
        bank = ConceptBank(fit_kmeans(sample, PATTERN_COUNT)[0], "examples")
    count = len(bank.vectors)
    names, vectors = list(bank.names or [""] * count), [bank.vectors]
    fractions = [torch.ones(count) if bank.tissue_fractions is None else bank.tissue_fractions]
    spellings = {normalize_name(name): name for name in names}
    for name, tiles in marked_tiles.items():
        centers, assignments = fit_kmeans(
            tiles, min(MAX_VECTORS_PER_NAME, -(-len(tiles) // TILES_PER_VECTOR))
        )
        names += [spellings.get(normalize_name(name), name)] * len(centers)
        vectors.append(centers if bank.kind == "examples" else _map_to_text(centers, sample, bank.vectors))
        fractions.append(assignments.bincount() / len(tiles))
    return replace(
        bank,
        vectors=torch.cat(vectors),
        names=tuple(names),
        sources=None,
        tissue_fractions=torch.cat(fractions),
    )


def _map_to_text(centers: Tensor, sample: Tensor, text_vectors: Tensor) -> Tensor:
    """Move `centers` among `text_vectors`. Text and tiles lie in separate cones, so only offsets apply."""
    text_mean = text_vectors.mean(0)
    radius = (text_vectors - text_mean).norm(dim=1).mean().clamp_min(0.1)
    return F.normalize(text_mean + radius * F.normalize(centers - sample.mean(0)))
