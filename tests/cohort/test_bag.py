import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dyko.cohort.bag import Bag, EmptyBagError
from dyko.cohort.discovery import find_feature_files
from dyko.cohort.features import read_bag
from dyko.core.errors import InputError
from tests.cohort.files import make_coords, make_features


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_a_bag_accepts_any_float_tensor(dtype):
    tensor = torch.tensor(make_features(), dtype=dtype, requires_grad=True)
    bag = Bag(tensor, torch.tensor(make_coords()))
    assert bag.features.dtype == np.float32
    assert np.array_equal(bag.features, tensor.detach().float())


def test_float32_features_are_not_copied():
    features = make_features()
    assert Bag(features).features is features


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"features": [[1, np.nan], [0, 1]]}, "NaN"),
        ({"features": [[1, -np.inf]]}, "infinite"),
        ({"features": [[1e300]]}, "above 1e.15"),
        ({"features": np.ones(4)}, "one vector"),
        ({"features": np.ones((2, 2, 2))}, "tiles × width"),
        ({"features": [[1, 2], [3]]}, "rows of equal length"),
        ({"features": [["a"]]}, "real numbers"),
        ({"features": np.broadcast_to(0.0, (10**8, 1000))}, "limits"),
        ({"features": make_features(), "coords": make_coords(5)}, "coordinates of shape"),
        ({"features": make_features(), "coords": make_coords() * np.nan}, "not finite"),
        ({"features": make_features(), "mpp": 0}, "positive"),
    ],
)
def test_an_invalid_bag_is_rejected(fields, message):
    with pytest.raises(InputError, match=message):
        Bag(**fields)


@pytest.mark.parametrize("shape", [(0,), (0, 8)])
def test_an_empty_bag_has_its_own_error(shape):
    with pytest.raises(EmptyBagError):
        Bag(np.ones(shape))


@given(st.integers(1, 60), st.integers(1, 40), st.integers(0, 99))
def test_fingerprints_ignore_row_order_and_half_precision(tile_count, feature_dim, seed):
    features = make_features(tile_count, feature_dim, seed) * (
        make_features(tile_count, feature_dim, seed + 1) > -1
    )  # with zeros of both signs
    shuffled = np.random.default_rng(seed).permutation(features).astype(np.float16)
    assert Bag(features).fingerprints == Bag(shuffled).fingerprints


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
@pytest.mark.parametrize("tile_count", [1, 50])
def test_sparse_bags_have_distinct_fingerprints(tile_count, scale):
    bags = [np.maximum(make_features(tile_count, 512, seed) - 2, 0) * scale for seed in range(100)]
    for features in bags:
        features[:, :64] = 0
    assert len({Bag(features).fingerprints for features in bags}) == 100


def test_one_ordinary_tile_changes_the_fingerprint():
    features = make_features(1000)
    changed = np.vstack([features[1:], features.mean(0)])
    assert Bag(features).fingerprints != Bag(changed).fingerprints


def test_real_bags_have_distinct_fingerprints(data_directory):
    files = find_feature_files(data_directory / "rcc").values()
    assert len({read_bag(file).fingerprints for file in files}) == len(files) == 905


def test_the_tile_side_is_inferred_without_a_common_grid():
    assert (
        Bag(
            make_features(12), np.vstack([make_coords(), make_coords() + np.array([519, 0])])
        ).get_pixel_geometry()[1]
        == 256
    )
    assert Bag(make_features(1), make_coords(1)).get_pixel_geometry() is None


@pytest.mark.parametrize(
    ("scale", "expected"), [(1, "33de9a5b646f2e51a02e4885"), (1e6, "2089c029eab6cac77e79d036")]
)
def test_fingerprints_equal_those_in_stored_models(scale, expected):
    assert Bag((np.arange(60).reshape(10, 6) * 7 % 11 - 5) * scale).fingerprints == {expected}
