import numpy as np
import pytest
import torch

from benchmarks.dense import cluster_with_faiss
from dyko.core.kmeans import fit_kmeans, fit_kmeans_batch, sample_row_indices


def compute_inertia(rows, assignments):
    return sum(
        float((rows[assignments == index] - rows[assignments == index].mean(0)).square().sum())
        for index in assignments.unique()
    )


def make_blobs(seed, row_count, feature_dim, blob_count):
    rng = np.random.default_rng(seed)
    blob_centers = rng.normal(size=(blob_count, feature_dim))
    centers = blob_centers[rng.choice(blob_count, row_count, p=rng.dirichlet([1] * blob_count))]
    return torch.tensor(centers + 0.7 * rng.normal(size=(row_count, feature_dim)) + 20, dtype=torch.float32)


@pytest.mark.parametrize("seed", range(8))
def test_inertia_is_within_five_percent_of_faiss(seed):
    rows = make_blobs(
        seed, row_count=(300, 6000)[seed % 2], feature_dim=48, blob_count=(1, 6, 10, 40)[seed // 2]
    )
    assert compute_inertia(rows, fit_kmeans(rows, 10)[1]) <= 1.05 * compute_inertia(
        rows, cluster_with_faiss(rows, 10)
    )


def test_inertia_on_real_tiles_is_within_five_percent_of_faiss(data_directory):
    for name in ("valid", "test"):
        rows = torch.from_numpy(np.load(data_directory / "colon-tiles" / f"{name}.npy")).float()
        assert compute_inertia(rows, fit_kmeans(rows, 10)[1]) <= 1.05 * compute_inertia(
            rows, cluster_with_faiss(rows, 10)
        )


@pytest.mark.parametrize(
    ("row_count", "distinct_count", "expected_count"),
    [(1, 1, 1), (3, 3, 3), (50, 1, 1), (50, 4, 4), (3000, 3000, 10)],
)
def test_centers_are_cluster_means_and_no_cluster_is_empty(row_count, distinct_count, expected_count):
    rows = make_blobs(0, distinct_count, 8, 5)[torch.arange(row_count) % distinct_count]
    centers, assignments = fit_kmeans(rows, 10)
    assert len(centers) == expected_count
    torch.testing.assert_close(
        centers, torch.stack([rows[assignments == index].mean(0) for index in range(expected_count)])
    )


@pytest.mark.parametrize("zero_column_count", [0, 40])
def test_results_are_invariant_to_row_order(zero_column_count):
    rows = make_blobs(1, 3000, 64, 1)
    rows[:, :zero_column_count] = 0
    order = torch.randperm(len(rows))
    assert torch.equal(rows[sample_row_indices(rows, 100)], rows[order][sample_row_indices(rows[order], 100)])
    assert torch.equal(fit_kmeans(rows, 10)[1][order], fit_kmeans(rows[order], 10)[1])


def test_rounding_to_float16_keeps_the_sample():
    rows = make_blobs(2, 3000, 64, 3)
    assert torch.equal(sample_row_indices(rows, 100), sample_row_indices(rows.half().float(), 100))


def test_batch_equals_separate_runs():
    generator = torch.Generator().manual_seed(0)
    matrices = [5 + torch.randn(size, 24, generator=generator) for size in (1, 2, 9, 10, 11, 40, 200)]
    matrices.append(matrices[2].repeat(3, 1))
    torch.testing.assert_close(fit_kmeans_batch(matrices, 10), [fit_kmeans(rows, 10) for rows in matrices])
