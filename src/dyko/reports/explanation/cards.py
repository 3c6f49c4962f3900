"""What a report shows of each prototype, and the rule that decides whether a concept names it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dyko.classifier.explanation import Explanation, FloatArray, RetrievedConcept
from dyko.reports.explanation.overlays import get_prototype_color

CARD_TILE_COUNT = 4
MAX_CANDIDATE_COUNT = 128  # tiles that are considered for one card
MIN_CONCEPT_WEIGHT = 0.005  # less would be displayed as 0%
MIN_TITLE_WEIGHT = 0.5  # of a prototype's attention, for a concept to name it
NO_CLOSE_CONCEPT, NO_DOMINANT_CONCEPT = "no close concept", "no dominant concept"


@dataclass(frozen=True)
class ConceptSummary:
    """A prototype's concepts of one label: their summed weight and evidence, and their maximum similarity."""

    label: str
    weight: float
    similarity: float
    evidence: float  # for the predicted class


@dataclass(frozen=True)
class PrototypeCard:
    """What the report shows of one prototype."""

    number: int  # from 1
    title: str  # "" if the model has no concepts
    is_user_named: bool  # whether `title` is from the user's marks
    color: str
    tile_fraction: float
    evidence: float  # for the predicted class
    concepts: list[ConceptSummary]  # by decreasing share of `evidence`
    tile_indices: list[int]  # of its most typical tiles

    @property
    def visible_concepts(self) -> list[ConceptSummary]:
        return [concept for concept in self.concepts if concept.weight >= MIN_CONCEPT_WEIGHT]


def build_cards(explanation: Explanation, features: FloatArray) -> list[PrototypeCard]:
    """Return a card for each prototype of `explanation`, by decreasing evidence for the predicted class."""
    class_index, cards = int(explanation.logits.argmax()), []
    for index, prototype in enumerate(explanation.prototypes):
        evidence = float(prototype.evidence[class_index])
        concepts = _summarize_concepts(prototype.concepts, class_index)
        concepts.sort(key=lambda concept: (-np.sign(evidence) * concept.evidence, -concept.weight))
        cards.append(
            PrototypeCard(
                index + 1,
                prototype.name or _select_title(prototype.concepts, concepts),
                prototype.name is not None,
                get_prototype_color(index),
                prototype.share,
                evidence,
                concepts,
                _select_typical_tiles(features, get_member_indices(explanation, index + 1)),
            )
        )
    return sorted(cards, key=lambda card: -card.evidence)


def get_member_indices(explanation: Explanation, number: int) -> NDArray[np.intp]:
    """Return the indices of the tiles of the prototype `number`. An ignored tile belongs to none."""
    return np.flatnonzero((explanation.members == number - 1) & ~explanation.ignored)


def sum_concept_evidence(cards: Sequence[PrototypeCard]) -> dict[str, float]:
    """Return the evidence in `cards` by label, in decreasing order. A user's name takes a whole card's."""
    totals: dict[str, float] = defaultdict(float)
    for card in cards:
        if card.is_user_named:
            totals[card.title] += card.evidence
        else:
            for concept in card.concepts:
                totals[concept.label] += concept.evidence
    return dict(sorted(totals.items(), key=lambda item: -item[1]))


def _summarize_concepts(concepts: Sequence[RetrievedConcept], class_index: int) -> list[ConceptSummary]:
    """Group `concepts` by label, with their evidence for `class_index`."""
    # A bank has several examples of a name. One close example makes the name close.
    close_names = {concept.name for concept in concepts if concept.close}
    groups = defaultdict(list)
    for concept in concepts:
        if concept.name is None:
            groups[f"pattern {concept.number}"].append(concept)
        else:
            groups[concept.name if concept.name in close_names else NO_CLOSE_CONCEPT].append(concept)
    return [
        ConceptSummary(
            label,
            sum(concept.weight for concept in group),
            max(concept.similarity for concept in group),
            sum(float(concept.evidence[class_index]) for concept in group),
        )
        for label, group in groups.items()
    ]


def _select_title(concepts: Sequence[RetrievedConcept], summaries: Sequence[ConceptSummary]) -> str:
    """Return the label with most weight in `summaries`. A name, unlike a number, needs a majority."""
    if not summaries:
        return ""
    best = max(summaries, key=lambda summary: summary.weight)
    is_name = any(concept.name == best.label for concept in concepts)
    return NO_DOMINANT_CONCEPT if is_name and best.weight <= MIN_TITLE_WEIGHT else best.label


def _select_typical_tiles(features: FloatArray, member_indices: NDArray[np.intp]) -> list[int]:
    """Return the tiles nearest to the mean of a strided sample of `member_indices`."""
    candidate_indices = select_strided(member_indices, MAX_CANDIDATE_COUNT)
    candidates = features[candidate_indices]
    distances = np.linalg.norm(candidates - candidates.mean(0), axis=1)
    return [int(index) for index in candidate_indices[distances.argsort()[:CARD_TILE_COUNT]]]


def select_strided(indices: NDArray[np.intp], max_count: int) -> NDArray[np.intp]:
    """Return at most `max_count` evenly spaced elements of `indices`."""
    return indices[:: max(1, -(-len(indices) // max_count))]
