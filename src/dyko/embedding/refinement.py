"""The fast mode: encode a regular sample of a slide's tiles, then the neighbors of the strongest evidence.

Every other tile receives the features of the nearest encoded tile. Without that, the refined areas would be
overrepresented in the bag, and bias the prediction.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil

import numpy as np
from numpy.typing import NDArray

SAMPLE_STRIDE = 3  # in tiles: every square of this side on the tissue contains a sampled tile
REFINEMENT_FRACTION = 0.05  # of a slide's tiles
MIN_REFINEMENT_COUNT = 48
ROUND_COUNT = 3
MAX_SMALL_SLIDE_TILES = 200  # a slide of up to this many tiles is encoded entirely
NEIGHBOR_RADIUS = 1.5  # in tiles, which includes the diagonal neighbors

type Indices = NDArray[np.intp]
type Features = NDArray[np.float32]  # (tile_count, feature_dim)


@dataclass(frozen=True, eq=False)
class Refinement:
    """The model whose evidence guides the fast mode."""

    compute_evidence: Callable[[Features], NDArray[np.floating]]  # returns (tile_count, class_count)
    digest: str  # identifies the model in the cache


def estimate_encoded_count(tile_count: int) -> int:
    """Return about how many of `tile_count` tiles `encode_selectively` encodes."""
    if tile_count <= MAX_SMALL_SLIDE_TILES:
        return tile_count
    return tile_count // SAMPLE_STRIDE**2 + _compute_refinement_count(tile_count)


def encode_selectively(
    positions: NDArray[np.floating],
    encode: Callable[[Indices], tuple[Indices, Features]],
    refinement: Refinement,
) -> tuple[Indices, Features]:
    """Return the indices and the encoded or copied features of the tiles that are not known to be unusable.

    Args:
        positions: The x and y of each tile (tile_count, 2), in units of a tile's side.
        encode: Maps ascending tile indices to those of them that are usable, and their features.
        refinement: The source of the evidence.
    """
    from scipy.spatial import KDTree

    tile_count = len(positions)
    requested = np.arange(tile_count) if tile_count <= MAX_SMALL_SLIDE_TILES else _select_sample(positions)
    indices, features = encode(requested)
    if len(requested) == tile_count or not len(indices):
        return indices, features
    tree = KDTree(positions)
    round_size = ceil(_compute_refinement_count(tile_count) / ROUND_COUNT)
    for _ in range(ROUND_COUNT):
        # The classes alternate: each one's strongest tile, then each one's second strongest, and so on.
        ranking = indices[np.argsort(-refinement.compute_evidence(features), axis=0).ravel()]
        neighbors = np.concatenate(tree.query_ball_point(positions[ranking], NEIGHBOR_RADIUS))
        candidates, ranks = np.unique(neighbors[~np.isin(neighbors, requested)], return_index=True)
        selected = np.sort(candidates[np.argsort(ranks)[:round_size]])
        if not len(selected):
            break
        new_indices, new_features = encode(selected)
        requested = np.concatenate([requested, selected])
        indices, features = np.concatenate([indices, new_indices]), np.concatenate([features, new_features])
    kept = np.setdiff1d(np.arange(tile_count), np.setdiff1d(requested, indices))
    return kept, features[KDTree(positions[indices]).query(positions[kept])[1]]


def _compute_refinement_count(tile_count: int) -> int:
    return max(MIN_REFINEMENT_COUNT, round(REFINEMENT_FRACTION * tile_count))


def _select_sample(positions: NDArray[np.floating]) -> Indices:
    """Return the most central tile of each square of `SAMPLE_STRIDE` that has any of `positions`."""
    squares, offsets = np.divmod(np.round(positions - positions.min(0)), SAMPLE_STRIDE)
    order = np.argsort(np.square(offsets - SAMPLE_STRIDE // 2).sum(1), kind="stable")
    sample: Indices = order[np.unique(squares[order], axis=0, return_index=True)[1]]
    return np.sort(sample)
