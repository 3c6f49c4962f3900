"""Reduced precision, and recovery from overflow and from exhausted memory, on each device."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torch.nn import functional as F

from dyko.core.streams import CUDA_PIPELINE_VARIABLE
from dyko.encoders import image
from dyko.encoders.image import ImageNetwork, NetworkEncoder
from dyko.encoders.spec import Preprocessing
from dyko.encoders.vit import VitConfig, load_vit
from dyko.encoders.weights import Weights
from tests.devices import on_each_device, requires_cuda

IDENTITY_PREPROCESSING = Preprocessing((0.0,), (1.0,))


@pytest.fixture
def create_encoder(monkeypatch):
    def create_encoder(module, device, dtype=torch.float16, tile_px=32):
        monkeypatch.setattr(image, "select_inference_dtype", lambda _: dtype)
        return NetworkEncoder(
            ImageNetwork(copy.deepcopy(module), IDENTITY_PREPROCESSING, ""), tile_px, device
        )

    torch.manual_seed(0)
    return create_encoder


def make_random_tiles(count, side_px=32):
    return torch.randint(256, (count, side_px, side_px, 3), dtype=torch.uint8)


def create_timm_vit():
    """Return a ViT in which every scale and bias differs from its initial value."""
    vit = VisionTransformer(32, 8, embed_dim=64, depth=3, num_heads=2, init_values=0.5, num_classes=0).eval()
    for parameter in vit.requires_grad_(False).parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    return vit


def convert_vit(vit):
    return load_vit(Weights(vit.state_dict(), "test"), VitConfig(64, 3, 2, patch_size=8), 32)


@on_each_device
@pytest.mark.parametrize("pipeline", ["0", "1"])
@pytest.mark.parametrize(("precision", "max_error"), [("float32", 2e-3), ("float16", 2e-2)])
def test_optimized_vit_matches_timm(create_encoder, monkeypatch, device, pipeline, precision, max_error):
    monkeypatch.setenv(CUDA_PIPELINE_VARIABLE, pipeline)
    vit, tiles = create_timm_vit(), make_random_tiles(5)
    encoder = create_encoder(convert_vit(vit), device, getattr(torch, precision))
    assert encoder.precision == precision
    torch.testing.assert_close(encoder(tiles), vit(tiles.permute(0, 3, 1, 2) / 255), atol=max_error, rtol=0)


@on_each_device
def test_only_tiles_that_overflow_float16_are_encoded_in_float32(create_encoder, device):
    module = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 8), nn.Linear(8, 4)).requires_grad_(False)
    module[1].weight.uniform_(50, 100)
    tiles = make_random_tiles(6)
    tiles[::2] //= 16  # dark enough not to overflow
    expected = module(tiles.permute(0, 3, 1, 2) / 255)
    features = create_encoder(module, device)(tiles)
    torch.testing.assert_close(features[1::2], expected[1::2], rtol=1e-4, atol=0)
    assert torch.equal(features[::2], features[::2].half().float())
    assert F.cosine_similarity(features, expected).min() > 0.9999


@on_each_device
def test_vit_with_weights_outside_the_float16_range_is_correct(create_encoder, device):
    vit, tiles = create_timm_vit(), make_random_tiles(3)
    vit.blocks[1].mlp.fc1.weight *= 1e7
    vit.blocks[1].mlp.fc2.weight *= 1e-7
    features = create_encoder(convert_vit(vit), device)(tiles)
    torch.testing.assert_close(features, vit(tiles.permute(0, 3, 1, 2) / 255), atol=2e-3, rtol=0)


@on_each_device
def test_batch_is_halved_on_out_of_memory(create_encoder, device):
    module, tiles, max_batch_size = convert_vit(create_timm_vit()), make_random_tiles(7), 7

    def simulate_allocation(_, inputs):
        if len(inputs[0]) > max_batch_size:
            raise torch.OutOfMemoryError

    module.register_forward_pre_hook(simulate_allocation)
    encoder = create_encoder(module, device)
    expected, max_batch_size = encoder(tiles), 1
    torch.testing.assert_close(encoder(tiles), expected, atol=2e-2, rtol=0)
    max_batch_size = 0
    with pytest.raises(torch.OutOfMemoryError):
        encoder(tiles)


@on_each_device
def test_concurrent_calls_return_their_own_features(create_encoder, monkeypatch, device):
    monkeypatch.setenv(CUDA_PIPELINE_VARIABLE, "1")
    encoder = create_encoder(convert_vit(create_timm_vit()), device)
    batches = [make_random_tiles(4) for _ in range(16)]
    with ThreadPoolExecutor(4) as executor:
        assert torch.equal(torch.cat([*executor.map(encoder, batches)]), torch.cat([*map(encoder, batches)]))


@requires_cuda
def test_encoding_recovers_under_a_real_memory_limit(create_encoder):
    device, tiles = torch.device("cuda", 0), make_random_tiles(128, 224)
    module = nn.Sequential(nn.Conv2d(3, 256, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    encoder = create_encoder(module, device, tile_px=224)
    expected = encoder(tiles)  # needs more than 3 GB
    torch.cuda.empty_cache()
    total_bytes = torch.cuda.get_device_properties(device).total_memory
    error_count = torch.cuda.memory_stats(device)["num_ooms"]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**30) / total_bytes)
    try:
        torch.testing.assert_close(encoder(tiles), expected, atol=2e-3, rtol=0)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats(device)["num_ooms"] > error_count
