"""Detect pen ink and black borders.

Color is not enough: blood is as red as a pen, trichrome as blue, and dense DAB as dark. But ink lies on the
coverslip, so it is out of focus and continues over bare glass, whereas a stain is textured and inside tissue.
"""

import numpy as np

from dyko.slides.appearance import Appearance
from dyko.slides.masks import Components, close_mask, compute_local_mean, dilate_mask, open_mask
from dyko.slides.slide import Mask

MIN_TISSUE_TEXTURE = 3
HALO_PX = 10  # how far the faint margin of a stroke extends from its saturated core
MAX_STROKE_RADIUS_PX = 50
MAX_STREAK_DISTANCE_PX = 400
MIN_STROKE_PIXELS = 128
# Hue is (blue - green) / (red - green): 0 for pure red, and 1 for magenta.
MAX_RED_CORE_HUE, MAX_FADED_RED_HUE = 0.25, 0.45


def detect_ink(appearance: Appearance) -> Mask:
    """Mask the black, red, green and blue ink in `appearance`."""
    return _detect_black_ink(appearance) | _detect_red_ink(appearance) | _detect_cyan_ink(appearance)


def _detect_red_ink(appearance: Appearance) -> Mask:
    red, green, blue = appearance.red, appearance.green, appearance.blue
    if not (red - green > 100).any():
        return np.zeros(red.shape, np.bool_)
    hue = (blue - green) / np.maximum(red - green, 1).astype(np.float32)
    is_warm = (red - green > 8) & (hue > -0.25)
    is_core = is_warm & (hue < MAX_RED_CORE_HUE) & (red - green > 120) & (green < 0.42 * red)
    # Paler ink is recognized only where it is redder than nearly all of this slide's solid tissue.
    is_solid = open_mask((red - green > 15) & (hue > 0), 6) & (appearance.texture > MIN_TISSUE_TEXTURE)
    eosin_hues = hue[is_solid & ~dilate_mask(open_mask(is_core, 1), HALO_PX)]
    has_tissue = len(eosin_hues) >= MIN_STROKE_PIXELS
    max_hue = min(MAX_FADED_RED_HUE, np.quantile(eosin_hues, 0.1) - 0.08 if has_tissue else 1)
    is_red = is_warm & (hue < max(max_hue, MAX_RED_CORE_HUE))
    is_pale_core = is_warm & (hue < min(max_hue, 0.35)) & (red - green > 100) & has_tissue
    is_core |= is_pale_core & appearance.is_smooth
    strokes = open_mask(_select_strokes(appearance, is_core, is_red), 1)
    if strokes.sum() < MIN_STROKE_PIXELS:
        return is_red & dilate_mask(strokes, HALO_PX)
    # A red pen was used, which explains red on tissue too, and faded streaks on the glass nearby.
    is_other_stain = ~is_red & (appearance.lowest < 225)
    is_streak = (compute_local_mean(is_other_stain, 5) < 0.15) & dilate_mask(strokes, MAX_STREAK_DISTANCE_PX)
    return is_red & (is_streak | dilate_mask(open_mask(is_core | is_pale_core, 1), HALO_PX))


def _detect_cyan_ink(appearance: Appearance) -> Mask:
    """Mask the blue and green ink in `appearance`."""
    red, green, blue = appearance.red, appearance.green, appearance.blue
    is_cyan = (green - red > 8) | ((blue - red > 40) & (green - red > -10))
    is_green = (green - np.maximum(red, blue) > 12) | ((green - red > 20) & (blue - green < 20))
    is_blurred_blue = (green - red > 30) & appearance.is_smooth
    is_core = is_cyan & (is_green | is_blurred_blue | (blue - red > np.minimum(110, 60 + red // 2)))
    # Over eosin, which absorbs the remaining light, ink is darker than any blue or green stain.
    strokes = _select_strokes(appearance, is_core, is_cyan) | (is_core & (appearance.highest < 140))
    return is_cyan & dilate_mask(open_mask(strokes, 1), HALO_PX)


def _select_strokes(appearance: Appearance, is_core: Mask, has_hue: Mask) -> Mask:
    """Return the parts of `is_core` that are blurred, or narrow and surrounded by glass, not other stains."""
    if not is_core.any():
        return is_core
    area = dilate_mask(is_core, 5)
    components = Components(area)
    count = components.count_pixels
    is_glass = appearance.lowest > 225
    is_on_glass = (count(is_glass) > 0.25 * count(~is_core)) & (count(is_glass) > count(~is_glass & ~has_hue))
    is_narrow = count(open_mask(close_mask(has_hue, 1), MAX_STROKE_RADIUS_PX)) == 0
    is_blurred = count(is_core & appearance.is_smooth) > 0.5 * count(is_core)
    return is_core & components.select(is_blurred | (is_on_glass & is_narrow))


def _detect_black_ink(appearance: Appearance) -> Mask:
    highest, lowest = appearance.highest, appearance.lowest
    is_smooth = appearance.is_smooth
    # Black ink absorbs the three channels about equally, at any thickness.
    densities = -np.log((np.arange(256, dtype=np.float32) + 8) / 263)
    is_neutral = densities[highest] > 0.6 * densities[lowest]
    is_core = (highest < 36) | (is_neutral & (highest < 110) & (is_smooth | (highest - lowest < 16)))
    is_core = open_mask(is_core, 1)
    is_faded = is_neutral & (highest < 200) & is_smooth
    components = Components(is_core | is_faded)
    ink = components.select(components.count_pixels(is_core) > 0)
    return ink | (is_neutral & (highest < 235) & dilate_mask(ink, 3))
