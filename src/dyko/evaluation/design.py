"""The design of an evaluation: which slides each fit trains on, and which it is tested on."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Literal

from pydantic import Field, NonNegativeInt

from dyko.cohort.labels import SlideLabels
from dyko.cohort.splits import read_splits
from dyko.core.errors import InputError, format_truncated_list
from dyko.core.records import Record
from dyko.evaluation.folds import (
    Draw,
    Fold,
    LabeledSlide,
    Shots,
    count_patients_by_class,
    generate_pair_folds,
    generate_split_folds,
    generate_stratified_folds,
)
from dyko.evaluation.schema import derive_shuffle_seed
from dyko.evaluation.sites import get_holdout_groups

type DesignKind = Literal["folds", "pairs", "splits"]

DEFAULT_SHOTS, DEFAULT_FOLD_COUNT, DEFAULT_REPEAT_COUNT = (4, 8, 16), 4, 3
MAX_SMALL_CLASS_SIZE = 16  # patients; a cohort with such a class trains on all of them by default
MAX_PAIR_COHORT_SIZE = 100  # patients


class DesignConfig(Record):
    """The options that determine the draws. For `None`, the cohort's size decides."""

    shots: tuple[Shots, ...] | None = Field(default=None, min_length=1)  # training patients per class
    folds: int | None = Field(default=None, ge=2, le=1000)
    repeats: int | None = Field(default=None, ge=1, le=1000)
    hold_out: str | None = None  # a column whose groups are never split
    splits: Path | None = None
    validation: NonNegativeInt | Literal["all"] = 0  # additional patients per class, for early stopping
    seed: NonNegativeInt = 0


@dataclass(frozen=True)
class Design:
    kind: DesignKind
    draws: dict[Shots, list[Draw]]  # in ascending order of shots
    slides: dict[str, LabeledSlide]  # sorted by id
    classes: tuple[str, ...]
    notes: tuple[str, ...]  # what was skipped, and why

    def list_draws(self, max_count: int | None = None) -> list[Draw]:
        """Return the first `max_count` draws of each shot count."""
        return [draw for draws in self.draws.values() for draw in draws[:max_count]]


class DrawSampler:
    """Samples nested draws from one fold, in a patient order that does not depend on the test slides."""

    def __init__(self, fold: Fold, classes: Sequence[str], config: DesignConfig) -> None:
        self._fold, self._classes, self._seed = fold, classes, config.seed
        validation_pool = fold.pool if fold.validation is None else fold.validation
        validation_order = self._shuffle_patients(validation_pool, "validation")
        self._validation = _select_slides(validation_pool, validation_order, config.validation)
        validation_patients = {slide.patient for slide in self._validation}
        self._pool = [slide for slide in fold.pool if slide.patient not in validation_patients]
        self.patients_by_class = self._shuffle_patients(self._pool, "training")

    def sample_draw(self, shots: Shots) -> Draw:
        subsets = _select_slides(self._pool, self.patients_by_class, shots), self._validation, self._fold.test
        train, validation, test = (tuple(slide.id for slide in slides) for slides in subsets)
        pool = tuple(slide.id for slide in self._pool)
        return Draw(shots, self._fold.number, self._fold.repeat, train, validation, test, pool)

    def _shuffle_patients(
        self, slides: Sequence[LabeledSlide], subset: Literal["training", "validation"]
    ) -> dict[str, list[str]]:
        patients_by_class = {}
        for label in self._classes:
            patients = sorted({slide.patient for slide in slides if slide.label == label})
            seed = derive_shuffle_seed(self._seed, self._fold.repeat, self._fold.number, subset, label)
            Random(seed).shuffle(patients)
            patients_by_class[label] = patients
        return patients_by_class


def build_design(labels: SlideLabels, config: DesignConfig) -> Design:
    """Return the draws for `labels` and `config`. They do not depend on the order of the table's rows."""
    groups = get_holdout_groups(labels, config.hold_out) if config.hold_out else labels.patient_ids
    slides = sorted(
        map(LabeledSlide, labels.slide_ids, labels.labels, labels.patient_ids, groups, strict=True)
    )
    patient_counts = count_patients_by_class(slides)
    _validate_config(config, patient_counts)
    has_small_class = min(patient_counts.values()) <= MAX_SMALL_CLASS_SIZE
    shots = set(config.shots or (("all",) if has_small_class or config.splits else DEFAULT_SHOTS))
    prefer_pairs = has_small_class and shots == {"all"} and patient_counts.total() <= MAX_PAIR_COHORT_SIZE
    kind, folds = _build_folds(slides, labels, config, prefer_pairs)
    samplers, fold_notes = _select_trainable([DrawSampler(fold, labels.classes, config) for fold in folds])
    draws_by_shots, shot_notes = _sample_draws(samplers, shots)
    if config.validation and not all(draw.validation for draws in draws_by_shots.values() for draw in draws):
        raise InputError(f"A split in {config.splits} has no validation slides. Omit `validation`.")
    notes = [*fold_notes, *shot_notes]
    used_slides = {slide for fold in folds for slide in (*fold.pool, *fold.test, *(fold.validation or ()))}
    if unused_ids := [slide.id for slide in slides if slide not in used_slides]:
        notes.append(
            f"Excluded slides that are in no split ({len(unused_ids)}): "
            f"{format_truncated_list(unused_ids, 3)}."
        )
    slides_by_id = {slide.id: slide for slide in sorted(used_slides)}
    return Design(kind, draws_by_shots, slides_by_id, labels.classes, tuple(notes))


def _validate_config(config: DesignConfig, patient_counts: Counter[str]) -> None:
    if config.splits and (config.folds or config.hold_out):
        raise InputError("`splits` already determines the test slides. Omit `folds` and `hold_out`.")
    if config.validation == "all" and not config.splits:
        raise InputError("`validation` can be 'all' only with `splits`. Give a number of patients instead.")
    if len(patient_counts) < 2:
        raise InputError(
            f"Every slide is labeled {format_truncated_list(patient_counts)}. "
            "Label slides of at least two classes."
        )
    if singletons := sorted(label for label, count in patient_counts.items() if count < 2):
        raise InputError(
            f"Only one patient has the class {format_truncated_list(singletons)}, and two are required: one "
            "to train on and one to test on. Add a patient, or remove the class from the table."
        )


def _build_folds(
    slides: list[LabeledSlide], labels: SlideLabels, config: DesignConfig, prefer_pairs: bool
) -> tuple[DesignKind, list[Fold]]:
    if config.splits:
        splits = read_splits(config.splits, labels)
        return "splits", list(generate_split_folds(slides, splits, config.repeats or 1))
    if prefer_pairs and not (config.folds or config.repeats or config.hold_out):
        return "pairs", list(generate_pair_folds(slides, config.seed))
    # With more folds than a class has groups, some folds would have no AUC.
    min_group_count = min(
        len({slide.group for slide in slides if slide.label == label}) for label in labels.classes
    )
    fold_count = config.folds or max(2, min(DEFAULT_FOLD_COUNT, min_group_count))
    repeat_count = config.repeats or DEFAULT_REPEAT_COUNT
    return "folds", list(generate_stratified_folds(slides, fold_count, repeat_count, config.seed))


def _select_trainable(samplers: list[DrawSampler]) -> tuple[list[DrawSampler], list[str]]:
    """Return the `samplers` that have training patients of every class, and a note about the others."""
    trainable = [sampler for sampler in samplers if all(sampler.patients_by_class.values())]
    if len(trainable) == len(samplers):
        return trainable, []
    missing_classes = {
        label for sampler in samplers for label, patients in sampler.patients_by_class.items() if not patients
    }
    cause = f"no patient of class {format_truncated_list(sorted(missing_classes))} is left to train on"
    if not trainable:
        raise InputError(
            f"In every fold, {cause}. Each class needs patients besides those that are tested, held out or "
            "used for validation."
        )
    return trainable, [
        f"Skipped {len(samplers) - len(trainable)} of {len(samplers)} folds, in which {cause}."
    ]


def _sample_draws(
    samplers: Sequence[DrawSampler], shots: Collection[Shots]
) -> tuple[dict[Shots, list[Draw]], list[str]]:
    """Sample the `shots` that every fold can supply, so that a learning curve has one set of test slides."""
    max_shots, smallest_class = min(
        (len(patients), label)
        for sampler in samplers
        for label, patients in sampler.patients_by_class.items()
    )
    counts = sorted(count for count in shots if count != "all")
    usable: list[Shots] = [count for count in counts if count <= max_shots]
    if "all" in shots:
        usable.append("all")
    skipped = format_truncated_list(count for count in counts if count > max_shots)
    cause = f"some folds leave only {max_shots} of the patients of class {smallest_class} to train on"
    if not usable:
        raise InputError(f"The cohort cannot supply {skipped} shots: {cause}. Set `shots` to 'all'.")
    draws = {count: [sampler.sample_draw(count) for sampler in samplers] for count in usable}
    return draws, [f"Skipped {skipped} shots: {cause}."] if skipped else []


def _select_slides(
    slides: Sequence[LabeledSlide], patients_by_class: Mapping[str, list[str]], count: int | Literal["all"]
) -> list[LabeledSlide]:
    """Return the `slides` of the first `count` patients of each class.

    A patient selected for one class contributes only that class's slides, so no class exceeds `count`.
    """
    stop = None if count == "all" else count
    selected = {label: set(patients[:stop]) for label, patients in patients_by_class.items()}
    return [slide for slide in slides if slide.patient in selected[slide.label]]
