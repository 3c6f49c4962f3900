"""Predict bags in batches, and flag those that are unfamiliar or were seen in training."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dyko.classifier.feature_scale import MAX_SCALE_RATIO, FeatureScale
from dyko.classifier.inputs import BagLike, CachedBag
from dyko.classifier.model_file import ModelState
from dyko.cohort.duplicates import find_near_duplicates
from dyko.core.errors import InputError
from dyko.embedding.provenance import resolve_space
from dyko.knowledge.detectors import TileDetectors
from dyko.methods.tile_features import TileFeatures

MAX_BATCH_BAG_COUNT = 256
MAX_BATCH_BYTES = 2**27
MAX_IGNORED_FRACTION = 0.9  # a bag with more ignored tiles is unfamiliar


@dataclass(frozen=True)
class Prediction:
    """The result for one bag.

    Attributes:
        probabilities: (classes,), in the order of `Classifier.classes_`.
        unfamiliar: Whether the bag is out of distribution: unlike all training slides, or at another scale.
        seen: Whether the model or its bank was built from this slide, or from a near-duplicate.
        reason: Why the bag is unfamiliar, or "".
        ood_score: The log squared distance of the bag's mean from the span of the training bags' means.
        ood_threshold: The score above which a bag is unfamiliar. It is infinite with under four patients.
        training_index: The index in the model's `header.training.slides` of the matching slide, if any.
        calibrated: False if the model had no labels, so that `probabilities` only rank the bags.
        ignored_fraction: The fraction of the tiles that resemble a marked artifact.
    """

    probabilities: NDArray[np.float64]
    unfamiliar: bool
    seen: bool
    reason: str = ""
    ood_score: float = -np.inf
    ood_threshold: float = np.inf
    training_index: int | None = None
    calibrated: bool = True
    ignored_fraction: float = 0.0


@dataclass(frozen=True, eq=False)
class FilteredBag:
    """A bag as a method receives it."""

    source: CachedBag
    tiles: TileFeatures
    ignored: Tensor | None  # (N,) the tiles of `source` that `tiles` omits; never all of them
    artifact_fraction: float


def filter_bag(bag: CachedBag, artifacts: TileDetectors | None, projection: Tensor | None) -> FilteredBag:
    """Remove the tiles that `artifacts` detects from `bag`, unless none would remain."""
    if artifacts is None:
        return FilteredBag(bag, bag.get_tiles(projection), None, 0.0)
    with bag.retain_tiles():
        detected = bag.detect_tiles(artifacts)
        ignored = None if detected.all() else detected
        return FilteredBag(bag, bag.get_tiles(projection, ignored), ignored, float(detected.double().mean()))


def prepare_bag(state: ModelState, source: BagLike | CachedBag) -> FilteredBag:
    """Open and filter `source`, and refuse it unless its origin and dimension are the model's."""
    header = state.header
    bag = source if isinstance(source, CachedBag) else CachedBag(source, state.device)
    if bag.origin != header.origin:
        header.origin.merge(resolve_space(bag.origin), "the model", bag.name)
        header.origin.require_area(bag.origin, bag.name)
    if bag.feature_dim != header.feature_dim:
        raise InputError(
            f"{bag.name} has feature dimension {bag.feature_dim}, but the model expects "
            f"{header.feature_dim}. Use the encoder that the model was trained with."
        )
    return filter_bag(bag, state.artifacts, state.projection)


def iter_batch_logits(
    state: ModelState, sources: Iterable[BagLike | CachedBag]
) -> Iterator[tuple[list[FilteredBag], Tensor]]:
    """Yield batches of `sources` that fit in memory, each with its logits (bags, classes)."""
    batch: list[FilteredBag] = []
    byte_count = 0
    for source in sources:
        batch.append(prepare_bag(state, source))
        byte_count += batch[-1].source.resident_bytes
        if len(batch) == MAX_BATCH_BAG_COUNT or byte_count >= MAX_BATCH_BYTES:
            yield batch, state.method.forward_batch([bag.tiles for bag in batch])
            batch, byte_count = [], 0
    if batch:
        yield batch, state.method.forward_batch([bag.tiles for bag in batch])


def compute_probabilities(logits: Tensor, method_name: str) -> NDArray[np.float64]:
    """Return the softmax of `logits` (..., classes), and refuse NaN."""
    probabilities = logits.double().softmax(-1).cpu().numpy()
    if np.isnan(probabilities).any():
        raise create_divergence_error(method_name)
    return probabilities


def create_divergence_error(method_name: str) -> InputError:
    return InputError(
        f"{method_name} returned NaN: its training diverged, or the features are extremely small or "
        "large. Lower the learning rate, or scale the features to about 1."
    )


def build_predictions(
    state: ModelState, batches: Iterable[tuple[list[FilteredBag], Tensor]]
) -> list[Prediction]:
    """Combine the logits in `batches` with each bag's flags."""
    header, threshold = state.header, float(state.ood.threshold)
    slides = header.training.slides if header.training else ()
    index_by_fingerprint = {key: index for index, slide in enumerate(slides) for key in slide.fingerprints}
    seen_fingerprints = set(header.fingerprints)
    predictions, signatures = [], []
    for bags, logits in batches:
        scores = state.ood.compute_scores(torch.stack([bag.tiles.mean for bag in bags])).tolist()
        for bag, probabilities, score in zip(
            bags, compute_probabilities(logits, header.method), scores, strict=True
        ):
            profile = bag.source.profile
            reason = _describe_scale_mismatch(state, profile.scale)
            if not reason and bag.artifact_fraction > MAX_IGNORED_FRACTION:
                reason = f"{bag.artifact_fraction:.0%} of its tiles resemble a marked artifact."
            if not reason and score > threshold:
                reason = "It is unlike the training slides."
            matches = [
                index_by_fingerprint[key] for key in profile.fingerprints if key in index_by_fingerprint
            ]
            signatures.append(profile.signature)
            predictions.append(
                Prediction(
                    probabilities,
                    unfamiliar=bool(reason),
                    seen=not profile.fingerprints.isdisjoint(seen_fingerprints),
                    reason=reason,
                    ood_score=score,
                    ood_threshold=threshold,
                    training_index=min(matches, default=None),
                    calibrated=header.calibrated,
                    ignored_fraction=bag.artifact_fraction,
                )
            )
    for index, training_index in find_near_duplicates(signatures, state.signatures):
        if predictions[index].training_index is None:
            predictions[index] = replace(predictions[index], seen=True, training_index=training_index)
    return predictions


def _describe_scale_mismatch(state: ModelState, scale: FeatureScale) -> str:
    """Return why a bag of `scale` was not stored as the training bags were, or ""."""
    if not scale.norm:
        return "Its features are all zero."
    norm_range = state.header.norm_range
    if norm_range is None and state.projection is None:
        # Older files store only the training mean, whose norm is at most that of the tiles.
        norm_range = float(state.ood.center.norm()) / MAX_SCALE_RATIO, np.inf
    if norm_range is None or norm_range[0] <= scale.norm <= norm_range[1]:
        return ""
    comparison = "lower" if scale.norm < norm_range[0] else "higher"
    return (
        f"Its features have a norm of {scale.norm:.3g}, which is {comparison} than that of the training "
        "slides. They may have been normalized or rescaled."
    )
