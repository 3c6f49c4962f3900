import numpy as np
import pandas as pd
import pytest
import torch

import dyko
from dyko.cohort.duplicates import (
    SIGNATURE_DIM,
    compute_signature,
    find_near_duplicates,
    group_near_duplicates,
)
from dyko.cohort.features import read_bag

FEATURE_DIM = 192


def sample_tiles(slide_seed, scan_seed=0, tile_count=200):
    """Sample the tiles of one scan. Each slide has its own mean."""
    mean = np.random.default_rng(slide_seed).normal(1, 1, FEATURE_DIM)
    return (
        np.random.default_rng([slide_seed, scan_seed, 1])
        .normal(mean, 1, (tile_count, FEATURE_DIM))
        .astype(np.float32)
    )


def compute_signatures(bags):
    return [compute_signature(bag) for bag in bags]


def round_to_bfloat16(features):
    return torch.from_numpy(features).bfloat16().float().numpy()


def test_the_signature_holds_the_mean_and_the_standard_deviation():
    features = sample_tiles(0, tile_count=5000)[:, :100] + 1000
    signature = compute_signature(features)
    assert signature.shape == (SIGNATURE_DIM,)
    assert signature[0] == 5000
    np.testing.assert_allclose(abs(signature[2:102]), features.mean(0, dtype=np.float64), rtol=1e-6)
    np.testing.assert_allclose(abs(signature[130:230]), features.std(0, dtype=np.float64), rtol=1e-4)


def test_the_stored_projection_never_changes():
    signs = compute_signature(np.ones((1, 16), np.float32))[2:18]
    assert "".join("+" if sign > 0 else "-" for sign in signs) == "--+-+-+--++-++++"


@pytest.mark.parametrize("tile_count", [1, 3, 500])
@pytest.mark.parametrize("scale", [1e-4, 1, 1e6])
def test_a_copy_in_another_precision_is_found_even_without_a_cohort(tile_count, scale):
    bag, other = (sample_tiles(seed, tile_count=tile_count) * scale for seed in (0, 1))
    signatures = compute_signatures([bag, other, round_to_bfloat16(bag)[::-1]])
    assert find_near_duplicates(signatures) == [(0, 2)]
    assert find_near_duplicates(signatures[1:], signatures[:1]) == [(1, 0)]


def test_rescans_with_other_tiles_and_colors_are_found():
    bags = [sample_tiles(seed) for seed in range(40)]
    bags += [sample_tiles(3, 1, 180), sample_tiles(3, 2, 230), sample_tiles(7, 1) + 0.2]
    assert find_near_duplicates(compute_signatures(bags)) == [(3, 40), (3, 41), (7, 42), (40, 41)]


def test_a_cohort_that_was_scanned_twice_is_paired():
    signatures = compute_signatures(sample_tiles(seed, scan) for scan in (0, 1) for seed in range(20))
    assert find_near_duplicates(signatures) == [(index, index + 20) for index in range(20)]


@pytest.mark.parametrize("class_sizes", [(1, 1), (2, 2), (3, 3, 3, 3), (30, 30, 2)])
def test_homogeneous_classes_are_not_duplicates(class_sizes):
    bags = [sample_tiles(seed, scan) for seed, size in enumerate(class_sizes) for scan in range(size)]
    assert find_near_duplicates(compute_signatures(bags)) == []


def test_groups_join_duplicates_and_patients():
    signatures = compute_signatures(sample_tiles(seed) for seed in (0, 1, 2, 1, 3))
    assert group_near_duplicates(signatures).tolist() == [0, 1, 2, 1, 4]
    assert group_near_duplicates(signatures, "abcdd").tolist() == [0, 1, 2, 1, 1]
    assert (find_near_duplicates([]), find_near_duplicates(signatures, [])) == ([], [])


def test_check_reports_a_near_duplicate_unless_it_has_the_same_patient(tmp_path):
    for name, features in zip(
        "abc", (sample_tiles(0), round_to_bfloat16(sample_tiles(0)), sample_tiles(1)), strict=True
    ):
        np.save(tmp_path / name, features)
    table = pd.DataFrame({"slide_id": list("abc"), "label": list("xxy")})
    (problem,) = dyko.check(tmp_path, table).problems
    assert problem.startswith("a, b: nearly identical")
    assert dyko.check(tmp_path, table.assign(patient=[1, 1, 2])).problems == []
    (problem,) = dyko.check(tmp_path, table.assign(patient=[1, 1, 2], label=list("xyy"))).problems
    assert "two labels" in problem


@pytest.mark.parametrize("cohort", ["nsclc", "rcc", "other-organs"])
def test_real_slides_of_different_patients_are_not_duplicates(data_directory, cohort):
    paths = sorted((data_directory / cohort / "features").glob("*.pt"))
    bags = [read_bag(path).features for path in paths]
    signatures = compute_signatures(bags)
    assert all(
        paths[first].name[:12] == paths[second].name[:12]
        for first, second in find_near_duplicates(signatures)
    )
    copies = compute_signatures(map(round_to_bfloat16, bags))
    assert set(find_near_duplicates(copies, signatures)) >= {(index, index) for index in range(len(bags))}
