import numpy as np
import pytest
import torch

import dyko
from dyko.classifier.selection import (
    LABEL_NOISE_VARIANCE,
    compute_map_coordinates,
    compute_similarity,
    rank_bags,
    select_bags,
)
from tests.bags import make_planted_bags


@pytest.fixture(scope="module")
def pool():
    """Three common classes of 30 bags, and a rare class of 3."""
    bags, labels = make_planted_bags(class_count=4, shots=30, tile_count=30, lesion_fraction=0.5)
    return bags[:93], labels[:93], compute_similarity(bags[:93])


def test_selection_without_labels_covers_every_class(pool):
    bags, labels, _ = pool
    indices = select_bags(bags, count=6)
    assert len(set(indices)) == 6
    assert {labels[index] for index in indices} == {0, 1, 2, 3}


def test_an_unseen_class_is_found_among_labeled_ones(pool):
    _, labels, similarity = pool
    known = [label if index % 30 < 4 and label < 3 else None for index, label in enumerate(labels)]
    suggestions = rank_bags(similarity, known, 4)
    assert 3 in [labels[suggestion.index] for suggestion in suggestions]
    assert all(known[suggestion.index] is None and suggestion.reason for suggestion in suggestions)


def test_choices_minimize_the_posterior_variance(pool):
    similarity = pool[2][::3, ::3].double()
    centering = torch.eye(len(similarity)).double() - 1 / len(similarity)
    kernel = centering @ similarity @ centering

    def compute_total_variance(indices):
        noisy = kernel[indices][:, indices] + LABEL_NOISE_VARIANCE * torch.eye(len(indices))
        return (kernel - kernel[:, indices] @ noisy.inverse() @ kernel[indices]).trace()

    expected = []
    for _ in range(3):
        candidates = set(range(len(kernel))) - set(expected)
        expected.append(min(candidates, key=lambda index: compute_total_variance([*expected, index])))
    assert [suggestion.index for suggestion in rank_bags(similarity, [None] * len(kernel), 3)] == expected


def test_each_patient_gets_one_label(pool):
    patients = [index // 10 for index in range(93)]
    labels = ["a", *[np.nan] * 92]
    indices = select_bags(pool[0], labels, count=9, patients=patients)
    assert sorted(patients[index] for index in indices) == list(range(1, 10))
    assert len(rank_bags(pool[2], labels, 50, patients)) == 9


def test_identical_and_single_bags_can_be_selected():
    bag = np.ones((3, 4))
    assert sorted(select_bags([bag] * 5, count=5)) == list(range(5))
    assert select_bags([bag], count=1) == [0]
    assert len(select_bags([bag] * 5, ["a", "b", None, None, None], count=2)) == 2


@pytest.mark.parametrize(
    ("labels", "count", "message"),
    [(None, 4, "from 0 to 3"), (None, -1, "`count`"), (None, 1.5, "`count`"), (["a"], 1, "1 values for 3")],
)
def test_invalid_arguments_are_refused(pool, labels, count, message):
    with pytest.raises(dyko.InputError, match=message):
        select_bags(pool[0][:3], labels, count=count)


def test_the_map_keeps_classes_together(pool):
    _, labels, similarity = pool
    points, labels = compute_map_coordinates(similarity), np.array(labels)
    assert (points.min(), points.max()) == (0, pytest.approx(1))
    distances = np.linalg.norm(points[:, None] - points, axis=2)
    is_same_class = labels[:, None] == labels
    assert distances[is_same_class].mean() < distances[~is_same_class].mean() / 2
