import pytest
import torch

from dyko.encoders import image
from tests.encoders import checkpoints


@pytest.fixture(autouse=True)
def _force_float32(monkeypatch):
    """Keep the comparisons with oracles exact on a processor that supports bfloat16."""
    monkeypatch.setattr(image, "select_inference_dtype", lambda device: torch.float32)


@pytest.fixture
def make_builtin_spec(tmp_path, monkeypatch):
    """A function that saves a small checkpoint of a built-in encoder, and returns its spec."""
    checkpoints.shrink_architectures(monkeypatch)

    def make_spec(name):
        return checkpoints.make_small_spec(name, checkpoints.save_builtin_checkpoint(name, tmp_path / name))

    return make_spec
