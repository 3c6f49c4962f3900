"""The color and texture of a slide's overview, corrected for the color of its glass and uneven lighting."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from dyko.slides.masks import compute_local_mean, dilate_mask, open_mask
from dyko.slides.slide import Mask, RGBImage

type Channel = NDArray[np.int16]  # (height, width)

MAX_GLASS_TEXTURE = 0.6
MAX_BLURRED_TEXTURE = 1.5
MAX_GLASS_CHROMA = 30
MAX_GLASS_TINT = 11  # toward the colors of hematoxylin and eosin
LIGHTING_STEP_PX = 8


@dataclass(frozen=True, eq=False)
class Appearance:
    """An overview's channels, scaled so that the glass around each pixel is 255, and its texture."""

    red: Channel
    green: Channel
    blue: Channel
    texture: NDArray[np.float32]  # the mean local deviation from the median, which is zero across edges

    @classmethod
    def from_pixels(cls, pixels: RGBImage) -> Self:
        intensity = np.ascontiguousarray(pixels[..., 1])  # stains have the most contrast in green
        deviation = cv2.absdiff(intensity, cv2.medianBlur(intensity, 5))
        texture = compute_local_mean(np.minimum(deviation, 12), 2)  # clipped, so that dust adds little
        corrected = cv2.divide(pixels, _estimate_glass_colors(pixels, texture), scale=255)
        corrected[cv2.inRange(pixels, (254,) * 3, (255,) * 3) > 0] = 255  # unscanned areas
        red, green, blue = (channel.astype(np.int16) for channel in cv2.split(corrected))
        return cls(red, green, blue, texture)

    @cached_property
    def is_smooth(self) -> Mask:
        return self.texture < MAX_BLURRED_TEXTURE

    @cached_property
    def chroma(self) -> Channel:
        return self.highest - self.lowest

    @cached_property
    def highest(self) -> Channel:
        return np.maximum(np.maximum(self.red, self.green), self.blue)

    @cached_property
    def lowest(self) -> Channel:
        return np.minimum(np.minimum(self.red, self.green), self.blue)


def _estimate_gap_color(pixels: RGBImage) -> NDArray[np.uint8]:
    """Return the color of the glass in gaps of the tissue in `pixels`, or white if there are too few."""
    samples = pixels.reshape(-1, 3)[:: 1 + pixels.size // 10**6]
    gaps = samples[(samples.min(1) > 140) & (np.ptp(samples, axis=1) < MAX_GLASS_TINT)]
    is_visible = len(gaps) > 0.03 * len(samples)
    return np.asarray(np.quantile(gaps, 0.8, axis=0) if is_visible else [255] * 3, np.uint8)


def _estimate_glass_colors(pixels: RGBImage, texture: NDArray[np.float32]) -> RGBImage:
    """Interpolate the color of the smooth, bright, nearly gray `pixels` across the whole image."""
    step = int(np.clip(min(pixels.shape[:2]) // 32, 1, LIGHTING_STEP_PX))
    colors = cv2.medianBlur(pixels, 3)[::step, ::step].astype(np.float32)
    red, green, blue = np.moveaxis(colors, -1, 0)
    is_scanned = colors.min(-1) < 254
    # The smoothest tenth of the image shows the level of the noise.
    max_texture = np.clip(1.5 * np.quantile(texture[::4], 0.1), MAX_GLASS_TEXTURE, MAX_BLURRED_TEXTURE)
    is_candidate = (
        (texture[::step, ::step] <= max_texture)
        & (colors.min(-1) > 140)
        & (np.ptp(colors, axis=-1) <= MAX_GLASS_CHROMA)
        & (np.minimum(red, blue) - green <= MAX_GLASS_TINT)
    )
    is_glass = is_candidate & is_scanned
    if is_glass.sum() <= 0.05 * is_scanned.sum():
        return np.full_like(pixels, _estimate_gap_color(pixels))
    glass_color = np.median(colors[is_glass & (green >= np.median(green[is_glass]))], axis=0)
    relative = colors * (255 / glass_color)
    is_glass &= relative[..., ::2].max(-1) - relative[..., 1] <= MAX_GLASS_TINT
    # Pale tissue would otherwise pass for a local shadow.
    is_glass &= ~dilate_mask(texture[::step, ::step] > 2 * max_texture, 1)
    weights = open_mask(is_glass, 1).astype(np.float32)[..., None]
    # Normalized convolution, from coarse to fine. Each scale falls back on the previous one under tissue.
    estimate = np.broadcast_to(glass_color, colors.shape)
    for radius in (max(colors.shape) // 4, 6):
        sums = compute_local_mean(np.dstack([colors * weights, weights]), radius)
        estimate = (sums[..., :3] + 0.02 * estimate) / (sums[..., 3:] + 0.02)
    return np.asarray(cv2.resize(np.rint(estimate).astype(np.uint8), pixels.shape[1::-1]), np.uint8)
