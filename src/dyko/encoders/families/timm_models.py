"""Image networks that run on timm: any timm checkpoint, the pathology ViTs, DINOv2, CTransPath and MUSK."""

from dataclasses import replace
from functools import partial
from typing import Any

import timm
import torch
from timm.layers import SwiGLUPacked
from timm.models.vision_transformer import checkpoint_filter_fn
from torch import Tensor, nn
from torch.nn import functional as F

from dyko.core.errors import InputError
from dyko.encoders.checkpoint import Checkpoint
from dyko.encoders.image import ImageNetwork
from dyko.encoders.spec import IMAGENET_PREPROCESSING, EncoderSpec
from dyko.encoders.vit import VIT_LARGE_CONFIG, VitConfig, load_vit
from dyko.encoders.weights import Weights, read_weights

# The configuration files of these models do not describe their whole architecture.
VIT_GIANT_CONFIG = VitConfig(
    embed_dim=1536, depth=40, num_heads=24, mlp_ratio=5.33334, patch_size=14, activation="swiglu"
)
VIT_HUGE_CONFIG = replace(VIT_GIANT_CONFIG, embed_dim=1280, depth=32, num_heads=16, mlp_ratio=5.3375)
VIT_SMALL_CONFIG = VitConfig(embed_dim=384, depth=12, num_heads=6, layer_scale=False)
VIT_BASE_CONFIG = replace(VIT_SMALL_CONFIG, embed_dim=768, num_heads=12)
_resize_with_antialiasing = partial(F.interpolate, mode="bicubic", antialias=True)
PATHOLOGY_VIT_CONFIGS = {
    "uni": VIT_LARGE_CONFIG,
    "uni2": replace(VIT_GIANT_CONFIG, depth=24, reg_tokens=8),
    "virchow": VIT_HUGE_CONFIG,
    "virchow2": replace(VIT_HUGE_CONFIG, reg_tokens=4),
    "h-optimus": replace(VIT_GIANT_CONFIG, reg_tokens=4),
    "h-optimus-1": replace(VIT_GIANT_CONFIG, reg_tokens=4),
    "gigapath": replace(VIT_GIANT_CONFIG, patch_size=16),
    "mstar": VIT_LARGE_CONFIG,
    "kaiko-vits16": VIT_SMALL_CONFIG,
    "kaiko-vits8": replace(VIT_SMALL_CONFIG, patch_size=8),
    "kaiko-vitb16": VIT_BASE_CONFIG,
    "kaiko-vitb8": replace(VIT_BASE_CONFIG, patch_size=8),
    "kaiko-vitl14": replace(
        VIT_LARGE_CONFIG, patch_size=14, reg_tokens=4, resize_positions=_resize_with_antialiasing
    ),
}
MUSK_SIZES: dict[str, Any] = {"embed_dim": 1024, "depth": 24, "num_heads": 16}

# From transformers' keys to timm's.
DINOV2_KEYS = {
    r"^(dinov2\.)?(embeddings\.)?": "",
    r"^patch_embeddings\.projection": "patch_embed.proj",
    r"^position_embeddings": "pos_embed",
    r"^encoder\.layer": "blocks",
    r"attention\.attention\.(q|k|v)[a-z]+": r"attn.\1",
    r"attention\.output\.dense": "attn.proj",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"^layernorm": "norm",
    r"^register_tokens": "reg_token",
    r"weights_in": "fc1",
    r"weights_out": "fc2",
}


class ClassAndMeanPooling(nn.Module):
    """Concatenates the class token and the mean of the patch tokens, as Virchow and Midnight do."""

    def __init__(self, register_count: int) -> None:
        super().__init__()
        self.register_count = register_count

    def forward(self, tokens: Tensor) -> Tensor:
        return torch.cat([tokens[:, 0], tokens[:, 1 + self.register_count :].mean(1)], 1)


class ConvolutionalStem(nn.Module):
    """CTransPath's replacement for Swin's patch embedding. The attribute names are checkpoint keys."""

    def __init__(self, img_size: int, embed_dim: int, norm_layer: type[nn.LayerNorm], **_: Any) -> None:
        super().__init__()
        self.grid_size = (img_size // 4, img_size // 4)
        layers: list[nn.Module] = []
        for input_dim, output_dim in ((3, embed_dim // 8), (embed_dim // 8, embed_dim // 4)):
            convolution = nn.Conv2d(input_dim, output_dim, 3, stride=2, padding=1, bias=False)
            layers += [convolution, nn.BatchNorm2d(output_dim), nn.ReLU()]
        self.proj = nn.Sequential(*layers, nn.Conv2d(embed_dim // 4, embed_dim, 1))
        self.norm = norm_layer(embed_dim)

    def forward(self, images: Tensor) -> Tensor:
        tokens: Tensor = self.norm(self.proj(images).permute(0, 2, 3, 1))
        return tokens


def load_timm_network(checkpoint: Checkpoint, spec: EncoderSpec, **overrides: Any) -> ImageNetwork:
    """Load the timm model in `checkpoint`, which returns its pooled features before the classifier."""
    config = checkpoint.read_json("config.json")
    architecture, pretrained_config = config["architecture"], config.get("pretrained_cfg", config)
    if not timm.is_model(architecture) or ":" in architecture:
        raise InputError(
            f"{spec.source} needs the architecture {architecture!r}, which timm lacks. Upgrade timm."
        )
    # These two arguments would make timm open other files.
    arguments = config.get("model_args", {}) | {"pretrained": False, "checkpoint_path": None}
    arguments.setdefault("num_classes", config.get("num_classes", pretrained_config.get("num_classes")))
    # With pooling disabled, a model would return tokens instead of one vector.
    arguments["global_pool"] = arguments.get("global_pool") or config.get("global_pool") or None
    module = timm.create_model(architecture, pretrained_cfg=pretrained_config, **arguments | overrides)
    weights = read_weights(checkpoint)
    weights.load_into(module).reset_classifier(0)
    preprocessing = spec.preprocessing or IMAGENET_PREPROCESSING.apply_timm_config(pretrained_config)
    return ImageNetwork(module, preprocessing, weights.compute_revision())


def load_swiglu_timm_network(checkpoint: Checkpoint, spec: EncoderSpec) -> ImageNetwork:
    """Load a timm ViT with gated MLPs, which its configuration file cannot express."""
    return load_timm_network(
        checkpoint,
        spec,
        mlp_layer=SwiGLUPacked,
        act_layer=nn.SiLU,
        img_size=spec.tile_px,
        global_pool="token",
    )


def load_ctranspath_network(checkpoint: Checkpoint, spec: EncoderSpec) -> ImageNetwork:
    return load_timm_network(checkpoint, spec, embed_layer=ConvolutionalStem, img_size=spec.tile_px)


def load_musk_network(checkpoint: Checkpoint, spec: EncoderSpec) -> ImageNetwork:
    """Load MUSK's image branch, a BEiT-3. It returns the class token before the projection to text."""
    weights = read_weights(checkpoint).drop_keys(r"^(vision_head|language_head|logit_scale)|text_embed|\.B\.")
    with torch.device("meta"):
        module = timm.create_model(
            "beit3_large_patch16_224",
            img_size=spec.tile_px,
            global_pool="token",
            num_classes=0,
            weight_init="skip",
            **MUSK_SIZES,
        )
    converted = Weights(checkpoint_filter_fn(dict(weights.tensors), module), weights.source)
    converted.rename_keys({r"^layer_norm\.": "norm."}).load_into(module)
    return ImageNetwork(module, spec.preprocessing or IMAGENET_PREPROCESSING, weights.compute_revision())


def load_pathology_vit_network(checkpoint: Checkpoint, spec: EncoderSpec) -> ImageNetwork:
    """Load the ViT in `PATHOLOGY_VIT_CONFIGS` that the name in `spec` selects."""
    weights = read_weights(checkpoint)
    module = _load_pooled_vit(weights, PATHOLOGY_VIT_CONFIGS[spec.name], spec)
    return ImageNetwork(module, spec.preprocessing or IMAGENET_PREPROCESSING, weights.compute_revision())


def load_dinov2_network(checkpoint: Checkpoint, spec: EncoderSpec) -> ImageNetwork:
    """Load a DINOv2 `checkpoint` in transformers' format into timm's ViT, to use its optimizations."""
    config = checkpoint.read_json("config.json")
    weights = read_weights(checkpoint).rename_keys(DINOV2_KEYS).drop_keys(r"^mask_token|^classifier\.")
    revision = weights.compute_revision()
    vit_config = VitConfig(
        embed_dim=config["hidden_size"],
        depth=config["num_hidden_layers"],
        num_heads=config["num_attention_heads"],
        # timm truncates the product of the ratio and the width.
        mlp_ratio=(len(weights["blocks.0.mlp.fc1.weight"]) + 0.5) / config["hidden_size"],
        patch_size=config["patch_size"],
        activation="swiglu" if config.get("use_swiglu_ffn") else config["hidden_act"],
        norm_eps=config["layer_norm_eps"],
    )
    if "reg_token" in weights.tensors:
        # Registers have no position embedding, which in timm implies that the class token has none either.
        positions = weights["pos_embed"].float()
        class_token = weights["cls_token"] + positions[:, :1]
        weights = weights.add_tensors({"cls_token": class_token, "pos_embed": positions[:, 1:]})
        register_count = weights["reg_token"].shape[1]
        vit_config = replace(
            vit_config, reg_tokens=register_count, resize_positions=_resize_with_antialiasing
        )
    preprocessing = spec.preprocessing or IMAGENET_PREPROCESSING.apply_processor_config(
        checkpoint.read_processor_config()
    )
    return ImageNetwork(_load_pooled_vit(weights.fuse_qkv(), vit_config, spec), preprocessing, revision)


def _load_pooled_vit(weights: Weights, config: VitConfig, spec: EncoderSpec) -> nn.Module:
    """Load `weights` into a ViT for `config`, with the input size and the pooling of `spec`."""
    if spec.pooling != "class+mean":
        return load_vit(weights, config, spec.tile_px)
    vit = load_vit(weights, replace(config, output_all_tokens=True), spec.tile_px)
    return nn.Sequential(vit, ClassAndMeanPooling(config.reg_tokens))
