"""The built-in encoders against outputs from their original code, given the same small checkpoints."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from dyko.core.errors import InputError
from dyko.encoders.families.timm_models import PATHOLOGY_VIT_CONFIGS
from dyko.encoders.loading import load_image_encoder, load_text_tower
from dyko.encoders.registry import resolve_encoder
from dyko.encoders.text import project_to_text_space
from dyko.encoders.vit import build_vit
from tests.encoders.checkpoints import TEXTS, assert_matches, make_tiles

# The first, sixth and last value of each row.
EXPECTED_FEATURES = {
    "uni": [[1.11954, 0.15721, -1.45176], [1.19833, 0.61713, -1.50628]],
    "uni2": [[0.64175, 0.28422, -1.00448], [0.44677, 0.42487, -0.75179]],
    "virchow2": [[0.39497, 0.30533, -0.77048], [0.20782, 0.44367, -0.84986]],
    "h-optimus": [[0.38544, 0.68571, -0.58144], [0.32095, 0.82705, -0.41914]],
    "keep": [[0.3185, 0.20923, 0.02201], [0.28831, 0.16838, 0.0528]],
    "titan": [[1.47129, -1.63376, 0.13276], [1.46153, -1.65926, 0.28082]],
    "conch": [[-0.6563, 0.25966, -0.48952], [-0.73608, 0.40259, -0.48539]],
}
EXPECTED_TEXT_EMBEDDINGS = {
    "keep": [[-0.00706, 0.02301, 0.26632], [-0.10255, 0.08103, 0.27503], [-0.1311, 0.12701, 0.27944]],
    "titan": [[0.06344, 0.12665, 0.56068], [-0.2894, 0.26297, 0.33947], [0.10238, 0.22393, 0.63734]],
    "conch": [[-0.15966, 0.04709, 0.07178], [-0.13375, 0.22731, 0.14429], [0.01932, 0.34562, 0.13523]],
}
EXPECTED_CONCH_PROJECTION = [[-0.25023, 0.09294, -0.18158], [-0.27957, 0.11685, -0.1874]]


@pytest.mark.parametrize("name", EXPECTED_FEATURES)
def test_tile_features_match_original_code(make_builtin_spec, name):
    spec = make_builtin_spec(name)
    assert_matches(load_image_encoder(spec, "cpu")(make_tiles(spec.tile_px)), EXPECTED_FEATURES[name])


@pytest.mark.parametrize("name", EXPECTED_TEXT_EMBEDDINGS)
def test_text_embeddings_match_original_code(make_builtin_spec, name):
    assert_matches(
        load_text_tower(make_builtin_spec(name), "cpu").encode_texts(TEXTS), EXPECTED_TEXT_EMBEDDINGS[name]
    )


def test_conch_projection_is_idempotent(make_builtin_spec):
    spec = make_builtin_spec("conch")
    stored, projection = (
        load_image_encoder(spec, "cpu")(make_tiles(448)),
        load_text_tower(spec, "cpu").projection,
    )
    projected = project_to_text_space(stored, projection)
    assert_matches(projected, EXPECTED_CONCH_PROJECTION)
    assert torch.equal(project_to_text_space(projected, projection), projected)
    assert torch.allclose(project_to_text_space(projected.half().float(), projection), projected, atol=1e-3)


def test_titan_and_conch_z_have_equal_tile_features(make_builtin_spec):
    titan, conch_z = make_builtin_spec("titan"), make_builtin_spec("conch-z")
    first, second = load_image_encoder(titan, "cpu"), load_image_encoder(conch_z, "cpu")
    assert (titan.space, titan.tile_um, first.revision) == (conch_z.space, conch_z.tile_um, second.revision)
    torch.testing.assert_close(first(make_tiles(448)), second(make_tiles(448)))
    assert load_text_tower(titan, "cpu").projection is None
    stored = load_file(conch_z.source / "model.safetensors")["visual.proj_contrast"]
    assert torch.equal(load_text_tower(conch_z, "cpu").projection, stored)


def test_keep_accepts_both_layer_scale_keys_and_file_formats(make_builtin_spec):
    spec = make_builtin_spec("keep")
    revision = load_image_encoder(spec, "cpu").revision
    path = spec.source / "model.safetensors"
    weights = {key.replace("ls1.weight", "ls1.gamma"): value for key, value in load_file(path).items()}
    torch.save(weights, spec.source / "pytorch_model.bin")
    path.unlink()
    encoder = load_image_encoder(spec, "cpu")
    assert_matches(encoder(make_tiles(224)), EXPECTED_FEATURES["keep"])
    assert encoder.revision == revision


@pytest.mark.parametrize(
    ("key", "value", "loader", "message"),
    [
        ("visual.blocks.1.norm2.bias", None, load_image_encoder, "missing: blocks.1.norm2.bias"),
        ("visual.blocks.1.ls2.weight", None, load_image_encoder, "missing: blocks.1.ls2"),
        ("visual.blocks.2.ls1.weight", torch.ones(24), load_image_encoder, "unexpected: blocks.2.ls1"),
        ("visual.reg_token", torch.ones(1, 4, 24), load_image_encoder, "unexpected: reg_token"),
        ("visual.norm.bias", torch.ones(3), load_image_encoder, "shape mismatch: norm.bias"),
        ("adapter.weight", torch.ones(3), load_image_encoder, "unexpected: adapter.weight"),
        ("text.pooler.dense.bias", None, load_text_tower, "missing: pooler.dense.bias"),
        ("text.extra", torch.ones(3), load_text_tower, "unexpected: extra"),
    ],
)
def test_loading_is_strict(make_builtin_spec, key, value, loader, message):
    spec = make_builtin_spec("keep")
    path = spec.source / "model.safetensors"
    weights = load_file(path) | {key: value}
    save_file({key: value.clone() for key, value in weights.items() if value is not None}, path)
    with pytest.raises(InputError, match=message):
        loader(spec, "cpu")


def test_weights_of_another_encoder_are_rejected(make_builtin_spec):
    uni2 = make_builtin_spec("uni2").source
    with pytest.raises(InputError, match="do not match"):
        load_image_encoder(resolve_encoder(f"h-optimus={uni2}"), "cpu")


def test_missing_text_tower_is_reported(make_builtin_spec):
    with pytest.raises(InputError, match="uni has no text tower"):
        load_text_tower(make_builtin_spec("uni"), "cpu")


@pytest.mark.parametrize(
    ("name", "mlp_dim"), [("uni", 4096), ("uni2", 4096), ("virchow2", 3416), ("h-optimus", 4096)]
)
def test_mlp_ratio_gives_the_published_dimension(name, mlp_dim):
    assert build_vit(PATHOLOGY_VIT_CONFIGS[name], 224).blocks[0].mlp.fc2.in_features == mlp_dim
