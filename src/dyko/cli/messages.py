"""Terminal output. Lower layers name Python parameters in backticks; here they become flags."""

import logging
import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any

from dyko.core.errors import render_parameters

# Of the running command, by parameter name or `name=False`. Global, because worker threads log too.
_flags: dict[str, str] = {}


def set_command_parameters(parameters: Iterable[Any]) -> None:
    """Make `render_flags` use the spelling of `parameters`, the running command's options and arguments."""
    _flags.clear()
    for parameter in parameters:
        if parameter.param_type_name == "argument":
            _flags[parameter.name] = (parameter.metavar or parameter.name).upper().removesuffix("...")
        else:
            _flags[parameter.name] = parameter.opts[0]
        if parameter.secondary_opts:
            _flags[f"{parameter.name}=False"] = parameter.secondary_opts[0]


def render_flags(message: str) -> str:
    """Replace the running command's backticked parameters in `message`: `max_tiles` becomes --max-tiles."""
    for name, flag in _flags.items():
        if name.endswith("=False"):
            message = message.replace(f"`{name}`", flag)
    return render_parameters(message, _flags)


def format_status_counts(statuses: Iterable[str]) -> str:
    """Count `statuses`, the most frequent first, as in '3 done, 1 failed'."""
    return ", ".join(f"{count} {status}" for status, count in Counter(statuses).most_common())


class StderrHandler(logging.Handler):
    """Prints records to the current `sys.stderr`, which a progress bar replaces to keep lines above it."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            prefix = "Warning: "
        else:
            prefix = "Debug: " if record.levelno < logging.INFO else ""
        print(prefix + render_flags(self.format(record)), file=sys.stderr)
