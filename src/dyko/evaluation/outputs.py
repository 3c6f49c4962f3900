"""The CSV files of an evaluation directory: result tables and splits."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import zip_longest
from pathlib import Path

import pandas as pd

from dyko.cohort.tables import starts_with_columns, write_table
from dyko.core.files import validate_output_file
from dyko.evaluation.design import Design
from dyko.evaluation.results import Results
from dyko.evaluation.schema import SPLIT_COLUMNS, SPLIT_FILE, TABLE_COLUMNS
from dyko.evaluation.store import FitStore

SPLIT_GLOB = SPLIT_FILE.format(shots="*", index="*")


def validate_output_directory(
    directory: Path, report_checks: Mapping[Path, Callable[[Path], bool]], overwrite: bool
) -> None:
    """Refuse to replace a file in `directory` that no evaluation wrote, unless `overwrite` is set.

    `report_checks` recognizes the files that the reports write.
    """
    store = FitStore(directory)
    has_manifest = store.read_manifest() is not None
    content_checks: dict[Path, Callable[[Path], bool]] = {
        directory / name: partial(starts_with_columns, columns=columns)
        for name, columns in TABLE_COLUMNS.items()
    }
    content_checks |= report_checks
    first_split = directory / SPLIT_FILE.format(shots="all", index=0)
    for path in (store.manifest_path, first_split, *directory.glob(SPLIT_GLOB)):
        content_checks[path] = lambda _: True
    for path, check in content_checks.items():
        validate_output_file(
            path, is_replaceable=check if has_manifest else lambda _: False, overwrite=overwrite
        )


def write_result_files(directory: Path, results: Results) -> None:
    frames = (
        results.by_draw,
        results.predictions,
        results.summary,
        results.differences,
        results.class_scores,
    )
    for name, frame in zip(TABLE_COLUMNS, frames, strict=True):
        incomplete_columns = frame.columns[frame.isna().any()]
        write_table(directory / name, frame.astype(dict.fromkeys(incomplete_columns, object)).fillna("NA"))
    split_paths = _write_splits(directory, results.design)
    for stale_path in set(directory.glob(SPLIT_GLOB)) - split_paths:
        stale_path.unlink()


def _write_splits(directory: Path, design: Design) -> set[Path]:
    """Write each draw of `design` in CLAM's format, which `splits` and other tools can read."""
    paths = set()
    for shots, draws in design.draws.items():
        for index, draw in enumerate(draws):
            rows = zip_longest(draw.train, draw.validation, draw.test, fillvalue="")
            path = directory / SPLIT_FILE.format(shots=shots, index=index)
            write_table(path, pd.DataFrame(rows, columns=list(SPLIT_COLUMNS)).reset_index(names=""))
            paths.add(path)
    return paths
