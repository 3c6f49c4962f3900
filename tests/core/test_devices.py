"""Device selection, with PyTorch's hardware queries replaced."""

import pytest
import torch

from dyko.core.devices import select_device, select_encoder_device
from dyko.core.errors import InputError


@pytest.fixture
def set_hardware(monkeypatch):
    def set_hardware(*, is_cuda_usable, has_mps):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: is_cuda_usable)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: has_mps)

    return set_hardware


@pytest.mark.parametrize(
    ("is_cuda_usable", "has_mps", "expected"),
    [(True, False, ("cuda", "cuda")), (False, False, ("cpu", "cpu")), (False, True, ("cpu", "mps"))],
)
def test_default_devices(set_hardware, is_cuda_usable, has_mps, expected):
    set_hardware(is_cuda_usable=is_cuda_usable, has_mps=has_mps)
    assert (select_device().type, select_encoder_device().type) == expected
    assert select_encoder_device("cpu").type == "cpu"


@pytest.mark.parametrize("name", ["cuda", "cuda:0", "mps"])
def test_unusable_device_is_rejected(set_hardware, name):
    set_hardware(is_cuda_usable=False, has_mps=False)
    with pytest.raises(InputError, match="Choose from: cpu"):
        select_encoder_device(name)
