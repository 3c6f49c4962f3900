"""The fast form against a literal implementation of the equations, in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from benchmarks.dense import DenseDyKo, compute_semantic_rows
from dyko import Classifier
from dyko.methods.base import ModelDims
from dyko.methods.dyko.paper import PaperDyKo
from dyko.methods.dyko.settings import PaperSettings
from dyko.methods.tile_features import TileFeatures
from tests.bags import make_planted_bags
from tests.methods.helpers import perturb_parameters

TOLERANCE = {"rtol": 1e-8, "atol": 1e-10}
# (tile_count, distinct_count)
BAG_SIZES = [(1, 1), (2, 2), (5, 5), (30, 1), (30, 4), (40, 40), (200, 150), (1500, 1500)]


def make_tiles(tile_count, distinct_count, feature_dim):
    distinct_rows = torch.randn(distinct_count, feature_dim, dtype=torch.float64) + 0.5
    return TileFeatures(distinct_rows[torch.arange(tile_count) % distinct_count])


def convert_parameters(dense, get_tensor):
    """Return `get_tensor` of each parameter of `dense`, under the fast form's parameter names."""
    tensors = {"learned_queries": get_tensor(dense.queries)}
    for name, adapter in (("adapter", dense.tile_adapter), ("retriever.adapter", dense.concept_adapter)):
        tensors[f"{name}.down"] = get_tensor(adapter.down.weight)
        tensors[f"{name}.up"] = get_tensor(adapter.up.weight).T
    layers = {"head": dense.head}
    for name, head in zip(("visual_head", "semantic_head"), dense.consistency_heads, strict=True):
        layers |= {f"consistency.{name}.{index}": head[index] for index in (0, 2)}
    for index, layer in enumerate(dense.attention_layers):
        layers[f"dsca.{index}.output"] = layer.out_proj
        weights, biases = get_tensor(layer.in_proj_weight).chunk(3), get_tensor(layer.in_proj_bias).chunk(3)
        for name, weight, bias in zip(("query", "key", "value"), weights, biases, strict=True):
            tensors |= {f"dsca.{index}.{name}.weight": weight, f"dsca.{index}.{name}.bias": bias}
    for name, layer in layers.items():
        tensors |= {f"{name}.weight": get_tensor(layer.weight), f"{name}.bias": get_tensor(layer.bias)}
    return tensors


def make_model_pair(seed, **ablations):
    """Return a fast and a dense model with random settings and equal parameters."""
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    head_count, class_count = int(rng.choice([1, 2, 8])), int(rng.integers(2, 6))
    feature_dim = head_count * int(rng.integers(2, 7))
    settings = {
        "prototypes": int(rng.integers(2, 13)),
        "retrieved": int(rng.integers(1, 13)),
        "temperature": rng.uniform(0.05, 1),
        "consistency": rng.uniform(0.2, 2),
        "heads": head_count,
    }
    bank = F.normalize(torch.randn(rng.integers(1, 60), feature_dim, dtype=torch.float64))
    dense = perturb_parameters(DenseDyKo(bank, class_count, **settings), 0.1)
    fast = PaperDyKo(
        ModelDims(feature_dim=feature_dim, class_count=class_count),
        PaperSettings(**settings, **ablations, consistency_tiles=2000),
    ).double()
    fast.retriever.concepts, fast.references = bank, torch.randn_like(fast.references)
    weights = convert_parameters(dense, lambda parameter: parameter.data)
    for name, parameter in fast.named_parameters():
        parameter.data = weights[name].clone()
    return fast, dense


@pytest.mark.parametrize("seed", range(40))
def test_logits_and_gradients_equal_the_dense_form(seed):
    fast, dense = make_model_pair(seed)
    tiles, label = (
        make_tiles(*BAG_SIZES[seed % len(BAG_SIZES)], fast.dims.feature_dim),
        torch.tensor(seed % 2),
    )
    assignments = tiles.get_partition(fast.settings.prototypes).assignments

    assert_close(fast(tiles), dense(tiles.features, assignments), **TOLERANCE)
    losses = fast.compute_loss(tiles, label), dense.compute_loss(tiles.features, label, assignments)
    assert_close(*losses, **TOLERANCE)
    sum(losses).backward()
    expected = convert_parameters(dense, lambda parameter: parameter.grad)
    for name, parameter in fast.named_parameters():
        assert_close(parameter.grad, expected[name], **TOLERANCE, msg=name)


def test_ablations_remove_their_component():
    without_dsca, dense = make_model_pair(3, dsca=False)
    tiles = make_tiles(50, 50, without_dsca.dims.feature_dim)
    assignments = tiles.get_partition(without_dsca.settings.prototypes).assignments
    visual, semantic = dense.compute_streams(tiles.features, assignments)
    assert_close(without_dsca(tiles), dense.head(visual.mean(0) + semantic.mean(0)), **TOLERANCE)

    without_waki, _ = make_model_pair(3, waki=False)
    attended = dense.attention_layers[0](dense.queries, visual, visual)[0]
    assert_close(without_waki(tiles), dense.head(attended.mean(0)), **TOLERANCE)


def compute_dense_default_logits(model, features, assignments):
    """Apply the default method's readout to its two streams, with every row materialized."""
    settings, readout, centered = model.settings, model.readout, features - model.center
    visual, bank = model.adapter(centered), model.retriever.concepts
    frozen = centered @ readout.metric, bank @ readout.metric
    adapted = visual, model.retriever.adapter(bank)
    semantic = compute_semantic_rows(frozen, adapted, assignments, settings.retrieved, settings.temperature)
    head_masks = settings.key_gain * F.one_hot(torch.arange(features.shape[1]) % settings.heads).T
    logits = readout.bias
    for index, rows in enumerate((visual, semantic)):
        keys = rows * model.key_weights[index] / model.stream_stds[index]
        scores = torch.einsum("cd,hd,nd->chn", model.compute_queries(), head_masks.double(), keys)
        offset = (scores.softmax(2) @ rows).mean((0, 1)) - readout.references[index]
        logits = logits + readout.directions[index] @ offset / (offset @ readout.metric).norm()
    return logits


@pytest.mark.parametrize(("tile_count", "distinct_count"), BAG_SIZES)
def test_default_method_equals_its_dense_form(tile_count, distinct_count):
    torch.manual_seed(tile_count)
    classifier = Classifier(
        contrast=False, heads=1 + tile_count % 3, updates=2, tile_attention=True, gate_bias=-99
    )
    classifier.fit(*make_planted_bags(class_count=3, shots=1))
    model, tiles = (
        perturb_parameters(classifier.state_.method, 0.1),
        make_tiles(tile_count, distinct_count, 16),
    )
    dense_logits = compute_dense_default_logits(model, tiles.features, tiles.get_partition(10).assignments)
    parameters = [*model.adapter.parameters(), *model.retriever.parameters()]
    parameters += [model.key_weights, model.learned_queries]
    results = [
        (logits, torch.autograd.grad(F.cross_entropy(logits, torch.tensor(1)), parameters))
        for logits in (model(tiles), dense_logits)
    ]
    assert_close(*results, rtol=1e-7, atol=1e-9)
