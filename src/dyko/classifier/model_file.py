"""The model file: its schema, and the functions that write and read it.

The strings in `stored_as` and in the tensor key constants are the stored format. Changing one needs a
migration in `MODEL_FORMAT`.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dyko.classifier.migrations import MODEL_MIGRATIONS
from dyko.classifier.ood import OODDetector
from dyko.cohort.duplicates import SIGNATURE_DIM
from dyko.cohort.metadata import Origin
from dyko.core.container import FileFormat
from dyko.core.errors import InputError
from dyko.core.files import StrPath
from dyko.core.records import StoredRecord, stored_as
from dyko.knowledge.bank import BankKind
from dyko.knowledge.detectors import TileDetectors
from dyko.knowledge.tasks import Task
from dyko.methods.base import Method, ModelDims, TensorMismatchError
from dyko.methods.registry import resolve_method

type Label = str | bool | int

METHOD_KEY_PREFIX = "method."  # followed by the keys of `Method.export_tensors`
OOD_KEYS = {"center": "familiarity.centre", "basis": "familiarity.basis", "threshold": "familiarity.limit"}
PROJECTION_KEY = "projection"  # optional
SIGNATURES_KEY = "signatures"  # optional
ARTIFACTS_KEY, MARKED_CONCEPTS_KEY = "artifacts", "marked_concepts"  # optional; weights, then a bias column


class TrainingSlide(StoredRecord):
    """One labeled bag. Patients are numbered from 0, in an order that depends only on the features."""

    class_index: Annotated[int, stored_as("class")]
    patient_index: Annotated[int, stored_as("patient")]
    fingerprints: Annotated[tuple[str, ...], stored_as("fingerprints")]
    # From a fit without this patient, if the method makes one.
    holdout_logits: Annotated[tuple[float, ...] | None, stored_as("holdout_logits")]


class BankRecord(StoredRecord):
    """The concept bank of a fit, before any marks were added to it."""

    kind: Annotated[BankKind, stored_as("kind")]
    concept_count: Annotated[int, stored_as("concepts")]
    digest: Annotated[str, stored_as("digest")]


class TrainingRecord(StoredRecord):
    """What a model was made from."""

    dyko_version: Annotated[str, stored_as("dyko_version")]
    class_counts: Annotated[tuple[int, ...], stored_as("class_counts")]  # of slides
    slides: Annotated[tuple[TrainingSlide, ...], stored_as("slides")]
    mark_counts: Annotated[dict[str, int], stored_as("mark_counts")]  # of tiles, by name
    unlabeled_count: Annotated[int, stored_as("unlabeled_count")]
    task: Annotated[Task | None, stored_as("task")]
    bank: Annotated[BankRecord | None, stored_as("bank")]


class ModelHeader(StoredRecord):
    """The JSON header. Models are shared, so it contains no path, slide id or patient id."""

    method: Annotated[str, stored_as("method")]
    settings: Annotated[dict[str, Any], stored_as("settings")]
    seed: Annotated[int, stored_as("seed")]
    classes: Annotated[tuple[Label, ...], stored_as("classes")]
    # Of the features as they are stored, before any projection.
    feature_dim: Annotated[int, stored_as("width")]
    dims: Annotated[ModelDims, stored_as("sizes")]
    origin: Annotated[Origin, stored_as("origin")]
    # Of the slides that the model or its bank was built from.
    fingerprints: Annotated[tuple[str, ...], stored_as("fingerprints")]
    bank_kind: Annotated[BankKind | None, stored_as("bank")]
    # None unless the concepts lie in the tiles' space.
    concept_names: Annotated[tuple[str, ...] | None, stored_as("concept_names")]
    # The remaining fields are absent from files of version 1.
    aliases: Annotated[dict[str, tuple[str, ...]], stored_as("aliases")] = {}  # noqa: RUF012 (pydantic copies it)
    calibrated: Annotated[bool, stored_as("calibrated")] = True
    # The bounds on `FeatureScale.norm` of a bag that is stored at the training bags' scale.
    norm_range: Annotated[tuple[float, float] | None, stored_as("norm_range")] = None
    artifact_names: Annotated[tuple[str, ...], stored_as("artifact_names")] = ()
    marked_concept_names: Annotated[tuple[str, ...], stored_as("marked_concept_names")] = ()
    training: Annotated[TrainingRecord | None, stored_as("training")] = None


MODEL_FORMAT = FileFormat("model", ModelHeader, MODEL_MIGRATIONS)


@dataclass(frozen=True, eq=False)
class ModelState:
    """Everything that a fit produces and that prediction needs."""

    header: ModelHeader
    method: Method[Any]
    ood: OODDetector
    projection: Tensor | None  # maps stored features into the text space
    device: torch.device  # of `method` and `projection`; not stored
    signatures: NDArray[np.float32]  # (slides, SIGNATURE_DIM), in the order of `header.training.slides`
    artifacts: TileDetectors | None  # the tiles that they detect are removed from every bag
    marked_concepts: TileDetectors | None


def write_model_file(path: Path, state: ModelState) -> None:
    """Write `state` to `path` atomically."""
    tensors = {METHOD_KEY_PREFIX + key: tensor for key, tensor in state.method.export_tensors().items()}
    tensors |= {key: getattr(state.ood, field) for field, key in OOD_KEYS.items()}
    if state.projection is not None:
        tensors[PROJECTION_KEY] = state.projection
    if len(state.signatures):
        tensors[SIGNATURES_KEY] = torch.from_numpy(state.signatures)
    for key, detectors in ((ARTIFACTS_KEY, state.artifacts), (MARKED_CONCEPTS_KEY, state.marked_concepts)):
        if detectors is not None:
            tensors[key] = torch.column_stack([detectors.weights, detectors.biases])
    MODEL_FORMAT.write(path, state.header, tensors)


def read_model_file(path: StrPath, device: torch.device) -> ModelState:
    """Read the model at `path` onto `device`."""
    header, tensors = MODEL_FORMAT.read(path)
    method_class, settings = resolve_method(header.method, header.settings)
    method = method_class.create(header.dims, settings)
    try:
        method.import_tensors(tensors, METHOD_KEY_PREFIX)
        if missing_keys := [key for key in OOD_KEYS.values() if key not in tensors]:
            raise TensorMismatchError(f"tensor {missing_keys[0]!r} is missing")
        artifacts = _read_detectors(tensors, ARTIFACTS_KEY, header.artifact_names, header.feature_dim)
        concepts = _read_detectors(
            tensors, MARKED_CONCEPTS_KEY, header.marked_concept_names, header.feature_dim
        )
    except TensorMismatchError as error:
        raise InputError(f"{path} is corrupt: {error}. Train the model again.") from error
    ood = OODDetector(**{field: tensors[key] for field, key in OOD_KEYS.items()})
    projection = tensors[PROJECTION_KEY].to(device) if PROJECTION_KEY in tensors else None
    signatures = tensors.get(SIGNATURES_KEY, torch.zeros(0, SIGNATURE_DIM)).numpy()
    return ModelState(
        header, method.to(device).eval(), ood, projection, device, signatures, artifacts, concepts
    )


def _read_detectors(
    tensors: dict[str, Tensor], key: str, names: tuple[str, ...], feature_dim: int
) -> TileDetectors | None:
    if not names:
        return None
    expected_shape = (len(names), feature_dim + 1)
    if key not in tensors or tensors[key].shape != expected_shape:
        raise TensorMismatchError(f"tensor {key!r} is missing, or does not have shape {expected_shape}")
    return TileDetectors(names, tensors[key][:, :-1].contiguous(), tensors[key][:, -1].contiguous())
