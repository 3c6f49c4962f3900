"""The cache's layout and keys.

The text that each key hashes is a stored format: a change to it orphans every user's cached features.
"""

import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path

from dyko.cohort.metadata import Origin
from dyko.core.files import get_cache_directory

DIGEST_LENGTH = 24  # hexadecimal digits
SECONDS_PER_DAY = 86_400


def compute_digest(data: bytes) -> str:
    """Return the truncated SHA-256 digest of `data`."""
    return hashlib.sha256(data).hexdigest()[:DIGEST_LENGTH]


def get_cached_feature_path(origin: Origin, content_digest: str, mpp: float, regions_digest: str) -> Path:
    """Return `features/<origin key>/<slide key>.h5` in the cache, for the slide with `content_digest`."""
    origin_text = _quote_text(origin.model_dump_json())
    origin_key = compute_digest(f"({origin.tiling_version}, {origin_text})".encode())
    slide_key = compute_digest(f"('{content_digest}', {float(mpp)}, '{regions_digest}')".encode())
    return get_cache_directory().absolute() / "features" / origin_key / f"{slide_key}.h5"


def get_encoder_record_path(name: str | None, revision: str | None) -> Path:
    """Return the file that records the local directory of the encoder with `name` and `revision`."""
    return get_cache_directory() / "encoders" / compute_digest(f"{name} {revision}".encode())


def record_access(path: Path) -> None:
    """Keep the access time of `path` within a day, for pruning. Many mounts do not update it."""
    with suppress(OSError):
        file_stat = path.stat()
        if time.time() - file_stat.st_atime > SECONDS_PER_DAY:  # a needless update would change its ctime
            os.utime(path, ns=(time.time_ns(), file_stat.st_mtime_ns))


def _quote_text(text: str) -> str:
    """Put `text` in single quotes, and escape backslashes, single quotes and unprintable characters."""
    escaped = "".join(
        character.encode("unicode_escape").decode()
        if character == "\\" or not character.isprintable()
        else character
        for character in text
    )
    return "'" + escaped.replace("'", "\\'") + "'"
