"""The fast mode's selection of tiles."""

import numpy as np
import pytest

from dyko.embedding.refinement import Refinement, encode_selectively, estimate_encoded_count

CELLS = np.argwhere(np.ones((30, 31))).astype(float)
# A tile's features are its index and its evidence for class 1.
REFINEMENT = Refinement(lambda features: features[:, 1:] * (-1, 1), "model")


def run_selection(positions, in_lesion=False, unusable=()):
    """Return the indices and features of the result, and the indices that were encoded."""
    table = np.column_stack(np.broadcast_arrays(np.arange(len(positions)), in_lesion)).astype(np.float32)
    requested = []

    def encode(indices):
        assert np.all(np.diff(indices) > 0)
        requested.extend(indices.tolist())
        usable = np.setdiff1d(indices, unusable)
        return usable, table[usable]

    return *encode_selectively(positions, encode, REFINEMENT), requested


@pytest.mark.parametrize("corner", [(x, y) for x in (12, 13, 14) for y in (0, 1, 2, 28)])
def test_a_lesion_of_three_tiles_a_side_is_found_and_refined(corner):
    in_lesion = ((corner <= CELLS) & (np.add(corner, 3) > CELLS)).all(1)
    indices, features, requested = run_selection(CELLS, in_lesion)
    assert indices.tolist() == list(range(len(CELLS)))
    assert in_lesion[requested].sum() >= 4  # the sampled tile and its neighbors in the lesion
    assert features[in_lesion, 1].sum() >= 4
    assert len(set(requested)) == len(requested) == pytest.approx(estimate_encoded_count(len(CELLS)), rel=0.1)


def test_each_tile_has_the_features_of_the_nearest_encoded_tile():
    _, features, requested = run_selection(CELLS)
    distances = np.linalg.norm(CELLS[:, None] - CELLS[requested], axis=2).min(1)
    assert np.allclose(np.linalg.norm(CELLS - CELLS[features[:, 0].astype(int)], axis=1), distances)


def test_an_isolated_fragment_is_encoded():
    assert len(CELLS) in run_selection(np.vstack([CELLS, [(60, 60)]]))[2]


def test_an_unusable_tile_is_neither_kept_nor_copied():
    unusable = run_selection(CELLS)[2][:3]
    indices, features, _ = run_selection(CELLS, unusable=unusable)
    assert sorted([*indices, *unusable]) == list(range(len(CELLS)))
    assert not np.isin(features[:, 0], unusable).any()


def test_a_small_slide_is_encoded_entirely():
    assert run_selection(CELLS[:200])[2] == list(range(200))
