"""The optimized baselines against literal implementations of the published equations."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.testing import assert_close

from dyko.core.records import Record
from dyko.methods.base import FitContext, LabeledBags, ModelDims
from dyko.methods.baselines import rrtmil, text_attention, transmil, wikg
from dyko.methods.baselines.attention_pooling import Clam, ClamSettings
from dyko.methods.baselines.mean_pooling import LinearProbe
from dyko.methods.baselines.optimizers import LookaheadRAdam
from dyko.methods.tile_features import TileFeatures
from tests.methods.helpers import perturb_parameters


def split_heads(rows):
    return rows.unflatten(-1, (8, 64)).transpose(-2, -3)


def create_frozen_layer(layer_class):
    """Return a layer whose biases are nonzero, so that padding affects its output."""
    return perturb_parameters(layer_class(), 0.03).eval().requires_grad_(False)


@pytest.mark.parametrize("class_count", [2, 3])
def test_probe_equals_logistic_regression_on_standardized_means(class_count):
    bags, labels = (
        [3 * torch.randn(5, 6) + 1 for _ in range(20)],
        [index % class_count for index in range(12)],
    )
    means = np.stack([bag.mean(0).double() for bag in bags])
    oracle = make_pipeline(StandardScaler(), LogisticRegression(alpha=1)).fit(means[:12], labels)
    probe = LinearProbe(ModelDims(feature_dim=6, class_count=class_count), Record())
    probe.fit(FitContext(LabeledBags([TileFeatures(bag) for bag in bags[:12]], labels)))
    actual = np.stack([probe(TileFeatures(bag)).softmax(0) for bag in bags[12:]])
    np.testing.assert_allclose(actual, oracle.predict_proba(means[12:]), atol=1e-5)


def test_optimizer_equals_radam_with_lookahead():
    actual, expected = (torch.nn.Parameter(torch.linspace(-2, 2, 6).double()) for _ in range(2))
    optimizers = LookaheadRAdam([actual], 0.01, 0), torch.optim.RAdam([expected], 0.01)
    slow_weight = expected.data.clone()
    for step in range(1, 21):
        for weight, optimizer in zip((actual, expected), optimizers, strict=True):
            weight.grad = weight.data**3 + math.sin(step)
            optimizer.step()
        if step % 6 == 0:
            slow_weight = (slow_weight + expected.data) / 2
            expected.data.copy_(slow_weight)
        assert_close(actual, expected)


@pytest.mark.parametrize("token_count", [2, 50, 256, 301])
def test_nystrom_layer_equals_the_padded_form(token_count):
    layer, rows = create_frozen_layer(transmil.NystromLayer), torch.randn(token_count, 512).double()
    norm, linear = layer.qkv_projection
    q, k, v = map(split_heads, linear(F.pad(norm(rows), (0, 0, -token_count % 256, 0))).chunk(3, 1))
    q = q / 8
    q_landmarks, k_landmarks = (projection.unflatten(1, (256, -1)).mean(2) for projection in (q, k))
    a, identity = (q_landmarks @ k_landmarks.mT).softmax(2), torch.eye(256)
    z = a.mT / (a.sum(2).max() * a.sum(1).max())
    for _ in range(6):
        az = a @ z
        z = z @ (13 * identity - az @ (15 * identity - az @ (7 * identity - az))) / 4
    attended = (q @ k_landmarks.mT).softmax(2) @ z @ ((q_landmarks @ k.mT).softmax(2) @ v)
    attended += F.conv2d(v, layer.convolution.kernels[:, None, :, None], padding=(16, 0), groups=8)
    expected = rows + layer.output(attended.transpose(0, 1).flatten(1))[-token_count:]
    assert_close(layer(rows, token_count), expected)
    assert_close(layer(rows, 1), expected[:1])


def test_position_encoding_equals_three_convolutions():
    encoding, grid = create_frozen_layer(transmil.PyramidPositionEncoding), torch.randn(5, 5, 512).double()
    image = grid.permute(2, 0, 1)
    outputs = [
        F.conv2d(image, layer.weight, layer.bias, padding="same", groups=512) for layer in encoding.children()
    ]
    assert_close(encoding(grid), (image + sum(outputs)).flatten(1).T)


def compute_regional_attention(block, regions, kernels=None):
    q, k, v = (split_heads(layer(regions)) for layer in (block.query, block.key, block.value))
    scores = q @ k.mT / 8
    if kernels is not None:
        scores += F.conv2d(scores, kernels[:, None, :, None], padding=(7, 0), groups=8)
    return block.output((scores.softmax(3) @ v).transpose(1, 2).flatten(2))


def compute_cross_region_attention(block, regions):
    scores = torch.einsum("rpw,kw->krp", regions, block.phi)
    summaries = compute_regional_attention(block, torch.einsum("krp,rpw->krw", scores.softmax(2), regions))
    low, high = scores.aminmax(dim=2, keepdim=True)
    return torch.einsum("krp,krw->rpw", scores.softmax(0) * (scores - low) / (high - low + 1e-8), summaries)


@pytest.mark.parametrize("tile_count", [1, 64, 65, 300])
def test_rrtmil_blocks_equal_the_padded_form(tile_count):
    rows, side = torch.randn(tile_count, 512).double(), math.ceil(math.ceil(tile_count**0.5) / 8)
    grid = torch.arange(64 * side**2).view(8 * side, 8 * side)
    indices = torch.stack([region.flatten() for band in grid.split(side) for region in band.split(side, 1)])
    regional = create_frozen_layer(rrtmil.RegionalAttention)
    cross_region = create_frozen_layer(rrtmil.CrossRegionAttention)
    oracles = {
        regional: lambda regions: compute_regional_attention(regional, regions, regional.convolution.kernels),
        cross_region: lambda regions: compute_cross_region_attention(cross_region, regions),
    }
    for block, oracle in oracles.items():
        padded = F.pad(block.norm(rows), (0, 0, 0, grid.numel() - tile_count))
        padded[indices] = oracle(padded[indices])
        assert_close(block(rows), rows + padded[:tile_count])


def test_blockwise_wikg_messages_equal_the_full_graph():
    heads, tails = torch.randn(2, wikg.BLOCK_ROW_COUNT + 9, 512).double() / 4
    scores, indices = (heads @ tails.T / 512**0.5).topk(6)
    p, neighbors = scores.softmax(1)[..., None], tails[indices]
    gates = (heads[:, None] + p * neighbors + (1 - p) * heads[:, None]).tanh()
    weights = torch.einsum("ijw,ijw->ij", neighbors, gates).softmax(1)
    assert_close(wikg.compute_messages(heads, tails), torch.einsum("ij,ijw->iw", weights, neighbors))


@pytest.mark.parametrize("subtyping", [True, False])
def test_clam_instance_loss_equals_the_smooth_svm_loss(subtyping):
    model = Clam(ModelDims(feature_dim=4, class_count=3), ClamSettings(subtyping=subtyping))
    rows, attention = torch.randn(20, 512), torch.arange(20.0)
    outputs = model.instance_heads(rows).view(20, 2, 3)

    def compute_svm_loss(scores, target):
        return ((scores + 1 - torch.eye(2)[target]).logsumexp(1) - scores[:, target]).mean()

    in_class = (compute_svm_loss(outputs[-8:, :, 1], 1) + compute_svm_loss(outputs[:8, :, 1], 0)) / 2
    out_of_class = compute_svm_loss(outputs[-8:, :, 0], 0) + compute_svm_loss(outputs[-8:, :, 2], 0)
    expected = (in_class + out_of_class) / 3 if subtyping else in_class
    assert_close(model.compute_instance_loss(rows, attention, torch.tensor(1)), expected)


def test_focus_masks_duplicates_except_the_first_row_of_each_window():
    rows = torch.eye(3)[[0, 0, 1, 1, 1, 0, 2, 2, 2, 2]]
    assert (~text_attention.compute_duplicate_mask(rows)).nonzero().flatten().tolist() == [0, 2, 5, 6, 8]


def test_focus_selects_the_most_relevant_rows_in_order():
    rows = torch.tensor([1.0, 9, 2, 7, 3, 1, 1, 4, 1, 8]).diag()
    assert text_attention.select_relevant_indices(rows, torch.ones(2, 10), 3).tolist() == [1, 3, 9]
