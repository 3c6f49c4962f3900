"""Linear detectors that find tiles like the marked ones in any bag."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from dyko.embedding.cache import compute_digest

# A tile's position is 0 at the mean of other tissue, and 1 at the mean of the marked tissue.
MAX_NEGATIVE_POSITION = 0.25
MIN_POSITIVE_POSITION = 0.35
MIN_POSITIVE_POSITION_FOR_POINTS = 0.3  # lower, since the mean of a few marked tiles is noisy
RIDGE_PENALTY = 3.0  # relative to the mean variance
ROUND_COUNT = 4  # more rounds drift toward other unusual tissue
MIN_COVARIANCE_TILE_COUNT = 50  # the covariance of fewer positive tiles counts for less
LOGIT_SCALE = 12.0
MIN_DENSE_FRACTION = 0.1  # of a bag's tiles; rarer detections may be a lesion that resembles the marks
MIN_REFINED_TILE_COUNT = 16  # fewer marked tiles do not show how their tissue varies
RARE_DETECTION_WEIGHT = 0.25  # their total weight as negatives, against 1 for the positives
LOGISTIC_PENALTY = 1e-5  # for tiles with a mean squared norm of 1


@dataclass(frozen=True, eq=False)
class TileDetectors:
    """Named vectors in the space of stored features. A tile is detected if its logit is positive."""

    names: tuple[str, ...]
    weights: Tensor  # (k, d)
    biases: Tensor  # (k,)

    @cached_property
    def digest(self) -> str:
        return compute_digest(self.weights.numpy().tobytes() + self.biases.numpy().tobytes())

    def compute_logits(self, features: Tensor) -> Tensor:
        """Return the logits (N, k) of `features` (N, d)."""
        return torch.addmm(self.biases.to(features), features, self.weights.to(features).T)


def fit_detectors(
    marked_tiles: Mapping[str, Tensor], samples: Sequence[Tensor], outliers: Sequence[Tensor]
) -> TileDetectors | None:
    """Fit a detector for each name in `marked_tiles`, against each bag's `samples` and `outliers` (n, d)."""
    if not marked_tiles:
        return None
    unmarked = torch.cat(list(samples))
    center = unmarked.mean(0)
    unmarked = unmarked - center
    bag_sizes, pairs = [len(sample) for sample in samples], []
    for tiles in marked_tiles.values():
        weight, bias = _fit_discriminant(tiles - center, unmarked, bag_sizes)
        if len(tiles) >= MIN_REFINED_TILE_COUNT:
            bags = zip(unmarked.split(bag_sizes), (rows - center for rows in outliers), strict=True)
            weight, bias = _refine_discriminant(weight, bias, tiles - center, bags)
        pairs.append((weight, bias))
    weights, biases = (torch.stack(parts) for parts in zip(*pairs, strict=True))
    return TileDetectors(tuple(marked_tiles), weights, biases - weights @ center)


def _refine_discriminant(
    weight: Tensor, bias: Tensor, marked: Tensor, bags: Iterable[tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    """Refit `weight` and `bias` by logistic regression, with rare detections in `bags` as negatives.

    The discriminant also detects other tissue in the direction of `marked`. This spares that tissue if it
    can be separated from `marked`, which outweighs it otherwise. Each bag is a sample and its outliers.
    """
    positives, negatives = [marked], []
    for sample, outliers in bags:
        is_detected = sample @ weight + bias > 0
        if is_detected.double().mean() >= MIN_DENSE_FRACTION:
            positives.append(sample[is_detected])
            negatives.append(sample[~is_detected])
        else:
            negatives += [sample, outliers]
    rows = torch.cat(positives + negatives)
    targets = torch.arange(len(rows)) < sum(map(len, positives))
    if targets.all():
        return weight, bias
    scale = rows.square().sum(1).mean().sqrt().clamp_min(1e-30)
    groups = torch.where(targets, 0, torch.where(rows @ weight + bias > 0, 2, 1))
    group_weights = torch.tensor([1, 1, RARE_DETECTION_WEIGHT]) / groups.bincount(minlength=3)
    classifier = LogisticRegression(alpha=LOGISTIC_PENALTY, tol=1e-6, max_iter=500)
    classifier.fit((rows / scale).double().numpy(), targets.numpy(), group_weights[groups].numpy())
    return weight.new_tensor(classifier.coef_[0]) / scale, weight.new_tensor(classifier.intercept_[0])


def _fit_discriminant(marked: Tensor, unmarked: Tensor, bag_sizes: list[int]) -> tuple[Tensor, Tensor]:
    """Return the weight (d,) and bias of a linear discriminant of `marked` tiles, by self-training.

    An `unmarked` tile is unknown, not negative. Each round labels it by its position relative to the median
    of its bag, so that a whole bag never becomes positive because of its stain.
    """
    is_positive = torch.zeros(len(unmarked), dtype=torch.bool)
    is_negative = ~is_positive
    has_few_marks = len(marked) < MIN_REFINED_TILE_COUNT
    min_position = MIN_POSITIVE_POSITION_FOR_POINTS if has_few_marks else MIN_POSITIVE_POSITION
    total_moment = unmarked.T @ unmarked
    for _ in range(ROUND_COUNT):
        positives = torch.cat([marked, unmarked[is_positive]])
        positive_mean = positives.mean(0)
        negative_mean, others = unmarked[is_negative].mean(0), unmarked[~is_negative]
        covariance = (total_moment - others.T @ others) / is_negative.sum()
        covariance -= negative_mean.outer(negative_mean)
        offsets = positives - positive_mean
        covariance += offsets.T @ offsets / max(len(offsets), MIN_COVARIANCE_TILE_COUNT)
        covariance.diagonal().add_(RIDGE_PENALTY * covariance.diagonal().mean() + 1e-30)
        difference = positive_mean - negative_mean
        weight = torch.linalg.solve(covariance, difference)
        weight = weight / (weight @ difference).clamp_min(1e-30)
        positions = unmarked @ weight - negative_mean @ weight
        medians = torch.cat([part.median().expand(len(part)) for part in positions.split(bag_sizes)])
        relative = (positions - medians) / (1 - medians).clamp_min(0.5)
        is_positive, is_negative = relative > min_position, relative < MAX_NEGATIVE_POSITION
    return LOGIT_SCALE * weight, -LOGIT_SCALE * (negative_mean @ weight + 0.5)
