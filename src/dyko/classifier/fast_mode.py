"""The evidence with which a fitted classifier guides the fast mode of embedding."""

import safetensors.torch
import torch

from dyko.classifier.estimator import Classifier
from dyko.classifier.explanation import FloatArray
from dyko.core.errors import InputError
from dyko.embedding.cache import compute_digest
from dyko.embedding.refinement import Features, Refinement
from dyko.methods.dyko.network import DyKoNetwork


def create_refinement(model: Classifier) -> Refinement:
    """Return the refinement that follows the tile evidence of the fitted `model`."""
    state = model.state_
    if not isinstance(state.method, DyKoNetwork):
        raise InputError("This model's method gives no evidence for each tile, which `fast` needs. Omit it.")

    def compute_evidence(features: Features) -> FloatArray:
        evidence = model.explain(features).evidence
        assert evidence is not None
        return evidence

    tensors = state.method.export_tensors() | ({} if state.projection is None else {"": state.projection})
    copies = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items()}
    return Refinement(compute_evidence, compute_digest(safetensors.torch.save(copies)))
