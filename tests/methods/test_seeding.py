"""A fit depends only on its own seed, and leaves PyTorch's global generator unchanged."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from dyko.methods.base import FitContext, LabeledBags, ModelDims
from dyko.methods.baselines import BASELINES
from dyko.methods.registry import resolve_method
from dyko.methods.seeding import SeededDropout, redirect_random_operators, seed_thread
from dyko.methods.tile_features import TileFeatures
from dyko.methods.training import GradientMethod, TrainingSchedule
from tests.methods.helpers import CPU, FEATURE_DIM, fit_briefly, make_labeled_bags

EXACT = {"rtol": 0, "atol": 0}


class NoisyPlugin(GradientMethod):
    """Uses PyTorch's random functions without passing a generator."""

    def __init__(self, dims, settings):
        super().__init__(dims, settings)
        self.layers = nn.Sequential(nn.Dropout(0.5), nn.Linear(dims.feature_dim, dims.class_count))

    def create_optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def forward(self, tiles):
        return self.layers(tiles.features + torch.randn_like(tiles.features)).mean(0)


@pytest.fixture
def training():
    return make_labeled_bags(torch.eye(3, FEATURE_DIM), 2)


@pytest.mark.parametrize("name", ["dyko", "dyko-paper", *BASELINES])
def test_fitting_and_loading_do_not_use_the_global_generator(name, training, knowledge):
    global_state = torch.get_rng_state()
    method = fit_briefly(name, training, knowledge)
    type(method).create(method.dims, method.settings)
    assert torch.equal(torch.get_rng_state(), global_state)


@pytest.mark.parametrize("name", ["dyko", "dyko-paper", "abmil", "plugin"])
def test_concurrent_fits_equal_sequential_fits(name, training):
    method_class, settings = (
        (NoisyPlugin, TrainingSchedule(updates=4))
        if name == "plugin"
        else resolve_method(name, {"updates": 4})
    )

    def fit(seed, barrier):
        def make_reader(bag):
            def read_features():
                barrier.wait(timeout=60)  # interleaves the threads at every read of a bag
                return bag.features

            return read_features

        bags = LabeledBags([TileFeatures(make_reader(bag)) for bag in training.bags], training.labels)
        dims = ModelDims(feature_dim=FEATURE_DIM, class_count=3)
        return method_class.create_fitted(
            dims, settings, FitContext(bags), seed=seed, device=CPU
        ).state_dict()

    expected = [fit(seed, Barrier(1)) for seed in (1, 2)]
    barrier = Barrier(2, action=torch.seed)  # also reseeds the global generator between reads
    with ThreadPoolExecutor(2) as executor:
        actual = list(executor.map(lambda seed: fit(seed, barrier), (1, 2)))
    assert_close(actual, expected, **EXACT)
    assert any(not torch.equal(expected[0][key], expected[1][key]) for key in expected[0])


@pytest.mark.parametrize(
    "sample",
    [
        lambda: torch.rand(9),
        lambda: torch.randint(3, 99, (9,)),
        lambda: torch.randperm(9),
        lambda: torch.randint_like(torch.ones(9), 99),
        lambda: torch.multinomial(torch.ones(99), 9),
        lambda: torch.distributions.Beta(2.0, 3.0).sample((9,)),
        lambda: nn.init.trunc_normal_(torch.empty(9)),
        lambda: F.gumbel_softmax(torch.zeros(9)),
        lambda: F.dropout(torch.ones(99), 0.3),
        lambda: torch.poisson(torch.full((9,), 5.0)),
        lambda: torch.native_dropout(torch.ones(99), 0.5, True),
        lambda: nn.MultiheadAttention(4, 2, dropout=0.5)(*torch.ones(3, 5, 4))[0],
    ],
)
def test_redirected_operators_draw_the_numbers_of_their_seed(sample):
    torch.manual_seed(7)
    expected = sample()
    global_state = torch.get_rng_state()
    with seed_thread(7), redirect_random_operators():
        assert_close(sample(), expected)
    assert torch.equal(torch.get_rng_state(), global_state)


def test_explicit_generator_is_not_replaced():
    expected = torch.rand(9, generator=torch.Generator().manual_seed(1))
    with seed_thread(2), redirect_random_operators():
        assert torch.equal(torch.rand(9, generator=torch.Generator().manual_seed(1)), expected)


def test_seeded_dropout_equals_torch_dropout():
    rows = torch.randn(20, 8)
    torch.manual_seed(7)
    with seed_thread(7):
        assert torch.equal(SeededDropout(0.25)(rows), F.dropout(rows, 0.25))
    assert torch.equal(SeededDropout(0.25).eval()(rows), rows)
