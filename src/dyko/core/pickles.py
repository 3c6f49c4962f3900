"""Restricted loading of `torch.save` files: no code runs, and only tensors and containers are built."""

import pickle
import pickletools
import re
import threading
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from dyko.core.errors import InputError

# PyTorch allows more, but with `bytearray` or a conversion a tiny file can exhaust the memory.
_ALLOWED_GLOBALS = re.compile(
    r"torch\._utils _rebuild_(tensor_v\d|parameter)|torch(\.storage|\.cuda)? (\w+Storage|Size|[a-z]\w+)"
    r"|collections OrderedDict|_codecs encode|numpy[\w.]* \w+"
)
_LEGACY_SIGNATURE = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)
_safe_globals_lock = threading.Lock()  # PyTorch's allowlist is shared by the whole process


def load_torch_file(path: Path, *, mmap: bool, placeholders: Sequence[tuple[type, str]] = ()) -> Any:
    """Load `path`, or raise `UnpicklingError` if it references a global outside the allowlist.

    A NumPy global loads only if `placeholders` pairs a substitute class with its qualified name.
    """
    with path.open("rb") as file:
        if file.read(len(_LEGACY_SIGNATURE)) == _LEGACY_SIGNATURE:
            raise InputError(
                f"{path} has the legacy format from before PyTorch 1.6, which PyTorch cannot load safely. "
                "If you trust the file, convert it with "
                "torch.save(torch.load(path, weights_only=False), new_path)."
            )
    if not all(map(_ALLOWED_GLOBALS.fullmatch, _list_pickled_globals(path))):
        raise pickle.UnpicklingError
    with _safe_globals_lock, torch.serialization.safe_globals(list(placeholders)):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)


def _list_pickled_globals(path: Path) -> Iterator[str]:
    """Yield the functions and classes that loading `path` would call."""
    with zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            if member.lower().endswith(".pkl"):
                operations = pickletools.genops(archive.read(member))
                yield from (str(name) for opcode, name, _ in operations if opcode.name == "GLOBAL")
