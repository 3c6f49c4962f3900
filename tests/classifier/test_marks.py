"""Marks, unlabeled bags and fits without labels, through the estimator."""

import numpy as np
import pytest
import torch

import dyko
from dyko.knowledge.tasks import Task
from dyko.methods import registry
from tests.bags import make_planted_bags

ARTIFACT = 3 * np.random.default_rng(7).normal(size=16)
ARTIFACT_INDICES = np.arange(60, 80)


def add_artifact(bags, labels, label):
    """Append the tiles `ARTIFACT_INDICES` to the `bags` of `label`."""
    rng = np.random.default_rng(label)
    return [
        np.concatenate([bag, ARTIFACT + rng.normal(0, 0.5, (20, 16))]) if bag_label == label else bag
        for bag, bag_label in zip(bags, labels, strict=True)
    ]


BAGS, LABELS = make_planted_bags(lesion_fraction=0.2)
TEST_BAGS, TEST_LABELS = make_planted_bags(lesion_fraction=0.2, seed=1)
BIASED_BAGS, BIASED_TEST_BAGS = add_artifact(BAGS, LABELS, 1), add_artifact(TEST_BAGS, TEST_LABELS, 0)
IGNORE_MARKS = [None] * 7 + [{"Ignore*": ARTIFACT_INDICES[:2]}]


@pytest.fixture(scope="module")
def corrected_model():
    return dyko.Classifier().fit(BIASED_BAGS, LABELS, annotations=IGNORE_MARKS)


@pytest.fixture
def fit_contexts(monkeypatch):
    """The contexts that the method "recorder" was fitted on."""
    contexts = []

    class Recorder(dyko.Method):
        uses_marks = uses_unlabeled = uses_bank = supports_zero_shot = True

        def fit(self, context):
            contexts.append(context)
            self.holdout_logits = torch.tensor(context.training.labels)[:, None].expand(-1, 2).float()

        def forward(self, tiles):
            return torch.zeros(2)

    resolve_method = registry.resolve_method
    monkeypatch.setattr(
        "dyko.classifier.estimator.resolve_method",
        lambda name, *args: (Recorder, dyko.Record()) if name == "recorder" else resolve_method(name, *args),
    )
    return contexts


@pytest.mark.parametrize("method", ["dyko", "simpleshot"])
def test_two_marked_tiles_remove_an_artifact_from_every_bag(method, tmp_path):
    dyko.Classifier(method).fit(BIASED_BAGS, LABELS, annotations=IGNORE_MARKS).save(tmp_path / "model")
    expected = dyko.Classifier(method).fit(BAGS, LABELS).predict_proba(TEST_BAGS)
    np.testing.assert_allclose(
        dyko.load(tmp_path / "model").predict_proba(BIASED_TEST_BAGS), expected, atol=0.02
    )
    uncorrected = dyko.Classifier(method).fit(BIASED_BAGS, LABELS).predict_proba(BIASED_TEST_BAGS)
    assert np.abs(uncorrected - expected).max() > 0.2


def test_an_explanation_keeps_a_row_for_each_ignored_tile(corrected_model):
    explanation = corrected_model.explain(BIASED_TEST_BAGS[0])
    assert np.flatnonzero(explanation.ignored).tolist() == ARTIFACT_INDICES.tolist()
    assert explanation.prediction.ignored_fraction == 0.25
    assert len(explanation.members) == 80
    for values in (explanation.evidence, explanation.patterns, *explanation.attention.values()):
        assert len(values) == 80
        assert not values[ARTIFACT_INDICES].any()
    np.testing.assert_allclose(
        explanation.evidence.sum(0) + explanation.constant, explanation.logits, atol=1e-4
    )


def test_a_rare_lesion_in_the_direction_of_an_artifact_is_not_ignored():
    rng = np.random.default_rng(0)
    direction, sideways = 8 * np.eye(16)[:2]

    def make_tiles(count, center=0):
        return center + rng.normal(0, 0.5, (count, 16)) + 3

    bags = [
        np.concatenate([make_tiles(100), make_tiles(2 * label, direction + sideways)]) for label in LABELS
    ]
    bags[0] = np.concatenate([bags[0], make_tiles(30, direction)])
    model = dyko.Classifier("simpleshot").fit(
        bags, LABELS, annotations=[{"Ignore*": range(100, 130)}] + [None] * 7
    )
    assert model.assess(make_tiles(50, direction)).ignored_fraction > 0.95
    assert model.assess(make_tiles(50, direction + sideways)).ignored_fraction < 0.05


def test_a_bag_of_only_artifact_is_unfamiliar(corrected_model):
    assert corrected_model.assess(BIASED_TEST_BAGS[0][ARTIFACT_INDICES]).unfamiliar


def test_a_bag_without_a_label_gives_its_marks():
    bags, marks = [*BAGS, BIASED_TEST_BAGS[0]], [None] * 8 + [{"Ignore*": ARTIFACT_INDICES}]
    model = dyko.Classifier("simpleshot").fit(bags, [*LABELS, None], annotations=marks)
    assert model.explain(BIASED_TEST_BAGS[1]).ignored.sum() == 20
    record = model.state_.header.training
    assert (record.class_counts, record.mark_counts) == ((4, 4), {"Ignore*": 20})


def test_a_method_gets_class_marks_and_unlabeled_bags_without_artifacts(fit_contexts):
    bags = [bag[::-1] for bag in BIASED_BAGS]
    marks = [None] * 7 + [{"Ignore*": range(20), "1": [79]}]
    model = dyko.Classifier("recorder").fit(
        bags, LABELS, annotations=marks, unlabeled=[BIASED_TEST_BAGS[0], bags[0]]
    )
    training, unlabeled = fit_contexts[0].training, fit_contexts[0].unlabeled
    marked = [
        tiles.features[mark[1]] for tiles, mark in zip(training.bags, training.marks, strict=True) if mark
    ]
    np.testing.assert_allclose(torch.cat(marked), bags[7][79:], rtol=1e-6)
    assert [len(tiles.features) for tiles in unlabeled] == [60]
    assert model.holdout_logits_[:, 0].tolist() == LABELS
    slides = model.state_.header.training.slides
    assert all(slide.holdout_logits[0] == slide.class_index for slide in slides)


def test_a_marked_concept_is_named_in_other_slides_and_can_be_like_a_class():
    task = Task.parse({"classes": {"0": {}, "1": {"like": ["Necrosis"]}}}, "task")
    model = dyko.Classifier(task=task).fit(BAGS, LABELS, annotations=[None] * 7 + [{"necrosis": [0, 1]}])
    explanation = model.explain(TEST_BAGS[7])
    assert np.flatnonzero(explanation.concept_scores["necrosis"] > 0.5).tolist() == list(range(12))
    names = [explanation.prototypes[index].name for index in explanation.members]
    assert names == ["necrosis"] * 12 + [None] * 48
    assert "necrosis" in [concept.name for concept in explanation.prototypes[explanation.members[0]].concepts]


@pytest.mark.parametrize("name", ["Ignore*", "mucus"])
def test_a_marked_pattern_survives_a_refit_on_other_bags(name):
    model = dyko.Classifier().fit(BIASED_BAGS, LABELS)
    annotations = model.mark_pattern(BIASED_BAGS, model.explain(BIASED_BAGS[7]).patterns[79], name)
    explanation = model.fit(BIASED_BAGS[1:], LABELS[1:], annotations=annotations[1:]).explain(
        BIASED_TEST_BAGS[0]
    )
    found = explanation.concept_scores[name] > 0.5 if name == "mucus" else explanation.ignored
    assert np.flatnonzero(found).tolist() == ARTIFACT_INDICES.tolist()


def make_named_bank(kind, names):
    lesion, other = BAGS[7][:12].mean(0), BAGS[0].mean(0)
    return dyko.ConceptBank.from_vectors([other, lesion], names, kind)


def test_the_first_concept_carries_the_most_evidence_for_the_call():
    bank = make_named_bank("examples", ["stroma", "carcinoma"])
    explanation = dyko.Classifier(concepts=bank).fit(BAGS, LABELS).explain(TEST_BAGS[7])
    assert explanation.logits.argmax() == 1
    assert explanation.concepts[0].name == "carcinoma"
    for prototype in explanation.prototypes:
        evidence = np.array([concept.evidence for concept in prototype.concepts])
        np.testing.assert_allclose(evidence.sum(0), prototype.evidence, atol=1e-4)
        assert prototype.evidence[1] <= 0 or evidence[:, 1].argmax() == 0


@pytest.mark.parametrize("kind", ["text", "examples"])
def test_a_concept_with_the_name_of_a_class_is_like_it(kind, fit_contexts):
    labels = [("normal", "tumor")[label] for label in LABELS]
    dyko.Classifier("recorder", concepts=make_named_bank(kind, ["Normal", "Tumor"])).fit(BAGS, labels)
    assert fit_contexts[0].knowledge.like == (("Normal",), ("Tumor",))


@pytest.mark.parametrize("kind", ["text", "examples"])
@pytest.mark.parametrize("bags", [[], BAGS], ids=["no bags", "bags"])
def test_a_bank_and_a_task_classify_without_labels(kind, bags, tmp_path):
    task = Task.parse({"classes": {"tumor": {"like": ["carcinoma"]}, "normal": {"like": ["stroma"]}}}, "task")
    bank = make_named_bank(kind, ["stroma", "carcinoma"])
    dyko.Classifier(task=task, concepts=bank).fit(bags).save(tmp_path / "model")
    model = dyko.load(tmp_path / "model")
    assert model.classes_.tolist() == ["normal", "tumor"]
    scores = model.predict_proba(TEST_BAGS)[:, 1]
    assert scores[4:].min() > scores[:4].max()
    prediction = model.assess(BAGS[0])
    assert (prediction.calibrated, prediction.seen) == (False, False)


def test_a_fit_without_labels_or_knowledge_is_refused():
    with pytest.raises(dyko.InputError, match="Without `labels`"):
        dyko.Classifier(task="nsclc").fit(BAGS)
