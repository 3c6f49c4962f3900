"""Validation of a label table's rows.

The rows have the columns `name` (the slide as written), `slide_id` (its match, or ""), `label`, and
optionally `patient`.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from difflib import get_close_matches

import pandas as pd

from dyko.cohort.ids import parse_tcga_patient
from dyko.cohort.tables import format_row_numbers
from dyko.cohort.values import is_missing, normalize_spelling
from dyko.core.errors import format_truncated_list


def find_row_problems(rows: pd.DataFrame) -> list[str]:
    """Return a message for each kind of missing or conflicting value in `rows`."""
    named = rows[rows["name"] != ""]
    slide_ids = [slide_id or name for slide_id, name in zip(named["slide_id"], named["name"], strict=True)]
    directories = named["name"].map(lambda name: re.sub(r"[^/\\]*$", "", name))
    checks = [
        ("a label has no slide", _find_empty_cells(rows["name"]), "Fill in the slide, or remove the row"),
        (
            "one slide has two labels",
            _find_conflicts(slide_ids, named["label"]),
            "Keep one row for each slide",
        ),
        (
            "one slide id is in two directories",
            _find_conflicts(slide_ids, directories),
            "Give each slide its own name",
        ),
        (
            "one class has two spellings",
            _find_spelling_variants(rows["label"], normalize_numbers=True),
            "Spell it one way",
        ),
    ]
    if "patient" in rows:
        patients = named["patient"]
        checks += [
            (
                "a slide has no patient",
                _find_empty_cells(patients.map(_clear_missing_id)),
                "Fill in the patient",
            ),
            (
                "one slide has two patients",
                _find_conflicts(slide_ids, patients),
                "Keep one row for each slide",
            ),
            (
                "one patient has two spellings",
                _find_spelling_variants(patients, normalize_numbers=False),
                "Spell it one way",
            ),
            (
                "one TCGA barcode has two patients",
                _find_conflicts(map(parse_tcga_patient, slide_ids), patients),
                "Give its slides one patient, or remove the patient column",
            ),
        ]
    return [f"{cause}: {format_truncated_list(cases)}. {fix}." for cause, cases, fix in checks if cases]


def describe_missing_files(rows: pd.DataFrame, unmatched_ids: Collection[str]) -> str:
    """List `rows` that matched no file, and suggest one of `unmatched_ids` for the first."""
    cases = [f"{name} (row {row_number})" for row_number, name in rows["name"].items()]
    first_name = rows["name"].iloc[0]
    candidates = sorted(unmatched_ids)
    prefix_matches = [
        slide_id
        for slide_id in candidates
        if slide_id.casefold().lstrip("0").startswith(first_name.casefold())
    ]
    suggestions = prefix_matches or get_close_matches(first_name, candidates[:2000], n=1)
    hint = f" Is {first_name} the file {suggestions[0]}?" if suggestions else ""
    plural = "s" * (len(cases) > 1)
    return f"no file for {len(cases)} labeled slide{plural}: {format_truncated_list(cases)}.{hint}"


def _clear_missing_id(cell: str) -> str:
    """Return '' if `cell` is a missing-value marker. 'NA' can be a patient's initials, and stays."""
    return "" if cell != "NA" and is_missing(cell) else cell


def _find_empty_cells(cells: pd.Series[str]) -> list[str]:
    return [f"row {row_number}" for row_number in cells[cells == ""].index.unique()]


def _find_conflicts(keys: Iterable[str | None], cells: pd.Series[str], *, show_key: bool = True) -> list[str]:
    """Describe each of `keys` that has several distinct values in the parallel `cells`, with their rows."""
    occurrences: dict[str, dict[str, list[object]]] = defaultdict(lambda: defaultdict(list))
    for key, (row_number, cell) in zip(keys, cells.items(), strict=True):
        if key and cell:
            occurrences[key][cell].append(row_number)
    return [
        (f"{key} is " if show_key else "")
        + " and ".join(f"{cell!r} ({format_row_numbers(rows)})" for cell, rows in rows_by_value.items())
        for key, rows_by_value in occurrences.items()
        if len(rows_by_value) > 1
    ]


def _find_spelling_variants(cells: pd.Series[str], *, normalize_numbers: bool) -> list[str]:
    """Describe `cells` that differ only in case or punctuation; `normalize_numbers` equates 1 and 1.0."""
    keys = [normalize_spelling(cell) for cell in cells]
    if normalize_numbers:
        keys = [re.sub(r"^(\d+)[.,]0+$", r"\1", key) for key in keys]
    return _find_conflicts(keys, cells, show_key=False)
