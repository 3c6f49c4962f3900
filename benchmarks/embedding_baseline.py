"""The baseline pipeline: one `read_region` per tile, a Pillow resize, and a DataLoader.

On a CPU it computes in float32. On a GPU it has TRIDENT's shape: batches of 512 under float16 autocast.
"""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from openslide import OpenSlide
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from dyko.encoders.spec import IMAGENET_PREPROCESSING


class TileDataset(Dataset):
    def __init__(self, path: Path, coords: np.ndarray, side_px: int, tile_px: int) -> None:
        self.path, self.coords, self.side_px, self.tile_px = path, coords, side_px, tile_px
        self.slide = None
        self.normalize = transforms.Normalize(IMAGENET_PREPROCESSING.mean, IMAGENET_PREPROCESSING.std)

    def __len__(self) -> int:
        return len(self.coords)

    def read_tile(self, index: int) -> Image.Image:
        self.slide = self.slide or OpenSlide(self.path)
        level = self.slide.get_best_level_for_downsample(self.side_px / self.tile_px)
        side = round(self.side_px / self.slide.level_downsamples[level])
        region = self.slide.read_region(tuple(map(int, self.coords[index])), level, (side, side))
        return region.convert("RGB").resize((self.tile_px, self.tile_px))

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.normalize(transforms.functional.to_tensor(self.read_tile(index)))


@torch.inference_mode()
def extract_features(
    model: Callable[[torch.Tensor], torch.Tensor], dataset: TileDataset, device: str = "cpu"
) -> np.ndarray:
    is_gpu = device != "cpu"
    loader = DataLoader(
        dataset,
        batch_size=512 if is_gpu else 64,
        num_workers=max(1, os.process_cpu_count() * 3 // 4),
        multiprocessing_context="fork",  # any other start method would import PyTorch in each worker
    )
    with torch.autocast("cuda", torch.float16, enabled=is_gpu):
        return torch.cat([model(batch.to(device)).cpu() for batch in loader]).numpy()
