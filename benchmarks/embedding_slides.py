"""Generate large slides for `benchmarks.embedding`, and store them in dyko's cache directory."""

from functools import cache
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import pyvips
import tifffile

from dyko.core.files import atomic_write, get_cache_directory

BLOCK_PX = 240  # the block size of Aperio scanners, which is not aligned with the tiles
PERIOD_PX = 8 * BLOCK_PX
GLASS_VALUE = 243


def _generate_noise(rng: np.random.Generator, sigma: float) -> np.ndarray:
    """Return periodic noise of unit variance, smoothed by a Gaussian of `sigma` pixels."""
    frequencies = np.fft.fftfreq(PERIOD_PX)[:, None] ** 2 + np.fft.rfftfreq(PERIOD_PX) ** 2
    spectrum = np.fft.rfft2(rng.normal(size=(PERIOD_PX, PERIOD_PX)))
    field = np.fft.irfft2(spectrum * np.exp(-2 * np.pi**2 * sigma**2 * frequencies))
    return field / field.std()


@cache
def generate_texture(mpp: float) -> np.ndarray:
    """Return nuclei in fibrous stroma with gaps at `mpp`, stained by the Beer-Lambert law."""
    rng = np.random.default_rng(0)
    gaps, fibers, nuclei, grain = (_generate_noise(rng, um / mpp) for um in (9, 1.2, 2.2, 0.35))
    occupancy = np.clip(3 * (gaps + 1.1), 0, 1)
    eosin = occupancy * np.clip(0.55 + 0.2 * fibers + 0.08 * grain, 0, None)
    hematoxylin = occupancy * (0.12 + np.clip(5 * (nuclei - 1), 0, 1) * (0.9 + 0.2 * grain))
    density = hematoxylin[..., None] * (0.9, 1.1, 0.45) + eosin[..., None] * (0.1, 1.0, 0.35)
    return np.clip(GLASS_VALUE * np.exp(-density) + rng.normal(0, 2, density.shape), 0, 255).astype(np.uint8)


def _encode_jpeg(block: np.ndarray) -> bytes:
    return imagecodecs.jpeg8_encode(block, level=70, colorspace="RGB", outcolorspace="RGB")


def _generate_blocks(side: int, mpp: float, downsample: int, tissue_fraction: float):
    """Yield the JPEG blocks of one level, with a disk that covers `tissue_fraction` of the slide."""
    level_texture = cv2.resize(
        generate_texture(mpp), None, fx=1 / downsample, fy=1 / downsample, interpolation=cv2.INTER_AREA
    )
    pattern = np.tile(level_texture, (downsample, downsample, 1))
    radius = side * np.sqrt(tissue_fraction / np.pi)
    encoded_blocks = {}
    for y in range(0, side // downsample, BLOCK_PX):
        for x in range(0, side // downsample, BLOCK_PX):
            dy, dx = ((start + np.arange(BLOCK_PX)) * downsample - side / 2 for start in (y, x))
            is_outside = np.hypot(abs(dy).min(), abs(dx).min()) >= radius
            is_inside = np.hypot(abs(dy).max(), abs(dx).max()) < radius
            key = "glass" if is_outside else (y % PERIOD_PX, x % PERIOD_PX) if is_inside else (y, x, "edge")
            if key not in encoded_blocks:
                block = pattern[y % PERIOD_PX :, x % PERIOD_PX :][:BLOCK_PX, :BLOCK_PX]
                disk_mask = np.hypot(dy[:, None], dx)[..., None] < radius
                encoded_blocks[key] = _encode_jpeg(np.where(disk_mask, block, np.uint8(GLASS_VALUE)))
            yield encoded_blocks[key]


def _get_cache_path(side: int, mpp: float, tissue_fraction: float, suffix: str) -> Path:
    return get_cache_directory() / "benchmarks" / f"{side}px-{mpp}um-{tissue_fraction:.4f}{suffix}"


def generate_svs(side: int, mpp: float, tissue_fraction: float) -> Path:
    """Return an SVS with downsamples 1, 4 and 16. Like most scans at 40×, it has none at 20×."""
    path = _get_cache_path(side, mpp, tissue_fraction, ".svs")
    if not path.exists():
        with atomic_write(path) as temporary_path, tifffile.TiffWriter(temporary_path, bigtiff=True) as file:
            for downsample in (1, 4, 16):
                file.write(
                    _generate_blocks(side, mpp, downsample, tissue_fraction),
                    shape=(side // downsample, side // downsample, 3),
                    dtype=np.uint8,
                    tile=(BLOCK_PX, BLOCK_PX),
                    photometric="rgb",
                    compression="jpeg",
                    compressionargs={"outcolorspace": "rgb"},
                    subsampling=(1, 1),
                    description=f"Aperio Image Library (generated)|MPP = {mpp}",
                    metadata=None,
                )
    return path


def generate_png(side: int, mpp: float, tissue_fraction: float) -> Path:
    """Return a single-level image with a square that covers `tissue_fraction` of it."""
    path = _get_cache_path(side, mpp, tissue_fraction, ".png")
    if not path.exists():
        square_side = round(side * tissue_fraction**0.5)
        repeat_count = square_side // PERIOD_PX + 1
        square = (
            pyvips.Image.new_from_array(generate_texture(mpp))
            .replicate(repeat_count, repeat_count)
            .crop(0, 0, square_side, square_side)
        )
        image = square.gravity("centre", side, side, extend="background", background=[GLASS_VALUE] * 3)
        with atomic_write(path) as temporary_path:
            image.copy(interpretation="srgb", xres=1000 / mpp, yres=1000 / mpp).pngsave(
                temporary_path, compression=1
            )
    return path
