"""Random numbers that belong to one fit. PyTorch's global generator is shared by all threads."""

from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

_generator_lookup: ContextVar[Callable[[str], torch.Generator] | None] = ContextVar("lookup", default=None)


@contextmanager
def seed_thread(seed: int) -> Generator[None]:
    """Make `get_generator` return private generators that start from `seed`, in this thread only."""
    with _generator_lookup.set(cache(lambda device_type: torch.Generator(device_type).manual_seed(seed))):
        yield


def get_generator(device: torch.device | None = None) -> torch.Generator | None:
    """Return this thread's generator for `device` (default: the CPU), or None outside `seed_thread`."""
    lookup = _generator_lookup.get()
    device_type = "cpu" if device is None else device.type
    return None if lookup is None or device_type == "meta" else lookup(device_type)


class SeededDropout(nn.Module):
    """Dropout that uses `get_generator`. `nn.Dropout` accepts no generator."""

    def __init__(self, probability: float) -> None:
        super().__init__()
        self.probability = probability

    def forward(self, rows: Tensor) -> Tensor:
        if not self.training or not self.probability:
            return rows
        return rows * _sample_dropout_scales(rows, self.probability)


def _sample_dropout_scales(rows: Tensor, probability: float) -> Tensor:
    mask = torch.empty_like(rows).bernoulli_(1 - probability, generator=get_generator(rows.device))
    return mask.div_(1 - probability)


@contextmanager
def redirect_random_operators() -> Generator[None]:
    """Pass `get_generator` to every random operator that this thread calls without a generator."""
    # The mode's own `with` statement also sets process-wide flags, which concurrent fits would corrupt.
    _push_mode(_GeneratorMode())  # type: ignore[no-untyped-call]
    try:
        yield
    finally:
        _pop_mode()


class _GeneratorMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True imports the compiler, which would add a second to loading a model

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.native_dropout.default and args[2] is not False:  # dropout on a GPU
            scales = _sample_dropout_scales(args[0], args[1])
            return args[0] * scales, scales.bool()
        overload = _find_generator_overload(func)
        if overload is None or any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values())):
            return func(*args, **kwargs)
        device = kwargs.get("device") or next((arg.device for arg in args if isinstance(arg, Tensor)), None)
        return overload(*args, **kwargs | {"generator": get_generator(device)})


@cache
def _find_generator_overload(operator: OpOverload) -> OpOverload | None:
    """Return the overload that takes the arguments of `operator` and a generator, if there is one."""

    def get_signature(overload: OpOverload) -> dict[str, str]:
        return {argument.name: str(argument.type) for argument in overload._schema.arguments}

    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return None
    expected, packet = get_signature(operator) | {"generator": "Optional[Generator]"}, operator.overloadpacket
    overloads = (getattr(packet, name) for name in packet.overloads())
    return next((overload for overload in overloads if get_signature(overload) == expected), None)
