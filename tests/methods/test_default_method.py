"""What the default method must learn from few bags, on synthetic features."""

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import dyko
from dyko.knowledge.tasks import Task
from dyko.methods.tile_features import TileFeatures
from tests.bags import make_planted_bags
from tests.devices import requires_cuda

FEATURE_DIM = 48
TISSUES = 1.2 * np.random.default_rng(0).normal(size=(7, FEATURE_DIM))
LESION, DECOYS, BACKGROUND = TISSUES[0], TISSUES[1:3], TISSUES[3:]
TASK = Task(classes={"normal": {"like": ("background",)}, "tumor": {"like": ("lesion",)}})


def make_lesion_bags(bag_count, seed, lesion_size=2, tile_count=200):
    """Return bags with a stain and decoys. In every other bag, the first `lesion_size` tiles are a lesion."""
    rng, bags = np.random.default_rng(seed), []
    for index in range(bag_count):
        means = BACKGROUND[rng.choice(4, tile_count, p=rng.dirichlet([4] * 4))]
        means[-2:] = DECOYS
        means[: index % 2 * lesion_size] = LESION
        bags.append(
            (means + 0.7 * rng.normal(size=means.shape) + 0.3 * rng.normal(size=FEATURE_DIM)).astype("f4")
        )
    return bags, ["normal", "tumor"] * (bag_count // 2)


def make_text_bank(lesion_vector):
    """Return text embeddings in a cone of their own, so that only their difference is meaningful."""
    cone = 5 * np.random.default_rng(1).normal(size=FEATURE_DIM)
    return dyko.ConceptBank.from_vectors(
        cone + np.stack([lesion_vector, BACKGROUND.mean(0)]), ["lesion", "background"]
    )


def compute_auc(model, **options):
    bags, labels = make_lesion_bags(40, seed=99, **options)
    return roc_auc_score(labels, model.predict_proba(bags)[:, 1])


@pytest.mark.parametrize("tile_count", [200, 3000])
def test_lesion_attention_finds_lesions_that_pooling_misses(tile_count):
    training = make_lesion_bags(8, seed=1, tile_count=tile_count)
    model = dyko.Classifier().fit(*training)
    assert model.state_.method.focal_classes == [1]
    assert compute_auc(model, tile_count=tile_count) > 0.97
    assert compute_auc(dyko.Classifier("dyko-no-dsca").fit(*training), tile_count=tile_count) < 0.85
    explanation = model.explain(make_lesion_bags(2, seed=2, tile_count=tile_count)[0][1])
    assert set(np.argsort(explanation.attention["visual"])[-2:]) == {0, 1}
    np.testing.assert_allclose(
        explanation.evidence.sum(0) + explanation.constant, explanation.logits, atol=1e-4
    )


def test_diffuse_task_does_not_use_lesion_attention():
    rng, labels = np.random.default_rng(0), [0, 1] * 6
    bags = [
        rng.normal(size=(100, FEATURE_DIM)) + 0.5 * rng.normal(size=FEATURE_DIM) + 0.5 * label * LESION
        for label in labels
    ]
    assert not dyko.Classifier().fit(bags, labels).state_.method.lesion_attention.gates.any()


@pytest.mark.parametrize(("training_size", "test_size"), [(100, 10), (2, 200)])
def test_lesions_of_another_size_are_found(training_size, test_size):
    model = dyko.Classifier().fit(*make_lesion_bags(8, seed=1, lesion_size=training_size))
    bags, labels = make_lesion_bags(40, seed=99, lesion_size=test_size)
    assert np.mean(model.predict(bags) == labels) >= 0.9


@pytest.mark.parametrize("shots", [0, 1, 2])
def test_text_vectors_guide_attention(shots):
    model = dyko.Classifier(concepts=make_text_bank(LESION), task=TASK).fit(
        *make_lesion_bags(2 * shots, seed=1)
    )
    assert compute_auc(model) > 0.95


def test_wrong_text_vectors_do_no_harm():
    model = dyko.Classifier(concepts=make_text_bank(DECOYS[0]), task=TASK).fit(*make_lesion_bags(8, seed=1))
    assert compute_auc(model) > 0.97


def test_one_mark_resolves_a_confounded_training_pair():
    bags, labels = make_lesion_bags(2, seed=1)
    bags[1][50] = 4 * np.random.default_rng(3).normal(size=FEATURE_DIM)  # more unusual than the lesion
    assert compute_auc(dyko.Classifier().fit(bags, labels)) < 0.85
    assert compute_auc(dyko.Classifier().fit(bags, labels, annotations=[None, {"tumor": [0]}])) > 0.95


def test_unlabeled_bags_improve_a_diffuse_task():
    rng = np.random.default_rng(0)

    def make_bags(count):
        labels = np.arange(count) % 2
        means = rng.normal(size=(count, 1, FEATURE_DIM)) + 0.4 * labels[:, None, None] * LESION
        return list(means + rng.normal(size=(count, 20, FEATURE_DIM))), labels

    (pool, _), (test, test_labels), gains = make_bags(200), make_bags(100), []
    for _ in range(4):
        training = make_bags(6)
        aucs = [
            roc_auc_score(
                test_labels, dyko.Classifier().fit(*training, unlabeled=unlabeled).predict_proba(test)[:, 1]
            )
            for unlabeled in (None, pool)
        ]
        gains.append(aucs[1] - aucs[0])
    assert np.mean(gains) > 0.02


@pytest.mark.parametrize("settings", [{}, {"gate_bias": 9}, {"tile_attention": True}, {"waki": False}])
def test_batched_logits_equal_the_sum_of_the_explained_terms(settings):
    examples, _ = make_planted_bags(class_count=4, shots=1, seed=5)
    bank = dyko.ConceptBank.from_vectors(np.concatenate(examples), ["tissue"] * 240, kind="examples")
    method = dyko.Classifier(concepts=bank, **settings).fit(*make_planted_bags(class_count=3)).state_.method
    bags = [TileFeatures(torch.from_numpy(examples[index][:size])) for index, size in enumerate((1, 4, 60))]
    with torch.no_grad():
        terms = [method.compute_terms(method.encode_bag(tiles)) for tiles in bags]
        expected = torch.stack([method.sum_terms(bag_terms) for bag_terms in terms])
        torch.testing.assert_close(method.forward_batch(bags), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_predictions_do_not_depend_on_the_feature_scale(scale):
    bags, labels = make_lesion_bags(8, seed=1)
    expected = dyko.Classifier().fit(bags, labels).predict(bags)
    scaled = [scale * bag for bag in bags]
    assert dyko.Classifier().fit(scaled, labels).predict(scaled).tolist() == expected.tolist() == labels


@requires_cuda
@pytest.mark.parametrize("shots", [0, 1, 4])
def test_cuda_fit_equals_cpu_fit(shots):
    (bags, labels), (test_bags, _) = (
        make_lesion_bags(2 * shots, seed=1, tile_count=600),
        make_lesion_bags(10, seed=2),
    )
    options = {"annotations": [None, {"tumor": [0]}] * shots, "unlabeled": test_bags} if shots else {}
    cpu, cuda = (
        dyko.Classifier(concepts=make_text_bank(LESION), task=TASK, device=device)
        .fit(bags, labels, **options)
        .predict_proba(test_bags)
        for device in ("cpu", "cuda")
    )
    np.testing.assert_allclose(cuda, cpu, atol=0.01)
