"""Construction of image encoders and text towers from specs. A family's libraries are imported on demand."""

import copy
import gc
import hashlib
import json
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

import torch
from torch import nn

from dyko.core.errors import InputError
from dyko.encoders.checkpoint import Checkpoint
from dyko.encoders.image import ImageEncoder, ImageNetwork, NetworkEncoder
from dyko.encoders.spec import EncoderPlugin, EncoderSpec
from dyko.encoders.text import TextTower
from dyko.encoders.weights import hash_tensors

FAMILIES_PACKAGE = "dyko.encoders.families"
# From `EncoderSpec.family` to a function (checkpoint, spec) -> ImageNetwork.
IMAGE_LOADERS = {
    "clip": "transformers_models:load_clip_network",
    "conch": "conch:load_conch_network",
    "conch_z": "conch:load_conch_z_network",
    "ctranspath": "timm_models:load_ctranspath_network",
    "dinov2": "timm_models:load_dinov2_network",
    "keep": "keep:load_keep_network",
    "musk": "timm_models:load_musk_network",
    "open_clip": "open_clip_models:load_open_clip_network",
    "pathology_vit": "timm_models:load_pathology_vit_network",
    "swiglu_timm": "timm_models:load_swiglu_timm_network",
    "timm": "timm_models:load_timm_network",
    "titan": "conch:load_titan_network",
    "transformers": "transformers_models:load_transformers_network",
}
# From `EncoderSpec.family` to a function (checkpoint) -> TextTower.
TEXT_LOADERS = {
    "clip": "transformers_models:load_clip_tower",
    "conch": "conch:load_conch_tower",
    "conch_z": "conch:load_conch_z_tower",
    "keep": "keep:load_keep_tower",
    "open_clip": "open_clip_models:load_open_clip_tower",
    "titan": "conch:load_titan_tower",
}


def load_image_encoder(spec: EncoderSpec, device: torch.device) -> ImageEncoder:
    """Load the image encoder of `spec` on `device`."""
    checkpoint = Checkpoint(spec.source)
    # Initializing a network consumes random numbers, which must not affect a seeded run.
    with checkpoint.translate_errors(), torch.random.fork_rng([]):
        if spec.plugin:
            network = _build_plugin_network(spec.plugin, spec.tile_px)
        else:
            network = _import_loader(IMAGE_LOADERS[spec.family])(checkpoint, spec)
        encoder = NetworkEncoder(network, spec.tile_px, torch.device(device))
    if spec.feature_dim not in (None, encoder.feature_dim):
        raise InputError(
            f"{spec.source} is not {spec.name}: its features have dimension {encoder.feature_dim}, "
            f"expected {spec.feature_dim}. Set `encoder` to the directory alone, without a name."
        )
    return encoder


def load_text_tower(spec: EncoderSpec, device: torch.device) -> TextTower:
    """Load the frozen text tower of `spec` on `device`."""
    if spec.text_space is None:
        raise InputError(f"The encoder {spec.name} has no text tower. Choose one that has, such as keep.")
    checkpoint = Checkpoint(spec.text_source or spec.source)
    with checkpoint.translate_errors(), torch.random.fork_rng([]):
        tower: TextTower = _import_loader(TEXT_LOADERS[spec.family])(checkpoint)
        return tower.freeze(device)


def _import_loader(name: str) -> Callable[..., Any]:
    """Import the loader `name`. Garbage collection would take a fifth of the time that timm needs for it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        loader: Callable[..., Any] = resolve_name(f"{FAMILIES_PACKAGE}.{name}")
        return loader
    finally:
        if was_enabled:
            gc.enable()


def _build_plugin_network(plugin: EncoderPlugin, tile_px: int) -> ImageNetwork:
    """Call the factory of `plugin`, and hash its weights, preprocessing and `tile_px` as the revision."""
    module: object = plugin.factory()
    if not isinstance(module, nn.Module):
        raise TypeError(f"its factory returned a {type(module).__name__}, expected an nn.Module")
    preprocessing = plugin.preprocessing
    weights_hash = hash_tensors(tensor.detach() for tensor in (*module.parameters(), *module.buffers()))
    # This list is part of the stored schema.
    fields = [weights_hash, tile_px, preprocessing.mean, preprocessing.std, preprocessing.interpolation]
    revision = hashlib.sha256(json.dumps(fields).encode()).hexdigest()[:16]
    # The encoder freezes, casts and moves its module in place, and a factory may return a shared one.
    return ImageNetwork(copy.deepcopy(module), preprocessing, revision)
