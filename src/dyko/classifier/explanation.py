"""The decomposition of one bag's prediction into tiles, prototypes and concepts."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from dyko.classifier.explanation_display import describe_prediction, format_notebook_html, plot_tile_values
from dyko.classifier.model_file import ModelHeader, ModelState
from dyko.classifier.prediction import FilteredBag, Prediction, build_predictions
from dyko.core.errors import InputError
from dyko.core.kmeans import sample_row_indices
from dyko.methods.dyko.network import DyKoNetwork, EncodedBag

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type FloatArray = NDArray[np.float32]

# By bank kind, the cosine from which a concept describes a prototype. Text-to-tile cosines are always low.
MIN_CLOSE_SIMILARITY = {"text": 0.2, "examples": 0.4}
SAMPLED_TILE_COUNT = 256


@dataclass(frozen=True)
class RetrievedConcept:
    """A concept that a prototype retrieved.

    Attributes:
        number: Its number within the model, from 1.
        name: Its name, or None if it has no name in the tiles' space.
        weight: The mean attention that it gets from the prototype's tiles.
        similarity: Its cosine with the prototype.
        close: Whether it has a name and is similar enough to describe the prototype.
        evidence: (classes,), the evidence of the prototype's tiles, each weighted by its attention to it.
    """

    number: int
    name: str | None
    weight: float
    similarity: float
    close: bool
    evidence: FloatArray = field(default_factory=lambda: np.zeros(0, np.float32), compare=False)


@dataclass(frozen=True, eq=False)
class ConceptEvidence:
    """The evidence (classes,) of a whole bag for one `name`, or for the unnamed concept `number`."""

    number: int
    name: str | None
    evidence: FloatArray


@dataclass(frozen=True)
class Prototype:
    """A cluster of one bag's tiles.

    Attributes:
        share: Its fraction of the bag's tiles.
        evidence: (classes,), the sum over its tiles.
        concepts: The concepts that it retrieved, by descending share of its evidence for or against the call.
        name: The marked concept that most of its tiles show, if any.
    """

    share: float
    evidence: FloatArray
    concepts: tuple[RetrievedConcept, ...]
    name: str | None = None


@dataclass(frozen=True, eq=False)
class Explanation:
    """The evidence for a prediction. `evidence.sum(0) + constant` equals `logits`.

    A method other than DyKo has no evidence, prototypes or retrieved concepts. Arrays have a row for each
    tile of the bag, and an ignored tile has no attention and no evidence.

    Attributes:
        prediction: The probabilities and flags.
        logits: (classes,), centered.
        attention: For each stream, (tiles,) weights that sum to 1.
        evidence: (tiles, classes), each tile's contribution to `logits`.
        constant: (classes,), the same for all bags.
        evidence_scale: Tile count × evidence of a training slide's top tile, the same for all bags.
        members: (tiles,), each tile's index in `prototypes`. An ignored tile has that of the nearest one.
        prototypes: The clusters of the bag's tiles.
        stream_features: For each stream, (sampled tiles, dimension) features of the same tiles.
        ignored: (tiles,), whether the model ignored each tile because it resembles a marked artifact.
        concept_scores: For each marked concept, (tiles,) scores from 0 to 1. Above 0.5, a tile shows it.
        patterns: (tiles,), the number of the concept that each tile attends to most, or 0 for none.
        concepts: The concepts of all prototypes, by descending evidence for the call.
        classes: The name of each class.
        coords: (tiles, 2), the bag's tile coordinates, if it has any.
        tile_side: The side of a tile in the unit of `coords`.
    """

    prediction: Prediction
    logits: FloatArray
    attention: dict[str, FloatArray]
    evidence: FloatArray | None = None
    constant: FloatArray | None = None
    evidence_scale: float | None = None
    members: NDArray[np.int64] | None = None
    prototypes: tuple[Prototype, ...] = ()
    stream_features: dict[str, FloatArray] = field(default_factory=dict)
    ignored: NDArray[np.bool_] = field(default_factory=lambda: np.zeros(0, np.bool_))
    concept_scores: dict[str, FloatArray] = field(default_factory=dict)
    patterns: NDArray[np.int64] | None = None
    concepts: tuple[ConceptEvidence, ...] = ()
    classes: tuple[str, ...] = ()
    coords: NDArray[Any] | None = None
    tile_side: float | None = None

    @property
    def used_tile_count(self) -> int:
        """The number of tiles that the model did not ignore."""
        return int(np.count_nonzero(~self.ignored))

    @property
    def strengths(self) -> FloatArray | None:
        """(tiles, classes), `evidence` on a scale that no bag's size affects. A top training tile has 1."""
        if self.evidence is None or self.evidence_scale is None:
            return None
        return self.evidence * np.float32(self.used_tile_count / self.evidence_scale)

    @property
    def relative_attention(self) -> dict[str, FloatArray]:
        """For each stream, (tiles,) `attention` as a multiple of uniform attention."""
        return {name: weights * np.float32(self.used_tile_count) for name, weights in self.attention.items()}

    def plot(self, class_name: object = None) -> Figure:
        """Draw a map of the tiles' strengths, or of their attention if the method gives no evidence.

        Args:
            class_name: The class whose evidence is drawn. By default, it is the predicted one.

        Returns:
            A Matplotlib figure. For a bag without coordinates, it plots the values by tile index.
        """
        name = self.classes[self.logits.argmax()] if class_name is None else str(class_name)
        if name not in self.classes:
            raise InputError(f"`class_name` is {name!r}, expected one of: {', '.join(self.classes)}.")
        if (strengths := self.strengths) is not None:
            values, label = strengths[:, self.classes.index(name)], f"Strength of the evidence for {name}"
        elif self.attention:
            values, label = self.relative_attention["visual"], "Attention, as a multiple of uniform"
        else:
            raise InputError("This method gives neither evidence nor attention, so there is nothing to plot.")
        return plot_tile_values(
            np.ma.masked_array(values, self.ignored),
            self.coords,
            self.tile_side,
            title=describe_prediction(self.prediction, self.classes),
            label=label,
            is_signed=strengths is not None,
        )

    def _repr_html_(self) -> str:
        has_tile_values = self.evidence is not None or bool(self.attention)
        return format_notebook_html(self.prediction, self.classes, self.plot() if has_tile_values else None)


def explain_bag(state: ModelState, bag: FilteredBag) -> Explanation:
    """Return the evidence of a DyKo model for `bag`, or the attention of any other model."""
    method = state.method
    with bag.source.retain_tiles():
        if isinstance(method, DyKoNetwork):
            explanation = _explain_dyko(state, method, bag)
        else:
            logits, weights = method(bag.tiles), method.compute_attention(bag.tiles)
            attention = {} if weights is None else {"visual": _to_array(weights)}
            explanation = Explanation(
                _build_prediction(state, bag, logits), _center_logits(logits), attention
            )
        source, classes = bag.source.read_bag(), tuple(map(str, state.header.classes))
        explanation = replace(
            explanation, classes=classes, coords=source.coords, tile_side=source.effective_tile_side
        )
        return _add_marked_concepts(state, bag, _restore_ignored_tiles(state, bag, explanation))


def _explain_dyko(state: ModelState, network: DyKoNetwork[Any], bag: FilteredBag) -> Explanation:
    encoded = network.encode_bag(bag.tiles)
    terms, partition, semantic = network.compute_terms(encoded), encoded.partition, encoded.semantic
    logits, evidence = network.sum_terms(terms), network.compute_evidence(terms)
    prototype_evidence = evidence.new_zeros(len(partition.fractions), len(logits))
    prototype_evidence.index_add_(0, partition.assignments, evidence)
    call = int(logits.argmax())
    concepts = _list_retrieved_concepts(network, encoded, state.header, evidence, call)
    sampled = sample_row_indices(encoded.visual.features, SAMPLED_TILE_COUNT)
    return Explanation(
        prediction=_build_prediction(state, bag, logits),
        logits=_center_logits(logits),
        attention={
            name: _to_array(term.attention.mean(0))
            for name, term in terms.items()
            if term.attention is not None
        },
        evidence=_to_array(evidence),
        constant=_center_logits(network.compute_bias()),
        evidence_scale=float(network.evidence_scale),
        members=partition.assignments.cpu().numpy(),
        prototypes=tuple(
            map(Prototype, partition.fractions.tolist(), _to_array(prototype_evidence), concepts, strict=True)
        ),
        stream_features={
            name: _to_array(stream.compute_rows(sampled)) for name, stream in encoded.streams.items()
        },
        patterns=(
            None
            if semantic is None
            else semantic.concept_indices.flatten()[semantic.weights.argmax(1)].cpu().numpy() + 1
        ),
        concepts=_sum_concept_evidence(concepts, call),
    )


def _build_prediction(state: ModelState, bag: FilteredBag, logits: Tensor) -> Prediction:
    return build_predictions(state, [([bag], logits[None])])[0]


def _list_retrieved_concepts(
    network: DyKoNetwork[Any], encoded: EncodedBag, header: ModelHeader, evidence: Tensor, call: int
) -> list[tuple[RetrievedConcept, ...]]:
    """Return the concepts of each prototype of `encoded`, by their `evidence` (N, C) about class `call`."""
    semantic = encoded.semantic
    if semantic is None:
        return [()] * len(encoded.partition.fractions)
    weights = F.normalize(semantic.weights.sum(0).view_as(semantic.similarities), p=1)
    # A tile's attention to its concepts sums to 1, so their evidence sums to the prototype's.
    concept_evidence = _to_array((semantic.weights.T @ evidence).view(*weights.shape, -1))
    names, bank_indices = header.concept_names, network.bank_indices.tolist()

    def build_concept(weight: float, similarity: float, index: int, evidence: FloatArray) -> RetrievedConcept:
        name = (names[bank_indices[index]] or None) if names else None
        is_close = name is not None and similarity >= MIN_CLOSE_SIMILARITY[str(header.bank_kind)]
        return RetrievedConcept(index + 1, name, weight, similarity, is_close, evidence)

    def sort_concepts(concepts: list[RetrievedConcept]) -> tuple[RetrievedConcept, ...]:
        sign = np.sign(sum(concept.evidence[call] for concept in concepts))
        return tuple(sorted(concepts, key=lambda concept: (-sign * concept.evidence[call], -concept.weight)))

    similarities, indices = semantic.similarities.tolist(), semantic.concept_indices.tolist()
    rows = zip(weights.tolist(), similarities, indices, concept_evidence, strict=True)
    return [sort_concepts(list(map(build_concept, *row, strict=True))) for row in rows]


def _sum_concept_evidence(
    concepts: Sequence[Sequence[RetrievedConcept]], call: int
) -> tuple[ConceptEvidence, ...]:
    """Sum the evidence of each name in `concepts`, and sort the sums by the evidence for class `call`."""
    totals: dict[str | int, ConceptEvidence] = {}
    for concept in (concept for row in concepts for concept in row):
        empty = ConceptEvidence(concept.number, concept.name, np.zeros_like(concept.evidence))
        totals.setdefault(concept.name or concept.number, empty).evidence[:] += concept.evidence
    return tuple(sorted(totals.values(), key=lambda total: -total.evidence[call]))


def _restore_ignored_tiles(state: ModelState, bag: FilteredBag, explanation: Explanation) -> Explanation:
    """Insert a row into the arrays of `explanation` for each tile that `bag` ignores."""
    if bag.ignored is None or not bag.ignored.any():
        return replace(explanation, ignored=np.zeros(bag.source.tile_count, np.bool_))
    ignored = bag.ignored.numpy().copy()

    def expand_rows[T: np.generic](array: NDArray[T]) -> NDArray[T]:
        expanded = np.zeros((len(ignored), *array.shape[1:]), array.dtype)
        expanded[~ignored] = array
        return expanded

    members = None
    if explanation.members is not None:
        members = expand_rows(explanation.members)
        features = bag.source.get_tiles(state.projection).features.cpu()
        centers = torch.stack(
            [features[~ignored & (members == index)].mean(0) for index in range(members.max() + 1)]
        )
        members[ignored] = torch.cdist(features[ignored], centers).argmin(1).numpy()
    return replace(
        explanation,
        attention={name: expand_rows(weights) for name, weights in explanation.attention.items()},
        evidence=None if explanation.evidence is None else expand_rows(explanation.evidence),
        patterns=None if explanation.patterns is None else expand_rows(explanation.patterns),
        members=members,
        ignored=ignored,
    )


def _add_marked_concepts(state: ModelState, bag: FilteredBag, explanation: Explanation) -> Explanation:
    """Score the tiles of `bag` for each marked concept, and name the prototypes that show one."""
    if (detectors := state.marked_concepts) is None:
        return explanation
    scores = _to_array(detectors.compute_logits(torch.from_numpy(bag.source.read_bag().features)).sigmoid())
    prototypes = []
    for index, prototype in enumerate(explanation.prototypes):
        fractions = (scores[(explanation.members == index) & ~explanation.ignored] > 0.5).mean(0)
        name = detectors.names[fractions.argmax()] if fractions.max() > 0.5 else None
        prototypes.append(replace(prototype, name=name))
    concept_scores = dict(zip(detectors.names, scores.T, strict=True))
    return replace(explanation, prototypes=tuple(prototypes), concept_scores=concept_scores)


def _center_logits(logits: Tensor) -> FloatArray:
    return _to_array(logits - logits.mean())


def _to_array(tensor: Tensor) -> FloatArray:
    return tensor.cpu().numpy()
