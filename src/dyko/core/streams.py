"""Scheduling on CUDA streams. On other devices these functions do nothing."""

import os
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch
from torch import Tensor

CUDA_PIPELINE_VARIABLE = "DYKO_CUDA_PIPELINE"


def uses_cuda_pipeline(device: torch.device) -> bool:
    """Return whether the user opted in, for `device`, to the CUDA code that has not been run on a GPU."""
    return device.type == "cuda" and os.environ.get(CUDA_PIPELINE_VARIABLE) == "1"


class HostCopy:
    """A copy of `tensor` to the host, queued on the current stream."""

    def __init__(self, tensor: Tensor) -> None:
        is_asynchronous = uses_cuda_pipeline(tensor.device)
        self._tensor = tensor.to("cpu", non_blocking=is_asynchronous)
        # The default synchronization spins, which would take a core from the readers.
        self._event = torch.cuda.Event(blocking=True) if is_asynchronous else None
        if self._event:
            self._event.record(torch.cuda.current_stream(tensor.device))

    def get_result(self) -> Tensor:
        """Wait for the copy, and so for all earlier work on its stream."""
        if self._event:
            self._event.synchronize()
        return self._tensor


def use_input_stream(device: torch.device) -> AbstractContextManager[object]:
    """Return a context in which work on `device` overlaps with that of the default stream."""
    return torch.cuda.stream(_get_input_stream(device)) if device.type == "cuda" else nullcontext()


@cache
def _get_input_stream(device: torch.device) -> torch.cuda.Stream:
    """Return one stream for all threads, since the allocator keeps a memory pool for each stream."""
    return torch.cuda.Stream(device, priority=-1)
