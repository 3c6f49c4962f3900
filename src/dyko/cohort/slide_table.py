"""Tables with a row per slide: detection of their slide, label, patient and resolution columns."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Self

import pandas as pd

from dyko.cohort.ids import IdMatcher, create_id_matcher, normalize_id
from dyko.cohort.table_parsing import CellGrid
from dyko.cohort.tables import (
    TableSource,
    build_frame,
    find_columns,
    find_first_full_row,
    find_row_with_columns,
    get_frame_header_row,
    get_table_name,
    normalize_column_name,
    read_cell_grid,
)
from dyko.cohort.values import find_missing_labels, is_missing, normalize_spelling
from dyko.core.errors import InputError, format_truncated_list
from dyko.core.files import StrPath
from dyko.core.progress import logger


@dataclass(frozen=True)
class ColumnRole:
    """What a column contains, and its standard names. The parameter `<name>_column` selects it explicitly."""

    name: str
    column_names: tuple[str, ...]


def _expand_names(*stems: str) -> tuple[str, ...]:
    suffixes = ("", "id", "name", "no", "nr", "number", "code")
    return tuple(stem + suffix for stem in stems for suffix in suffixes)


SLIDE_ROLE = ColumnRole(
    "slide", (*_expand_names("slide", "image", "file", "wsi"), "slide_file", "path", "slide_path")
)
LABEL_ROLE = ColumnRole(
    "label", (*_expand_names("label", "class", "diagnosis", "subtype", "category", "oncotree"), "target")
)
_PATIENT_STEMS = ("patient", "case", "subject", "participant", "donor", "person", "individual")
PATIENT_ROLE = ColumnRole(
    "patient",
    (
        *_expand_names(*_PATIENT_STEMS),
        *(
            stem + suffix
            for stem in _PATIENT_STEMS
            for suffix in ("barcode", "identifier", "num", "uid", "uuid")
        ),
        *(
            "bcr_patient_barcode",
            "bcr_patient_uuid",
            "case_submitter_id",
            "cases.submitter_id",
            "cases.case_id",
        ),
        *(
            "mrn",
            "medical_record_number",
            "pid",
            "pat_id",
            "pt_id",
            "subj_id",
            "usubjid",
            "animal_id",
            "mouse_id",
        ),
    ),
)
STANDARD_COLUMNS = (*SLIDE_ROLE.column_names, *LABEL_ROLE.column_names, *PATIENT_ROLE.column_names)
MPP_COLUMNS = ("mpp", "mpp_x", "um_per_px", "µm_per_px", "microns_per_pixel", "spacing_at_level_0")

_SITE_PATTERN = re.compile(
    "site|cent(er|re)|hospital|institut|scanner|^lab(?!el)|batch|source|provider|cohort|tss"
)
_MPP_PATTERN = re.compile(r"(\d*[.,]?\d+(?:e[+-]?\d+)?)(?:\s*[uµμ]m(?:/(?:px|pixel))?)?", re.IGNORECASE)


@dataclass(frozen=True)
class SlideTable:
    """A table about slides, whose columns are identified by name or by content."""

    path: StrPath  # for messages; a DataFrame has a description instead
    frame: pd.DataFrame
    match_id: IdMatcher
    has_header: bool

    @classmethod
    def read(
        cls, source: TableSource, match_id: IdMatcher, extra_columns: Collection[str | None] = ()
    ) -> Self:
        """Read `source`, and recognize its header by the standard names or by `extra_columns`."""
        expected = [*STANDARD_COLUMNS, *(name for name in extra_columns if name and not name.isdigit())]
        path, grid = get_table_name(source), read_cell_grid(source, expected)
        is_frame = isinstance(source, pd.DataFrame)
        header_row = get_frame_header_row(grid) if is_frame else _detect_header_row(grid, expected, match_id)
        frame = build_frame(grid, header_row, path).map(normalize_id).astype(object)
        if frame.empty:
            raise InputError(f"{path} has a header and no rows below it.")
        return cls(path, frame, match_id, header_row is not None)

    def resolve_column(self, name: str) -> str:
        """Return the one column that equals `name`, exactly or after normalization."""
        matches = [name] if name in self.frame else find_columns(self.frame, [name])
        if len(matches) != 1:
            raise InputError(f"{self.path} has no column {name!r}. It has: {self.format_columns()}.")
        return matches[0]

    def find_slide_column(self, requested: str | None) -> str | None:
        """Return `requested`, or else the column that matches the most files. Standard names come first."""
        if requested:
            return self.resolve_column(requested)
        standard = find_columns(self.frame, SLIDE_ROLE.column_names)
        label_columns = find_columns(self.frame, LABEL_ROLE.column_names)
        candidates = standard or [name for name in self._list_named_columns() if name not in label_columns]
        matched_ids = {name: tuple(map(self.match_id, self.frame[name])) for name in candidates}
        match_counts = {name: len(set(ids) - {None}) for name, ids in matched_ids.items()}
        max_count = max(match_counts.values(), default=0)
        if not max_count:
            return standard[0] if standard else None if self.has_header else str(self.frame.columns[0])
        best = {name: ids for name, ids in matched_ids.items() if match_counts[name] == max_count}
        return self._select_unique(SLIDE_ROLE, best)

    def find_patient_column(self, requested: str | None, known_ids: Collection[str] = ()) -> str | None:
        """Return `requested`, or else the column with a standard name that has the most of `known_ids`.

        Several such columns, such as a barcode and a UUID, must group the rows alike.
        """
        if requested:
            return self.resolve_column(requested)
        columns = self._find_filled_columns(PATIENT_ROLE)
        columns.sort(key=lambda name: -self.frame[name].isin(known_ids).sum())
        return self._select_unique(
            PATIENT_ROLE, {name: tuple(self.frame[name].factorize()[0]) for name in columns}
        )

    def find_label_column(self, requested: str | None, excluded: Collection[str | None]) -> str:
        """Return `requested`, a standard column, or the only column outside `excluded`.

        In a table without a header, the first column outside `excluded` is taken.
        """
        if requested:
            return self.resolve_column(requested)
        standard = [name for name in self._find_filled_columns(LABEL_ROLE) if name not in excluded]
        if column := self._select_unique(LABEL_ROLE, {name: tuple(self.frame[name]) for name in standard}):
            return column
        if empty_columns := find_columns(self.frame, LABEL_ROLE.column_names):
            return empty_columns[0]  # reported as empty, and never replaced by another column
        remaining = [name for name in self._list_named_columns() if name not in excluded]
        if remaining and (len(remaining) == 1 or not self.has_header) and not is_site_column(remaining[0]):
            values = self.frame[remaining[0]][~find_missing_labels(self.frame[remaining[0]])]
            if len(set(map(normalize_spelling, values))) <= max(2, len(values) / 2):
                logger.info("%s: the labels are taken from column %s.", self.path, remaining[0])
                return remaining[0]
        raise InputError(self.describe_missing_column(LABEL_ROLE))

    def describe_missing_column(self, role: ColumnRole) -> str:
        """Return the error message for a table with no column of `role`."""
        return (
            f"{self.path} has no {role.name} column with a standard name. It has: {self.format_columns()}. "
            f"Name one with `{role.name}_column`."
        )

    def format_columns(self) -> str:
        """Format the column names for a message."""
        return format_truncated_list(self.frame, 30)

    def _find_filled_columns(self, role: ColumnRole) -> list[str]:
        return [name for name in find_columns(self.frame, role.column_names) if self.frame[name].any()]

    def _list_named_columns(self) -> list[str]:
        """Omit the columns that a header leaves unnamed: row numbers would match numeric slide ids."""
        return [name for name in self.frame.columns if not (self.has_header and name.isdigit())]

    def _select_unique(self, role: ColumnRole, candidates: Mapping[str, tuple[object, ...]]) -> str | None:
        """Return the first of `candidates`, provided that they all have the same values."""
        if len(set(candidates.values())) > 1:
            raise InputError(
                f"{self.path} has several columns that could be the {role.name}: "
                f"{format_truncated_list(candidates)}. Choose one with `{role.name}_column`."
            )
        return next(iter(candidates), None)


def is_site_column(name: str) -> bool:
    """Return whether the column `name` suggests a site, a scanner or a batch."""
    return bool(_SITE_PATTERN.search(normalize_column_name(name)))


def read_mpp_table(source: TableSource, slide_ids: Collection[str]) -> dict[str, float]:
    """Return the µm per pixel that `source` gives to `slide_ids`. Skip empty cells and other slides."""
    table = SlideTable.read(source, create_id_matcher(slide_ids), MPP_COLUMNS)
    path = table.path
    slide_column, mpp_columns = table.find_slide_column(None), find_columns(table.frame, MPP_COLUMNS)
    if slide_column is None or len(mpp_columns) != 1:
        raise InputError(
            f"{path} needs a slide_id column and one mpp column. It has: {table.format_columns()}."
        )
    if not any(map(table.match_id, table.frame[slide_column])):
        logger.warning("%s names none of the slides in its column %s.", path, slide_column)
    mpps: dict[str, float] = {}
    row_numbers: dict[str, object] = {}
    for row_number, name, cell in table.frame[[slide_column, mpp_columns[0]]].itertuples():
        if (slide_id := table.match_id(name)) is None or is_missing(cell):
            continue
        match = _MPP_PATTERN.fullmatch(normalize_spelling(cell))
        # No resolution reaches the thousands, so a comma is always a decimal separator.
        mpp = float(match[1].replace(",", ".")) if match else 0
        if not mpp:
            raise InputError(
                f"{path}, row {row_number}: {cell!r} is not a resolution. Give µm per pixel, such as 0.5."
            )
        if mpps.setdefault(slide_id, mpp) != mpp:
            raise InputError(
                f"{path}, rows {row_numbers[slide_id]}, {row_number}: {slide_id} has two resolutions. "
                "Keep one."
            )
        row_numbers[slide_id] = row_number
    return mpps


def _detect_header_row(grid: CellGrid, expected_columns: Collection[str], match_id: IdMatcher) -> int | None:
    """Return the header's row number, or None if `grid` starts with data, which must never be skipped."""
    named_row = find_row_with_columns(grid, expected_columns)
    candidate_row = named_row or find_first_full_row(grid)
    keys = set(map(normalize_column_name, expected_columns))
    for first, *rest in filter(None, map(grid.get, range(candidate_row + 1))):
        # A label such as "case" does not make a row a header, and a lone number is a title.
        if (
            match_id(first)
            and normalize_column_name(first) not in keys
            and (any(rest) or not first.isdigit())
        ):
            return None
    if named_row:
        return named_row
    later_rows = [cells for row_number, cells in grid.items() if row_number > candidate_row]
    for index, cell in enumerate(grid[candidate_row]):
        if match_id(cell) or (cell and any(cells[index : index + 1] == [cell] for cells in later_rows)):
            return None
    return None if any(character.isdigit() for character in grid[candidate_row][0]) else candidate_row
