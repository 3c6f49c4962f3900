"""Each slide's result, and `status.csv`, which has a row for every slide requested for a directory."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import pandas as pd
from filelock import FileLock

from dyko.cohort.tables import read_table, starts_with_columns, write_table
from dyko.core.errors import InputError, format_truncated_list
from dyko.slides.slide import UnsupportedSlideError

# Stored names.
STATE_DIRECTORY_NAME = ".dyko"  # beside the feature files; holds locks and settings
STATUS_FILE_NAME = "status.csv"
STATUS_COLUMNS = ("slide_id", "status", "tiles", "reason")
type SlideStatus = Literal["done", "no tissue", "unsupported", "failed"]

WRITE_INTERVAL_SECONDS = 10


@dataclass(frozen=True)
class ExtractionResult:
    """The result of embedding one slide. Any status but "done" is a failure."""

    status: SlideStatus
    reason: str = ""
    tile_count: int = 0

    @classmethod
    def from_error(cls, error: BaseException) -> Self:
        status: SlideStatus = "unsupported" if isinstance(error, UnsupportedSlideError) else "failed"
        reason = str(error) if isinstance(error, InputError | OSError) else f"{type(error).__name__}: {error}"
        return cls(status, " ".join(reason.split()))


def summarize_failures(failures: Mapping[str, ExtractionResult], files: Mapping[str, Path]) -> list[str]:
    """Return one sentence per distinct reason in `failures`, ignoring the slides' paths in `files`."""
    slide_ids_by_reason = defaultdict(list)
    for slide_id, failure in failures.items():
        path = str(files[slide_id].absolute())
        is_collision = f"{path} and " in failure.reason  # it must name both files
        reason = failure.reason if is_collision else failure.reason.replace(path, "The file")
        slide_ids_by_reason[reason].append(slide_id)
    return [f"{format_truncated_list(ids)}: {reason}" for reason, ids in slide_ids_by_reason.items()]


def is_status_file(path: Path) -> bool:
    return starts_with_columns(path, STATUS_COLUMNS)


def read_failures(directory: Path) -> dict[str, ExtractionResult]:
    """Return the rows of the status file in `directory` that are not "done", by `round_trip_id`."""
    path = directory / STATUS_FILE_NAME
    if not is_status_file(path):
        return {}
    rows = read_table(path, STATUS_COLUMNS)[["slide_id", "status", "reason"]].itertuples(index=False)
    return {
        slide_id: ExtractionResult(status, reason) for slide_id, status, reason in rows if status != "done"
    }


def build_status_table(results: Mapping[str, ExtractionResult]) -> pd.DataFrame:
    rows = [
        (slide_id, result.status, result.tile_count, result.reason)
        for slide_id, result in sorted(results.items())
    ]
    return pd.DataFrame(rows, columns=STATUS_COLUMNS)


@contextmanager
def open_status_writer(directory: Path) -> Iterator[Callable[[str, ExtractionResult], None]]:
    """Yield a callback that records a result in `directory`. It flushes often, as the run may be killed."""
    buffer: dict[str, ExtractionResult] = {}
    next_write_time = 0.0

    def record_result(slide_id: str, result: ExtractionResult) -> None:
        nonlocal next_write_time
        buffer[slide_id] = result
        if time.monotonic() > next_write_time:
            update_status_file(directory, buffer)
            buffer.clear()
            next_write_time = time.monotonic() + WRITE_INTERVAL_SECONDS

    try:
        yield record_result
    finally:
        if buffer:
            update_status_file(directory, buffer)


def update_status_file(directory: Path, results: Mapping[str, ExtractionResult]) -> None:
    """Set the rows of `results`, and keep the rows that earlier or concurrent runs wrote for other slides."""
    path, table = directory / STATUS_FILE_NAME, build_status_table(results)
    (directory / STATE_DIRECTORY_NAME).mkdir(parents=True, exist_ok=True)
    with FileLock(directory / STATE_DIRECTORY_NAME / "status"):
        if is_status_file(path):
            existing = read_table(path, STATUS_COLUMNS)[list(STATUS_COLUMNS)]
            is_replaced = existing["slide_id"].isin([*map(round_trip_id, results)])
            table = pd.concat([existing[~is_replaced], table])
        write_table(path, table.sort_values("slide_id"))


def round_trip_id(slide_id: str) -> str:
    """Return `slide_id` as a table reads it back: stripped, and with non-UTF-8 bytes escaped."""
    return slide_id.encode(errors="backslashreplace").decode().strip()
