"""Image models against the libraries that define them."""

import json

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

from dyko.core.errors import InputError
from dyko.encoders import image
from dyko.encoders.loading import load_image_encoder
from dyko.encoders.registry import resolve_encoder
from dyko.encoders.spec import CLIP_PREPROCESSING, IMAGENET_PREPROCESSING, Preprocessing
from tests.encoders.checkpoints import make_tiles
from tests.encoders.tiny import make_clip, save_clip, save_image_model

SMALL_CONFIG = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 8,
    "image_size": 32,
}


def load_encoder(name):
    return load_image_encoder(resolve_encoder(str(name)), "cpu")


def normalize_tiles(batch, preprocessing=IMAGENET_PREPROCESSING):
    return ((batch / 255 - torch.tensor(preprocessing.mean)) / torch.tensor(preprocessing.std)).permute(
        0, 3, 1, 2
    )


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected.detach(), atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def tissue_tiles(data_directory):
    paths = sorted(
        path for path in (data_directory / "glas").rglob("*") if path.suffix in (".jpg", ".png", ".bmp")
    )
    return torch.from_numpy(
        np.stack([Image.open(path).convert("RGB").crop((0, 0, 224, 224)) for path in paths[:1]])
    )


def test_dinov2_small_matches_transformers(tissue_tiles):
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    with torch.no_grad():
        assert_close(
            load_encoder("dinov2-small")(tissue_tiles),
            model(normalize_tiles(tissue_tiles)).pooler_output,
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_preserves_features(tmp_path, monkeypatch, dtype):
    float32_features = load_encoder(save_image_model(tmp_path))(make_tiles(32))
    monkeypatch.setattr(image, "select_inference_dtype", lambda device: dtype)
    half_features = load_encoder(tmp_path)(make_tiles(32))
    assert half_features.dtype == torch.float32
    assert not torch.equal(half_features, float32_features)
    assert F.cosine_similarity(half_features, float32_features).min() > 0.99


def test_sharded_dinov2_with_resized_position_embeddings(tmp_path):
    model = transformers.Dinov2Model(transformers.Dinov2Config(**SMALL_CONFIG, layerscale_value=0.7)).eval()
    model.save_pretrained(tmp_path, max_shard_size="20kB")
    processor = {"crop_size": {"height": 48, "width": 48}, "image_mean": [0.5] * 3, "image_std": [0.4] * 3}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    expected = model(normalize_tiles(make_tiles(48), Preprocessing([0.5], [0.4]))).pooler_output
    assert_close(load_encoder(tmp_path)(make_tiles(48)), expected)


def test_transformers_classifier_returns_class_token_without_logging(tmp_path, capfd):
    model = transformers.ViTForImageClassification(
        transformers.ViTConfig(**SMALL_CONFIG, intermediate_size=8)
    ).eval()
    model.save_pretrained(tmp_path)
    capfd.readouterr()
    assert_close(
        load_encoder(tmp_path)(make_tiles(32)),
        model.vit(normalize_tiles(make_tiles(32))).last_hidden_state[:, 0],
    )
    assert capfd.readouterr() == ("", "")


def test_transformers_resnet_matches_and_loads_strictly(tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], image_size=32)
    model = transformers.ResNetModel(config).eval()
    model.save_pretrained(tmp_path)
    assert_close(
        load_encoder(tmp_path)(make_tiles(32)),
        model(normalize_tiles(make_tiles(32))).pooler_output.flatten(1),
    )
    weights = {key: value.clone() for key, value in load_file(tmp_path / "model.safetensors").items()}
    del weights["embedder.embedder.convolution.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="missing: embedder"):
        load_encoder(tmp_path)


def test_text_model_is_rejected(tmp_path):
    transformers.BertModel(
        transformers.BertConfig(**SMALL_CONFIG, vocab_size=9, intermediate_size=8)
    ).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="not an image model"):
        load_encoder(tmp_path)


def test_transformers_clip_returns_projected_features(tmp_path):
    model, tokenizer = make_clip()
    expected = model.get_image_features(normalize_tiles(make_tiles(32), CLIP_PREPROCESSING)).pooler_output
    assert_close(load_encoder(save_clip(tmp_path, model, tokenizer))(make_tiles(32)), expected)


@pytest.mark.parametrize("architecture", ["test_resnet", "test_vit"])
def test_timm_model_matches_timm(tmp_path, architecture):
    model = timm.create_model(architecture, num_classes=3).eval()
    timm.models.save_for_hf(model, tmp_path, safe_serialization=True)
    config = model.pretrained_cfg
    batch = make_tiles(config["input_size"][-1])
    states = model.forward_features(normalize_tiles(batch, Preprocessing(config["mean"], config["std"])))
    assert_close(load_encoder(tmp_path)(batch), model.forward_head(states, pre_logits=True))


def test_resize_matches_pillow(tmp_path):
    encoder, large_tiles = load_encoder(save_image_model(tmp_path)), make_tiles(50)
    resized_tiles = [
        Image.fromarray(tile.numpy()).resize((32, 32), Image.Resampling.BICUBIC) for tile in large_tiles
    ]
    torch.testing.assert_close(
        encoder(large_tiles), encoder(torch.from_numpy(np.stack(resized_tiles))), atol=0.1, rtol=0
    )


def test_features_do_not_depend_on_batch_size(tmp_path, monkeypatch):
    encoder = load_encoder(save_image_model(tmp_path))
    batched_features = encoder(make_tiles(32))
    monkeypatch.setattr(image, "CPU_BATCH_PIXELS", 1)
    assert_close(encoder(make_tiles(32)), batched_features)


def test_loading_preserves_the_random_state(tmp_path):
    timm.models.save_for_hf(timm.create_model("test_resnet"), tmp_path, safe_serialization=True)
    state = torch.get_rng_state()
    load_encoder(tmp_path)
    assert torch.equal(torch.get_rng_state(), state)
