"""Tests of whether decoded pixels are plausible for a brightfield slide."""

from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from dyko.slides.slide import RGBImage, UnsupportedSlideError

type ColorSpace = Literal["rgb", "ycbcr"]

MAX_SAMPLE_PX = 512
NEUTRAL_CHROMA = 128


def infer_color_space(components: NDArray[np.uint8]) -> ColorSpace | None:
    """Return the color space of unconverted brightfield `components` (..., 3), or None if it is ambiguous.

    Glass and stains are nearly gray, so Cb and Cr stay near 128 and vary far less than Y, whereas R, G and B
    are bright together.
    """
    samples = components.reshape(-1, 3).astype(np.float32)
    highlights = samples[samples[:, 0] >= np.quantile(samples[:, 0], 0.9)].mean(0)
    first_std, *other_stds = samples.std(0)
    if highlights[0] < 140:  # too dark to tell
        return None
    if highlights[1:].min() > 175:
        return "rgb"
    is_neutral = np.abs(highlights[1:] - NEUTRAL_CHROMA).max() < 56
    if is_neutral and max(other_stds) < 0.5 * first_std:
        return "ycbcr"
    is_glass = highlights[0] > 200 and np.abs(highlights[1:] - NEUTRAL_CHROMA).max() < 8
    if is_glass and max(other_stds) < 4:
        return "ycbcr"
    return "rgb" if first_std > 4 and other_stds[0] > 0.9 * first_std else None


def validate_brightfield(overview: RGBImage, path: Path) -> None:
    """Raise `UnsupportedSlideError` if the `overview` of `path` shows fluorescence or false colors."""
    step = -(-max(overview.shape) // MAX_SAMPLE_PX)
    samples = overview[::step, ::step].reshape(-1, 3)
    samples = samples[samples.min(1) < 255]  # unscanned areas are white
    if not len(samples):
        return
    if _is_fluorescence(samples):
        raise UnsupportedSlideError(
            f"{path} is not a brightfield image: it has a dark background, like a fluorescence scan. "
            "The encoders take only brightfield stains, such as H&E."
        )
    if infer_color_space(samples) == "ycbcr" or _has_magenta_glass(samples):
        raise UnsupportedSlideError(
            f"{path} decodes to false colors: its pixels contradict the color space that it declares "
            "(RGB or YCbCr). Export it again from the original scan."
        )


def _is_fluorescence(samples: NDArray[np.uint8]) -> bool:
    """Test whether `samples` (n, 3) are dark or pure colors. Black borders surround lit glass or tissue."""
    lowest, highest = samples.min(1), samples.max(1)
    is_dark = highest < 48
    is_transmitted = (lowest >= 50) & (highest >= 150)
    has_dark_background = is_dark.mean() >= 0.25 or np.median(lowest) < 16
    return bool(has_dark_background and is_transmitted.sum() <= 0.25 * (~is_dark).sum())


def _has_magenta_glass(samples: NDArray[np.uint8]) -> bool:
    """Test whether `samples` (n, 3) have the color of glass after RGB is mistaken for YCbCr."""
    red, green, blue = samples.T
    return bool(((red >= 250) & (blue >= 250) & (green >= 100) & (green <= 140)).mean() > 0.1)
