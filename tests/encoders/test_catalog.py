"""Named encoders against their library's model, built and pooled as each model's documentation prescribes."""

import json
from dataclasses import replace

import pytest
import timm
import torch
import transformers
from safetensors.torch import save_file
from timm.layers import SwiGLUPacked

from dyko.cohort.metadata import Origin
from dyko.core.errors import InputError
from dyko.embedding.provenance import resolve_space
from dyko.encoders.catalog import BUILTIN_ENCODERS
from dyko.encoders.families import timm_models
from dyko.encoders.loading import IMAGE_LOADERS, load_image_encoder
from dyko.encoders.registry import resolve_encoder
from tests.encoders.checkpoints import (
    add_prefix,
    assert_matches,
    make_layer_shapes,
    make_small_spec,
    make_tiles,
    make_weights,
    repeat_layers,
)
from tests.encoders.tiny import save_image_model

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SYMMETRIC = (0.5,) * 3, (0.5,) * 3
BIOPTIMUS = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
HIBOU = (0.7068, 0.5755, 0.722), (0.195, 0.2316, 0.1816)
SWIGLU = {"mlp_layer": SwiGLUPacked, "act_layer": torch.nn.SiLU}
VIRCHOW = {"mlp_ratio": 5.3375, "init_values": 1e-5, "global_pool": ""} | SWIGLU
TIMM_MODELS = {
    "virchow": ("vit_huge_patch14_224", VIRCHOW, IMAGENET),
    "h-optimus-1": ("vit_giant_patch14_reg4_dinov2", {"img_size": 224}, BIOPTIMUS),
    "gigapath": ("vit_giant_patch14_dinov2", {"img_size": 224, "patch_size": 16}, IMAGENET),
    "mstar": ("vit_large_patch16_224", {"init_values": 1e-5}, IMAGENET),
    "kaiko-vits16": ("vit_small_patch16_224", {}, SYMMETRIC),
    "kaiko-vits8": ("vit_small_patch8_224", {}, SYMMETRIC),
    "kaiko-vitb16": ("vit_base_patch16_224", {}, SYMMETRIC),
    "kaiko-vitb8": ("vit_base_patch8_224", {}, SYMMETRIC),
    "kaiko-vitl14": ("vit_large_patch14_reg4_dinov2", {"dynamic_img_size": True}, SYMMETRIC),
}
SMALL_CONFIG = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def randomize_weights(model):
    shapes = {key: tuple(tensor.shape) for key, tensor in model.named_parameters()}
    model.load_state_dict(make_weights(shapes), strict=False)
    return model.eval().requires_grad_(False)


def make_images(statistics):
    mean, std = map(torch.tensor, statistics)
    return ((make_tiles(224) / 255 - mean) / std).permute(0, 3, 1, 2)


def concatenate_class_and_mean(tokens):
    return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)


def assert_features(spec, expected):
    torch.testing.assert_close(load_image_encoder(spec, "cpu")(make_tiles(224)), expected, atol=1e-4, rtol=0)


def test_every_entry_has_a_loader():
    for name, spec in BUILTIN_ENCODERS.items():
        assert spec.family in IMAGE_LOADERS
        assert (spec.family == "pathology_vit") == (name in timm_models.PATHOLOGY_VIT_CONFIGS)
        assert resolve_encoder(name) is resolve_encoder(spec.source) is spec


@pytest.mark.parametrize("name", TIMM_MODELS)
def test_timm_vit(tmp_path, monkeypatch, name):
    architecture, arguments, statistics = TIMM_MODELS[name]
    config = timm_models.PATHOLOGY_VIT_CONFIGS[name]
    with torch.device("meta"):
        full_size = timm.create_model(architecture, weight_init="skip", **arguments)
    sizes = full_size.embed_dim, len(full_size.blocks), full_size.blocks[0].attn.num_heads
    assert (config.embed_dim, config.depth, config.num_heads) == sizes
    small_sizes = {"embed_dim": 24, "depth": 2, "num_heads": 2}
    monkeypatch.setitem(timm_models.PATHOLOGY_VIT_CONFIGS, name, replace(config, **small_sizes))
    model = randomize_weights(timm.create_model(architecture, num_classes=0, **arguments, **small_sizes))
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    output = model(make_images(statistics))
    assert_features(
        make_small_spec(name, tmp_path), concatenate_class_and_mean(output) if name == "virchow" else output
    )


def test_h0_mini_returns_the_class_token(tmp_path):
    architecture = "vit_base_patch14_reg4_dinov2"
    arguments = {"embed_dim": 24, "depth": 2, "num_heads": 2, "img_size": 224, "global_pool": ""}
    model = randomize_weights(timm.create_model(architecture, **arguments, **SWIGLU))
    pretrained_config = dict(zip(("mean", "std"), BIOPTIMUS, strict=True)) | {"num_classes": 0}
    config = {"architecture": architecture, "model_args": arguments, "pretrained_cfg": pretrained_config}
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    assert_features(make_small_spec("h0-mini", tmp_path), model(make_images(BIOPTIMUS))[:, 0])


def test_midnight_concatenates_the_class_token_and_the_mean(tmp_path):
    config = transformers.Dinov2Config(**SMALL_CONFIG, image_size=518, use_swiglu_ffn=True)
    model = randomize_weights(transformers.Dinov2Model(config))
    model.save_pretrained(tmp_path)
    expected = concatenate_class_and_mean(model(make_images(SYMMETRIC)).last_hidden_state)
    assert_features(make_small_spec("midnight", tmp_path), expected)
    with pytest.raises(InputError, match="only the default input"):
        resolve_encoder(str(tmp_path))


def test_hibou_has_registers(tmp_path):
    config = transformers.Dinov2WithRegistersConfig(**SMALL_CONFIG, patch_size=14, use_swiglu_ffn=True)
    model = randomize_weights(transformers.Dinov2WithRegistersModel(config))
    model.save_pretrained(tmp_path)
    assert_features(make_small_spec("hibou-l", tmp_path), model(make_images(HIBOU)).pooler_output)


def test_vit_returns_the_class_token_unless_stored_features_have_the_poolers_output(tmp_path):
    model = randomize_weights(transformers.ViTModel(transformers.ViTConfig(**SMALL_CONFIG)))
    model.save_pretrained(tmp_path)
    output, spec = model(make_images(IMAGENET)), resolve_encoder(str(tmp_path))
    assert_features(make_small_spec("phikon", tmp_path), output.last_hidden_state[:, 0])
    assert_features(spec, output.last_hidden_state[:, 0])
    version_1_space = spec.space.removesuffix("+cls")
    assert version_1_space != spec.space
    assert_features(resolve_encoder(str(tmp_path), version_1_space), output.pooler_output)


def test_timm_dinov2_with_an_inherited_input_size_is_rejected(tmp_path):
    pretrained_config = {"input_size": [3, 518, 518], "mean": IMAGENET[0], "std": IMAGENET[1]}
    config = {"architecture": "vit_large_patch14_reg4_dinov2", "pretrained_cfg": pretrained_config}
    (save_image_model(tmp_path) / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="only the default input"):
        resolve_encoder(str(tmp_path))


@pytest.mark.parametrize("name", ["hoptimus1", "h-optimus-1", "midnight12k", "hibou_l", "ctranspath", "musk"])
def test_version_1_model_accepts_the_external_features_that_it_was_trained_on(name):
    model_origin = Origin(encoder=name, space=name)
    assert model_origin.merge(resolve_space(Origin(encoder=name)), "the model", "a bag").space == name


def test_musk_matches_original_code(tmp_path, monkeypatch):
    monkeypatch.setattr(timm_models, "MUSK_SIZES", {"embed_dim": 24, "depth": 2, "num_heads": 2})
    layers = {f"self_attn.{part}_proj.A": (24, 24) for part in ("q", "k", "v", "out")}
    layers |= {f"{name}.A": (24,) for name in ("self_attn.inner_attn_ln", "self_attn_layer_norm")}
    layers |= {"ffn.A.fc1": (96, 24), "ffn.A.fc2": (24, 96), "ffn.A.ffn_layernorm": (96,)}
    layers |= {"final_layer_norm.A": (24,), "final_layer_norm.B": (24,)}
    block = {key: value for name in layers for key, value in make_layer_shapes(name, *layers[name]).items()}
    shapes = repeat_layers("encoder.layers", block) | make_layer_shapes("encoder.layer_norm.A", 24)
    shapes |= make_layer_shapes("vision_embed.proj", 24, 3, 16, 16)
    shapes |= {"vision_embed.cls_token": (1, 1, 24), "vision_embed.mask_token": (1, 1, 24)}
    shapes |= {"encoder.embed_positions.A.weight": (579, 24), "text_embed.weight": (8, 24)}
    weights = make_weights(add_prefix("beit3", shapes) | {"vision_head.weight": (24, 24)})
    save_file(weights, tmp_path / "model.safetensors")
    features = load_image_encoder(make_small_spec("musk", tmp_path), "cpu")(make_tiles(384))
    assert_matches(features, [[0.19886, 0.72632, 1.13556], [0.19134, 0.76358, 0.93247]])


def test_ctranspath_matches_original_stem(tmp_path):
    architecture = "swin_tiny_patch4_window7_224"
    arguments = {"embed_dim": 24, "depths": [2, 2], "num_heads": [2, 2], "num_classes": 0}
    model = timm.create_model(
        architecture, embed_layer=timm_models.ConvolutionalStem, img_size=224, **arguments
    )
    save_file(randomize_weights(model).state_dict(), tmp_path / "model.safetensors")
    config = {"architecture": architecture, "model_args": arguments, "pretrained_cfg": {}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    features = load_image_encoder(make_small_spec("ctranspath", tmp_path), "cpu")(make_tiles(224))
    assert_matches(features, [[-3.21539, -0.85043, 0.51682], [-3.21487, -0.84809, 0.5017]])
