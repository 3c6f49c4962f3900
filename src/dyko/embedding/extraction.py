"""Feature extraction from one slide to one feature file, for both local and cluster runs."""

import errno
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from dataclasses import replace
from importlib.metadata import version
from itertools import chain, islice
from threading import Lock, Semaphore
from time import monotonic

import numpy as np
import torch
from filelock import FileLock, Timeout

from dyko.cohort.bag import Bag
from dyko.cohort.features import write_bag
from dyko.core.devices import select_encoder_device
from dyko.core.errors import InputError
from dyko.core.prefetch import prefetch_map
from dyko.core.progress import logger
from dyko.embedding.job import ExtractionJob, ExtraKey
from dyko.embedding.refinement import (
    Features,
    Indices,
    Refinement,
    encode_selectively,
    estimate_encoded_count,
)
from dyko.embedding.status import ExtractionResult
from dyko.encoders.image import ImageEncoder, compute_batch_size
from dyko.encoders.spec import DEFAULT_TILE_PX
from dyko.slides.fingerprint import compute_checksum, compute_fingerprint, compute_mtime_stamp
from dyko.slides.opening import open_slide
from dyko.slides.regions import read_regions
from dyko.slides.slide import CorruptSlideError, Slide
from dyko.slides.tile_batches import TileBatch, read_batches
from dyko.slides.tiling import TileCoords, TileGrid, plan_tiles, write_preview

MAX_READER_THREADS = 16  # each holds a canvas and a batch in memory
MAX_DROPPED_FRACTION = 0.05  # of a slide's tiles
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

type FractionCallback = Callable[[float], None]  # receives each newly completed fraction of a slide


def select_devices(name: str | None) -> list[torch.device]:
    """Return the device called `name`, or every GPU if it is `cuda` without an index."""
    device = select_encoder_device(name)
    if device.type == "cuda" and device.index is None:
        return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [device]


class EncoderWorker:
    """An encoder on a device, with the threads that read tiles for it."""

    def __init__(self, encoder: ImageEncoder, device: torch.device, core_count: int) -> None:
        self.encoder, self._device = encoder, device
        is_gpu = device.type != "cpu"
        self._reader_count = min(MAX_READER_THREADS, max(1, core_count if is_gpu else core_count // 4))
        # On a GPU, one batch is queued while another is computed. On a CPU, each core encodes its own.
        self._stream_count = 2 if is_gpu else core_count
        self._stream_semaphore = Semaphore(self._stream_count)
        # Slides take turns on a GPU. Sharing it, they would finish together, and then leave it idle.
        self._slide_lock = Lock() if is_gpu else nullcontext()

    def encode_tiles(self, slide: Slide, grid: TileGrid) -> Generator[tuple[TileBatch, Features]]:
        """Yield each batch of the tiles of `grid` with its features."""
        batch_size = compute_batch_size(self._device, max(DEFAULT_TILE_PX, grid.tile_px))
        with closing(read_batches(slide, grid, batch_size, self._reader_count, self._device)) as batches:
            first_batches = list(islice(batches, 1))  # starts the readers
            with self._slide_lock:
                yield from prefetch_map(self._encode_batch, chain(first_batches, batches), self._stream_count)

    def _encode_batch(self, batch: TileBatch) -> tuple[TileBatch, Features]:
        if not len(batch.tiles):
            return batch, np.empty((0, self.encoder.feature_dim), np.float32)
        with self._stream_semaphore:
            return batch, self.encoder(batch.tiles).numpy()


def embed_slide(
    job: ExtractionJob, worker: EncoderWorker, on_progress: FractionCallback = lambda _: None
) -> ExtractionResult | None:
    """Run `job` on `worker`, or return None if another run has locked the slide.

    Errors become a failed result. Only a full disk raises, since it would fail every slide.
    """
    try:
        job.state_directory.mkdir(parents=True, exist_ok=True)
        with FileLock(job.state_directory / f"{job.feature_path.stem}.lock", blocking=False):
            return job.find_existing_result() or _write_feature_file(job, worker, on_progress)
    except Timeout:
        return None
    except Exception as error:
        if isinstance(error, OSError) and error.errno in DISK_FULL_ERRNOS:
            raise InputError(
                f"{job.feature_path} cannot be written: {error.strerror}. Free disk space and run again. "
                "Finished slides are kept."
            ) from error
        if not isinstance(error, InputError):
            logger.debug("%s: embedding failed.", job.slide_id, exc_info=True)
        return ExtractionResult.from_error(error)


def _write_feature_file(
    job: ExtractionJob, worker: EncoderWorker, on_progress: FractionCallback
) -> ExtractionResult:
    info, config, start_time = job.slide, job.config, monotonic()
    if conflict := job.find_output_conflict():
        raise InputError(f"{conflict}. Set `overwrite` to replace it.")
    if worker.encoder.revision != config.revision:
        raise InputError(
            f"This worker has revision {worker.encoder.revision} of {config.spec.name}, expected "
            f"{config.revision}. Update its copy of the weights."
        )
    mtime_stamp = compute_mtime_stamp(info.path)
    with open_slide(info.path, info.mpp, override_mpp=True) as slide, ThreadPoolExecutor(1) as executor:
        checksum = executor.submit(compute_checksum, info.path)  # can take as long as encoding on a GPU
        regions = read_regions(info.regions, slide.bounds[:2]) if info.regions else ()
        grid = plan_tiles(slide, config.tiling, regions)
        logger.debug("%s: encoding %d of %d tiles.", job.slide_id, len(grid.coords), grid.candidate_count)
        features, coords, dropped_count, note = _extract_features(
            slide, grid, worker, config.refinement, on_progress
        )
    if job.preview_path:
        write_preview(job.preview_path, grid, coords, slide.bounds)
    if not len(coords):
        if job.feature_path.exists():  # outdated: hide it from readers, but do not delete it
            job.feature_path.replace(job.state_directory / job.feature_path.name)
        area = f"in the regions of {info.regions}" if regions else "on tissue. If it has some, give `regions`"
        return ExtractionResult("no tissue", f"No tile of {info.path} lies {area}.")
    extra: dict[str, str | int | float] = {
        ExtraKey.CHECKSUM: checksum.result(),
        ExtraKey.MTIME_STAMP: mtime_stamp,
        ExtraKey.PATH_DIGEST: job.path_digest,
        ExtraKey.REGIONS_DIGEST: info.regions_digest,
        ExtraKey.CANDIDATE_TILE_COUNT: grid.candidate_count,
        ExtraKey.DROPPED_TILE_COUNT: dropped_count,
        ExtraKey.NOTE: note,
        ExtraKey.PRECISION: worker.encoder.precision,
        ExtraKey.DYKO_VERSION: version("dyko"),
    }
    if (compute_mtime_stamp(info.path), compute_fingerprint(info.path)) != (mtime_stamp, info.fingerprint):
        raise InputError(f"{info.path} changed during the run. Run again once it is completely written.")
    bag_coords = coords.astype(np.float64)
    bag = Bag(features, bag_coords, job.slide_id, job.origin, grid.side_px, info.mpp, info.fingerprint)
    write_bag(job.feature_path, bag, extra)
    logger.debug("%s: wrote %s after %.1f s.", job.slide_id, job.feature_path, monotonic() - start_time)
    return ExtractionResult("done", f"{info.note} {note}".strip(), len(coords))


class _SlideEncoder:
    """Encodes tiles of `grid`, and fails once too many of the `expected_count` requested ones are dropped."""

    def __init__(
        self,
        slide: Slide,
        grid: TileGrid,
        worker: EncoderWorker,
        expected_count: int,
        on_progress: FractionCallback,
    ) -> None:
        self._slide, self._grid, self._worker = slide, grid, worker
        self._expected_count, self._on_progress = expected_count, on_progress
        self.encoded_count = self.dropped_count = self._corrupt_count = 0

    def encode_tiles(self, indices: Indices) -> tuple[Indices, Features]:
        """Return those of the tile `indices` that are usable, and their features."""
        grid = replace(self._grid, coords=self._grid.coords[indices])
        features = np.empty((len(indices), self._worker.encoder.feature_dim), np.float32)
        is_kept = np.zeros(len(indices), np.bool_)
        with closing(self._worker.encode_tiles(self._slide, grid)) as batches:
            for batch, batch_features in batches:
                is_finite = np.isfinite(batch_features).all(1)
                features[batch.indices], is_kept[batch.indices] = batch_features, is_finite
                self._record_batch(batch, int(is_finite.sum()))
        return indices[is_kept], features if is_kept.all() else features[is_kept]

    def _record_batch(self, batch: TileBatch, finite_count: int) -> None:
        self.encoded_count += finite_count
        self._corrupt_count += batch.corrupt_count
        self.dropped_count += batch.corrupt_count + len(batch.indices) - finite_count
        if self.dropped_count > MAX_DROPPED_FRACTION * self._expected_count:
            cause = (
                "are corrupt. Copy or scan it again" if self._corrupt_count else "have non-finite features"
            )
            raise CorruptSlideError(
                f"{self._slide.path}: more than {MAX_DROPPED_FRACTION:.0%} of its "
                f"{len(self._grid.coords):,} tiles {cause}."
            )
        self._on_progress(batch.planned_count / self._expected_count)


def _extract_features(
    slide: Slide,
    grid: TileGrid,
    worker: EncoderWorker,
    refinement: Refinement | None,
    on_progress: FractionCallback,
) -> tuple[Features, TileCoords, int, str]:
    """Return the features and coordinates of the usable tiles of `grid`, the dropped count, and a note."""
    tile_count = len(grid.coords)
    expected_count = estimate_encoded_count(tile_count) if refinement else tile_count
    encoder = _SlideEncoder(slide, grid, worker, expected_count, on_progress)
    if refinement:
        indices, features = encode_selectively(grid.coords / grid.side_px, encoder.encode_tiles, refinement)
    else:
        indices, features = encoder.encode_tiles(np.arange(tile_count))
    notes = {
        f"An even sample of {grid.candidate_count:,} tiles.": grid.candidate_count > tile_count,
        f"Fast mode: {encoder.encoded_count:,} tiles were encoded.": encoder.encoded_count < len(indices),
        f"Corrupt tiles dropped: {encoder.dropped_count}.": encoder.dropped_count > 0,
        "Smaller than a tile, so background was added.": min(slide.bounds[2:]) < grid.side_px,
    }
    note = " ".join(note for note, applies in notes.items() if applies)
    return features, grid.coords[indices], encoder.dropped_count, note
