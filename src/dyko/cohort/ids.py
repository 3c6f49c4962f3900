"""Slide ids: matching them to table cells, and encoding them as file names."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection

type IdMatcher = Callable[[str], str | None]

# Only these count as extensions, since ids can contain dots.
_EXTENSIONS = re.compile(
    r"(?<=.)(\.(svs|svslide|ndpi|mrxs|scn|bif|vms|vmu|czi|avs|dcm|isyntax|ome|tiff?|qptiff|btf|tf[28]"
    r"|png|jpe?g|h5|hdf5|pth?|np[yz]|zarr))+$",
    re.IGNORECASE,
)
_INVISIBLE_CHARACTERS = re.compile(r"[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060\ufeff]")
_TCGA_PATIENT = re.compile(r"TCGA-[0-9A-Z]{2}-[0-9A-Z]{4}(?![0-9A-Z])", re.IGNORECASE)


def create_id_matcher(slide_ids: Collection[str]) -> IdMatcher:
    """Return a function from a table cell to the one id in `slide_ids` that it names, or else None.

    The cell may include a directory and an extension.
    """
    exact_ids = set(slide_ids)
    ids_by_name, ids_by_stem = defaultdict(list), defaultdict(list)
    for slide_id in exact_ids:
        name = normalize_id(slide_id)
        ids_by_name[name].append(slide_id)
        ids_by_stem[strip_extensions(name)].append(slide_id)

    def match_id(text: str) -> str | None:
        if text in exact_ids:
            return text
        name = normalize_id(text).replace("\\", "/").rpartition("/")[2]
        stem = strip_extensions(name)
        integer = re.sub(r"^(\d+)\.0$", r"\1", name)  # pandas writes 123.0 in a column with missing values
        matches = (
            ids_by_name.get(name)
            or ids_by_name.get(stem)
            or ids_by_stem.get(stem)
            or ids_by_name.get(integer, [])
        )
        return matches[0] if len(matches) == 1 else None

    return match_id


def strip_extensions(name: str) -> str:
    """Remove the extensions of slide and feature files from the end of `name`."""
    return _EXTENSIONS.sub("", name)


def parse_tcga_patient(slide_id: str) -> str | None:
    """Return the patient part of `slide_id` if it starts with a TCGA barcode."""
    match = _TCGA_PATIENT.match(slide_id)
    return match[0].upper() if match else None


def encode_file_stem(slide_id: str) -> str:
    """Percent-encode `slide_id` as a visible file name without separators. Distinct ids stay distinct."""
    return re.sub(r'^\.|[\x00-\x1f/\\:*?"<>|%]', lambda match: f"%{ord(match[0]):02X}", slide_id) or "%"


def normalize_id(text: str) -> str:
    """Remove invisible characters from `text`, collapse whitespace, and compose accents (macOS does not)."""
    return unicodedata.normalize("NFC", " ".join(_INVISIBLE_CHARACTERS.sub("", text).split()))
