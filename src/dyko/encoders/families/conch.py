"""CONCH v1, TITAN and CONCH-Z: a timm ViT with attentional pooling, and a causal text tower.

TITAN and CONCH-Z share the CONCH v1.5 image network. TITAN's text tower was trained against whole slides.
CONCH-Z adds a projection and a tile-aligned tower. Its code is not public, so that tower is assumed to have
TITAN's architecture, keys and attention mask.
"""

import hashlib
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.request import urlopen

import torch
from huggingface_hub import is_offline_mode
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn import functional as F

from dyko.core.errors import InputError
from dyko.core.files import atomic_write, get_cache_directory
from dyko.encoders.attention import compute_attention
from dyko.encoders.causal_tower import CausalTowerConfig, TextPooling, load_causal_tower
from dyko.encoders.checkpoint import CONCH_TOKENIZER_FILE, CONCH_V1_5_WEIGHT_FILES, Checkpoint
from dyko.encoders.image import ImageNetwork
from dyko.encoders.spec import CLIP_PREPROCESSING, EncoderSpec, Preprocessing
from dyko.encoders.text import TextTokenizer, TextTower
from dyko.encoders.vit import VIT_LARGE_CONFIG, VitConfig, load_vit
from dyko.encoders.weights import Weights, read_weights


def _resize_by_scale_factor(grid: Tensor, grid_size: int) -> Tensor:
    """Resize `grid` to `grid_size` with DINO's offset of 0.1, which changes the sampling positions."""
    return F.interpolate(grid, scale_factor=(grid_size + 0.1) / grid.shape[-1], mode="bicubic")


V1_VIT_CONFIG = VitConfig(
    embed_dim=768,
    depth=12,
    num_heads=12,
    layer_scale=False,
    output_all_tokens=True,
    resize_positions=partial(F.interpolate, mode="bilinear"),
)
V1_5_VIT_CONFIG = replace(VIT_LARGE_CONFIG, output_all_tokens=True, resize_positions=_resize_by_scale_factor)
TEXT_CONFIG = CausalTowerConfig(hidden_dim=768, layer_count=12, head_count=12, mlp_dim=3072)
POOLER_HEAD_COUNT = 8

# The CONCH v1 tokenizer is published with the code, not with the weights.
TOKENIZER_URL = (
    "https://raw.githubusercontent.com/mahmoodlab/CONCH/141cc09c7d4ff33d8eda562bd75169b457f71a62"
    f"/conch/open_clip_custom/tokenizers/{CONCH_TOKENIZER_FILE}"
)
TOKENIZER_SHA256 = "a3861e67c64d32670eb6725a8e52d7dbdd2a06646a4a3c7463052ae7110760fb"


class AttentionPooler(nn.Module):
    """One learned query attends to all tokens of a tile. The attribute names are checkpoint keys."""

    def __init__(self, token_dim: int, feature_dim: int, *, bias: bool) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.empty(1, feature_dim))
        self.ln_q = nn.LayerNorm(feature_dim)
        self.ln_k = nn.LayerNorm(token_dim)
        self.to_q = nn.Linear(feature_dim, feature_dim, bias)
        self.to_kv = nn.Linear(token_dim, 2 * feature_dim, bias)
        self.to_out = nn.Linear(feature_dim, feature_dim, bias)
        self.ln_contrast = nn.LayerNorm(feature_dim)

    def forward(self, tokens: Tensor) -> Tensor:
        query = self.to_q(self.ln_q(self.query)).expand(len(tokens), 1, -1)
        key, value = self.to_kv(self.ln_k(tokens)).chunk(2, dim=-1)
        attended = compute_attention(query, key, value, POOLER_HEAD_COUNT)[:, 0]
        features: Tensor = self.ln_contrast(self.to_out(attended).float())
        return features


def load_conch_network(checkpoint: Checkpoint, spec: EncoderSpec) -> ImageNetwork:
    weights = _read_conch_weights(checkpoint).select_prefix("visual.")
    weights = weights.drop_keys(r"^(proj_contrast|attn_pool_caption|ln_caption)")
    module = _load_pooled_vit(_convert_v1_pooler(weights), V1_VIT_CONFIG, spec.tile_px, bias=True)
    return ImageNetwork(module, CLIP_PREPROCESSING, weights.compute_revision())


def load_titan_network(checkpoint: Checkpoint, spec: EncoderSpec) -> ImageNetwork:
    try:
        weights = read_weights(checkpoint, CONCH_V1_5_WEIGHT_FILES)
    except InputError as error:
        if spec.text_source is None or isinstance(spec.source, Path):
            raise
        try:  # access to each repository is granted separately, and both have these weights
            weights = read_weights(Checkpoint(spec.text_source), CONCH_V1_5_WEIGHT_FILES)
        except InputError:
            raise error from None
    return _load_v1_5_network(weights, spec.tile_px)


def load_conch_z_network(checkpoint: Checkpoint, spec: EncoderSpec) -> ImageNetwork:
    weights = _read_conch_z_weights(checkpoint).select_prefix("visual.").drop_keys("^proj_contrast")
    return _load_v1_5_network(weights, spec.tile_px)


def load_conch_tower(checkpoint: Checkpoint) -> TextTower:
    weights = _read_conch_weights(checkpoint)
    return _load_aligned_tower(weights, _fetch_v1_tokenizer(checkpoint), TextPooling.SHIFTED_CLASS_TOKEN)


def load_titan_tower(checkpoint: Checkpoint) -> TextTower:
    weights = read_weights(checkpoint).select_prefix("text_encoder.")
    return _load_tower(weights, checkpoint.require_file("tokenizer.json"), TextPooling.CLASS_TOKEN)


def load_conch_z_tower(checkpoint: Checkpoint) -> TextTower:
    weights = _read_conch_z_weights(checkpoint)
    return _load_aligned_tower(weights, checkpoint.require_file("tokenizer.json"), TextPooling.CLASS_TOKEN)


def _read_conch_weights(checkpoint: Checkpoint) -> Weights:
    return read_weights(checkpoint).require_prefix(r"visual\.|text\.|text_decoder\.|logit_scale")


def _read_conch_z_weights(checkpoint: Checkpoint) -> Weights:
    return read_weights(checkpoint).require_prefix(r"visual\.|text\.|logit_scale")


def _load_v1_5_network(weights: Weights, tile_px: int) -> ImageNetwork:
    module = _load_pooled_vit(weights, V1_5_VIT_CONFIG, tile_px, bias=False)
    return ImageNetwork(module, Preprocessing(interpolation="bilinear"), weights.compute_revision())


def _load_pooled_vit(weights: Weights, config: VitConfig, tile_px: int, *, bias: bool) -> nn.Module:
    """Load `weights` into a network that returns unprojected features, as CLAM, TRIDENT and STAMP store."""
    pooler_weights = weights.drop_keys(r"^trunk\.").rename_keys({r"^attn_pool_contrast\.": ""})
    pooler = AttentionPooler(config.embed_dim, pooler_weights["query"].shape[1], bias=bias)
    pooler_weights.load_into(pooler)
    return nn.Sequential(load_vit(weights.select_prefix("trunk."), config, tile_px), pooler)


def _convert_v1_pooler(weights: Weights) -> Weights:
    """Convert the `nn.MultiheadAttention` tensors in `weights` to those of `AttentionPooler`."""
    prefix = "attn_pool_contrast.attn"
    query, key, value = (weights[f"{prefix}.{part}_proj_weight"] for part in "qkv")
    bias = weights[f"{prefix}.in_proj_bias"]
    projections = {
        "to_q.weight": query,
        "to_q.bias": bias[: len(query)],
        "to_kv.weight": torch.cat([key, value]),
        "to_kv.bias": bias[len(query) :],
    }
    weights = weights.drop_keys(rf"^{prefix}\.([qkv]|in)_proj").rename_keys({f"{prefix}.out_proj": "to_out"})
    return weights.add_tensors(projections)


def _load_tower(weights: Weights, tokenizer_path: Path, pooling: TextPooling) -> TextTower:
    tokenizer = TextTokenizer.from_backend(Tokenizer.from_file(str(tokenizer_path)))
    return load_causal_tower(weights, TEXT_CONFIG, tokenizer, pooling)


def _load_aligned_tower(weights: Weights, tokenizer_path: Path, pooling: TextPooling) -> TextTower:
    """Load the text tower in `weights`, with its logit scale and the projection of the tile features."""
    tower = _load_tower(weights.select_prefix("text."), tokenizer_path, pooling)
    tower.logit_scale, tower.projection = weights.get_logit_scale(), weights["visual.proj_contrast"].float()
    return tower


def _fetch_v1_tokenizer(checkpoint: Checkpoint) -> Path:
    """Return the tokenizer file in a local `checkpoint`, or else download it to the cache once."""
    if isinstance(checkpoint.source, Path) and (local_path := checkpoint.find_file(CONCH_TOKENIZER_FILE)):
        return local_path
    path = get_cache_directory() / CONCH_TOKENIZER_FILE
    if path.is_file():
        return path
    try:
        if is_offline_mode():
            raise OSError("offline mode is on")
        with urlopen(TOKENIZER_URL, timeout=30) as response:
            content = response.read()
        if hashlib.sha256(content).hexdigest() != TOKENIZER_SHA256:
            raise OSError("its checksum does not match")
    except OSError as error:
        raise InputError(
            f"CONCH's tokenizer cannot be downloaded ({error}). Save {TOKENIZER_URL} as {path}."
        ) from error
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(content)
    return path
