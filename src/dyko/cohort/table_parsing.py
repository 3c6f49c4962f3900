"""Parsing of CSV, TSV and Excel files into text cells, before any row is identified as the header."""

import csv
import io
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
from charset_normalizer import from_bytes

from dyko.core.errors import InputError
from dyko.core.files import validate_zip_size

type CellGrid = dict[int, list[str]]  # keyed by row number in the file; empty rows are omitted

MAX_TABLE_BYTES = 256 * 2**20
MAX_ROW_COUNT = 2_000_000
MAX_CELL_COUNT = 20_000_000

DATA_FRAME_NAME = "the DataFrame"
FORMULA_PREFIX = r"'*\s*[=+\-@]"  # starts a spreadsheet formula, escaped or not
_ESCAPED_FORMULA = re.compile(f"'(?={FORMULA_PREFIX})")
_END_SENTINEL = "\x03"


def parse_table_file(path: Path) -> list[CellGrid]:
    """Return a grid for each non-empty worksheet of `path`, or one grid for a text file."""
    if path.is_dir():
        raise InputError(f"{path} is a directory. Give a CSV, TSV or Excel table.")
    with path.open("rb") as file:
        _validate_table_size(path, byte_count=path.stat().st_size)
        content = file.read(MAX_TABLE_BYTES)
    is_zip = content.startswith(b"PK\x03\x04")
    grids = _parse_workbook(path) if is_zip else [_build_grid(_parse_text_rows(content, path), path)]
    if not any(grids):
        raise InputError(f"{path} is empty.")
    return [grid for grid in grids if grid]


def parse_data_frame(frame: pd.DataFrame) -> CellGrid:
    """Return `frame` as a file would hold it, with the header in row 1. An index of ids becomes a column."""
    _validate_table_size(DATA_FRAME_NAME, row_count=len(frame), cell_count=frame.size)
    if any(frame.index.names) or not pd.api.types.is_integer_dtype(frame.index):
        redundant = [name for name in frame.index.names if name in frame.columns]
        frame = frame.drop(columns=redundant).reset_index()
    # Unnamed columns are numbered from 1, as in a file without a header.
    header = [""] * frame.shape[1] if isinstance(frame.columns, pd.RangeIndex) else list(frame.columns)
    rows = ([*map(_format_frame_cell, row)] for row in (header, *map(list, frame.itertuples(index=False))))
    grid = {row_number: cells for row_number, cells in enumerate(rows, 1) if any(cells)}
    if not grid:
        raise InputError(f"{DATA_FRAME_NAME} is empty.")
    return grid


def _format_frame_cell(value: Any) -> str:
    """Format `value` as text. A missing value makes pandas store integers as floats, so 7.0 becomes '7'."""
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    return str(int(value) if pd.api.types.is_float(value) and float(value).is_integer() else value).strip()


def _validate_table_size(
    path: Path | str, byte_count: int = 0, row_count: int = 0, cell_count: int = 0
) -> None:
    if byte_count > MAX_TABLE_BYTES or row_count > MAX_ROW_COUNT or cell_count > MAX_CELL_COUNT:
        raise InputError(
            f"{path} is too large for a table. The limits are {MAX_TABLE_BYTES >> 20} MiB, "
            f"{MAX_ROW_COUNT:,} rows and {MAX_CELL_COUNT:,} cells. "
            "Keep only the rows and columns that you need."
        )


def _build_grid(
    rows: Iterable[Sequence[Any]], path: Path, format_cell: Callable[[Any], str] = str
) -> CellGrid:
    """Convert `rows` to stripped text. Count them all first, so that an oversized table fails quickly."""
    raw_rows, column_count = {}, 0
    for row_number, row in enumerate(rows, 1):
        if row:
            raw_rows[row_number], column_count = row, max(column_count, len(row))
        _validate_table_size(path, row_count=row_number, cell_count=column_count * len(raw_rows))
    grid: CellGrid = {}
    for row_number, row in raw_rows.items():
        cells = [
            (cell[1:] if _ESCAPED_FORMULA.match(cell) else cell).strip() for cell in map(format_cell, row)
        ]
        if any(cells):
            grid[row_number] = cells
    return grid


def _parse_text_rows(content: bytes, path: Path) -> Iterator[list[str]]:
    # Ids are not prose, so the language heuristics get no sample, and the first valid encoding is used.
    decoded = from_bytes(
        content, steps=1, chunk_size=0, cp_isolation=["utf_8", "utf_16", "cp1252"], preemptive_behaviour=False
    ).best()
    if decoded is None or "\0" in (text := str(decoded)):
        raise InputError(
            f"{path} is neither text in a known encoding nor an .xlsx workbook. "
            "Save it as CSV (UTF-8) or as .xlsx."
        )
    text = re.sub(r"\Asep=.(?=[\r\n])", "", text)  # a directive for Excel, not a row
    delimiter = _detect_delimiter(text[:100_000])
    _validate_table_size(path, row_count=text.count("\n"), cell_count=text.count(delimiter))
    row_number = 0
    try:
        # An unclosed quote consumes all later rows, including the sentinel.
        for row_number, row in enumerate(_parse_csv(f"{text}\n{_END_SENTINEL}", delimiter), 1):  # noqa: B007
            if row == [_END_SENTINEL]:
                return
            yield row
    except csv.Error as error:
        raise InputError(
            f"{path}, row {row_number + 1}: a cell has over {csv.field_size_limit():,} characters. "
            'Shorten it, or close a quote (") that was left open.'
        ) from error
    raise InputError(f'{path}, row {row_number}: a quote (") is never closed. Close or remove it.')


def _parse_csv(text: str, delimiter: str) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)


def _detect_delimiter(sample: str) -> str:
    """Return the delimiter that gives the most rows of `sample` one cell count, or a tab for one column."""

    def score_delimiter(delimiter: str) -> tuple[int, bool]:
        rows = islice(_parse_csv(sample, delimiter), 200)
        cell_counts = [len(row) for row in rows if any(map(str.strip, row))]
        histogram = Counter(count for count in cell_counts if count > 1)
        # Titles precede a table, so only the unsplit rows after the first split row count against it.
        body = cell_counts[next((index for index, count in enumerate(cell_counts) if count > 1), 0) :]
        split_row_count = histogram.total()
        if split_row_count <= len(body) / 2 or split_row_count < min(2, len(cell_counts)):
            return 0, False
        return max(histogram.values()), cell_counts[0] > 1

    return max("\t;,", key=score_delimiter)


def _parse_workbook(path: Path) -> list[CellGrid]:
    from openpyxl import load_workbook

    try:
        _validate_table_size(path, byte_count=validate_zip_size(path))
        with (
            warnings.catch_warnings(action="ignore"),  # about unsupported styles and extensions
            path.open("rb") as file,
            closing(load_workbook(file, read_only=True, data_only=True, keep_links=False)) as workbook,
        ):
            sheets = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
            for sheet in sheets:
                sheet.reset_dimensions()  # the declared size may be too small or too large
            return [_pad_rows(_build_grid(sheet.rows, path, _format_excel_cell)) for sheet in sheets]
    except InputError:
        raise
    except Exception as error:  # zip, XML and openpyxl each have their own exceptions
        raise InputError(f"{path} is not a valid Excel workbook. Save it as .xlsx or as CSV.") from error


def _pad_rows(grid: CellGrid) -> CellGrid:
    column_count = max(map(len, grid.values()), default=0)
    return {row_number: cells + [""] * (column_count - len(cells)) for row_number, cells in grid.items()}


def _format_excel_cell(cell: Any) -> str:
    """Format `cell` as Excel displays an id: 7 rather than 7.0, or 007 with a zero-padded number format."""
    value = cell.value
    if type(value) in (int, float) and value == int(value):
        return str(int(value)).zfill(0 if cell.number_format.strip("0") else len(cell.number_format))
    return "" if value is None else str(value)
