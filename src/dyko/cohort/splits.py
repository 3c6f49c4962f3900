"""Split files in the formats of CLAM and of DyKo's authors."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from dyko.cohort.ids import IdMatcher, create_id_matcher
from dyko.cohort.labels import SlideLabels
from dyko.cohort.tables import TableSource, find_columns, get_table_name, read_table
from dyko.core.errors import InputError, format_truncated_list
from dyko.core.files import StrPath, require_path
from dyko.core.progress import logger

SUBSET_COLUMNS = {
    "train": ("train", "training", "train_slide_id"),
    "validation": ("val", "validation", "val_slide_id"),
    "test": ("test", "test_slide_id"),
}
SPLIT_SUFFIXES = (".csv", ".tsv", ".xlsx")


@dataclass(frozen=True)
class Split:
    """The slide ids in each subset of one split."""

    name: str
    train: tuple[str, ...]
    validation: tuple[str, ...]
    test: tuple[str, ...]


def read_splits(source: TableSource, labels: SlideLabels) -> list[Split]:
    """Read the split in `source`, a file or a DataFrame, or all in that directory in numeric order.

    Slides that are not in `labels` are omitted with a warning. A patient in two subsets is rejected.
    """
    if isinstance(source, pd.DataFrame):
        return [_read_split(source, labels)]
    root = require_path(source)
    splits = [_read_split(file, labels) for file in (_list_split_files(root) if root.is_dir() else [root])]
    if not splits:
        directories = format_truncated_list(sorted({file.parent for file in root.glob("*/*.csv")}))
        hint = f" Give one of its subdirectories: {directories}." if directories else ""
        raise InputError(f"{root} contains no split files, such as splits_0.csv or fold0.csv.{hint}")
    return splits


def _list_split_files(directory: Path) -> list[Path]:
    """Return one file per split in `directory`. CLAM writes three: as lists, as booleans and as counts."""
    files = [
        file
        for file in directory.iterdir()
        if file.suffix.lower() in SPLIT_SUFFIXES and file.name[0] not in ".~"
    ]
    boolean_stems = {f"{file.stem}_bool" for file in files}
    return sorted(
        (file for file in files if file.stem not in boolean_stems and not file.stem.endswith("_descriptor")),
        key=lambda file: re.sub(r"\d+", lambda match: match[0].zfill(12), file.name),
    )


def _read_split(source: Path | pd.DataFrame, labels: SlideLabels) -> Split:
    path = get_table_name(source)
    match_id = create_id_matcher(labels.slide_ids)
    names_by_subset = _read_subset_names(source, labels, match_id)
    subsets = {
        subset: tuple(sorted({*filter(None, map(match_id, names))}))
        for subset, names in names_by_subset.items()
    }
    for subset in ("train", "test"):
        if not subsets[subset]:
            raise InputError(
                f"{path} has no {subset} slide with a label and a file. "
                f"It lists: {format_truncated_list(names_by_subset[subset], 3) or 'none'}. "
                "Check that it is a split of this cohort."
            )
    _validate_disjoint_patients(path, subsets, labels)
    if unmatched := [name for names in names_by_subset.values() for name in names if not match_id(name)]:
        listing = format_truncated_list(unmatched, 3)
        logger.warning("%s: left out, with no label or no file (%d): %s.", path, len(unmatched), listing)
    return Split(source.stem.removesuffix("_bool") if isinstance(source, Path) else "split", **subsets)


def _read_subset_names(source: TableSource, labels: SlideLabels, match_id: IdMatcher) -> dict[str, list[str]]:
    """Return the slides of each subset as `source` spells them, from lists or from boolean columns."""
    path = get_table_name(source)
    frame = read_table(source, [name for names in SUBSET_COLUMNS.values() for name in names])
    columns = {subset: find_columns(frame, names) for subset, names in SUBSET_COLUMNS.items()}
    if len(columns["train"]) != 1 or len(columns["test"]) != 1 or len(columns["validation"]) > 1:
        raise InputError(
            f"{path} is not a split file: it needs one train, one test and at most one val column. "
            f"It has: {format_truncated_list(frame, 10)}."
        )
    cells = pd.DataFrame({subset: frame[names[0]] if names else "" for subset, names in columns.items()})
    other_columns = [frame[name] for name in frame if not any(name in names for names in columns.values())]
    flags = cells.map(str.casefold)
    if other_columns and flags.isin(["true", "false", ""]).all(axis=None):
        slide_names = max(other_columns, key=lambda column: len({*filter(None, map(match_id, column))}))
        return {subset: [*filter(None, slide_names[flags[subset] == "true"])] for subset in SUBSET_COLUMNS}
    for column in other_columns:
        if tuple(sorted(column)) == labels.classes and not column.str.isdigit().all():
            raise InputError(f"{path} only counts the slides of each class. Give the file that lists them.")
    return {subset: [*filter(None, cells[subset])] for subset in SUBSET_COLUMNS}


def _validate_disjoint_patients(
    path: StrPath, subsets: dict[str, tuple[str, ...]], labels: SlideLabels
) -> None:
    patient_by_slide = dict(zip(labels.slide_ids, labels.patient_ids, strict=True))
    subsets_by_patient: dict[str, dict[str, str]] = defaultdict(dict)
    for subset, slide_ids in subsets.items():
        for slide_id in slide_ids:
            subsets_by_patient[patient_by_slide[slide_id]][subset] = slide_id
    leaks = [
        f"{patient} ({', '.join(f'{slide_id} in {subset}' for subset, slide_id in slide_by_subset.items())})"
        for patient, slide_by_subset in subsets_by_patient.items()
        if len(slide_by_subset) > 1
    ]
    if leaks:
        raise InputError(
            f"{path} has a patient on both sides: {format_truncated_list(leaks, 3)}. "
            "Keep each patient's slides in one subset."
        )
