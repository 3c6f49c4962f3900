"""The content of descriptions and concepts, not only their shape, must affect a model."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import dyko
from dyko.encoders.loading import load_image_encoder
from dyko.encoders.registry import resolve_encoder
from tests.knowledge.textures import TEXTURE_NAMES, draw_textures

CLASS_TEXTURES = {"a": "stripes", "b": "dots"}
BACKGROUND_TEXTURES = [name for name in TEXTURE_NAMES if name not in CLASS_TEXTURES.values()]
PHRASE_TEMPLATES = ("{}", "many {}", "faint {}")


@pytest.fixture(scope="module")
def embed_textures(clip_directory):
    encoder = load_image_encoder(resolve_encoder(clip_directory), "cpu")
    return lambda names, rng: encoder(draw_textures(names, rng))


@pytest.fixture(scope="module")
def fit_model(clip_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("meaning")
    (directory / "terms.txt").write_text(
        "\n".join(template.format(name) for name in TEXTURE_NAMES for template in PHRASE_TEMPLATES)
    )
    dyko.concepts(directory / "bank.dyko", corpus=directory / "terms.txt", encoder=clip_directory)

    def fit_model(bags, class_textures):
        task = directory / "task.toml"
        task.write_text(
            "".join(
                f'classes.{label}.description = "tissue with {texture}"\n'
                for label, texture in class_textures.items()
            )
        )
        return dyko.Classifier(task=task, concepts=directory / "bank.dyko", encoder=clip_directory).fit(
            bags, list(CLASS_TEXTURES)
        )

    return fit_model


def make_bags(labels, embed_textures, rng):
    """Fill a quarter of each bag with its class's texture. The rest varies, so one bag is ambiguous."""
    return [
        embed_textures([CLASS_TEXTURES[label]] * 10 + list(rng.choice(BACKGROUND_TEXTURES, 2)) * 15, rng)
        for label in labels
    ]


def test_prototypes_retrieve_concepts_of_their_texture(fit_model, embed_textures):
    rng = np.random.default_rng(1)
    tile_textures = np.repeat(TEXTURE_NAMES, 10)
    explanation = fit_model(make_bags(CLASS_TEXTURES, embed_textures, rng), CLASS_TEXTURES).explain(
        embed_textures(tile_textures, rng)
    )
    assert len(explanation.prototypes) >= len(TEXTURE_NAMES)
    for index, prototype in enumerate(explanation.prototypes):
        [texture] = set(tile_textures[explanation.members == index])
        top_concepts = prototype.concepts[: len(PHRASE_TEMPLATES)]
        assert {concept.name for concept in top_concepts} == {
            template.format(texture) for template in PHRASE_TEMPLATES
        }
        assert all(concept.close for concept in top_concepts)


def test_correct_descriptions_outperform_swapped_ones_at_one_shot(fit_model, embed_textures):
    rng = np.random.default_rng(2)
    labels = list(CLASS_TEXTURES) * 20
    test_bags = make_bags(labels, embed_textures, rng)
    swapped = dict(zip(CLASS_TEXTURES, reversed(CLASS_TEXTURES.values()), strict=True))
    draws = [make_bags(CLASS_TEXTURES, embed_textures, rng) for _ in range(8)]
    correct_aucs, swapped_aucs = (
        np.array(
            [
                roc_auc_score(labels, fit_model(bags, class_textures).predict_proba(test_bags)[:, 1])
                for bags in draws
            ]
        )
        for class_textures in (CLASS_TEXTURES, swapped)
    )
    assert (correct_aucs > swapped_aucs).mean() > 0.5  # in some draws, the two training bags suffice
    assert correct_aucs.mean() > max(0.8, swapped_aucs.mean() + 0.1)
