"""Image encoders: preprocessing, precision and batching, from uint8 tiles to features."""

import copy
from abc import ABC, abstractmethod
from contextlib import nullcontext
from dataclasses import dataclass
from threading import Lock

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dyko.core.streams import HostCopy
from dyko.encoders.spec import Preprocessing

CPU_BATCH_PIXELS = 8 * 224 * 224  # keeps the activations in the processor's cache
CUDA_BATCH_PIXELS = 128 * 224 * 224
MPS_BATCH_PIXELS = 32 * 224 * 224


class ImageEncoder(ABC):
    feature_dim: int
    revision: str  # equal for equal weights, whether from the hub or from a directory
    precision: str = "float32"  # of the matrix products

    @abstractmethod
    def __call__(self, tiles: Tensor) -> Tensor:
        """Map uint8 RGB `tiles` (B, H, W, 3) on any device to float32 (B, feature_dim) on the host."""


@dataclass(frozen=True, eq=False)
class ImageNetwork:
    module: nn.Module  # normalized images (B, 3, tile_px, tile_px) to features (B, feature_dim)
    preprocessing: Preprocessing
    revision: str


def compute_batch_size(device: torch.device, tile_px: int) -> int:
    """Return the number of tiles of `tile_px` that `device` encodes at once."""
    batch_pixels = {"cuda": CUDA_BATCH_PIXELS, "mps": MPS_BATCH_PIXELS}.get(device.type, CPU_BATCH_PIXELS)
    return max(1, batch_pixels // tile_px**2)


def select_inference_dtype(device: torch.device) -> torch.dtype:
    """Return the fastest floating-point type on `device`."""
    if device.type == "cuda":
        return torch.float16
    # Without these instructions, bfloat16 is emulated and slower than float32.
    has_bfloat16 = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if has_bfloat16 else torch.float32


class NetworkEncoder(ImageEncoder):
    """Runs an `ImageNetwork`. Tiles are resized and never cropped, so that `tile_um` stays accurate.

    A tile whose features overflow in float16 is encoded again in float32.
    """

    def __init__(self, network: ImageNetwork, tile_px: int, device: torch.device) -> None:
        self.revision, self._dtype = network.revision, select_inference_dtype(device)
        self.precision = str(self._dtype).removeprefix("torch.")
        module = network.module.eval().requires_grad_(False)
        self._module = _convert_module(module, device, self._dtype)
        self._fallback_module = module if self._dtype == torch.float16 else None  # on the host until needed
        preprocessing = network.preprocessing
        self._device, self._tile_px, self._interpolation = device, tile_px, preprocessing.interpolation
        statistics = 255 * torch.tensor([preprocessing.mean, preprocessing.std], device=device)
        self._mean, self._std = statistics[..., None, None]
        # Interleaved kernels of two batches would finish together, and leave a GPU idle afterward.
        self._launch_lock = nullcontext() if device.type == "cpu" else Lock()
        blank_tiles = torch.zeros(1, tile_px, tile_px, 3, dtype=torch.uint8)
        self.feature_dim = self._encode_with_oom_retry(blank_tiles, self._module, self._dtype).shape[1]

    def __call__(self, tiles: Tensor) -> Tensor:
        batches = tiles.split(compute_batch_size(self._device, self._tile_px))
        return torch.cat([self._encode_with_overflow_retry(batch) for batch in batches])

    def _encode_with_overflow_retry(self, tiles: Tensor) -> Tensor:
        features = self._encode_with_oom_retry(tiles, self._module, self._dtype)
        if self._fallback_module is not None and (has_overflow := ~features.isfinite().all(1)).any():
            with self._launch_lock:
                module = self._fallback_module.to(self._device, torch.float32)
            features[has_overflow] = self._encode_with_oom_retry(tiles[has_overflow], module, torch.float32)
        return features

    def _encode_with_oom_retry(self, tiles: Tensor, module: nn.Module, dtype: torch.dtype) -> Tensor:
        """Encode `tiles` with `module` in `dtype`, halving the batch whenever memory runs out."""
        try:
            with self._launch_lock:
                features = HostCopy(self._encode_batch(tiles, module, dtype))
            return features.get_result()
        except torch.OutOfMemoryError:
            if len(tiles) == 1:
                raise
        return torch.cat([self._encode_with_oom_retry(half, module, dtype) for half in tiles.chunk(2)])

    @torch.no_grad()
    def _encode_batch(self, tiles: Tensor, module: nn.Module, dtype: torch.dtype) -> Tensor:
        # MPS lacks antialiased resizing, so it receives tiles only after that step.
        images = tiles.to("cpu" if self._device.type == "mps" else self._device).permute(0, 3, 1, 2).float()
        size = (self._tile_px, self._tile_px)
        if images.shape[2:] != size:
            images = F.interpolate(images, size, mode=self._interpolation, antialias=True).clamp_(0, 255)
        images = images.to(self._device).sub_(self._mean).div_(self._std)
        with nullcontext() if dtype == torch.float32 else torch.autocast(self._device.type, dtype):
            features = module(images)
        if not isinstance(features, Tensor) or features.shape[:-1] != (len(tiles),):
            actual = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
            raise ValueError(f"the network returned {actual}, expected shape ({len(tiles)}, feature_dim)")
        return features.float()


def _convert_module(module: nn.Module, device: torch.device, dtype: torch.dtype) -> nn.Module:
    """Copy `module` to `device`, with its matrices in `dtype`, which autocast would convert every batch."""
    converted = {
        id(parameter): nn.Parameter(
            parameter.to(device, dtype if isinstance(layer, nn.Linear | nn.Conv2d) else None),
            requires_grad=False,
        )
        for layer in module.modules()
        for parameter in layer.parameters(recurse=False)
    }
    return copy.deepcopy(module, converted).to(device)
