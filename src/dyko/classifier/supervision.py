"""Validate the arguments of `Classifier.fit`, and put them in an order that depends only on their content."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import torch

from dyko.classifier.feature_scale import check_feature_scales
from dyko.classifier.inputs import BagLike, CachedBag, cache_bags, validate_bags
from dyko.classifier.labels import validate_label, validate_labels, validate_length
from dyko.classifier.model_file import Label
from dyko.cohort.duplicates import group_near_duplicates
from dyko.knowledge.marks import Marks, TileIndices, validate_marks

type Bags = Iterable[BagLike | CachedBag]


@dataclass(frozen=True, eq=False)
class Sample:
    """One bag, with what is known about it."""

    bag: CachedBag
    position: int  # in the caller's list
    label: Label | None = None
    patient: str | None = None
    marks: dict[str, TileIndices] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Supervision:
    """The bags of one fit."""

    labeled: list[Sample]  # their patients are "0", "1" and so on
    references: list[Sample]  # the other items of `bags`: they have marks, or the fit has no labels
    validation: list[Sample]
    unlabeled: list[Sample]

    @property
    def samples(self) -> list[Sample]:
        """The items of `bags`."""
        return self.labeled + self.references


def prepare_supervision(
    bags: Bags,
    labels: Iterable[Label | None] | None,
    patients: Iterable[object] | None,
    annotations: Iterable[Marks | None] | None,
    validation: tuple[Bags, Iterable[Label]] | None,
    unlabeled: Bags | None,
    device: torch.device,
) -> Supervision:
    """Open the bags on `device`. The other parameters are those of `Classifier.fit`."""
    sources = validate_bags(bags)
    count = len(sources)
    missing = [None] * count
    all_labels = validate_length(missing if labels is None else labels, count, "labels")
    all_marks = validate_length(missing if annotations is None else annotations, count, "annotations")
    all_patients = validate_length(missing if patients is None else patients, count, "patients")
    has_labels = any(label is not None for label in all_labels)
    for index, (label, marks) in enumerate(zip(all_labels, all_marks, strict=True)):
        if label is not None or (has_labels and not marks):
            all_labels[index] = validate_label(label, "labels")
            if patients is not None:
                all_patients[index] = str(validate_label(all_patients[index], "patients"))
    validation_sources, validation_labels = validation or ((), ())
    validation_sources = validate_bags(validation_sources, "validation")
    validation_labels = validate_labels(validation_labels, len(validation_sources), "validation")
    unlabeled_sources = [] if unlabeled is None else validate_bags(unlabeled, "unlabeled")

    opened = iter(cache_bags(sources + validation_sources + unlabeled_sources, device))
    samples = [
        Sample(bag, index, label, patient, validate_marks(marks, bag.tile_count, _describe_bag(bag, index)))
        for index, (label, patient, marks, bag) in enumerate(
            zip(all_labels, all_patients, all_marks, opened, strict=False)
        )
    ]
    return Supervision(
        _number_patients(_sort_by_content(sample for sample in samples if sample.label is not None)),
        _sort_by_content(replace(sample, patient=None) for sample in samples if sample.label is None),
        _sort_by_content(Sample(next(opened), index, label) for index, label in enumerate(validation_labels)),
        _sort_by_content(Sample(bag, index) for index, bag in enumerate(opened)),
    )


def check_supervision(supervision: Supervision) -> None:
    """Refuse bags of `supervision` that differ in how they were stored, and not in their tissue."""
    labeled = supervision.labeled + supervision.validation
    bags, labels = [sample.bag for sample in labeled], [sample.label for sample in labeled]
    check_feature_scales(bags, labels)
    if others := supervision.references + supervision.unlabeled:
        check_feature_scales([sample.bag for sample in labeled + others], [None] * len(labeled + others))


def _describe_bag(bag: CachedBag, index: int) -> str:
    return f"bag {index}" if bag.name == "bag" else bag.name


def _sort_by_content(samples: Iterable[Sample]) -> list[Sample]:
    """Sort `samples` by a digest, so that a prefix of the result is unbiased."""
    return sorted(
        samples,
        key=lambda sample: (sample.bag.profile.feature_fingerprint, str(sample.label), sample.patient or ""),
    )


def _number_patients(samples: Sequence[Sample]) -> list[Sample]:
    """Replace the patient ids of `samples` with numbers. Near-duplicates get one patient."""
    patients = [
        str(index) if sample.patient is None else sample.patient for index, sample in enumerate(samples)
    ]
    groups = group_near_duplicates([sample.bag.profile.signature for sample in samples], patients).tolist()
    numbers = {group: str(number) for number, group in enumerate(dict.fromkeys(groups))}
    return [replace(sample, patient=numbers[group]) for sample, group in zip(samples, groups, strict=True)]
