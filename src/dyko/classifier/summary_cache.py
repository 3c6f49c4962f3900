"""The disk cache of what is derived from a feature file: its profile, summaries and masks.

Each entry is a safetensors file whose metadata holds a key, which includes the digest of the features. An
entry with another key is a miss, and is overwritten, so the cache does not grow with each refit.
"""

import json
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from dyko.core.files import atomic_write, get_cache_directory
from dyko.embedding.cache import compute_digest
from dyko.methods.tile_features import SUMMARY_VERSION, BagSummary, Partition, TileFeatures

type Tensors = dict[str, Tensor]

DIRECTORY_NAME = ".dyko-summaries"
# Within this time of a write, another write may leave a file's timestamps unchanged.
TIMESTAMP_RESOLUTION_NS, COARSE_TIMESTAMP_RESOLUTION_NS = 20_000_000, 2_000_000_000


@cache
def get_dyko_version() -> str:
    return version("dyko")


def read_file_stamp(path: Path) -> str | None:
    """Return a string that changes whenever `path` does, or None if its status cannot guarantee that."""
    try:
        status = path.stat()
    except OSError:
        return None
    changed_ns = max(status.st_ctime_ns, status.st_mtime_ns)
    resolution = TIMESTAMP_RESOLUTION_NS if changed_ns % 10**7 else COARSE_TIMESTAMP_RESOLUTION_NS
    if path.is_dir() or time.time_ns() - changed_ns < resolution:
        return None
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


class SummaryCache:
    """The entries of the file at `path`: beside it, or in the cache directory if that is read-only."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self, entry_name: str, key: str) -> tuple[Any, Tensors] | None:
        """Return the JSON value and the memory-mapped tensors of `entry_name`, if it has `key`."""
        for path in self._list_entry_paths(entry_name):
            # A missing or corrupt entry is a miss.
            with (
                suppress(OSError, SafetensorError, TypeError, KeyError, ValueError),
                safe_open(path, "pt") as file,
            ):
                metadata = file.metadata()
                if metadata["key"] == _add_versions(key):
                    tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                    return json.loads(metadata["value"]), tensors
        return None

    def write(self, entry_name: str, key: str, tensors: Mapping[str, Tensor], value: Any = None) -> None:
        """Store `tensors` and the JSON `value` as `entry_name`, unless no directory is writable."""
        copies = {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}
        content = save(copies, {"key": _add_versions(key), "value": json.dumps(value)})
        beside_features, fallback = self._list_entry_paths(entry_name)
        is_writable = os.access(self._path.parent, os.W_OK)
        for path in (beside_features, fallback) if is_writable else (fallback,):
            with suppress(OSError):
                with atomic_write(Path(path)) as temporary_path:
                    if path == beside_features:  # an entry holds tiles, so it is as private as the file
                        temporary_path.chmod(self._path.stat().st_mode & 0o666 | 0o600)
                    temporary_path.write_bytes(content)
                return

    def read_or_compute(self, entry_name: str, key: str, compute: Callable[[], Tensors]) -> Tensors:
        """Return the tensors of `entry_name`. On a miss, store the result of `compute` first."""
        if entry := self.read(entry_name, key):
            return entry[1]
        tensors = compute()
        self.write(entry_name, key, tensors)
        entry = self.read(entry_name, key)  # the system can reclaim mapped memory
        return entry[1] if entry else tensors

    def _list_entry_paths(self, entry_name: str) -> list[str]:
        return [f"{prefix}-{entry_name}.safetensors" for prefix in self._prefixes]

    @cached_property
    def _prefixes(self) -> tuple[Path, Path]:
        return (
            self._path.parent / DIRECTORY_NAME / compute_digest(os.fsencode(self._path.name)),
            get_cache_directory() / "summaries" / compute_digest(os.fsencode(self._path)),
        )


class StoredTileFeatures(TileFeatures):
    """Features whose mean and summaries are entries of `summary_cache`, with `prefix` and `key`."""

    def __init__(
        self,
        source: Callable[[], Tensor],
        tile_count: int,
        summary_cache: SummaryCache,
        prefix: str,
        key: str,
        device: torch.device,
    ) -> None:
        super().__init__(source)
        self._cache, self._prefix, self._key, self._device = summary_cache, prefix, key, device
        self._tile_count = tile_count
        self._stored_summaries: dict[int, BagSummary] = {}

    @cached_property
    def mean(self) -> Tensor:
        return self._load_entry("mean", lambda: {"mean": self.features.mean(0)})["mean"].clone()

    @property
    def tile_count(self) -> int:
        return self._tile_count

    def get_partition(self, prototype_count: int) -> Partition:
        return self.get_summary(prototype_count).partition

    def get_summary(self, prototype_count: int) -> BagSummary:
        if prototype_count not in self._stored_summaries:
            tensors = self._load_entry(
                f"summary-{prototype_count}",
                lambda: TileFeatures(self.features).get_summary(prototype_count).to_tensors(),
            )
            self._stored_summaries[prototype_count] = BagSummary.from_tensors(tensors)
        return self._stored_summaries[prototype_count]

    def _load_entry(self, name: str, compute: Callable[[], Tensors]) -> Tensors:
        tensors = self._cache.read_or_compute(
            self._prefix + name, f"{self._key} {self._device.type}", compute
        )
        return {key: tensor.to(self._device) for key, tensor in tensors.items()}


def _add_versions(key: str) -> str:
    return f"{get_dyko_version()} {SUMMARY_VERSION} {key}"
