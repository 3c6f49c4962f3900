import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import dyko
from dyko.knowledge.examples import bank_from_examples
from tests.bags import make_planted_bags

SCENARIOS = {
    "broad": ({}, {"class_count": 3, "lesion_fraction": 0.3}),
    "few tiles": ({}, {"class_count": 3, "lesion_fraction": 0.01, "tile_count": 200, "feature_dim": 64}),
    "paper": ({"method": "dyko-paper", "updates": 100}, {"class_count": 3, "lesion_fraction": 0.3}),
}


@pytest.fixture(scope="module", params=SCENARIOS)
def scenario(request):
    options, cohort = SCENARIOS[request.param]
    bags, labels = make_planted_bags(**cohort, seed=1)
    return (
        dyko.Classifier(**options).fit(*make_planted_bags(**cohort)),
        bags,
        labels,
        round(cohort["lesion_fraction"] * len(bags[0])),
    )


def test_evidence_and_one_constant_add_up_to_the_centered_logit(scenario):
    model, bags, *_ = scenario
    constant = model.explain(bags[0]).constant
    for bag in (*bags, bags[0][:1], np.tile(bags[-1], (40, 1))):
        explanation, logits = model.explain(bag), np.log(model.predict_proba([bag])[0])
        np.testing.assert_allclose(
            explanation.evidence.sum(0, dtype=float) + constant, logits - logits.mean(), atol=1e-4
        )
        np.testing.assert_allclose(
            sum(prototype.evidence for prototype in explanation.prototypes) + constant,
            explanation.logits,
            atol=1e-4,
        )


def test_shares_attention_and_concept_weights_sum_to_one(scenario):
    model, bags, *_ = scenario
    explanation = model.explain(bags[-1])
    assert {"visual", "knowledge"} <= set(explanation.attention)
    sums = [weights.sum() for weights in explanation.attention.values()]
    sums += [sum(concept.weight for concept in prototype.concepts) for prototype in explanation.prototypes]
    np.testing.assert_allclose(sums, 1, atol=1e-5)
    np.testing.assert_allclose(
        [prototype.share for prototype in explanation.prototypes],
        np.bincount(explanation.members) / len(bags[-1]),
    )


def test_evidence_finds_the_planted_tiles_and_removing_them_matters_most(scenario):
    model, bags, labels, lesion_tile_count = scenario
    rng = np.random.default_rng(0)
    for bag, label in zip(bags, labels, strict=True):
        if label:
            evidence = model.explain(bag).evidence[:, label]
            assert roc_auc_score(np.arange(len(bag)) < lesion_tile_count, evidence) >= 0.95
            orders = np.argsort(-evidence), rng.permutation(len(bag))
            probabilities = model.predict_proba([bag[order[lesion_tile_count:]] for order in orders])
            without_top_tiles, without_random_tiles = probabilities[:, label]
            assert without_top_tiles < without_random_tiles - 0.1


def test_concepts_have_names_only_from_a_bank_that_has_them():
    bags, labels = make_planted_bags()
    prototypes = dyko.Classifier().fit(bags, labels).explain(bags[-1]).prototypes
    assert not any(concept.name for prototype in prototypes for concept in prototype.concepts)

    lesion = make_planted_bags(seed=2)[0][-1]
    bank = bank_from_examples(["lesion", "rest"], [dyko.Bag(lesion[:18]), dyko.Bag(lesion[18:])], 20)
    explanation = dyko.Classifier(concepts=bank).fit(bags, labels).explain(bags[-1])
    top_concepts = [explanation.prototypes[member].concepts[0] for member in explanation.members]
    assert [concept.name for concept in top_concepts] == ["lesion"] * 18 + ["rest"] * 42
    assert all(concept.close for concept in top_concepts)


def test_a_baseline_shows_its_attention_if_it_has_any():
    bags, labels = make_planted_bags()
    explanation = dyko.Classifier("abmil", updates=2).fit(bags, labels).explain(bags[0])
    assert explanation.evidence is None
    assert explanation.attention["visual"].sum() == pytest.approx(1)
    assert dyko.Classifier("probe").fit(bags, labels).explain(bags[0]).attention == {}


def test_lesion_attention_gives_evidence_to_all_lesion_tiles_and_no_others():
    model = dyko.Classifier().fit(*make_planted_bags(tile_count=400, lesion_fraction=0.02))
    assert model.state_.method.lesion_attention.gates[1] == 1
    negative, positive = (
        400 * explanation.evidence[:, 1] / explanation.evidence_scale
        for explanation in map(
            model.explain, make_planted_bags(shots=1, tile_count=400, lesion_fraction=0.02, seed=1)[0]
        )
    )
    assert positive[:8].min() > 0.3
    assert positive[8:].max() < 0.2
    assert negative.max() < 0.1
