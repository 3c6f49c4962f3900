"""The paths of a command's input: one path, several paths, or a text file that lists them."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from dyko.core.errors import InputError, format_truncated_list
from dyko.core.files import StrPath, require_path

type InputPaths = StrPath | Sequence[StrPath]

PATH_LIST_SUFFIX = ".txt"
MAX_PATH_LIST_BYTES = 2**26


def resolve_input_paths(source: InputPaths) -> list[Path]:
    """Return the paths that `source` names, which must all exist.

    A text file is a list of paths only if it is the sole input, because a shell pattern also matches notes.
    """
    paths = [require_path(path) for path in _list_arguments(source)]
    if len(paths) == 1 and paths[0].suffix.lower() == PATH_LIST_SUFFIX and paths[0].is_file():
        return _read_path_list(paths[0])
    return paths


def format_input_paths(source: InputPaths) -> str:
    """Return a name for `source` that can be the singular subject of a message."""
    paths = _list_arguments(source)
    return str(paths[0]) if len(paths) == 1 else f"the input ({format_truncated_list(paths, 3)})"


def _list_arguments(source: InputPaths) -> list[StrPath]:
    paths = list(source) if isinstance(source, Iterable) and not isinstance(source, str) else [source]
    if not paths:
        raise InputError("The input is an empty list. Give at least one path.")
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"The input has an item of type {type(path).__name__}, expected a path.")
    return paths


def _read_path_list(file: Path) -> list[Path]:
    """Read one path from each line of `file` that is neither blank nor a comment."""
    if file.stat().st_size > MAX_PATH_LIST_BYTES:
        raise InputError(f"{file} exceeds {MAX_PATH_LIST_BYTES:,} bytes, the limit for a list of paths.")
    lines = [line.strip() for line in file.read_text("utf-8-sig", "surrogateescape").split("\n")]
    entries = {number: line for number, line in enumerate(lines, 1) if line and not line.startswith("#")}
    if not entries:
        raise InputError(f"{file} lists no path. Write one path on each line.")
    paths = {number: os.path.expanduser(line) for number, line in entries.items()}  # noqa: PTH111 (never raises)
    if missing := [number for number, path in paths.items() if not Path(path).exists()]:
        listing = format_truncated_list(
            (f"{entries[number][:200]!r} (line {number})" for number in missing), 3
        )
        raise InputError(
            f"{file} lists paths that do not exist: {listing}. Write one path on each line, in UTF-8. "
            "A relative path starts at the working directory."
        )
    return [Path(path) for path in paths.values()]
