"""The meaning of a table's cells: missing-value markers, and measurements that are not classes."""

import re
import unicodedata
from collections.abc import Collection

import pandas as pd

_MISSING_PATTERN = re.compile(
    r"|n[/.]?a\.?|nan|nat|null|<na>|\\n|\?+|\.|'?[-\u2010-\u2015]+"
    r"|#(n/?a|value|ref|div/0|name|num|null|spill|calc|nv|wert|bezug)[!?]?"  # spreadsheet errors
    r"|[\[(]?(unknown|missing|pending|no[ _]data|not[ _](available|applicable|evaluated|reported|assessed"
    r"|performed|done|tested|recorded|allowed to collect))[\])]?"
    r"|\[(discrepancy|completed|redacted)\]",  # TCGA's clinical files, and so cBioPortal's
    re.IGNORECASE,
)
_MEASUREMENT_PATTERN = r"[<>≤≥~]?=?\s?[-+\u2212]?[\d.,]*\d(e[-+]?\d+)?\s?(\+|%|[mcµu]m)?|\d{4}-\d\d-\d\d.*"

MAX_NUMERIC_CLASS_COUNT = 20
MAX_SPARSE_CLASS_COUNT = 5  # of numeric classes with fewer than two slides on average
MIN_MEASUREMENT_FRACTION = 0.8


def is_missing(text: str) -> bool:
    """Return whether `text` is empty, or a missing-value marker of GDC, cBioPortal or a spreadsheet."""
    return _MISSING_PATTERN.fullmatch(text) is not None


def normalize_spelling(cell: str) -> str:
    """Return `cell` without differences of letter case, character width, punctuation or formatting."""
    text = re.sub(
        r"\x1b\[[\d;]*m|</?[a-z]+>|&nbsp;|\*\*", "", cell
    )  # formatting that was pasted with the text
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".,;")
    text = "".join(filter(str.isprintable, text))
    return re.sub(r"(?<=[^\W\d])[ _-](?=[^\W\d])", "", text)  # 'non-tumor', but never the sign in 'ER-'


def find_missing_labels(labels: pd.Series[str]) -> pd.Series[bool]:
    """Return a mask of the missing `labels`. Beside a class such as '+', a dash is the negative class."""
    values = set(labels)
    has_signs = any(re.fullmatch(r"\++", value) for value in values)
    return labels.isin(
        [value for value in values if is_missing(value) and not (has_signs and value in ("-", "\u2013"))]
    )


def is_continuous(labels: Collection[str]) -> bool:
    """Return whether `labels`, none of which is missing, are measurements rather than classes."""
    values = set(labels)
    numbers = {value for value in values if re.fullmatch(_MEASUREMENT_PATTERN, value, re.IGNORECASE)}
    if len(values) <= 2 or len(numbers) < MIN_MEASUREMENT_FRACTION * len(values):
        return False
    is_sparse = len(labels) < 2 * len(values)
    integers = {re.sub(r"\.0+$", "", number) for number in numbers}
    if any(integers == {str(start + index) for index in range(len(integers))} for start in (0, 1)):
        return (
            is_sparse and len(values) > MAX_NUMERIC_CLASS_COUNT
        )  # class indices, unless they are row numbers
    if is_sparse and any(re.search(r"[.,]", number) for number in integers):
        return True
    return len(values) > (MAX_SPARSE_CLASS_COUNT if is_sparse else MAX_NUMERIC_CLASS_COUNT)
