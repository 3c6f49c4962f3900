"""`dyko info`: how a model, a bank, feature files or an evaluation were made."""

import json
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from dyko.classifier.model_file import MODEL_FORMAT
from dyko.cohort.discovery import find_feature_files
from dyko.cohort.features import read_feature_header
from dyko.cohort.input_paths import PATH_LIST_SUFFIX
from dyko.cohort.metadata import FeatureHeader, Origin
from dyko.cohort.tables import read_table
from dyko.core.container import read_envelope
from dyko.core.errors import InputError
from dyko.core.files import StrPath, require_path
from dyko.core.progress import track_progress
from dyko.embedding.job import ExtraKey
from dyko.embedding.outdated import find_outdated_features
from dyko.evaluation.schema import METHODS_FILE, EntryIdentity
from dyko.evaluation.store import FitStore
from dyko.knowledge.bank import BANK_FORMAT, ConceptBank

type Facts = dict[str, Any]


def info(path: StrPath) -> Facts:
    """Report how a stored file or directory was made. Nothing is changed, and no encoder is loaded.

    Args:
        path: A model, a concept bank, a feature file, a directory of feature files, or the output directory
            of `evaluate`.

    Returns:
        Facts as JSON types. The key "kind" is "model", "bank", "feature file", "feature directory" or
        "evaluation". A value is None if it was not recorded.

    Raises:
        InputError: If `path` is none of these, is corrupt, or has a newer format.
    """
    resolved = require_path(path)
    if FitStore(resolved).manifest_path.exists():
        return _describe_evaluation(resolved)
    if envelope := read_envelope(resolved):
        kind, format_version, dyko_version = envelope
        facts = _describe_bank(resolved) if kind == BANK_FORMAT.kind else _describe_model(resolved)
        return {"kind": kind, "format_version": format_version, "dyko_version": dyko_version, **facts}
    files = {} if resolved.suffix.lower() == PATH_LIST_SUFFIX else find_feature_files(resolved)
    if not files:
        raise InputError(
            f"{path} is not a model, a bank, a feature file or directory, or an evaluation directory. "
            "If it should be one, it is truncated or corrupt: copy or create it again."
        )
    if resolved in files.values():
        return _describe_feature_file(resolved)
    return _describe_feature_directory(files)


def _describe_model(path: Path) -> Facts:
    header, _ = MODEL_FORMAT.read(path)  # a plug-in's method need not be installed
    training, classes = header.training, [str(label) for label in header.classes]
    class_counts = None
    if training:
        patients = {(slide.class_index, slide.patient_index) for slide in training.slides}
        patient_counts = Counter(class_index for class_index, _ in patients)
        class_counts = {
            name: {"slides": training.class_counts[index], "patients": patient_counts[index]}
            for index, name in enumerate(classes)
        }
    return {
        **({"dyko_version": training.dyko_version} if training else {}),  # of the fit, not of a later save
        "method": header.method,
        "seed": header.seed,
        "calibrated": header.calibrated,
        "classes": classes,
        "class_counts": class_counts,
        "unlabeled_slide_count": training and training.unlabeled_count,
        "marked_tile_counts": training and training.mark_counts,
        "feature_dim": header.feature_dim,
        "features": _describe_origin(header.origin),
        "bank_kind": header.bank_kind or "none",
        "bank_concept_count": training and (training.bank.concept_count if training.bank else 0),
        "task": training and (training.task.model_dump(mode="json") if training.task else {}),
        "settings": header.settings,
    }


def _describe_bank(path: Path) -> Facts:
    header, _ = BANK_FORMAT.read(path)
    concept_count, feature_dim = ConceptBank.load(path).vectors.shape
    return {
        "bank_kind": header.kind,
        "concept_count": concept_count,
        "example_slide_count": header.slide_count,
        "feature_dim": feature_dim,
        "features": _describe_origin(header.origin),
        "concept_counts_by_name": dict(Counter(header.names or ())),
    }


def _describe_feature_file(path: Path) -> Facts:
    header = read_feature_header(path)
    outdated = find_outdated_features({path.stem: path}, {}).get(path.stem)
    return {
        "kind": "feature file",
        **_describe_extraction(header),
        "tile_count": header.tile_count,
        "slide_mpp": header.mpp,
        "tile_side": header.tile_side,
        "coordinate_unit": header.unit,
        "notes": [note for note in (header.extra.get(ExtraKey.NOTE), outdated and outdated.reason) if note],
    }


def _describe_feature_directory(files: dict[str, Path]) -> Facts:
    """Group `files` by how they were extracted, so that a mixed directory shows each way."""
    failures = {slide_id: failure.reason for slide_id, failure in find_outdated_features(files, {}).items()}
    tile_counts: dict[str, list[int]] = defaultdict(list)  # by the JSON of the extraction's facts
    for slide_id, file in track_progress(files.items(), "Opening feature files", len(files)):
        try:
            header = read_feature_header(file)
        except InputError as error:
            failures[slide_id] = str(error)
        if slide_id not in failures:
            tile_counts[json.dumps(_describe_extraction(header))].append(header.tile_count)
    groups = [
        {"file_count": len(counts), "tile_count": sum(counts), **json.loads(facts)}
        for facts, counts in sorted(tile_counts.items(), key=lambda item: -len(item[1]))
    ]
    return {"kind": "feature directory", "file_count": len(files), "groups": groups, "failures": failures}


def _describe_extraction(header: FeatureHeader) -> Facts:
    return {
        "written_by_dyko": header.written_by_dyko,
        "dyko_version": header.extra.get(ExtraKey.DYKO_VERSION),
        "precision": header.extra.get(ExtraKey.PRECISION),
        "feature_dim": header.feature_dim,
        "features": _describe_origin(header.origin),
    }


def _describe_origin(origin: Origin) -> Facts:
    return {
        "encoder": origin.encoder,
        "revision": origin.revision,
        "tile_um": origin.tile_um,
        "tile_px": origin.tile_px,
        "max_tiles": origin.max_tiles or ("all" if origin.repeatable else None),
        "area": origin.area,
        "tiling_version": origin.tiling_version if origin.repeatable else None,
    }


def _describe_evaluation(directory: Path) -> Facts:
    store = FitStore(directory)
    if (manifest := store.read_manifest()) is None:
        raise InputError(f"{store.manifest_path} is corrupt. Copy it again, or repeat the evaluation.")
    methods_path = directory / METHODS_FILE
    return {
        "kind": "evaluation",
        "format_version": manifest.version,
        "seed": int(manifest.design.seed),
        "tested_class_counts": _count_tested_classes(directory / "predictions.csv"),
        "methods": {
            name: {"fit_counts_by_shots": store.count_fits(entry), **_describe_entry(entry.identity)}
            for name, entry in manifest.entries.items()
        },
        "methods_paragraph_file": str(methods_path) if methods_path.exists() else None,
    }


def _count_tested_classes(predictions_path: Path) -> Facts | None:
    """Count the tested slides and patients by class. An unfinished evaluation has no `predictions_path`."""
    if not predictions_path.exists():
        return None
    columns = ["label", "slide_id", "patient_id"]
    table = read_table(predictions_path, columns)
    if not set(columns) <= set(table.columns):
        raise InputError(f"{predictions_path} lacks one of the columns {columns}. Repeat the evaluation.")
    return {
        str(label): {"slides": rows["slide_id"].nunique(), "patients": rows["patient_id"].nunique()}
        for label, rows in table.groupby("label")
    }


def _describe_entry(identity: EntryIdentity) -> Facts:
    origin = identity.origin or Origin(encoder=None if identity.encoder == "unknown" else identity.encoder)
    return {
        "dyko_version": identity.package_version,
        "algorithm": identity.algorithm,
        "features": _describe_origin(origin),
        **{key: getattr(identity, key) or "none" for key in ("task", "concepts", "annotations", "unlabeled")},
        "text": identity.text != "off",
        "settings": json.loads(identity.settings_json),
    }
