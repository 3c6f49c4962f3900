"""`dyko cache`: the location and size of the cache, and the removal of its unused files."""

import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dyko.core.errors import InputError
from dyko.core.files import get_cache_directory

# `$DYKO_CACHE` may also hold a user's files, so only these directories and names count as dyko's.
RECOMPUTABLE_DIRECTORIES = ("features", "summaries", "search", "vocabulary")
DIGEST_PATTERN = re.compile(r"[0-9a-f]{16}")  # starts the name of an entry, or of its directory
DEFAULT_MAX_AGE_DAYS = 30
SECONDS_PER_DAY = 86_400


@dataclass(frozen=True)
class CacheReport:
    """The state of the cache, after any pruning.

    Attributes:
        path: The absolute path of `$DYKO_CACHE`, or else of the platform's cache directory for dyko.
        file_count: The number of cached feature files and other recomputable files.
        size_bytes: Their total size.
        removed_count: The number of files that pruning removed.
        removed_bytes: Their total size.
    """

    path: Path
    file_count: int
    size_bytes: int
    removed_count: int
    removed_bytes: int


def cache(*, prune: bool = False, older_than: float | None = None) -> CacheReport:
    """Measure the cache, where commands that are given slides keep their features, and optionally prune it.

    Args:
        prune: Whether to remove the files that were not used recently. They are recomputed when needed.
        older_than: The days without use after which `prune` removes a file: 30 by default, 0 for all.

    Returns:
        The cache's path and size, and what was removed. The directory is not created.

    Raises:
        InputError: If `older_than` is negative, or is set without `prune`.
    """
    if older_than is not None and not (prune and older_than >= 0):
        raise InputError(f"`older_than` requires `prune` and at least 0 days, got {older_than:g}.")
    cutoff_time = time.time() - SECONDS_PER_DAY * (DEFAULT_MAX_AGE_DAYS if older_than is None else older_than)
    root, kept_sizes, removed_sizes = get_cache_directory().absolute(), [], []
    for file in (file for name in RECOMPUTABLE_DIRECTORIES for file in (root / name).rglob("*")):
        is_entry = any(map(DIGEST_PATTERN.match, file.relative_to(root).parts))
        if is_entry and file.suffix not in (".lock", ".partial") and file.is_file():
            with suppress(FileNotFoundError):  # another process is pruning too
                file_stat = file.stat()
                if prune and max(file_stat.st_atime, file_stat.st_mtime) <= cutoff_time:
                    file.unlink()
                    removed_sizes.append(file_stat.st_size)
                else:
                    kept_sizes.append(file_stat.st_size)
    return CacheReport(root, len(kept_sizes), sum(kept_sizes), len(removed_sizes), sum(removed_sizes))
