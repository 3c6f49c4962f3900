"""Tables as data frames: header detection on reading, and formula escaping on writing."""

import csv
import os
import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import islice
from pathlib import Path
from statistics import median_low

import pandas as pd

from dyko.cohort.table_parsing import (
    DATA_FRAME_NAME,
    FORMULA_PREFIX,
    CellGrid,
    parse_data_frame,
    parse_table_file,
)
from dyko.core.errors import InputError, format_truncated_list
from dyko.core.files import StrPath, atomic_write, require_path

type TableSource = StrPath | pd.DataFrame

HEADER_SEARCH_ROW_COUNT = 30
_NEEDS_ESCAPE = re.compile(rf"(?!-\d+(\.\d+)?\Z){FORMULA_PREFIX}")


def read_table(
    source: TableSource, expected_columns: Collection[str] = (), *, has_header: bool = True
) -> pd.DataFrame:
    """Read `source`, a CSV, TSV or Excel file or a DataFrame, as stripped text, indexed by row number.

    Empty cells are "". `expected_columns` locate the header below a title, and the worksheet in a workbook.
    Without `has_header`, all rows are data, and the columns are named "1", "2" and so on.
    """
    grid = read_cell_grid(source, expected_columns)
    header_row = None
    if has_header and isinstance(source, pd.DataFrame):
        header_row = get_frame_header_row(grid)
    elif has_header:
        header_row = find_row_with_columns(grid, expected_columns) or find_first_full_row(grid)
    return build_frame(grid, header_row, get_table_name(source))


def get_table_name(source: TableSource) -> StrPath:
    """Return what a message calls `source`."""
    return DATA_FRAME_NAME if isinstance(source, pd.DataFrame) else source


def get_frame_header_row(grid: CellGrid) -> int | None:
    """Return the header's row number in the `grid` of a DataFrame, or None if its columns have no names."""
    return 1 if 1 in grid else None


def write_table(path: StrPath, frame: pd.DataFrame) -> None:
    """Write `frame` to `path` atomically. Escape formulas with an apostrophe, which reading removes."""
    escaped = frame.rename(columns=_escape_formula)
    for index, dtype in enumerate(escaped.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            escaped.isetitem(index, escaped.iloc[:, index].map(_escape_formula).array)
    text = escaped.to_csv(index=False, lineterminator="\r\n")
    with atomic_write(Path(path)) as temporary_path:
        # Excel decodes UTF-8 only after a byte-order mark.
        encoding = "ascii" if text.isascii() else "utf-8-sig"
        temporary_path.write_bytes(text.encode(encoding, "backslashreplace"))


def starts_with_columns(path: StrPath, columns: Sequence[str]) -> bool:
    """Return whether `path` is a CSV file whose header starts with `columns`."""
    return read_csv_header(path)[: len(columns)] == list(columns)


def has_only_columns(path: StrPath, columns: Sequence[str]) -> bool:
    """Return whether `path` has only `columns` and `p_<class>` columns, so that no user has added any."""
    return [name for name in read_csv_header(path) if not name.startswith("p_")] == list(columns)


def normalize_column_name(name: str) -> str:
    """Normalize `name`, so that 'Slide ID', 'slide_id' and 'SLIDE-ID (scanner)' are equal."""
    return re.sub(r"\(.*\)|[\W_]", "", name.casefold())


def find_columns(frame: pd.DataFrame, names: Collection[str]) -> list[str]:
    """Return the columns of `frame` that equal one of `names` after normalization."""
    keys = set(map(normalize_column_name, names))
    return [column for column in frame.columns if normalize_column_name(column) in keys]


def read_cell_grid(source: TableSource, expected_columns: Collection[str]) -> CellGrid:
    """Return the only worksheet of `source`, or the only one with any of `expected_columns`."""
    if isinstance(source, pd.DataFrame):
        return parse_data_frame(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"A table is a path or a pandas DataFrame, but this is a {type(source).__name__}.")
    grids = parse_table_file(require_path(source))
    candidates = [grid for grid in grids if find_row_with_columns(grid, expected_columns)] or grids
    if len(candidates) > 1:
        raise InputError(
            f"{source} has {len(candidates)} sheets that could be the table. Save one on its own."
        )
    return candidates[0]


def find_row_with_columns(grid: CellGrid, names: Collection[str]) -> int | None:
    """Return the number of the row near the top of `grid` that contains the most of `names`."""
    keys = set(map(normalize_column_name, names))
    match_counts = {
        row_number: len(keys.intersection(map(normalize_column_name, cells)))
        for row_number, cells in islice(grid.items(), HEADER_SEARCH_ROW_COUNT)
    }
    best = max(match_counts, key=lambda number: (match_counts[number], _get_row_length(grid[number]) > 1))
    return best if match_counts[best] else None


def find_first_full_row(grid: CellGrid) -> int:
    """Return the number of the first row of `grid` that is not a title, which is shorter than the median."""
    lengths = {
        row_number: _get_row_length(cells)
        for row_number, cells in islice(grid.items(), HEADER_SEARCH_ROW_COUNT)
    }
    median_length = median_low([length for length in lengths.values() if length > 1] or [1])
    return next(row_number for row_number, length in lengths.items() if length >= median_length)


def build_frame(grid: CellGrid, header_row: int | None, path: StrPath) -> pd.DataFrame:
    """Return the rows of `grid` below `header_row`. An unnamed column is named by its 1-based position."""
    rows = {row_number: cells for row_number, cells in grid.items() if row_number > (header_row or 0)}
    column_count = max(map(_get_row_length, [grid.get(header_row or 0, []), *rows.values()]))
    names = grid[header_row][:column_count] if header_row else [""] * column_count
    if long_rows := [row_number for row_number, cells in rows.items() if any(cells[len(names) :])]:
        raise InputError(
            f"{path}, {format_row_numbers(long_rows)}: more cells than the header in row {header_row} has "
            "names. Name every column, and put quotes around a cell that contains the delimiter."
        )
    occurrences: Counter[str] = Counter()
    columns = []
    for position, name in enumerate(names, 1):
        occurrences[name] += 1
        suffix = f" ({occurrences[name]})" if occurrences[name] > 1 else ""
        columns.append(name + suffix if name else str(position))
    padded_rows = [cells[:column_count] + [""] * (column_count - len(cells)) for cells in rows.values()]
    return pd.DataFrame(padded_rows, index=list(rows), columns=columns, dtype=object)


def format_row_numbers(row_numbers: Collection[object]) -> str:
    """Format the distinct `row_numbers` for a message, as in 'rows 2, 5'."""
    distinct = dict.fromkeys(row_numbers)
    return f"row{'s' * (len(distinct) > 1)} {format_truncated_list(distinct)}"


def read_csv_header(path: StrPath) -> list[str]:
    """Return the cells in the first line of `path`, or none if it is not a readable CSV file."""
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            return next(csv.reader([file.readline(100_000)]))
    except OSError, UnicodeError, csv.Error:
        return []


def _get_row_length(cells: list[str]) -> int:
    """Return the length of `cells` without the trailing empty ones."""
    return next((length for length in range(len(cells), 0, -1) if cells[length - 1]), 0)


def _escape_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _NEEDS_ESCAPE.match(cell) else cell
