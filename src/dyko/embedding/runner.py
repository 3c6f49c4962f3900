"""Execution of jobs: the choice of runner, the local runner, retries and progress.

PyTorch and Dask are imported only when a runner is created, so commands that read features start quickly.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from threading import Event, Lock
from time import monotonic, sleep
from typing import TYPE_CHECKING, Protocol

from dyko.core.progress import logger, report_progress
from dyko.embedding.cluster import create_cluster_runner
from dyko.embedding.config import EmbedOptions
from dyko.embedding.job import ExtractionJob, ProgressCallback
from dyko.embedding.provenance import save_encoder_path
from dyko.embedding.status import ExtractionResult
from dyko.encoders.spec import EncoderSpec

if TYPE_CHECKING:
    from dyko.embedding.extraction import EncoderWorker

SLIDES_PER_WORKER = 2  # one is opened or written while the other is encoded
RETRY_INTERVAL_SECONDS = 0.5
LIGHT_ENCODERS = ("dinov2-small", "quiltnet", "plip")
LONG_RUN_SECONDS = 3600
MIN_ESTIMATION_SECONDS = 20  # before the remaining time is trusted


class JobRunner(Protocol):
    revision: str  # of the loaded encoder

    def execute_jobs(
        self, jobs: Sequence[ExtractionJob], on_progress: ProgressCallback
    ) -> Iterator[tuple[ExtractionJob, ExtractionResult | None]]:
        """Yield the results of `jobs` as they complete, with None for a slide that another run has locked."""


@contextmanager
def create_runner(spec: EncoderSpec, options: EmbedOptions) -> Iterator[JobRunner]:
    """Load the encoder `spec` on the Dask cluster at `options.scheduler`, or else on this machine."""
    with (
        create_cluster_runner(options.scheduler, spec, options.device)
        if options.scheduler
        else create_local_runner(spec, options.device)
    ) as runner:
        logger.debug("Loaded the encoder %s from %s, revision %s.", spec.name, spec.source, runner.revision)
        save_encoder_path(spec, runner.revision)
        yield runner


def run_jobs(
    runner: JobRunner, jobs: Sequence[ExtractionJob]
) -> Iterator[tuple[ExtractionJob, ExtractionResult]]:
    """Yield the result of each of `jobs`. Those with up-to-date output come first, and do not run again."""
    pending = []
    for job in jobs:
        result = None
        with suppress(OSError):  # it recurs, and is reported, when the job runs
            result = job.find_existing_result()
        if result:
            logger.debug("%s: reusing %s.", job.slide_id, job.feature_path)
            yield job, result
        else:
            pending.append(job)
    if not pending:
        return
    encoder_name, done_count = pending[0].config.spec.name, len(jobs) - len(pending)
    logger.info("Slides to embed with %s: %d. Already done: %d.", encoder_name, len(pending), done_count)
    with report_progress("Embedding", 1) as advance_progress:
        tracker = _ProgressTracker(pending, advance_progress)
        while pending:
            locked = []
            for job, result in runner.execute_jobs(pending, tracker.record_progress):
                if result is None:
                    locked.append(job)
                else:
                    tracker.record_progress(job, 1)
                    yield job, result
            if pending := locked:
                logger.debug("Slides that another run has locked: %d.", len(locked))
                sleep(RETRY_INTERVAL_SECONDS)


@contextmanager
def create_local_runner(spec: EncoderSpec, device: str | None) -> Iterator[JobRunner]:
    """Load the encoder `spec` on each device that `device` selects."""
    import torch

    from dyko.embedding.extraction import EncoderWorker, select_devices
    from dyko.encoders.loading import load_image_encoder

    devices, core_count = select_devices(device), torch.get_num_threads()
    cores_per_worker = max(1, core_count // len(devices))
    workers = [
        EncoderWorker(load_image_encoder(spec, worker_device), worker_device, cores_per_worker)
        for worker_device in devices
    ]
    logger.debug("Devices: %s. Cores per device: %d.", ", ".join(map(str, devices)), cores_per_worker)
    # Each core encodes its own batch. Sharing one, the cores would wait for each other and for the reader.
    torch.set_num_threads(1)
    try:
        yield LocalRunner(workers)
    finally:
        torch.set_num_threads(core_count)


class LocalRunner:
    """Runs jobs on threads of this process."""

    def __init__(self, workers: Sequence[EncoderWorker]) -> None:
        self._workers = workers
        self.revision = workers[0].encoder.revision

    def execute_jobs(
        self, jobs: Sequence[ExtractionJob], on_progress: ProgressCallback
    ) -> Iterator[tuple[ExtractionJob, ExtractionResult | None]]:
        from dyko.embedding.extraction import embed_slide

        idle_workers: SimpleQueue[EncoderWorker] = SimpleQueue()
        for worker in [*self._workers] * SLIDES_PER_WORKER:
            idle_workers.put(worker)
        canceled, progress_lock = Event(), Lock()

        def execute_job(job: ExtractionJob) -> tuple[ExtractionJob, ExtractionResult | None]:
            def advance_progress(fraction: float) -> None:
                if canceled.is_set():
                    raise _JobCanceled
                with progress_lock:
                    on_progress(job, fraction)

            worker = idle_workers.get()
            try:
                return job, embed_slide(job, worker, advance_progress)
            finally:
                idle_workers.put(worker)

        executor = ThreadPoolExecutor(idle_workers.qsize())
        try:
            for future in as_completed([executor.submit(execute_job, job) for job in jobs]):
                yield future.result()
        finally:
            canceled.set()
            executor.shutdown(cancel_futures=True)


class _JobCanceled(BaseException):
    """Ends a job's thread when the run is interrupted. Not an `Exception`, which would fail the slide."""


class _ProgressTracker:
    """Weights each slide by its file size, which correlates with its tissue area and is known in advance."""

    def __init__(self, jobs: Sequence[ExtractionJob], advance_progress: Callable[[float], None]) -> None:
        sizes = {job.slide_id: 1 if job.config.tiling.max_tiles else job.slide.size_bytes for job in jobs}
        total_size = sum(sizes.values())
        self._weights = {slide_id: size / total_size for slide_id, size in sizes.items()}
        self._remaining_fractions = dict.fromkeys(sizes, 1.0)
        self._advance_progress, self._start_time = advance_progress, monotonic()
        self._completed, self._has_logged_advice = 0.0, False

    def record_progress(self, job: ExtractionJob, fraction: float) -> None:
        """Count a further `fraction` of `job` as completed. If the run will be long, log advice once."""
        fraction = min(fraction, self._remaining_fractions[job.slide_id])
        self._remaining_fractions[job.slide_id] -= fraction
        increment = fraction * self._weights[job.slide_id]
        self._completed += increment
        self._advance_progress(increment)
        elapsed = monotonic() - self._start_time
        remaining = elapsed * (1 - self._completed) / self._completed if self._completed else 0
        if elapsed > MIN_ESTIMATION_SECONDS and remaining > LONG_RUN_SECONDS and not self._has_logged_advice:
            self._has_logged_advice = True
            encoder_advice = f"a lighter encoder ({', '.join(LIGHT_ENCODERS)}), "
            logger.info(
                "This will take about %.1f more hours. Faster: %sa sample of tiles (set `max_tiles` to "
                "1000), a GPU or a cluster (`scheduler`). Finished slides are kept if you stop.",
                remaining / 3600,
                "" if job.config.spec.name in LIGHT_ENCODERS else encoder_advice,
            )
