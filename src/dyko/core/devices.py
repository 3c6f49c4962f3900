"""Selection of the PyTorch device."""

import torch

from dyko.core.errors import InputError


def select_device(name: str | None = None) -> torch.device:
    """Return the device `name`, by default CUDA or else the CPU, for computations that need float64."""
    available = _list_device_names()
    if name is not None and name not in available:
        raise InputError(
            f"`device` is {name!r}, which is not available. Choose from: {', '.join(available)}."
        )
    name = name or available[0]
    return torch.device("cpu" if name == "mps" else name)  # Apple's GPUs have no float64


def select_encoder_device(name: str | None = None) -> torch.device:
    """Return the device `name`, by default the fastest one, for an image encoder."""
    device = select_device(name)
    return torch.device("mps") if (name or _list_device_names()[0]) == "mps" else device


def _list_device_names() -> list[str]:
    """Return the names of the usable devices, the fastest first."""
    # `device_count` also counts the GPUs that this build of PyTorch cannot initialize.
    if torch.cuda.is_available():
        return ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count())), "cpu"]
    return ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
