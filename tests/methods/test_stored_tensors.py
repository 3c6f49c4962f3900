"""The keys and shapes of a method's tensors in a model file."""

import pytest
import torch

from dyko.methods.base import ModelDims, TensorMismatchError
from dyko.methods.registry import BUILTIN_METHODS, resolve_method
from tests.methods.helpers import FEATURE_DIM, fit_briefly, make_dims, make_labeled_bags


def create_method(name, dims):
    method_class, settings = resolve_method(name)
    return method_class.create(dims, settings)


@pytest.mark.parametrize("name", BUILTIN_METHODS)
def test_every_tensor_of_a_builtin_method_has_a_declared_key(name, knowledge):
    # Unaligned text of another dimension creates every optional layer.
    method = create_method(name, make_dims(knowledge, feature_dim=48, concepts_aligned=False))
    declared_paths, modules = set(method.stored_keys.values()), dict(method.named_modules())
    for path in method.state_dict().keys() - declared_paths:
        layer_path = path.rpartition(".")[0]
        assert layer_path in declared_paths, path
        assert type(modules[layer_path]).__module__.startswith("torch.nn."), path
    assert len(method.export_tensors()) == len(method.state_dict())


def test_dims_use_their_version_1_field_names():
    stored = {"width": 1, "classes": 2, "text_width": 3, "concepts": 4, "concept_width": 5}
    stored |= {"aligned": True, "concepts_aligned": False}
    dims = ModelDims.parse(stored, "test")
    assert [getattr(dims, name) for name in ModelDims.model_fields] == list(stored.values())
    assert dims.model_dump() == stored


@pytest.fixture
def fitted_method(knowledge):
    return fit_briefly("dyko", make_labeled_bags(torch.eye(3, FEATURE_DIM), 2), knowledge)


@torch.no_grad()
def test_variable_length_buffers_are_restored(fitted_method):
    restored = type(fitted_method).create(fitted_method.dims, fitted_method.settings).eval()
    restored.import_tensors(fitted_method.export_tensors())
    assert len(restored.retriever.concepts) == 9
    tiles = make_labeled_bags(torch.eye(1, FEATURE_DIM), 1).bags[0]
    assert torch.equal(restored(tiles), fitted_method(tiles))


@pytest.mark.parametrize(
    ("key", "shape", "problem"),
    [
        ("method.readout.bias", (2,), "has shape (2,), expected (3,)"),
        ("method.waki.concepts", (9, 5), "has shape (9, 5), expected (9, 32)"),
        ("method.kept", (), "has shape (), expected (0,)"),
        ("method.centre", None, "is missing"),
        ("method.center", (32,), "is unexpected"),
    ],
)
def test_mismatch_names_the_stored_tensor(fitted_method, key, shape, problem):
    tensors = {f"method.{name}": tensor for name, tensor in fitted_method.export_tensors().items()}
    tensors["other.section"] = torch.zeros(1)
    if shape is None:
        del tensors[key]
    else:
        tensors[key] = torch.zeros(shape)
    with pytest.raises(TensorMismatchError) as raised:
        type(fitted_method).create(fitted_method.dims, fitted_method.settings).import_tensors(
            tensors, "method."
        )
    assert str(raised.value) == f"tensor '{key}' {problem}"
