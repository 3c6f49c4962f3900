"""The schema of an evaluation directory: file names, JSON keys, digests and seeds.

Existing directories resume only while every literal here keeps its value. A new field needs a default that
describes the directories without it; any other change needs a new SCHEMA_VERSION and a migration.
"""

import hashlib
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import StringConstraints

from dyko.cohort.bag import Bag
from dyko.cohort.metadata import Origin
from dyko.core.records import StoredRecord, stored_as
from dyko.evaluation.folds import Draw, LabeledSlide, Shots
from dyko.knowledge.tasks import Task

SCHEMA_VERSION = 1

FITS_DIRECTORY = "fits"
MANIFEST_FILE = "study.json"
LOCK_FILE = ".lock"
ENTRY_DIRECTORY_GLOB = "[0-9a-f]" * 32
REPORT_FILE = "index.html"
METHODS_FILE = "methods.md"
FIGURES_DIRECTORY = "figures"
SPLIT_FILE = "splits/{shots}-shots/splits_{index}.csv"
SPLIT_COLUMNS = ("train", "val", "test")
# The leading columns by which the tables of an earlier run are recognized.
FIT_COLUMNS = ("method", "shots", "fold", "repeat")
SCORE_COLUMNS = ("method", "shots", "level", "metric", "value", "low", "high", "draws")
CLASS_SCORE_COLUMNS = ("class", "metric", "value", "low", "high")
TABLE_COLUMNS = {
    "results.csv": FIT_COLUMNS,
    "predictions.csv": FIT_COLUMNS,
    "summary.csv": SCORE_COLUMNS,
    "differences.csv": SCORE_COLUMNS,
    "class_scores.csv": (*SCORE_COLUMNS[:3], *CLASS_SCORE_COLUMNS),
}
SUGGESTED_POINT = {"labels": "suggested"}  # in the name of an entry that chooses its training slides
# Keys of `FitResult.diagnostics`.
HEAD_INFORMATION_KEY, HEAD_DIVERGENCE_KEY = "head_information", "head_divergence"


class FitResult(StoredRecord):
    """The content of `fits/<entry directory>/<shots>-<repeat>-<fold>.json`."""

    probabilities: Annotated[list[list[float]], stored_as("probabilities")]  # (test slides, classes)
    seconds: Annotated[float, stored_as("seconds")]
    diagnostics: Annotated[dict[str, float], stored_as("diagnostics")]
    focal_classes: Annotated[tuple[int, ...], stored_as("focal_classes")] = ()
    unlabeled_count: Annotated[int, stored_as("unlabeled_count")] = 0
    # The training slides of a fit that chose its own, in place of the draw's.
    suggested_ids: Annotated[tuple[str, ...] | None, stored_as("suggested")] = None


class DesignIdentity(StoredRecord):
    """Everything that determines the draws. All entries of a directory share it."""

    slides_digest: Annotated[str, stored_as("slides, labels or patients")]
    seed: Annotated[str, stored_as("seed")]
    draws_digest: Annotated[str, stored_as("draws (shots, folds, repeats, splits or validation)")]


class EntryIdentity(StoredRecord):
    """Everything that determines an entry's fits, apart from the draws."""

    settings_json: Annotated[str, stored_as("settings")]
    task: Annotated[str, stored_as("task")]  # "<name> <digest>", or ""
    concepts: Annotated[str, stored_as("concepts")]  # "<file name> <digest>", or ""
    text: Annotated[Literal["", "off"], stored_as("text")]
    tag: Annotated[str, stored_as("tag")]
    encoder: Annotated[str, stored_as("encoder")]
    features_digest: Annotated[str, stored_as("features")]
    # Informational: `algorithm`, not the release, decides whether fits may be combined.
    package_version: Annotated[str, stored_as("dyko version")]
    algorithm: Annotated[str, stored_as("algorithm")] = "1"
    annotations: Annotated[str, stored_as("annotations")] = ""  # "<slide count> slides <digest>", or ""
    unlabeled: Annotated[str, stored_as("unlabeled")] = ""  # likewise
    origin: Annotated[Origin | None, stored_as("origin")] = None  # informational, like `package_version`


class ManifestEntry(StoredRecord):
    directory: Annotated[str, StringConstraints(pattern=f"^{ENTRY_DIRECTORY_GLOB}$"), stored_as("folder")]
    identity: Annotated[EntryIdentity, stored_as("recipe")]


class ManifestVersion(StoredRecord, extra="ignore"):
    """The one key that the manifest has in every schema version."""

    version: Annotated[int, stored_as("version")] = SCHEMA_VERSION


class Manifest(ManifestVersion, extra="forbid"):
    """The content of `fits/study.json`."""

    design: Annotated[DesignIdentity, stored_as("study")]
    entries: Annotated[dict[str, ManifestEntry], stored_as("entries")]


def format_entry_name(method: str, sweep_point: Mapping[str, Any], tag: str) -> str:
    """Return the key of an entry in the manifest, which is also its `method` in the tables."""
    words = [method, *(f"{option}={value}" for option, value in sweep_point.items())]
    return " ".join([*words, f"[{tag}]"] if tag else words)


def format_superseded_name(entry_name: str, algorithm: str) -> str:
    """Return the key that keeps the fits of `algorithm` once `entry_name` refers to another algorithm."""
    return f"{entry_name} (algorithm {algorithm})"


def format_fit_file_name(draw: Draw) -> str:
    return f"{draw.shots}-{draw.repeat}-{draw.fold}.json"


def derive_shuffle_seed(
    seed: int, repeat: int, fold: int, subset: Literal["training", "validation"], label: str
) -> str:
    """Return the seed that orders the patients of class `label` for one `subset` of a fold."""
    return f"{seed} {repeat} {fold} {subset} {label}"


def derive_fit_seed(seed: int, draw: Draw) -> int:
    """Return the seed of every fit on `draw`."""
    return zlib.crc32(f"{seed} {draw.repeat} {draw.fold}".encode())


def compute_design_identity(
    slides: Iterable[LabeledSlide], draws_by_shots: Mapping[Shots, Sequence[Draw]], seed: int
) -> DesignIdentity:
    draw_lists = (
        f"{shots!r}: [{', '.join(map(_serialize_draw, draws))}]" for shots, draws in draws_by_shots.items()
    )
    return DesignIdentity(
        slides_digest=_hash_text(repr([(slide.id, slide.label, slide.patient) for slide in slides])),
        seed=str(seed),
        draws_digest=_hash_text(f"{{{', '.join(draw_lists)}}}"),
    )


def compute_task_digest(task: Task) -> str:
    classes = (
        f"{name!r}: TaskClass(description={entry.description!r}, like={entry.like!r}, "
        f"aliases={entry.aliases!r})"
        for name, entry in task.classes.items()
    )
    return _hash_text(f"Task(keywords={task.keywords!r}, classes={{{', '.join(classes)}}})")


def compute_files_digest(sources: Iterable[Path | Bag]) -> str:
    """Hash the bytes of each file in `sources`, and the features of each bag in memory."""
    return _hash_text(repr([digest for source in sources for digest in _generate_digests(source)]))


def compute_json_digest(value: object) -> str:
    """Hash `value`, which consists of JSON types, regardless of the order of its keys."""
    return _hash_text(json.dumps(value, sort_keys=True))


def _generate_digests(source: Path | Bag) -> Iterator[bytes]:
    if isinstance(source, Bag):
        yield hashlib.sha256(source.features.data).digest()
        return
    for path in sorted(filter(Path.is_file, source.rglob("*"))) if source.is_dir() else [source]:
        with path.open("rb") as file:
            yield hashlib.file_digest(file, "sha256").digest()


def _serialize_draw(draw: Draw) -> str:
    return (
        f"Draw(shots={draw.shots!r}, fold={draw.fold}, repeat={draw.repeat}, "
        f"train={draw.train!r}, validation={draw.validation!r}, test={draw.test!r})"
    )


def _hash_text(text: str) -> str:
    """Hash `text`, which must use the `repr` of built-in types only: a class rename would change it."""
    return hashlib.sha256(text.encode()).hexdigest()[:12]
