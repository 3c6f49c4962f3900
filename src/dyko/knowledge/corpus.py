"""Read phrases from Quilt-1M's lookup table, or from any list of terms."""

import ast
import csv
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from dyko.cohort.ids import normalize_id
from dyko.cohort.tables import find_columns, read_table
from dyko.core.errors import InputError, format_truncated_list
from dyko.core.progress import logger, report_progress
from dyko.knowledge.names import create_keyword_matcher, normalize_name

TERM_COLUMNS = ("term", "terms", "entity_name", "phrase", "phrases", "finding", "concept", "concepts", "name")
QUILT_COLUMN = "roi_text"
MAX_PHRASE_COUNT = 100_000
MAX_PHRASE_LENGTH = 300  # characters
MAX_COUNTER_SIZE = 500_000  # bounds the memory for a file of any length


def read_corpus(path: Path, keywords: Sequence[str], column: str | None = None) -> tuple[list[str], str]:
    """Return the distinct phrases in `path` that match `keywords` (all, if empty), and the corpus type."""
    matches_keyword = create_keyword_matcher(keywords)
    if column is None and _is_quilt_table(path):
        phrases = _deduplicate_phrases(_select_most_frequent(_iter_quilt_phrases(path, matches_keyword)))
        source = "Quilt-1M"
    else:
        phrases = _deduplicate_phrases(filter(matches_keyword, _read_terms(path, column)))
        source = "term list"
    if len(phrases) > MAX_PHRASE_COUNT:
        raise InputError(
            f"{path} has over {MAX_PHRASE_COUNT:,} terms. Filter them with `keywords` or `task`."
        )
    if not phrases:
        detail = f" with any of the keywords {format_truncated_list(keywords, 10)}. Try others"
        raise InputError(f"{path} has no phrase{detail if keywords else ''}.")
    return phrases, source


def _deduplicate_phrases(phrases: Iterable[str]) -> list[str]:
    """Keep the first spelling of each of `phrases`, sorted so that a bank does not depend on row order."""
    spellings: dict[str, str] = {}
    for phrase in phrases:
        spellings.setdefault(normalize_name(phrase), " ".join(phrase.split()))
    return [spellings[key] for key in sorted(spellings) if any(map(str.isalpha, key))]


def _read_terms(path: Path, column: str | None) -> list[str]:
    candidate_names = [column] if column else TERM_COLUMNS
    frame = read_table(path, candidate_names)
    matches = find_columns(frame, candidate_names)
    if len(matches) == 1:
        return list(map(normalize_id, frame[matches[0]]))
    if not column and (cells := read_table(path, has_header=False)).shape[1] == 1:
        return list(map(normalize_id, cells["1"]))
    raise InputError(
        f"{path}: name the one column that holds the terms with `column`. "
        f"It has {format_truncated_list(frame.columns, 20)}. "
        "In a plain list, put quotes around terms that contain commas."
    )


def _is_quilt_table(path: Path) -> bool:
    with path.open("rb") as file:
        return QUILT_COLUMN.encode() in file.readline(4096).strip().replace(b'"', b"").split(b",")


def _select_most_frequent(phrases: Iterable[str]) -> list[str]:
    counts: Counter[str] = Counter()
    for phrase in phrases:
        counts[phrase] += 1
        if len(counts) > MAX_COUNTER_SIZE:
            counts = Counter(dict(counts.most_common(MAX_COUNTER_SIZE // 2)))
    if len(counts) > MAX_PHRASE_COUNT:
        logger.info("Keeping the %s most frequent phrases.", f"{MAX_PHRASE_COUNT:,}")
    return [phrase for phrase, _ in counts.most_common(MAX_PHRASE_COUNT)]


def _iter_quilt_phrases(path: Path, matches_keyword: Callable[[str], bool]) -> Iterator[str]:
    """Yield all phrases of each row in which one phrase satisfies `matches_keyword`, as the paper does."""
    invalid_row_count = 0
    # `ast.literal_eval` warns about invalid escape sequences in a cell.
    with warnings.catch_warnings(action="ignore"):
        for row in _iter_csv_rows(path):
            phrases = None if row is None else _parse_phrase_list(row[QUILT_COLUMN])
            if row is None or phrases is None:
                invalid_row_count += 1
            elif row.get("not_histology") not in ("1", "1.0") and any(map(matches_keyword, phrases)):
                yield from (phrase for phrase in phrases if len(phrase) <= MAX_PHRASE_LENGTH)
    if invalid_row_count:
        logger.warning(
            "%s: skipped %s rows whose %s could not be parsed.", path, f"{invalid_row_count:,}", QUILT_COLUMN
        )


def _iter_csv_rows(path: Path) -> Iterator[dict[str, str] | None]:
    """Yield each row of `path`, or None for a malformed one."""
    with (
        path.open(encoding="utf-8-sig", errors="replace", newline="") as file,
        report_progress(f"Reading {path.name}", path.stat().st_size) as advance,
    ):
        reader = csv.reader(_track_lines(file, advance))
        header = [name.strip() for name in next(reader)]
        while True:
            try:
                yield from (
                    dict(zip(header, cells, strict=True)) if len(cells) == len(header) else None
                    for cells in reader
                    if cells
                )
                return
            except csv.Error:
                yield None


def _track_lines(lines: Iterable[str], advance: Callable[[float], None]) -> Iterator[str]:
    for line in lines:
        advance(len(line))
        yield line


def _parse_phrase_list(cell: str) -> list[str] | None:
    """Parse `cell`, which is blank or a Python literal of a list of strings. Return None if it is neither."""
    try:
        value = ast.literal_eval(cell) if cell.strip() else []
    except ValueError, TypeError, SyntaxError, MemoryError, RecursionError:
        return None
    return value if isinstance(value, list) and all(isinstance(item, str) for item in value) else None
