"""The closed-form components of the default method."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.linalg
import torch
from sklearn.linear_model import Ridge

from dyko.knowledge.bank import ConceptBank
from dyko.methods.base import LabeledBags
from dyko.methods.dyko.kernel import compute_bag_kernel
from dyko.methods.dyko.prototype_contrast import compute_contrast_kernel, compute_contrasts
from dyko.methods.dyko.ridge import (
    compute_sample_weights,
    create_holdout_masks,
    fit_calibrated_ridge,
    solve_kernel_ridge,
)
from dyko.methods.dyko.settings import DEFAULT_SETTINGS
from dyko.methods.dyko.tissue_metric import fit_tissue_metric
from dyko.methods.tile_features import BagSummary, TileFeatures, stack_partitions


def make_summaries(tile_stds, slide_stds, bag_count=60):
    """Summarize Gaussian bags with the given standard deviations within and between slides."""
    return [
        TileFeatures(
            tile_stds * torch.randn(64, len(tile_stds)) + slide_stds * torch.randn(len(tile_stds))
        ).get_summary(2)
        for _ in range(bag_count)
    ]


def test_dual_solution_equals_weighted_ridge_regression():
    points, labels = torch.randn(9, 5, dtype=torch.float64), [0, 0, 0, 0, 0, 1, 1, 2, 2]
    targets, weights = (
        torch.eye(3, dtype=torch.float64)[labels],
        9 * compute_sample_weights(LabeledBags([], labels)),
    )
    dual, bias = solve_kernel_ridge(points @ points.T, targets, weights, 0.5)
    oracle = Ridge(0.5).fit(points, targets, sample_weight=weights)
    np.testing.assert_allclose(dual.T @ points, oracle.coef_, atol=1e-6)
    np.testing.assert_allclose(bias, oracle.intercept_, atol=1e-6)


@pytest.mark.parametrize("rare_count", [1, 3])
def test_rare_class_is_not_outvoted(rare_count):
    recalls = []
    for _ in range(20):
        labels = torch.tensor([0] * 12 + [1] * rare_count + [0, 1] * 50)
        points = torch.nn.functional.normalize(torch.randn(len(labels), 100) + 0.35 * (labels[:, None] - 0.5))
        count = 12 + rare_count
        kernel, training = points @ points[:count].T, LabeledBags([], labels[:count].tolist())
        dual, bias, _, _ = fit_calibrated_ridge(kernel[:count], torch.zeros(count, 2), training)
        calls = (kernel[count:] @ dual + bias).argmax(1)
        recalls.append([1 - calls[::2].float().mean(), calls[1::2].float().mean()])
    assert np.mean(recalls, 0).min() > 0.55


def test_sample_weights_balance_classes_and_patients():
    weights = compute_sample_weights(LabeledBags([], [0, 0, 0, 1], ["a", "a", "b", "c"]))
    assert weights.tolist() == [0.125, 0.125, 0.25, 0.5]


def test_folds_group_patients_and_retain_every_class_for_training():
    labels, patients = [0, 0, 1, 0, 1, 1, 0], ["a", "a", "a", "b", "c", "d", "e"]
    masks = create_holdout_masks(LabeledBags([], labels, patients), 4)
    assert masks.sum(0).tolist() == [1] * 7
    assert all(len(set(mask[:3].tolist())) == 1 for mask in masks)
    assert not len(create_holdout_masks(LabeledBags([], [0, 1]), 4))


def test_contrast_is_the_shift_invariant_root_of_the_prototype_covariance():
    features, identity = torch.randn(200, 6, dtype=torch.float64), torch.eye(6, dtype=torch.float64)
    partition = TileFeatures(features).get_partition(10)
    root = scipy.linalg.sqrtm(np.cov(partition.prototypes.T, aweights=partition.fractions))
    rows = compute_contrasts(stack_partitions([partition]), identity, partition.mean, 0)
    np.testing.assert_allclose(rows[0].T @ rows[0], root / np.linalg.norm(root), atol=2e-3)

    shifted = replace(partition, prototypes=partition.prototypes + 5, mean=partition.mean + 5)
    torch.testing.assert_close(
        compute_contrasts(stack_partitions([shifted]), identity, partition.mean, 0), rows
    )


def test_contrast_kernel_is_the_inner_product_of_scatter_matrices():
    left, right = torch.randn(3, 4, 6), torch.randn(5, 2, 6)
    expected = (left.mT @ left).flatten(1) @ (right.mT @ right).flatten(1).T
    torch.testing.assert_close(compute_contrast_kernel(left, right), expected)


def test_bag_kernel_is_positive_semidefinite_with_unit_diagonal():
    kernel = compute_bag_kernel(make_summaries(torch.ones(8), torch.ones(8), 12))
    torch.testing.assert_close(kernel.diagonal(), torch.ones(12), atol=1e-3, rtol=0)
    assert torch.linalg.eigvalsh(kernel).min() > -1e-5


@pytest.mark.parametrize(("slide_count", "min_ratio", "max_ratio"), [(1, 0.9, 1.05), (1000, 0, 0.4)])
def test_stain_direction_shrinks_with_the_slide_count_of_the_bank(slide_count, min_ratio, max_ratio):
    bank = ConceptBank(
        torch.eye(4),
        "examples",
        slide_count=slide_count,
        within_covariance=torch.eye(4),
        between_covariance=torch.diag(torch.tensor([1.0, 0, 0, 0])),
    )
    norms = fit_tissue_metric(make_summaries(torch.ones(4), 3 * torch.ones(4)), bank, DEFAULT_SETTINGS).norm(
        dim=1
    )
    assert min_ratio < norms[0] / norms[1] < max_ratio


def test_metric_favors_tile_variance_only_where_slides_do_not_vary_alike():
    tile_stds = torch.logspace(0, 1, 20)

    def compute_norm_ratio(slide_stds):
        norms = fit_tissue_metric(make_summaries(tile_stds, slide_stds), None, DEFAULT_SETTINGS).norm(dim=1)
        return norms[-1] / norms[0]

    assert compute_norm_ratio(torch.full((20,), 50)) > 3
    assert compute_norm_ratio(10 * tile_stds) == pytest.approx(1, abs=0.3)


def test_summary_keeps_a_rare_tile_and_ignores_tile_order():
    features = torch.randn(3000, 16)
    features[:, 0] *= 10  # the rare tile is nearer to the mean than many common ones
    features[7, 1:5] = 5
    summary = TileFeatures(features).get_summary(10)
    assert (torch.cat([summary.sample, summary.outliers]) == features[7]).all(1).any()
    shuffled = BagSummary.from_tensors(TileFeatures(features.flip(0)).get_summary(10).to_tensors())
    torch.testing.assert_close((shuffled.sample, shuffled.outliers), (summary.sample, summary.outliers))
