"""Name normalization and keyword matching."""

import re
import unicodedata
from collections.abc import Callable, Sequence


def normalize_name(name: str) -> str:
    """Fold the case of `name`, and turn underscores and inner hyphens into spaces. HER2- keeps its sign."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return " ".join(re.sub(r"_|(?<=\w)-(?=\w)", " ", folded).split())


def create_keyword_matcher(keywords: Sequence[str]) -> Callable[[str], bool]:
    """Return a predicate for text in which a word starts with one of `keywords`; if empty, for any text.

    "lymph" matches "lymphoma", but "renal" does not match "adrenal".
    """
    if not keywords:
        return lambda _: True
    pattern = re.compile(rf"(?<!\w)(?:{'|'.join(re.escape(normalize_name(word)) for word in keywords)})")
    return lambda text: pattern.search(normalize_name(text)) is not None
