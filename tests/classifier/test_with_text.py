"""DyKo with each kind of text tower, on small checkpoints with the real key names."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import dyko
from dyko.encoders.loading import load_text_tower
from dyko.encoders.registry import resolve_encoder
from dyko.encoders.text import project_to_text_space
from dyko.knowledge import grounding, vocabulary
from tests.bags import make_planted_bags
from tests.encoders import checkpoints

LABELS = ["normal"] * 4 + ["tumor"] * 4
TERMS = dict.fromkeys(["tumor cells", "normal tissue", "stripes", "dots"], vocabulary.ANY_ORGAN)


@pytest.fixture(params=["keep", "conch", "titan"])
def encoder_name(request):
    return request.param


@pytest.fixture
def encoder(encoder_name, tmp_path, monkeypatch):
    checkpoints.shrink_architectures(monkeypatch)
    monkeypatch.setattr(
        grounding, "resolve_encoder", lambda value: replace(resolve_encoder(value), feature_dim=None)
    )
    monkeypatch.setattr(vocabulary, "read_vocabulary", lambda: TERMS)
    return f"{encoder_name}={checkpoints.save_builtin_checkpoint(encoder_name, tmp_path / encoder_name)}"


@pytest.fixture
def tower(encoder):
    return load_text_tower(resolve_encoder(encoder), torch.device("cpu"))


def make_bags(tower, seed=0):
    return make_planted_bags(feature_dim=tower.embedding_dim, seed=seed)[0]


def fit_model(method, encoder, tower, **settings):
    settings = {"updates": 40, "heads": 2} | settings if method == "dyko-paper" else settings
    return dyko.Classifier(method, encoder=encoder, **settings).fit(make_bags(tower), LABELS)


def test_the_default_uses_its_descriptions_without_updates(encoder, tower):
    model = fit_model("dyko", encoder, tower)
    assert model.state_.method.prompts.vectors.any()
    assert model.predict(make_bags(tower)).tolist() == LABELS


@pytest.mark.parametrize("method", ["dyko", "dyko-paper"])
def test_a_model_learns_its_prompt_tokens_and_predicts_without_the_tower(
    method, encoder_name, encoder, tower, tmp_path
):
    model, test_bags = fit_model(method, encoder, tower, updates=40), make_bags(tower, seed=1)
    frozen = fit_model(method, encoder, tower, updates=1, learning_rate=1e-20)
    initial_vectors = frozen.state_.method.prompts.vectors
    assert not torch.allclose(model.state_.method.prompts.vectors, initial_vectors, atol=1e-6)
    assert model.predict(make_bags(tower)).tolist() == LABELS

    model.save(tmp_path / "model.dyko")
    shutil.rmtree(tmp_path / encoder_name)
    assert np.array_equal(
        dyko.load(tmp_path / "model.dyko").predict_proba(test_bags), model.predict_proba(test_bags)
    )


def test_only_an_aligned_pair_names_its_concepts(encoder_name, encoder, tower):
    explanation = fit_model("dyko", encoder, tower).explain(make_bags(tower, seed=1)[0])
    names = {concept.name for prototype in explanation.prototypes for concept in prototype.concepts}
    assert names == ({None} if encoder_name == "titan" else set(TERMS))


@pytest.mark.parametrize("encoder_name", ["conch"])
def test_conch_features_give_one_result_whether_or_not_they_were_stored_projected(encoder, tower):
    model, bags = (fit_model("dyko", encoder, tower), make_bags(tower, seed=1))
    projected = [project_to_text_space(torch.tensor(bag), tower.projection) for bag in bags]
    np.testing.assert_allclose(model.predict_proba(projected), model.predict_proba(bags), atol=1e-5)


@pytest.mark.parametrize("encoder_name", ["keep"])
def test_refitting_a_loaded_model_neither_drops_nor_adds_the_text_tower(encoder, tower, tmp_path):
    bags, path = make_bags(tower), tmp_path / "model.dyko"
    fit_model("dyko", encoder, tower, updates=0).save(path)
    with pytest.raises(dyko.InputError, match="`encoder`"):
        dyko.load(path).fit(bags, LABELS)

    fit_model("dyko", encoder, tower, updates=0, text=False).save(path)
    assert dyko.load(path).set_params(encoder=encoder).fit(bags, LABELS).state_.method.prompts is None
