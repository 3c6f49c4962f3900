"""Cross-validation folds: which slides are tested together, and which remain for training."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveInt

from dyko.cohort.splits import Split

type Shots = PositiveInt | Literal["all"]

TARGET_PAIR_COUNT = 64


class LabeledSlide(NamedTuple):
    id: str
    label: str
    patient: str
    group: str  # the patient, or the value of the held-out column


class Fold(NamedTuple):
    number: int
    repeat: int
    pool: Sequence[LabeledSlide]  # the slides that training may sample
    test: Sequence[LabeledSlide]
    validation: Sequence[LabeledSlide] | None = None  # None: sampled from `pool`


@dataclass(frozen=True)
class Draw:
    """The slide ids of one fit, sampled from one fold at one shot count."""

    shots: Shots
    fold: int
    repeat: int
    train: tuple[str, ...]
    validation: tuple[str, ...]
    test: tuple[str, ...]
    pool: tuple[str, ...] = field(default=(), compare=False)  # the slides that `train` was sampled from


def generate_stratified_folds(
    slides: Sequence[LabeledSlide], fold_count: int, repeat_count: int, seed: int
) -> Iterator[Fold]:
    """Assign each group of `slides` to the fold that has the smallest fraction of its classes.

    Large groups tend to be assigned first, which balances the folds.
    """
    groups, counts = _count_patients_by_group_and_class(slides)
    fractions, fold_count = counts / counts.sum(0), min(fold_count, len(groups))
    for repeat in range(repeat_count):
        jitter = np.random.default_rng([seed, repeat]).uniform(0.3, 1, len(groups))
        fold_fractions = np.zeros((fold_count, fractions.shape[1]))
        fold_groups: list[set[str]] = [set() for _ in range(fold_count)]
        for group_index in np.argsort(-fractions.sum(1) * jitter):
            overlap = (fold_fractions @ fractions[group_index]).round(12)
            fold_index = np.lexsort((fold_fractions.sum(1), overlap))[0]
            fold_fractions[fold_index] += fractions[group_index]
            fold_groups[fold_index].add(groups[group_index])
        for number, test_groups in enumerate(fold_groups):
            yield _create_fold(slides, test_groups, number, repeat)


def generate_pair_folds(slides: Sequence[LabeledSlide], seed: int) -> Iterator[Fold]:
    """Yield leave-pair-out folds, until there are TARGET_PAIR_COUNT and every patient has been tested.

    A pair is two patients that cover two classes. The least tested patients come next, so every prefix of
    the sequence is an even sample too.
    """
    patients, counts = _count_patients_by_group_and_class(slides)
    pairs = np.transpose(np.triu_indices(len(patients), 1))
    pairs = np.random.default_rng(seed).permutation(pairs[np.count_nonzero(counts[pairs].sum(1), axis=1) > 1])
    test_counts = np.zeros(len(patients), int)
    for number in range(len(pairs)):
        if number >= TARGET_PAIR_COUNT and test_counts.all():
            return
        pair_index = test_counts[pairs].sum(1).argmin()
        test_counts[pairs[pair_index]] += 1
        yield _create_fold(slides, {patients[index] for index in pairs[pair_index]}, number, 0)
        pairs = np.delete(pairs, pair_index, axis=0)


def generate_split_folds(
    slides: Sequence[LabeledSlide], splits: Sequence[Split], repeat_count: int
) -> Iterator[Fold]:
    """Yield each of the user's `splits` as a fold, `repeat_count` times."""
    slides_by_id = {slide.id: slide for slide in slides}
    for repeat in range(repeat_count):
        for number, split in enumerate(splits):
            subsets = (split.train, split.test, split.validation)
            yield Fold(number, repeat, *([slides_by_id[slide_id] for slide_id in ids] for ids in subsets))


def count_patients_by_class(slides: Iterable[LabeledSlide]) -> Counter[str]:
    return Counter(label for label, _ in {(slide.label, slide.patient) for slide in slides})


def _create_fold(
    slides: Sequence[LabeledSlide], test_groups: Collection[str], number: int, repeat: int
) -> Fold:
    test = [slide for slide in slides if slide.group in test_groups]
    # Exclude by patient: one patient may have slides in two groups, such as two scanners.
    test_patients = {slide.patient for slide in test}
    return Fold(number, repeat, [slide for slide in slides if slide.patient not in test_patients], test)


def _count_patients_by_group_and_class(slides: Sequence[LabeledSlide]) -> tuple[list[str], NDArray[np.int64]]:
    """Return the sorted group names of `slides`, and their patient counts (groups, classes)."""
    groups, labels, _ = zip(*{(slide.group, slide.label, slide.patient) for slide in slides}, strict=True)
    group_names, rows = np.unique(groups, return_inverse=True)
    classes, columns = np.unique(labels, return_inverse=True)
    counts = np.zeros((len(group_names), len(classes)), np.int64)
    np.add.at(counts, (rows, columns), 1)
    return group_names.tolist(), counts
