"""Loading of checkpoints into timm's vision transformer, and its optimization for inference."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from timm.layers import GELU, Mlp, SwiGLUPacked
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.nn import functional as F

from dyko.core.streams import uses_cuda_pipeline
from dyko.encoders.attention import compute_attention
from dyko.encoders.weights import Weights

# KEEP names the LayerScale parameter `weight`.
LAYER_SCALE_KEYS = {r"(ls\d)\.weight": r"\1.gamma"}


def _resize_bicubic(grid: Tensor, grid_size: int) -> Tensor:
    return F.interpolate(grid, grid_size, mode="bicubic")


@dataclass(frozen=True)
class VitConfig:
    """A ViT architecture, in timm's terms."""

    embed_dim: int
    depth: int
    num_heads: int
    mlp_ratio: float = 4.0
    patch_size: int = 16
    reg_tokens: int = 0
    activation: str = "gelu"  # a timm activation, or "swiglu"
    norm_eps: float = 1e-6
    layer_scale: bool = True
    output_all_tokens: bool = False  # otherwise only the class token
    # Resizes the position embeddings (1, embed_dim, n, n) to a grid size, as the model's original code does.
    resize_positions: Callable[[Tensor, int], Tensor] = _resize_bicubic


VIT_LARGE_CONFIG = VitConfig(embed_dim=1024, depth=24, num_heads=16)


class InferenceBlock(nn.Module):
    """A timm block with fewer passes over memory. It computes in its weights' dtype, ignoring autocast.

    With `class_token_only`, it returns that token alone, which suffices for the last block.
    """

    def __init__(self, block: Any, *, class_token_only: bool) -> None:
        super().__init__()
        self.qkv, self.projection, self.mlp = block.attn.qkv, block.attn.proj, block.mlp
        self.head_count, self.norm_eps = block.attn.num_heads, block.norm1.eps
        self.class_token_only = class_token_only
        self.has_gelu_mlp = type(block.mlp) is Mlp and type(block.mlp.act) in (GELU, nn.GELU)
        _fold_norm(block.norm1, self.qkv)
        _fold_norm(block.norm2, self.mlp.fc1)
        if not isinstance(block.ls1, nn.Identity):
            _fold_scale(self.projection, block.ls1.gamma)
            _fold_scale(self.mlp.fc2, block.ls2.gamma)

    def forward(self, tokens: Tensor) -> Tensor:
        with torch.autocast(tokens.device.type, enabled=False):
            tokens = tokens.to(self.qkv.weight.dtype)
            query, key, value = self.qkv(self._normalize(tokens)).chunk(3, dim=-1)
            if self.class_token_only:
                tokens, query = tokens[:, :1], query[:, :1]
            tokens = self.projection(compute_attention(query, key, value, self.head_count)).add_(tokens)
            return self._apply_mlp(self._normalize(tokens)).add_(tokens)

    def _normalize(self, tokens: Tensor) -> Tensor:
        return F.layer_norm(tokens, tokens.shape[-1:], eps=self.norm_eps)

    def _apply_mlp(self, tokens: Tensor) -> Tensor:
        if not (self.has_gelu_mlp and (tokens.is_cpu or uses_cuda_pipeline(tokens.device))):
            return cast(Tensor, self.mlp(tokens))
        # The matrix product's epilogue applies GELU, as in PyTorch's own transformer layer.
        linear = self.mlp.fc1
        hidden = torch._addmm_activation(linear.bias, tokens.flatten(0, 1), linear.weight.T, use_gelu=True)
        return cast(Tensor, self.mlp.fc2(hidden)).view(tokens.shape)


def build_vit(config: VitConfig, tile_px: int, *, no_embed_class: bool = False) -> Any:
    """Build the timm model for `config` and `tile_px` on the meta device, without initializing weights."""
    is_gated = config.activation == "swiglu"
    with torch.device("meta"):
        return VisionTransformer(
            img_size=tile_px,
            patch_size=config.patch_size,
            embed_dim=config.embed_dim,
            depth=config.depth,
            num_heads=config.num_heads,
            mlp_ratio=config.mlp_ratio,
            mlp_layer=SwiGLUPacked if is_gated else Mlp,
            act_layer="silu" if is_gated else config.activation,
            norm_layer=partial(nn.LayerNorm, eps=config.norm_eps),
            init_values=1.0 if config.layer_scale else None,
            reg_tokens=config.reg_tokens,
            no_embed_class=no_embed_class,
            global_pool="" if config.output_all_tokens else "token",
            num_classes=0,
            weight_init="skip",
        )


def load_vit(weights: Weights, config: VitConfig, tile_px: int) -> nn.Module:
    """Load `weights`, which have timm's keys, into a ViT for `config` and `tile_px`.

    The module returns the class token (B, embed_dim), or all tokens (B, token_count, embed_dim).
    """
    stored_positions = weights["pos_embed"].float()
    positions = _resize_position_embeddings(stored_positions, config, tile_px // config.patch_size)
    vit = build_vit(config, tile_px, no_embed_class=_count_prefix_positions(stored_positions) == 0)
    weights.rename_keys(LAYER_SCALE_KEYS).add_tensors({"pos_embed": positions}).load_into(vit)
    for index, block in enumerate(vit.blocks):
        is_last = index == config.depth - 1
        vit.blocks[index] = InferenceBlock(block, class_token_only=is_last and not config.output_all_tokens)
    vit.norm.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
    module: nn.Module = vit
    return module


def _count_prefix_positions(positions: Tensor) -> int:
    """Return how many rows of `positions` (1, count, embed_dim) precede the square grid of patches."""
    return positions.shape[1] - math.isqrt(positions.shape[1]) ** 2


def _resize_position_embeddings(positions: Tensor, config: VitConfig, grid_size: int) -> Tensor:
    """Resize `positions` to `grid_size` once. timm's own resampling differs from the original models'."""
    prefix_count, stored_size = _count_prefix_positions(positions), math.isqrt(positions.shape[1])
    if stored_size == grid_size:
        return positions
    grid = positions[:, prefix_count:].mT.unflatten(2, (stored_size, stored_size))
    return torch.cat([positions[:, :prefix_count], config.resize_positions(grid, grid_size).flatten(2).mT], 1)


def _fold_norm(norm: nn.LayerNorm, linear: nn.Linear) -> None:
    """Move the scale and shift of `norm` into `linear`, which follows it."""
    linear.bias.data = linear(norm.bias)
    linear.weight.data = linear.weight * norm.weight


def _fold_scale(linear: nn.Linear, scale: Tensor) -> None:
    """Multiply the outputs of `linear` by `scale`."""
    linear.weight.data = scale[:, None] * linear.weight
    linear.bias.data = scale * linear.bias
