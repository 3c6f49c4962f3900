"""Version 1 of tissue detection, which uses color alone.

It is frozen: slides that are added to version 1 features must be tiled as those were.
"""

import cv2
import numpy as np
from numpy.typing import NDArray

from dyko.slides.slide import Mask, RGBImage

MIN_CHROMA = 7  # the difference between a pixel's highest and lowest channel value
_KERNEL = np.ones((3, 3), np.uint8)


def detect_tissue(pixels: RGBImage) -> tuple[Mask, Mask]:
    """Segment a slide's overview.

    Args:
        pixels: RGB of shape (height, width, 3), at about 16 µm per pixel.

    Returns:
        The mask of tissue and the mask of ink and black borders, each of shape (height, width).
    """
    channels = np.moveaxis(pixels, -1, 0).astype(np.int16, order="C")
    glass_color = _estimate_glass_color(pixels, channels)
    # Relative to white as well as to the glass, since scanners fill unscanned areas with white.
    chroma = np.minimum(np.ptp(channels, axis=0), np.ptp(channels - glass_color[:, None, None], axis=0))
    is_ink_color = _match_ink_colors(channels)
    ink = cv2.morphologyEx(is_ink_color.view(np.uint8), cv2.MORPH_OPEN, _KERNEL)
    # Dust and shadows have as little chroma as faint stains but are darker, so darkness raises the threshold.
    is_stained = chroma >= MIN_CHROMA + np.maximum(0, glass_color.max() - channels.max(0)) // 16
    # Dilation excludes the pale edges of pen strokes.
    is_stained &= (cv2.dilate(ink, _KERNEL) == 0) & ~is_ink_color
    # Closing includes the holes in fat and glands.
    tissue = cv2.morphologyEx(is_stained.view(np.uint8), cv2.MORPH_CLOSE, _KERNEL)
    return tissue > 0, ink > 0


def _estimate_glass_color(pixels: RGBImage, channels: NDArray[np.int16]) -> NDArray[np.int16]:
    """Return the median color of the bright, uniform, nearly gray `pixels`, or white if there are too few."""
    red, green, blue = channels
    is_uniform = cv2.morphologyEx(np.ascontiguousarray(pixels[..., 1]), cv2.MORPH_GRADIENT, _KERNEL) <= 4
    is_scanned = channels.min(0) < 254
    is_pink = np.minimum(red, blue) - green > MIN_CHROMA
    is_glass = is_scanned & is_uniform & ~is_pink & (channels.min(0) > 160) & (np.ptp(channels, axis=0) <= 24)
    if is_glass.sum() <= 0.1 * is_scanned.sum():
        return np.full(3, 255, np.int16)
    is_bright_glass = is_glass & (green >= np.median(green[is_glass]))
    return np.asarray(np.median(pixels[is_bright_glass], axis=0), np.int16)


def _match_ink_colors(channels: NDArray[np.int16]) -> Mask:
    """Mask the colors in `channels` (3, height, width) that hematoxylin, eosin and DAB do not produce."""
    red, green, blue = channels
    brightness = channels.max(0)
    is_black = (brightness < 40) | ((brightness < 110) & (np.ptp(channels, axis=0) < 16))
    is_green = (green - np.maximum(red, blue) > 12) | (green - red > 30)
    is_blue = (blue - np.maximum(red, green) > 70) & (red - green < 15)
    is_red = (red - np.maximum(green, blue) > 130) & (blue - green < 25)
    return np.asarray(is_black | is_green | is_blue | is_red)
