"""Small inputs and quick fits for the tests of all methods."""

import torch

from dyko.methods.base import FitContext, LabeledBags, ModelDims
from dyko.methods.registry import resolve_method
from dyko.methods.tile_features import TileFeatures

CPU = torch.device("cpu")
FEATURE_DIM = 32  # that of the `knowledge` fixture


def make_labeled_bags(signals, bags_per_class):
    """Return bags of noise in which every second tile is shifted along its class's row of `signals`."""
    labels = list(range(len(signals))) * bags_per_class
    bags = [0.2 * torch.randn(4 + index % 5, signals.shape[1]) for index in range(len(labels))]
    for bag, label in zip(bags, labels, strict=True):
        bag[::2] += 4 * signals[label]
    return LabeledBags([TileFeatures(bag) for bag in bags], labels)


def make_dims(knowledge, feature_dim=FEATURE_DIM, **fields):
    return ModelDims(
        feature_dim=feature_dim,
        class_count=3,
        text_dim=FEATURE_DIM,
        concept_count=len(knowledge.bank.names),
        concept_dim=FEATURE_DIM,
        **fields,
    )


def fit_briefly(name, training, knowledge, seed=0):
    """Fit the method `name` with two updates, and with DyKo's tile sampling in use."""
    method_class, defaults = resolve_method(name)
    overrides = {"updates": 2, "consistency_tiles": 2}
    settings = defaults.model_copy(
        update={key: overrides[key] for key in overrides if hasattr(defaults, key)}
    )
    dims, context = make_dims(knowledge, text_aligned=True), FitContext(training, knowledge)
    return method_class.create_fitted(dims, settings, context, seed=seed, device=CPU)


def perturb_parameters(module, std):
    """Convert `module` to float64 and add noise, because parameters at zero would hide errors."""
    for parameter in module.double().parameters():
        parameter.data += std * torch.randn_like(parameter)
    return module
