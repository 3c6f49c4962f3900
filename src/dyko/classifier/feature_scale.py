"""The scale of a bag's features, which reveals features that were normalized or multiplied by a constant."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from dyko.core.errors import InputError, format_truncated_list

# Bags differ in scale if their norms differ by more than the tiles of one bag do, within these ratios.
MIN_SCALE_RATIO, MAX_SCALE_RATIO = 1.25, 1.9
TOLERANCE_IN_DEVIATIONS = 4
UNCONFOUNDED_SCALE_RATIO = 3.0  # for groups of bags that are not separated by class
RANGE_MARGIN = 1.1


@dataclass(frozen=True)
class FeatureScale:
    norm: float  # the root mean square of the tiles' norms
    norm_deviation: float  # their standard deviation, relative to `norm`
    spread: float  # the root mean square distance of the tiles from their mean


class ScaledBag(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def scale(self) -> FeatureScale: ...


def measure_scale(features: NDArray[np.float32]) -> FeatureScale:
    """Return the scale of `features` (N, d)."""
    squared_norms = np.einsum("nd,nd->n", features, features).astype(np.float64)
    mean = features.mean(0, dtype=np.float64)
    norm = math.sqrt(squared_norms.mean())
    spread = math.sqrt(max(norm**2 - mean @ mean, 0))
    return FeatureScale(norm, float(np.sqrt(squared_norms).std() / norm) if norm else 0.0, spread)


def compute_norm_range(scales: Sequence[FeatureScale]) -> tuple[float, float] | None:
    """Return the lowest and the highest norm of a bag that has the scale of `scales`, or None if empty."""
    if not scales:
        return None
    norms, tolerance = [scale.norm for scale in scales], _compute_tolerance(scales)
    median = float(np.median(norms))
    return min(median / tolerance, min(norms) / RANGE_MARGIN), max(
        median * tolerance, max(norms) * RANGE_MARGIN
    )


def check_feature_scales(bags: Sequence[ScaledBag], labels: Sequence[Hashable]) -> None:
    """Raise `InputError` if any of `bags` is all zero, or if they form groups of different scales.

    The test is stricter where the groups share none of their `labels`, since the scale reveals the class.
    """
    if names := [bag.name for bag in bags if not bag.scale.norm]:
        raise InputError(f"The features of {format_truncated_list(names, 3)} are all zero. Embed them again.")
    if len(bags) < 2:
        return
    order = sorted(range(len(bags)), key=lambda index: bags[index].scale.norm)
    scales = [bags[index].scale for index in order]
    tolerance = _compute_tolerance(scales)
    for split in range(1, len(order)):
        gap = scales[split].norm / scales[split - 1].norm
        if gap < tolerance:
            continue
        low_labels, high_labels = (
            {labels[index] for index in part} for part in (order[:split], order[split:])
        )
        is_confounded = low_labels.isdisjoint(high_labels)
        low, high = (
            np.median([(scale.norm, scale.spread) for scale in part], axis=0)
            for part in (scales[:split], scales[split:])
        )
        norm_ratio = high[0] / low[0]
        # Other tissue can move the tiles away from zero, but only a change of scale also spreads them out.
        is_rescaled = high[1] >= low[1] * norm_ratio**0.6 and (high[1] > 0 or gap >= UNCONFOUNDED_SCALE_RATIO)
        if is_rescaled and (is_confounded or gap >= UNCONFOUNDED_SCALE_RATIO):
            groups = (
                [
                    f"the class {format_truncated_list(sorted(map(repr, part)))}"
                    for part in (low_labels, high_labels)
                ]
                if is_confounded
                else [
                    format_truncated_list((bags[index].name for index in part), 2)
                    for part in (order[:split], order[split:])
                ]
            )
            raise InputError(
                f"The features were stored at different scales: tiles have a norm of about {low[0]:.3g} in "
                f"{groups[0]}, and {high[0]:.3g} in {groups[1]}. Normalize all of them in one way."
            )


def _compute_tolerance(scales: Sequence[FeatureScale]) -> float:
    """Return the ratio of norms up to which two bags like `scales` have the same scale."""
    deviation = float(np.median([scale.norm_deviation for scale in scales]))
    return min(max(math.exp(TOLERANCE_IN_DEVIATIONS * deviation), MIN_SCALE_RATIO), MAX_SCALE_RATIO)
