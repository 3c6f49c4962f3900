import numpy as np
import pytest
import torch

from dyko.cohort.bag import Bag
from dyko.cohort.features import write_bag
from dyko.cohort.metadata import Origin
from dyko.core.errors import InputError
from dyko.knowledge import examples
from dyko.knowledge.examples import ExampleBankBuilder, bank_from_examples


def make_bag(center, tile_count, seed=0, **fields):
    return Bag(center + np.random.default_rng(seed).normal(0, 0.1, (tile_count, 3)), **fields)


def test_concepts_are_unscaled_means_with_equal_slide_weights():
    bags = [
        make_bag(10, 3000),
        make_bag(20, 6),
        make_bag(20, 6, seed=1),
        make_bag(20, 1),
        make_bag(-5, 4),
        make_bag(-9, 4),
    ]
    bank = bank_from_examples("aaaabb", bags, size=4)
    order = bank.vectors[:, 0].argsort().tolist()
    assert bank.vectors[order, 0].tolist() == pytest.approx([-9, -5, 10, 20], abs=0.1)
    assert [bank.names[i] for i in order] == ["b", "b", "a", "a"]
    assert bank.tissue_fractions[order].tolist() == [0.5, 0.5, 0.25, 0.75]
    assert bank.sources[order[-1]] == "tiles from 3 of 4 example slides"
    assert bank.fingerprints == frozenset().union(*(bag.fingerprints for bag in bags))


def test_covariances_equal_their_definitions():
    bags = [
        make_bag(center, tile_count, seed=tile_count)
        for center, tile_count in ((0, 5), (1, 50), (3, 1), (70, 9))
    ]
    bank = bank_from_examples("aaab", bags)
    within = np.mean([np.cov(bag.features.T) for bag in bags if len(bag.features) > 1], 0)
    between = np.cov(np.stack([bag.features.mean(0) for bag in bags[:3]]).T)
    assert bank.within_covariance.numpy() == pytest.approx(within, abs=1e-5)
    assert bank.between_covariance.numpy() == pytest.approx(between, abs=1e-5)


def test_covariances_are_none_for_one_tile_per_name():
    bank = bank_from_examples("ab", [make_bag(0, 1), make_bag(1, 1)])
    assert (bank.within_covariance, bank.between_covariance, bank.names) == (None, None, ("a", "b"))


def test_between_covariance_compares_regions_across_slides():
    builder = ExampleBankBuilder()
    tumor = np.array([True, True, False, False])
    for stain_offset in (0.0, 2.0):
        builder.add_bag(
            Bag(stain_offset + np.array([[10], [10], [0], [0]])), {"tumor": tumor, "stroma": ~tumor}
        )
    bank = builder.build(2)
    assert dict(zip(bank.names, bank.vectors[:, 0].tolist(), strict=True)) == {"stroma": 1, "tumor": 11}
    assert (bank.within_covariance.item(), bank.between_covariance.item()) == pytest.approx((100 / 3, 2))


def test_resident_tile_count_is_bounded(monkeypatch):
    monkeypatch.setattr(examples, "MAX_RESIDENT_TILES", 100)
    bank = bank_from_examples("a" * 20, (make_bag(n, 500, seed=n) for n in range(20)), size=1000)
    assert 50 < len(bank.vectors) <= 100  # one concept for each tile that was kept
    assert torch.equal(bank.vectors.mean(1).round().unique(), torch.arange(20.0))


@pytest.mark.parametrize(
    ("second_bag", "size", "message"),
    [
        (Bag(np.ones((2, 4))), 9, "width 4"),
        (make_bag(0, 2, origin=Origin(space="uni")), 9, "space uni"),
        (make_bag(0, 2), 1, "2 names"),
    ],
)
def test_incompatible_examples_are_refused(second_bag, size, message):
    with pytest.raises(InputError, match=message):
        bank_from_examples("ab", [make_bag(0, 2, origin=Origin(space="keep")), second_bag], size)


def test_arrays_tensors_and_paths_give_the_same_bank_as_bags(tmp_path):
    bags = [make_bag(center, 5, seed=center) for center in range(4)]
    write_bag(tmp_path / "slide.h5", bags[2])
    np.save(tmp_path / "slide.npy", bags[3].features)
    items = [
        bags[0].features,
        torch.tensor(bags[1].features),
        tmp_path / "slide.h5",
        str(tmp_path / "slide.npy"),
    ]
    bank, expected = bank_from_examples("aabb", items), bank_from_examples("aabb", bags)
    assert torch.equal(bank.vectors, expected.vectors)
    assert (bank.names, bank.fingerprints) == (expected.names, expected.fingerprints)
