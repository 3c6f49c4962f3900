"""Digests that identify a slide or a regions file, independently of its path.

Feature files and model files store these values, so the hashed bytes are a fixed schema: a change would
invalidate every stored digest. Each digest is the first `DIGEST_LENGTH` hexadecimal digits of the SHA-256
of the following, where a slide's files are in the order of `list_slide_files`.

    fingerprint     per file: its size as 8 big-endian bytes, then its sampled content. Of the n files
                    of a Zarr store, every max(1, n // 64)th is used
    checksum        per file: the 32-byte SHA-256 of its content
    mtime stamp     the files' modification times in decimal nanoseconds, as the ASCII text "[t1, t2]"
    regions digest  the content of the GeoJSON file
"""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from dyko.core.files import StrPath
from dyko.slides.discovery import list_slide_files, require_slide_path

DIGEST_LENGTH = 24
SAMPLE_COUNT = 64
SAMPLE_BYTES = 2**16


def compute_fingerprint(path: StrPath) -> str:
    """Hash the size and at most 4 MiB of each file of the slide at `path`."""
    slide_path = require_slide_path(path)
    files = list_slide_files(slide_path)
    if slide_path.is_dir():  # a Zarr store has a file for each chunk
        files = files[:: max(1, len(files) // SAMPLE_COUNT)]
    return _hash_chunks(chunk for file in files for chunk in _sample_file(file))


def compute_checksum(path: Path) -> str:
    """Hash every byte of the slide at `path`, to detect edits between the fingerprint's samples."""
    return _hash_chunks(map(_hash_file, list_slide_files(path)))


def compute_mtime_stamp(path: Path) -> str:
    """Hash the modification times of the slide at `path`. An unchanged stamp validates a stored checksum."""
    mtimes = ", ".join(f"{file.stat().st_mtime_ns:d}" for file in list_slide_files(path))
    return _hash_chunks([f"[{mtimes}]".encode("ascii")])


def compute_regions_digest(path: Path) -> str:
    """Hash the content of the GeoJSON file at `path`."""
    return _hash_chunks([path.read_bytes()])


def _sample_file(path: Path) -> Iterator[bytes]:
    """Yield the size of `path`, then evenly spaced samples that include its first and last byte."""
    size = path.stat().st_size
    yield size.to_bytes(8, "big")
    with path.open("rb") as file:
        if size <= SAMPLE_COUNT * SAMPLE_BYTES:
            yield file.read()
            return
        for index in range(SAMPLE_COUNT):
            file.seek(index * (size - SAMPLE_BYTES) // (SAMPLE_COUNT - 1))
            yield file.read(SAMPLE_BYTES)


def _hash_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _hash_chunks(chunks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()[:DIGEST_LENGTH]
