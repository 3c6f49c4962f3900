"""The output of a command, as text or as JSON."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any

EXIT_PARTIAL_FAILURE = 1  # some slides failed, and the rest were done
EXIT_INVALID_INPUT = 2
EXIT_INTERNAL_ERROR = 70  # EX_SOFTWARE


@dataclass(frozen=True)
class CommandOutput:
    """What a command returns, instead of printing it.

    Attributes:
        data: The object that `--json` prints. Its keys are a public interface.
        report: The text that the user asked for, such as a table.
        summary: A closing line about what was done, which `--quiet` omits after a success.
        exit_code: The exit status.
    """

    data: Mapping[str, Any]
    report: str = ""
    summary: str = ""
    exit_code: int = 0

    def format_text(self, *, is_quiet: bool) -> str:
        summary = "" if is_quiet and not self.exit_code else self.summary
        return "\n".join(filter(None, (self.report, summary)))

    def format_json(self) -> str:
        return json.dumps(_convert_to_json_types(self.data), indent=2, allow_nan=False)


def get_exit_code(has_failures: object) -> int:
    """Return the exit status of a run that finished, given whether any slide failed."""
    return EXIT_PARTIAL_FAILURE if has_failures else 0


def _convert_to_json_types(value: Any) -> Any:
    """Convert a data frame in `value` to a list of rows, a path to a string, and NaN or infinity to None."""
    if is_dataclass(value):
        return {field.name: _convert_to_json_types(getattr(value, field.name)) for field in fields(value)}
    match value:
        case Mapping():
            return {str(key): _convert_to_json_types(item) for key, item in value.items()}
        case list() | tuple():
            return [_convert_to_json_types(item) for item in value]
        case Path():
            return str(value)
        case float() if not math.isfinite(value):
            return None
        case object(to_dict=convert_frame):  # pandas is not imported here
            return _convert_to_json_types(convert_frame("records"))
        case object(tolist=convert_array):
            return _convert_to_json_types(convert_array())
    return value
