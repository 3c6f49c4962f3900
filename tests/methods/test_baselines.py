"""Properties of every baseline, with three classes and a tiny real text tower."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load, save
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dyko.classifier.method_support import check_method_support
from dyko.core.errors import InputError
from dyko.methods.base import FitContext, LabeledBags
from dyko.methods.baselines import BASELINES
from dyko.methods.tile_features import TileFeatures
from dyko.methods.training import GradientMethod
from tests.methods.helpers import FEATURE_DIM, make_dims, make_labeled_bags

# The expensive baselines need fewer updates on this task. Low learning rates need more at this dimension.
UPDATE_COUNTS = {
    "transmil": 78,
    "mico": 60,
    "rrtmil": 20,
    "wikg": 20,
    "dsmil": 1600,
    "focus": 400,
    "top": 150,
}


def create_baseline(name, knowledge, feature_dim=FEATURE_DIM, **settings):
    method_class = BASELINES[name]
    if name in UPDATE_COUNTS:
        settings.setdefault("updates", UPDATE_COUNTS[name])
    return method_class(make_dims(knowledge, feature_dim), method_class.settings_class(**settings))


@torch.no_grad()
def compute_accuracy(method, labeled):
    logits = torch.stack([method.eval()(bag) for bag in labeled.bags])
    return (logits.argmax(1) == torch.tensor(labeled.labels)).float().mean()


@pytest.fixture(scope="module", params=BASELINES)
def fitted_baseline(request, knowledge):
    """A fitted baseline, and test bags."""
    torch.manual_seed(0)
    name, descriptions = request.param, knowledge.tower.encode_texts(knowledge.descriptions)
    # Only the zero-shot baseline gets signals that the descriptions predict.
    signals = descriptions - descriptions.mean(0) if name == "mi-zero" else torch.randn(3, FEATURE_DIM)
    method = create_baseline(name, knowledge)
    method.fit(FitContext(make_labeled_bags(F.normalize(signals), 4), knowledge))
    return method.eval(), make_labeled_bags(F.normalize(signals), 10)


def test_learns_a_planted_signal(fitted_baseline):
    assert compute_accuracy(*fitted_baseline) >= 0.9


@torch.no_grad()
def test_stored_tensors_reproduce_the_logits(fitted_baseline):
    method, test = fitted_baseline
    serialized = save({key: tensor.contiguous() for key, tensor in method.export_tensors().items()})
    restored = type(method).create(method.dims, method.settings).eval()
    restored.import_tensors(load(serialized))
    assert torch.equal(restored(test.bags[0]), method(test.bags[0]))


@pytest.mark.parametrize(("tile_count", "value"), [(1, 1.0), (2, 0.0), (70, 1.0)])
def test_one_tile_or_equal_tiles_give_finite_logits(fitted_baseline, tile_count, value):
    (method, _), tiles = fitted_baseline, TileFeatures(torch.full((tile_count, FEATURE_DIM), value))
    logits, attention = method(tiles), method.compute_attention(tiles)
    assert logits.shape == (3,)
    assert logits.isfinite().all()
    if attention is not None:
        assert attention.shape == (tile_count,)
        assert attention.sum().item() == pytest.approx(1)


class MaxTensorSizeRecorder(TorchDispatchMode):
    max_size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        sizes = [leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
        self.max_size = max([self.max_size, *sizes])
        return result


def measure_memory(method, tile_count):
    """Return the element counts of a training pass's largest tensor, and of all tensors saved for backward.

    Fake tensors have shapes but no values, so any copy to the host also raises an error.
    """
    saved_sizes = []
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved_sizes.append(tensor.numel()), lambda _: None
    )
    with FakeTensorMode(allow_non_fake_inputs=True), MaxTensorSizeRecorder() as recorder, hooks:
        tiles, label = TileFeatures(torch.empty(tile_count, FEATURE_DIM)), torch.zeros((), dtype=torch.long)
        method.compute_loss(tiles, label) if isinstance(method, GradientMethod) else method(tiles)
    return torch.tensor([recorder.max_size, sum(saved_sizes)])


def test_memory_is_linear_in_the_tile_count(fitted_baseline):
    method = copy.deepcopy(fitted_baseline[0])
    assert (measure_memory(method, 50_000) <= 4.2 * measure_memory(method, 12_500)).all()


@pytest.mark.parametrize("name", BASELINES)
def test_fits_one_tile_per_class_with_validation(name, knowledge):
    labeled = LabeledBags([TileFeatures(torch.randn(1, FEATURE_DIM)) for _ in range(3)], [0, 1, 2])
    settings = {"updates": 2} if issubclass(BASELINES[name], GradientMethod) else {}
    method = create_baseline(name, knowledge, **settings)
    method.fit(FitContext(labeled, knowledge, validation=labeled))
    assert all(tensor.isfinite().all() for tensor in method.state_dict().values())


@pytest.mark.parametrize(
    "name", [name for name in BASELINES if BASELINES[name].text_requirement == "required"]
)
def test_feature_dim_may_differ_from_unaligned_text_dim(name, knowledge):
    labeled = make_labeled_bags(F.normalize(torch.randn(3, 48)), 4)
    method = create_baseline(name, knowledge, feature_dim=48)
    method.fit(FitContext(labeled, replace(knowledge, aligned=False)))
    assert compute_accuracy(method, labeled) >= 0.9


@pytest.mark.parametrize("name", [name for name in BASELINES if BASELINES[name].uses_bank])
def test_bank_of_example_tissue_is_refused(name, knowledge):
    with_examples = replace(knowledge, bank=replace(knowledge.bank, kind="examples"))
    with pytest.raises(InputError, match="bank of phrases"):
        check_method_support(name, BASELINES[name], with_examples)
