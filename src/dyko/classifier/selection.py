"""Active learning: choose the bags to label next, from the similarity between bags."""

import math
import numbers
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from sklearn.decomposition import KernelPCA
from sklearn.preprocessing import minmax_scale
from torch import Tensor

from dyko.classifier.inputs import BagLike, CachedBag, cache_bags, merge_bag_origins, validate_bags
from dyko.core.errors import InputError
from dyko.methods.base import LabeledBags
from dyko.methods.dyko.kernel import compute_bag_kernel
from dyko.methods.dyko.ridge import fit_calibrated_ridge
from dyko.methods.dyko.settings import DEFAULT_SETTINGS
from dyko.methods.tile_features import TileFeatures

LABEL_NOISE_VARIANCE = 0.15  # relative to the kernel's diagonal
DISCOVERY_INTERVAL = 4  # every fourth label goes to a small group that no labeled bag explains
DISCOVERY_GROUP_SIZE = 6
UNCERTAIN_PROBABILITY_RATIO = 0.5  # from this ratio of the top two probabilities, a bag is uncertain


@dataclass(frozen=True)
class Suggestion:
    """A bag to label.

    Attributes:
        index: The index of the bag.
        reason: One sentence that says why it was chosen.
    """

    index: int
    reason: str


def select_bags(
    bags: Iterable[BagLike | CachedBag],
    labels: Iterable[Hashable | None] | None = None,
    *,
    count: int,
    patients: Iterable[Hashable] | None = None,
) -> list[int]:
    """Choose the unlabeled bags whose labels would help a classifier most.

    Args:
        bags: All bags of the pool, labeled or not, each of shape (tiles, feature_dim).
        labels: A label, or None or NaN, for each bag. Omit it if no bag has a label.
        count: The number of bags to choose.
        patients: A patient id for each bag. At most one bag is chosen per patient, and none of a patient who
            has a labeled bag.

    Returns:
        The indices of `count` unlabeled bags, best first.

    Raises:
        InputError: If fewer than `count` bags can be chosen, or the bags are from different encoders.
    """
    sources = validate_bags(bags)
    label_list = [None] * len(sources) if labels is None else list(labels)
    patient_list = None if patients is None else list(patients)
    candidate_count = count_candidates(len(sources), label_list, patient_list)
    if not isinstance(count, numbers.Integral) or not 0 <= count <= candidate_count:
        raise InputError(
            f"`count` must be an integer from 0 to {candidate_count}, the number of unlabeled "
            f"{'bags' if patients is None else 'patients'}, not {count!r}."
        )
    suggestions = rank_bags(compute_similarity(sources), label_list, count, patient_list) if count else []
    return [suggestion.index for suggestion in suggestions]


def count_candidates(
    bag_count: int, labels: Sequence[Hashable | None], patients: Sequence[Hashable] | None
) -> int:
    """Return the number of `patients`, or else of bags, without any of `labels`."""
    patient_indices = _encode_patients(bag_count, labels, patients)
    is_labeled = torch.tensor([not pd.isna(label) for label in labels], dtype=torch.bool)
    return len(patient_indices.unique()) - len(patient_indices[is_labeled].unique())


def compute_similarity(bags: Iterable[BagLike | CachedBag | TileFeatures]) -> Tensor:
    """Return the label-free kernel (n, n) of `bags`."""
    bag_list, cached = list(bags), []
    if sources := [bag for bag in bag_list if not isinstance(bag, TileFeatures)]:
        cached = cache_bags(sources, torch.device("cpu"))
        merge_bag_origins(cached, None)
    loaded = (bag.get_tiles(None) for bag in cached)
    tiles = [bag if isinstance(bag, TileFeatures) else next(loaded) for bag in bag_list]
    prototype_count = DEFAULT_SETTINGS.prototypes
    return compute_bag_kernel([bag.get_summary(prototype_count) for bag in tiles]).cpu()


def rank_bags(
    similarity: Tensor,
    labels: Sequence[Hashable | None],
    count: int,
    groups: Sequence[Hashable] | None = None,
) -> list[Suggestion]:
    """Choose up to `count` bags greedily, treating `similarity` (n, n) as a Gaussian process prior.

    Each choice removes the most predictive variance from the pool, where a bag counts more if its class is
    uncertain or has few `labels`. A discovery choice counts only its nearest neighbors, so that a small group
    competes with a large one. `groups` are the patients: each gets at most one label.
    """
    patient_indices = _encode_patients(len(similarity), labels, groups)
    labeled = [index for index, label in enumerate(labels) if not pd.isna(label)]
    is_candidate = ~torch.isin(patient_indices, patient_indices[labeled])
    covariance = _center_kernel(similarity.float())
    for index in labeled:
        _condition_on_label(covariance, index)
    weights = 1 / patient_indices.bincount()[patient_indices]
    classes = sorted({labels[index] for index in labeled}, key=str)
    probabilities = None
    if len(classes) > 1:
        targets = [classes.index(labels[index]) for index in labeled]
        probabilities = _predict_pool(similarity.float(), labeled, targets, patient_indices[labeled].tolist())
        rarity = probabilities @ (1 / torch.tensor(targets).bincount())
        weights *= rarity * (1 - probabilities.square().sum(1)).clamp_min(1e-3)

    suggestions: list[Suggestion] = []
    labeled_patient_count = len(patient_indices[labeled].unique())
    while len(suggestions) < count and is_candidate.any():
        is_discovery = (labeled_patient_count + len(suggestions) + 1) % DISCOVERY_INTERVAL == 0
        squares = covariance.square()
        gains = _sum_nearest_patients(squares, patient_indices) if is_discovery else squares @ weights
        gains /= covariance.diagonal() + LABEL_NOISE_VARIANCE
        index = int(gains.masked_fill(~is_candidate, -math.inf).argmax())
        row = None if probabilities is None else probabilities[index]
        suggestions.append(Suggestion(index, _describe_choice(is_discovery, row, classes)))
        is_candidate &= patient_indices != patient_indices[index]
        _condition_on_label(covariance, index)
    return suggestions


def compute_map_coordinates(similarity: Tensor) -> NDArray[np.float64]:
    """Return coordinates (n, 2) in [0, 1]: the first two principal components of `similarity` (n, n)."""
    if len(similarity) < 3:
        return np.linspace((0.0, 0.5), (1.0, 0.5), len(similarity))
    components = KernelPCA(2, kernel="precomputed", random_state=0).fit_transform(similarity.double().numpy())
    return np.asarray(minmax_scale(components).clip(0, 1))


def _encode_patients(
    bag_count: int, labels: Sequence[Hashable | None], patients: Sequence[Hashable] | None
) -> Tensor:
    """Return a patient index for each of `bag_count` bags. A bag without a patient id is its own patient."""
    for name, values in (("labels", labels), ("patients", patients)):
        if values is not None and len(values) != bag_count:
            raise InputError(f"`{name}` has {len(values)} values for {bag_count} bags. Pass one per bag.")
    keys = [
        ("bag", index) if pd.isna(patient) else ("patient", patient)
        for index, patient in enumerate(patients or [None] * bag_count)
    ]
    indices = {key: index for index, key in enumerate(dict.fromkeys(keys))}
    return torch.tensor([indices[key] for key in keys], dtype=torch.long)


def _center_kernel(kernel: Tensor) -> Tensor:
    """Center `kernel` (n, n) on the pool's mean, which the classifier's bias absorbs."""
    means = kernel.mean(0)
    return kernel - means - (means - means.mean())[:, None]


def _condition_on_label(covariance: Tensor, index: int) -> None:
    """Update `covariance` (n, n) in place to the posterior after a noisy label of bag `index`."""
    column = covariance[index].clone()
    covariance.addr_(column, column, alpha=-1 / float(column[index] + LABEL_NOISE_VARIANCE))


def _sum_nearest_patients(squares: Tensor, patient_indices: Tensor) -> Tensor:
    """Return each row's sum of its largest `squares` (n, n). A patient's bags count once, by their mean."""
    counts = patient_indices.bincount()
    by_patient = squares.new_zeros(len(counts), len(squares)).index_add_(0, patient_indices, squares)
    return (by_patient / counts[:, None]).topk(min(DISCOVERY_GROUP_SIZE, len(counts)), 0).values.sum(0)


def _predict_pool(similarity: Tensor, labeled: list[int], targets: list[int], patients: list[int]) -> Tensor:
    """Return class probabilities (n, C) from the default method's ridge readout, fitted to `targets`."""
    training = LabeledBags([], targets, [str(patient) for patient in patients])
    prior_scores = similarity.new_zeros(len(labeled), max(targets) + 1)
    dual, bias, scale, _ = fit_calibrated_ridge(similarity[labeled][:, labeled], prior_scores, training)
    return (scale * (similarity[:, labeled] @ dual + bias)).softmax(1)


def _describe_choice(is_discovery: bool, probabilities: Tensor | None, classes: Sequence[Hashable]) -> str:
    """Return the reason for choosing a bag with the class `probabilities` (C,), if there are any."""
    if is_discovery:
        return "In a small group unlike the slides labeled or suggested so far: possibly a rare or new class."
    if probabilities is None:
        return "Typical of many slides that are unlike those labeled or suggested so far."
    (top, second), indices = probabilities.topk(2)
    first_class, second_class = (classes[index] for index in indices)
    if second >= UNCERTAIN_PROBABILITY_RATIO * top:
        return f"Uncertain between {first_class} and {second_class}, and typical of many other slides."
    return f"Probably {first_class}, and typical of slides that the labels do not cover yet."
