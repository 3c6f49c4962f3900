"""`dyko check`: report every problem of a cohort at once, before any expensive computation."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dyko.cohort.discovery import walk_files
from dyko.cohort.duplicates import find_near_duplicates
from dyko.cohort.features import read_bag, read_feature_header
from dyko.cohort.ids import parse_tcga_patient
from dyko.cohort.input_paths import InputPaths, resolve_input_paths
from dyko.cohort.labels import LabelSource, SlideLabels, inspect_labels
from dyko.cohort.lazyslide import select_feature_table
from dyko.cohort.metadata import FeatureHeader, Origin
from dyko.cohort.splits import read_splits
from dyko.cohort.tables import TableSource
from dyko.core.errors import InputError, format_truncated_list
from dyko.core.progress import track_progress
from dyko.embedding.config import EmbedOptions
from dyko.embedding.confounding import require_unconfounded_extraction
from dyko.embedding.inputs import InputFiles, find_inputs
from dyko.embedding.provenance import resolve_space
from dyko.embedding.status import summarize_failures
from dyko.slides.fingerprint import compute_fingerprint

type SlideFingerprints = dict[str, Collection[str]]
type SlideSignatures = dict[str, NDArray[np.float32]]

MAX_CHECKED_VALUE_COUNT = 2**29  # without `thorough`: 2 GiB of features, which take seconds to read
PATIENT_SOURCE_DESCRIPTIONS = {
    "column": "from the table",
    "barcode": "from TCGA barcodes",
    "slide": "counting each slide as a patient. If a patient has several, add a patient column",
}


@dataclass(frozen=True)
class CheckReport:
    """The result of `check`.

    Attributes:
        facts: Summary lines about the files, the classes and the patients.
        problems: A message for each problem, with its cause and its fix.
    """

    facts: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def check(
    source: InputPaths,
    labels: LabelSource | None = None,
    *,
    splits: TableSource | None = None,
    thorough: bool = False,
    **options: Any,
) -> CheckReport:
    """Validate slides or feature files, their labels and their splits. Nothing is written or downloaded.

    Args:
        source: A slide, a feature file or a directory, a list of these, or a `.txt` file of them.
        labels: The label table: a path, a DataFrame or a `LabelTable`.
        splits: A split file or DataFrame, or a directory of split files. It requires `labels`.
        thorough: Read the values of every bag, instead of at most 2 GiB of them.
        **options: The options of `embed`, such as `encoder` and `mpp`.

    Returns:
        The facts about the cohort, and all its problems.

    Raises:
        InputError: If `source` does not exist, or the arguments are invalid.
    """
    if splits is not None and labels is None:
        raise InputError("Splits are checked against the labels and patients. Add `labels`.")
    embed_options = EmbedOptions.parse(options, "dyko check")
    resolve_input_paths(source)  # a missing path is an error, not a problem of the cohort
    report = CheckReport()
    files: Mapping[str, Path] = {}
    fingerprints: SlideFingerprints = {}
    signatures: SlideSignatures = {}
    headers: dict[str, FeatureHeader] = {}
    slide_labels = None
    with _collect_errors(report):
        inputs = find_inputs(source)
        files = inputs.files
        report.facts.append(f"{'Slides' if inputs.are_slides else 'Feature files'}: {len(files):,}.")
        if inputs.are_slides:
            fingerprints = _check_slides(inputs, embed_options, report)
        else:
            report.problems.extend(summarize_failures(inputs.failures, files))
            files = {
                slide_id: select_feature_table(file, embed_options.encoder)
                for slide_id, file in files.items()
            }
            headers = _check_headers(files, embed_options, report)
            fingerprints, signatures = _check_values(files, headers, thorough, report)
    report.problems.extend(_find_duplicates(fingerprints))
    if labels is not None:
        with _collect_errors(report):
            # If the files were rejected as a set, their names are still enough to validate the table.
            slide_labels, problems = inspect_labels(
                labels, files or {file.stem for file in walk_files(source)}
            )
            report.problems.extend(problems)
            if slide_labels.slide_ids:
                _check_classes(slide_labels, report)
                _check_extraction(headers, slide_labels, report)
                if splits is not None:
                    report.facts.append(f"Splits: {len(read_splits(splits, slide_labels)):,}.")
    _check_near_duplicates(signatures, fingerprints, slide_labels, report)
    return report


@contextmanager
def _collect_errors(report: CheckReport) -> Iterator[None]:
    """Append an `InputError` raised inside the context to the problems of `report`, and suppress it."""
    try:
        yield
    except InputError as error:
        report.problems.append(str(error))


def _check_slides(inputs: InputFiles, options: EmbedOptions, report: CheckReport) -> SlideFingerprints:
    """Open the slides in `inputs`, add the results to `report`, and return their fingerprints."""
    slides, failures = inputs.inspect_slides(options)
    if mpps := sorted({f"{slide.mpp:.3g}" for slide in slides.values()}, key=float):
        report.facts.append(f"µm per pixel: {format_truncated_list(mpps)}.")
    fingerprints: SlideFingerprints = {slide_id: [slide.fingerprint] for slide_id, slide in slides.items()}
    for slide_id in failures:
        with suppress(InputError, OSError):
            fingerprints[slide_id] = [compute_fingerprint(inputs.files[slide_id])]
    report.problems.extend(summarize_failures(failures, inputs.files))
    return fingerprints


def _check_headers(
    files: Mapping[str, Path], options: EmbedOptions, report: CheckReport
) -> dict[str, FeatureHeader]:
    """Return the valid headers of `files`, and add to `report` those that conflict with the majority."""
    headers = {}
    groups: dict[tuple[int, Origin], list[str]] = defaultdict(list)
    for slide_id, file in track_progress(files.items(), "Opening feature files", len(files)):
        with _collect_errors(report):
            headers[slide_id] = header = read_feature_header(file)
            groups[header.feature_dim, header.origin].append(slide_id)
    majority = None
    for (feature_dim, origin), slide_ids in sorted(groups.items(), key=lambda group: -len(group[1])):
        tile_counts = [headers[slide_id].tile_count for slide_id in slide_ids]
        tile_range = " to ".join(f"{count:,}" for count in sorted({min(tile_counts), max(tile_counts)}))
        report.facts.append(
            f"Width {feature_dim}, from {origin.encoder or 'an unknown encoder'}: "
            f"files {len(slide_ids):,}, tiles a file {tile_range}."
        )
        with _collect_errors(report):
            resolved_origin = resolve_space(origin, options.encoder)
            expected_dim, expected_origin = majority or (feature_dim, resolved_origin)
            names = format_truncated_list(slide_ids)
            if feature_dim != expected_dim:
                raise InputError(
                    f"{names}: width {feature_dim}, but most have {expected_dim}. Use one encoder for all."
                )
            majority = feature_dim, expected_origin.merge(resolved_origin, "the rest of the cohort", names)
    return headers


def _check_values(
    files: Mapping[str, Path], headers: Mapping[str, FeatureHeader], thorough: bool, report: CheckReport
) -> tuple[SlideFingerprints, SlideSignatures]:
    """Read the bags in `files`, add the invalid ones to `report`, and return what identifies the others."""
    tile_counts = {slide_id: header.tile_count for slide_id, header in headers.items()}
    frequencies = Counter(tile_counts.values())
    # Bags with equal tile counts could be duplicates, so they are read first; then the smallest.
    order = sorted(headers, key=lambda name: (frequencies[tile_counts[name]] == 1, tile_counts[name]))
    cumulative_counts = accumulate(tile_counts[name] * headers[name].feature_dim for name in order)
    selected_ids = [
        slide_id
        for slide_id, value_count in zip(order, cumulative_counts, strict=True)
        if thorough or value_count <= MAX_CHECKED_VALUE_COUNT
    ]
    if len(selected_ids) < len(order):
        report.facts.append(
            f"Values were read in {len(selected_ids):,} of {len(order):,} bags. "
            "To find NaNs and duplicates in all, set `thorough`."
        )
    fingerprints: SlideFingerprints = {
        slide_id: [header.slide_fingerprint]
        for slide_id, header in headers.items()
        if header.slide_fingerprint
    }
    signatures = {}
    for slide_id in track_progress(selected_ids, "Reading bags", len(selected_ids)):
        with _collect_errors(report):
            bag = read_bag(files[slide_id])
            fingerprints[slide_id], signatures[slide_id] = bag.fingerprints, bag.signature
    return fingerprints, signatures


def _find_duplicates(fingerprints: SlideFingerprints) -> list[str]:
    """Return a problem for each group of slides that share one of their `fingerprints`."""
    ids_by_digest = defaultdict(list)
    for slide_id in sorted(fingerprints):
        for digest in fingerprints[slide_id]:
            ids_by_digest[digest].append(slide_id)
    groups = sorted({tuple(slide_ids) for slide_ids in ids_by_digest.values() if len(slide_ids) > 1})
    return [
        f"{format_truncated_list(group)}: one slide under several names. Keep one of them."
        for group in groups
    ]


def _check_near_duplicates(
    signatures: SlideSignatures,
    fingerprints: SlideFingerprints,
    labels: SlideLabels | None,
    report: CheckReport,
) -> None:
    """Add the near duplicates among `signatures` to `report`: as a fact if their patient and label agree."""
    slide_ids = sorted(signatures)
    patient_ids = {slide_id: parse_tcga_patient(slide_id) or slide_id for slide_id in slide_ids}
    classes: dict[str, str] = {}
    if labels is not None:
        patient_ids.update(zip(labels.slide_ids, labels.patient_ids, strict=True))
        classes.update(zip(labels.slide_ids, labels.labels, strict=True))
    for indices in find_near_duplicates([signatures[slide_id] for slide_id in slide_ids]):
        first, second = (slide_ids[index] for index in indices)
        if not set(fingerprints[first]).isdisjoint(fingerprints[second]):
            continue  # reported as an exact copy
        description = f"{first}, {second}: nearly identical features, as from a copy or a rescan of one slide"
        if first in classes and second in classes and classes[first] != classes[second]:
            report.problems.append(f"{description}, but two labels. Correct one, or keep one of them.")
        elif patient_ids[first] != patient_ids[second]:
            report.problems.append(f"{description}. Keep one of them, or give both the same patient.")
        else:
            report.facts.append(f"{description}. They have the same patient.")


def _check_extraction(headers: Mapping[str, FeatureHeader], labels: SlideLabels, report: CheckReport) -> None:
    """Add a problem to `report` if the extraction settings in `headers` reveal the `labels`."""
    classes = {
        slide_id: label
        for slide_id, label in zip(labels.slide_ids, labels.labels, strict=True)
        if slide_id in headers
    }
    with _collect_errors(report):
        require_unconfounded_extraction(
            [headers[slide_id].origin for slide_id in classes], [*classes.values()]
        )


def _check_classes(labels: SlideLabels, report: CheckReport) -> None:
    """Add the slide and patient counts of `labels` to `report`, and a problem if there is only one class."""
    slide_counts = Counter(labels.labels)
    pairs = set(zip(labels.labels, labels.patient_ids, strict=True))
    patient_counts = Counter(label for label, _ in pairs)
    class_counts = Counter(patient for _, patient in pairs)
    report.facts.extend(
        f"Class {name}: slides {slide_counts[name]:,}, patients {patient_counts[name]:,}."
        for name in labels.classes
    )
    report.facts.append(
        f"Patients: {len(class_counts):,}, {PATIENT_SOURCE_DESCRIPTIONS[labels.patient_source]}."
    )
    if patients := sorted(patient for patient, count in class_counts.items() if count > 1):
        report.facts.append(
            f"Patients with slides of several classes ({len(patients):,}): {format_truncated_list(patients)}."
        )
    if unlabeled_ids := labels.unlabeled_ids:
        report.facts.append(
            f"With no label ({len(unlabeled_ids):,}): {format_truncated_list(unlabeled_ids)}."
        )
    if len(labels.classes) == 1:
        report.problems.append(f"Every slide is labeled {labels.classes[0]}. Label at least two classes.")
    elif classes := [name for name in labels.classes if patient_counts[name] == 1]:
        report.facts.append(
            f"With one patient, enough to train but not to evaluate: {format_truncated_list(classes)}."
        )
