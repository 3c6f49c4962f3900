"""Fit a method to validated inputs, and assemble the model around it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dyko.classifier.feature_scale import compute_norm_range
from dyko.classifier.labels import encode_labels
from dyko.classifier.marking import MarkedTraining, apply_marks
from dyko.classifier.method_support import check_zero_shot_support, compute_model_dims
from dyko.classifier.model_file import (
    BankRecord,
    Label,
    ModelHeader,
    ModelState,
    TrainingRecord,
    TrainingSlide,
)
from dyko.classifier.ood import fit_ood_detector
from dyko.classifier.prediction import compute_probabilities, create_divergence_error, filter_bag
from dyko.classifier.summary_cache import get_dyko_version
from dyko.classifier.supervision import Sample, Supervision
from dyko.cohort.duplicates import SIGNATURE_DIM
from dyko.cohort.metadata import Origin
from dyko.core.progress import logger
from dyko.core.records import Record
from dyko.embedding.cache import compute_digest
from dyko.knowledge.grounding import Knowledge
from dyko.methods.base import FitContext, LabeledBags, Method, ModelDims
from dyko.methods.tile_features import TileFeatures


@dataclass(frozen=True)
class FitConfig:
    """The parameters of a fit, and the properties that all of its bags share."""

    method_name: str
    method_class: type[Method[Any]]
    settings: Record
    seed: int
    device: torch.device
    classes: tuple[Label, ...]
    origin: Origin
    feature_dim: int


def fit_model(config: FitConfig, supervision: Supervision, knowledge: Knowledge) -> ModelState:
    """Return the model that `config` learns from `supervision` and `knowledge`."""
    projection = knowledge.tower.projection if knowledge.tower else None
    marked = apply_marks(supervision.samples, knowledge, projection, use_bank=config.method_class.uses_bank)
    if not supervision.labeled:
        check_zero_shot_support(config.method_name, config.method_class, marked.knowledge)
    context = _build_context(config, supervision, marked, projection)
    dims = compute_model_dims(marked.knowledge, config.feature_dim, len(config.classes))
    method = _fit_method(config, dims, context)
    # A model without labels still knows the tissue and the scale of the bags that it was given.
    references = supervision.labeled or supervision.references
    means = [tiles.mean for tiles in marked.tiles[: len(references)]]
    ood = fit_ood_detector(
        torch.stack(means) if means else torch.zeros(0, dims.feature_dim),
        [sample.patient or str(index) for index, sample in enumerate(references)],
    )
    bank = marked.knowledge.bank
    seen = (
        supervision.labeled + supervision.validation + [item for item in supervision.references if item.marks]
    )
    fingerprints = set(bank.fingerprints if bank else ()).union(*(sample.bag.fingerprints for sample in seen))
    header = ModelHeader(
        method=config.method_name,
        settings=config.settings.model_dump(),
        seed=config.seed,
        classes=config.classes,
        feature_dim=config.feature_dim,
        dims=dims,
        origin=config.origin,
        fingerprints=tuple(sorted(fingerprints)),
        bank_kind=bank.kind if bank else None,
        concept_names=bank.names if bank and dims.concepts_aligned else None,
        aliases={label: tuple(aliases) for label, *aliases in knowledge.spellings if aliases},
        calibrated=bool(supervision.labeled),
        norm_range=compute_norm_range([sample.bag.scale for sample in references]),
        artifact_names=marked.artifacts.names if marked.artifacts else (),
        marked_concept_names=marked.concepts.names if marked.concepts else (),
        training=_record_training(supervision.labeled, context, method, knowledge, marked.mark_counts),
    )
    signatures = np.array([sample.bag.profile.signature for sample in supervision.labeled], np.float32)
    return ModelState(
        header,
        method,
        ood,
        projection,
        config.device,
        signatures.reshape(-1, SIGNATURE_DIM),
        marked.artifacts,
        marked.concepts,
    )


def _build_context(
    config: FitConfig, supervision: Supervision, marked: MarkedTraining, projection: torch.Tensor | None
) -> FitContext:
    def filter_samples(samples: Sequence[Sample]) -> list[TileFeatures]:
        return [filter_bag(sample.bag, marked.artifacts, projection).tiles for sample in samples]

    def encode_samples(samples: Sequence[Sample]) -> list[int]:
        return encode_labels([sample.label for sample in samples if sample.label is not None], config.classes)

    labeled, validation, method_class = supervision.labeled, supervision.validation, config.method_class
    class_marks = [
        {class_index: indices.to(config.device) for class_index, indices in marks.items()}
        for marks in marked.class_marks[: len(labeled)]
    ]
    if any(class_marks) and not method_class.uses_marks:
        logger.warning(
            "The class marks in `annotations` have no effect, since %s uses none.", config.method_name
        )
    if supervision.unlabeled and not method_class.uses_unlabeled:
        logger.warning("`unlabeled` has no effect, since %s uses only labeled slides.", config.method_name)
    # A bag that is also labeled would count twice.
    known = {sample.bag.profile.feature_fingerprint for sample in labeled + validation}
    unlabeled = [item for item in supervision.unlabeled if item.bag.profile.feature_fingerprint not in known]
    return FitContext(
        LabeledBags(
            marked.tiles[: len(labeled)],
            encode_samples(labeled),
            [str(sample.patient) for sample in labeled],
            class_marks if any(class_marks) else None,
        ),
        marked.knowledge,
        LabeledBags(filter_samples(validation), encode_samples(validation)) if validation else None,
        filter_samples(unlabeled) if method_class.uses_unlabeled else (),
    )


def _fit_method(config: FitConfig, dims: ModelDims, context: FitContext) -> Method[Any]:
    """Fit the method, and refuse a fit that diverged."""
    try:
        method = config.method_class.create_fitted(
            dims, config.settings, context, seed=config.seed, device=config.device
        )
        with torch.no_grad():
            for tiles in context.training.bags[:1]:
                probe = TileFeatures(tiles.mean[None])  # a bag of one tile spares reading a file
                compute_probabilities(method.forward_batch([probe]), config.method_name)
    except (torch.linalg.LinAlgError, np.linalg.LinAlgError) as error:  # type: ignore[attr-defined]
        raise create_divergence_error(config.method_name) from error
    return method


def _record_training(
    labeled: Sequence[Sample],
    context: FitContext,
    method: Method[Any],
    knowledge: Knowledge,
    mark_counts: dict[str, int],
) -> TrainingRecord:
    targets, logits, bank = context.training.labels, method.holdout_logits, knowledge.bank
    return TrainingRecord(
        dyko_version=get_dyko_version(),
        class_counts=tuple(map(targets.count, range(method.dims.class_count))),
        slides=tuple(
            TrainingSlide(
                class_index=targets[index],
                patient_index=int(str(sample.patient)),
                fingerprints=tuple(sorted(sample.bag.fingerprints)),
                holdout_logits=(
                    tuple(logits[index].tolist())
                    if logits is not None and logits[index].isfinite().all()
                    else None
                ),
            )
            for index, sample in enumerate(labeled)
        ),
        mark_counts=mark_counts,
        unlabeled_count=len(context.unlabeled),
        task=knowledge.task,
        bank=None
        if bank is None
        else BankRecord(
            kind=bank.kind,
            concept_count=len(bank.vectors),
            digest=compute_digest(bank.vectors.numpy(force=True).tobytes()),
        ),
    )
