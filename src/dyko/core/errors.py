"""The exception for invalid input, and the formatting of messages."""

import re
from collections.abc import Iterable, Mapping
from importlib import import_module
from types import ModuleType

_PARAMETER_PATTERN = re.compile(r"`([A-Za-z_]\w*)`")


class InputError(ValueError):
    """The input is invalid. The message names the file or the parameter, the cause and the fix."""

    @property
    def parameters(self) -> tuple[str, ...]:
        """The parameter names that the message puts in backticks, in order and without duplicates."""
        return tuple(dict.fromkeys(_PARAMETER_PATTERN.findall(str(self))))


def render_parameters(message: str, flags: Mapping[str, str]) -> str:
    """Replace each backticked parameter name in `message` that is a key of `flags` with its value."""
    return _PARAMETER_PATTERN.sub(lambda match: flags.get(match[1], match[0]), message)


def format_truncated_list(items: Iterable[object], max_count: int = 5) -> str:
    """Join the first `max_count` of `items` and count the rest, as in 'a, b, c and 12 more'."""
    names = [str(item) for item in items]
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix


def import_extra(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise an `InputError` that says how to install the optional `extra`."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f'This needs the {extra} extra. In the dyko directory, run: pip install ".[{extra}]"'
        ) from error
