"""Validation of input and output paths, and atomic writes."""

import errno
import os
import stat
import uuid
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

from dyko.core.errors import InputError

type StrPath = str | os.PathLike[str]

MAX_COMPRESSION_RATIO = 100  # real features and tables compress about tenfold at best
RATIO_EXEMPT_BYTES = 4 * 2**20  # content up to this size is accepted at any compression ratio
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def require_path(path: StrPath) -> Path:
    """Return `path` with `~` expanded, or raise `InputError` if it does not exist."""
    expanded = Path(path).expanduser()
    if not expanded.exists():
        if expanded.is_symlink():
            raise InputError(
                f"{path} links to {expanded.readlink()}, which does not exist. Mount it, or remove the link."
            )
        raise InputError(f"{path} does not exist.")
    return expanded


def get_cache_directory() -> Path:
    """Return `$DYKO_CACHE`, or else the platform's cache directory for dyko."""
    return Path(os.environ.get("DYKO_CACHE") or user_cache_path("dyko")).expanduser()


def create_cache_directory() -> Path:
    """Create and return the cache directory. It holds patients' features, so it is private to its owner.

    A directory that its group can write to was shared on purpose, and keeps the group's permissions.
    """
    directory = get_cache_directory()
    directory.mkdir(mode=stat.S_IRWXU, parents=True, exist_ok=True)
    mode = stat.S_IMODE(directory.stat().st_mode)
    if mode & stat.S_IRWXO and not mode & stat.S_ISVTX:  # never restrict a public directory such as /tmp
        is_shared = mode & stat.S_IWGRP
        with suppress(PermissionError):  # another user owns it
            directory.chmod(mode & ~(stat.S_IRWXO if is_shared else stat.S_IRWXO | stat.S_IRWXG))
    return directory


def validate_declared_size(path: Path, declared_bytes: int, *, compressed: bool = False) -> None:
    """Reject the file or directory `path` if it cannot hold `declared_bytes`, before they are allocated."""
    file_bytes = sum(file.stat().st_size for file in (path.rglob("*") if path.is_dir() else [path]))
    max_bytes = max(MAX_COMPRESSION_RATIO * file_bytes, RATIO_EXEMPT_BYTES) if compressed else file_bytes
    if declared_bytes > max_bytes:
        raise InputError(
            f"{path} declares {declared_bytes:,} bytes of data in a file of {file_bytes:,} bytes. "
            "It is truncated or corrupt: copy or create it again."
        )


def validate_zip_size(path: Path) -> int:
    """Return the uncompressed size of the zip archive at `path`, and reject an implausible one."""
    with zipfile.ZipFile(path) as archive:
        declared_bytes = sum(member.file_size for member in archive.infolist())
    validate_declared_size(path, declared_bytes, compressed=True)
    return declared_bytes


def validate_output_file(path: StrPath, *, is_replaceable: Callable[[Path], bool], overwrite: bool) -> Path:
    """Return `path` if it is writable. An existing file needs `overwrite`, unless it `is_replaceable`."""
    target = Path(path).expanduser()
    if target.is_dir():
        raise InputError(f"{path} is a directory. Give the path of a file to write.")
    if target.exists() and not overwrite and not is_replaceable(target):
        raise InputError(
            f"{path} already exists with other content. Choose another path, or set `overwrite`."
        )
    parent = next(directory for directory in resolve_links(target).parents if directory.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"{path} cannot be written: {parent} is not a writable directory.")
    return target


def resolve_links(path: Path) -> Path:
    """Return the absolute path that writing to `path` would change, even through a dangling link."""
    return Path(os.path.realpath(path))


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path, which replaces `path` once it is complete and flushed to disk.

    An existing file keeps its permissions and its group, and a symbolic link keeps pointing to the result.
    """
    target = resolve_links(path)
    if target.exists() and not target.is_file():
        raise InputError(f"{path} is not a regular file. Give the path of a file to write.")
    temporary_path = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        is_private = target.exists()  # until it gets the permissions of the file that it replaces
        if target.is_relative_to(resolve_links(get_cache_directory())):
            is_private |= bool(create_cache_directory().stat().st_mode & stat.S_IRWXO)
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.touch(0o600 if is_private else 0o666)
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        _copy_permissions(target, temporary_path)
        temporary_path.replace(target)
    except OSError as error:
        if error.errno in DISK_FULL_ERRNOS or str(error.filename) == str(temporary_path):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        with suppress(OSError):  # on a read-only file system, this would hide the original error
            temporary_path.unlink()


def _copy_permissions(source: Path, destination: Path) -> None:
    """Give `destination` the group and the mode of `source`, where it exists and the file system allows."""
    with suppress(OSError):
        status = source.stat()
        if status.st_gid != destination.stat().st_gid:
            with suppress(PermissionError):
                os.chown(destination, -1, status.st_gid)
        destination.chmod(stat.S_IMODE(status.st_mode))
