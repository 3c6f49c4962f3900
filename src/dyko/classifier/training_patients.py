"""The ids of a model's training patients.

Models are shared, so they store no ids. The private cache of the user who trained a model records them.
"""

import json
from contextlib import suppress
from pathlib import Path

from dyko.classifier.estimator import Classifier
from dyko.cohort.labels import SlideLabels
from dyko.core.files import atomic_write, get_cache_directory
from dyko.embedding.cache import compute_digest


def save_training_patients(model: Classifier, labels: SlideLabels) -> None:
    """Record the patients of `labels`, on which `model` was trained, unless they are unknown."""
    if labels.patient_source != "slide":
        # Models of the same slides share a record, and their tables may spell the patients differently.
        patient_ids = sorted({*labels.patient_ids, *(load_training_patients(model) or ())})
        with suppress(OSError), atomic_write(_get_record_path(model)) as temporary_path:
            temporary_path.write_text(json.dumps(patient_ids))


def load_training_patients(model: Classifier) -> frozenset[str] | None:
    """Return the recorded patient ids of `model`, or None if there is no record."""
    with suppress(OSError, ValueError):
        return frozenset(json.loads(_get_record_path(model).read_bytes()))
    return None


def _get_record_path(model: Classifier) -> Path:
    digest = compute_digest(" ".join(model.state_.header.fingerprints).encode())
    return get_cache_directory() / "patients" / f"{digest}.json"
