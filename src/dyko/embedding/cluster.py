"""Embedding on Dask distributed: one slide per task, and one encoder per worker process.

Tasks carry the `EncoderSpec`, with a plug-in's factory, so a worker needs no encoder registry.
"""

import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from itertools import count
from threading import Lock
from typing import TYPE_CHECKING, Any

from filelock import BaseFileLock, FileLock, Timeout

from dyko.core.errors import InputError, import_extra
from dyko.core.files import create_cache_directory
from dyko.core.progress import logger
from dyko.embedding.job import ExtractionJob, ProgressCallback
from dyko.embedding.status import ExtractionResult
from dyko.encoders.spec import EncoderSpec

if TYPE_CHECKING:
    import torch

    from dyko.encoders.image import ImageEncoder

CONNECT_TIMEOUT_SECONDS = 10
_encoder_lock = Lock()  # without it, each of a worker's threads would load the encoder


@contextmanager
def connect_client(address: str) -> Iterator[Any]:
    """Yield a Dask client of the scheduler at `address`."""
    distributed = import_extra("distributed", "cluster")
    try:
        client = distributed.Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler responds at {address}. Give `scheduler` as tcp://HOST:PORT."
        ) from error
    with client:
        worker_count = len(client.nthreads())
        logger.debug("Connected to the scheduler at %s. Workers: %d.", address, worker_count)
        if not worker_count:
            logger.info("Waiting for a worker to join %s.", address)
        yield client


@contextmanager
def create_cluster_runner(address: str, spec: EncoderSpec, device: str | None) -> Iterator[ClusterRunner]:
    """Connect to the scheduler at `address`, and load the encoder `spec` on a worker's `device`."""
    with connect_client(address) as client:
        yield ClusterRunner(client, spec, device)


class ClusterRunner:
    """Runs jobs as Dask tasks. Progress advances only when a slide completes."""

    def __init__(self, client: Any, spec: EncoderSpec, device: str | None) -> None:
        self._client, self._device = client, device
        self.revision: str = _get_task_result(client.submit(_load_revision, spec, device, pure=False))

    def execute_jobs(
        self, jobs: Sequence[ExtractionJob], on_progress: ProgressCallback
    ) -> Iterator[tuple[ExtractionJob, ExtractionResult | None]]:
        from distributed import KilledWorker, as_completed

        futures = self._client.map(_execute_job, jobs, device=self._device, pure=False)
        jobs_by_key = {future.key: job for future, job in zip(futures, jobs, strict=True)}
        for future in as_completed(futures, loop=self._client.loop):
            job = jobs_by_key[future.key]
            if future.status == "error" and isinstance(future.exception(), KilledWorker):
                yield job, ExtractionResult("failed", "Several workers died on it. Give them more memory.")
            else:
                yield job, _get_task_result(future)


def _get_task_result(future: Any) -> Any:
    try:
        return future.result()
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"The cluster failed ({error!r}). Check that it is running, and that its scheduler and workers "
            "have this version of dyko and any encoder plug-in's module. Finished slides are kept."
        ) from error


def _load_revision(spec: EncoderSpec, device: str | None) -> str:
    with _encoder_lock:
        return _load_worker_encoder(spec, device)[0].revision


def _execute_job(job: ExtractionJob, device: str | None) -> ExtractionResult | None:
    from dyko.embedding.extraction import EncoderWorker, embed_slide

    with _encoder_lock:
        worker = EncoderWorker(*_load_worker_encoder(job.config.spec, device))
    return embed_slide(job, worker)


@lru_cache(maxsize=1)
def _load_worker_encoder(spec: EncoderSpec, device: str | None) -> tuple[ImageEncoder, torch.device, int]:
    """Load `spec` once per process. Return the encoder, its device, and the core count for one slide."""
    from joblib import cpu_count

    from dyko.embedding.extraction import select_devices
    from dyko.encoders.loading import load_image_encoder

    devices = select_devices(device)
    worker_device = devices[_acquire_local_rank()[0] % len(devices)] if len(devices) > 1 else devices[0]
    # On a CPU, Dask's own threads occupy the cores, with one slide each.
    core_count = cpu_count() // len(devices) if worker_device.type == "cuda" else 1
    return load_image_encoder(spec, worker_device), worker_device, core_count


@cache
def _acquire_local_rank() -> tuple[int, BaseFileLock]:
    """Return an index that no other running worker on this machine has, and the lock that reserves it."""
    directory = create_cache_directory() / "workers"
    directory.mkdir(parents=True, exist_ok=True)
    for rank in count():
        lock = FileLock(directory / f"{socket.gethostname()}-{rank}.lock", thread_local=False)
        with suppress(Timeout):
            lock.acquire(blocking=False)
            break
    return rank, lock
