"""Downloads from the Hugging Face hub. A cached file is used without network access."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from http import HTTPStatus
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    OfflineModeIsEnabled,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
)
from huggingface_hub.utils.tqdm import disable_progress_bars

from dyko.core.errors import InputError
from dyko.core.progress import console, logger

LARGE_FILE_BYTES = 20_000_000
LOCAL_COPY_HINT = "or set `encoder` to a local copy (NAME=DIRECTORY for a built-in encoder)"


def fetch_first_file(repo_id: str, names: Sequence[str]) -> Path | None:
    """Return the local path of the first of `names` in `repo_id`, preferring cached files."""
    try:
        # Each value is a path, a marker that the file does not exist, or None if it was never requested.
        cached = {name: hub.try_to_load_from_cache(repo_id, name) for name in names}
        if path := next((path for path in cached.values() if isinstance(path, str)), None):
            return Path(path)
        downloads = (_download_file(repo_id, name) for name in names if cached[name] is None)
        return next(filter(None, downloads), None)
    except Exception as error:  # the client's exceptions have no common base class
        raise InputError(_format_download_error(repo_id, error)) from error


def _download_file(repo_id: str, name: str) -> Path | None:
    try:
        # A metadata request fails immediately with the actual cause, whereas a download retries and hides it.
        file_size = hub.get_hf_file_metadata(hub.hf_hub_url(repo_id, name)).size or 0
    except HfHubHTTPError as error:
        if isinstance(error, RepositoryNotFoundError) or error.response.status_code != HTTPStatus.NOT_FOUND:
            raise
        if isinstance(error, RemoteEntryNotFoundError):
            _cache_missing_file(repo_id, name)
        return None
    is_large = file_size > LARGE_FILE_BYTES
    if is_large:
        logger.info("Downloading %s of %s (%.0f MB), once", name, repo_id, file_size / 1e6)
    with nullcontext() if is_large and console.is_terminal else disable_progress_bars():
        return Path(hub.hf_hub_download(repo_id, name))


def _cache_missing_file(repo_id: str, name: str) -> None:
    """Record that `name` does not exist in `repo_id`, so that an offline run can skip an optional file."""
    with suppress(RemoteEntryNotFoundError):
        hub.hf_hub_download(repo_id, name)


def _format_download_error(repo_id: str, error: Exception) -> str:
    if isinstance(error, OfflineModeIsEnabled):
        return (
            f"{repo_id} is not downloaded yet, and offline mode is on. Unset HF_HUB_OFFLINE for one run, "
            f"{LOCAL_COPY_HINT}."
        )
    if isinstance(error, GatedRepoError):
        return (
            f"{repo_id} is gated. Request access at https://huggingface.co/{repo_id}, then run "
            f"`hf auth login` or set HF_TOKEN, {LOCAL_COPY_HINT}."
        )
    if isinstance(error, RepositoryNotFoundError | ValueError):
        return (
            f"{repo_id} is not a local directory, and the hub has no such model or it is private. "
            "Check the spelling. For a private model, run `hf auth login`."
        )
    status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return (
            f"Access to {repo_id} was refused (HTTP {status}). Check that your token (`hf auth login`) can "
            f"read it and that no proxy blocks it, {LOCAL_COPY_HINT}. dinov2-small is a small, open encoder."
        )
    if isinstance(error, OSError) and error.errno:
        return (
            f"{repo_id} cannot be saved ({error.strerror}). "
            "Set HF_HOME to a writable directory with free space."
        )
    cause = f"HTTP {status}" if status else type(error).__name__
    return (
        f"{repo_id} cannot be downloaded: the hub is unreachable ({cause}). "
        f"Check the network, {LOCAL_COPY_HINT}."
    )
