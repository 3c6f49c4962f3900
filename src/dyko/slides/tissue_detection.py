"""Detect tissue by color and texture, distinguishing it from glass, ink, dust and the coverslip's edge.

The thresholds are absolute. A histogram threshold such as Otsu's splits an image that is entirely tissue,
and discards pale tissue next to dark tissue.
"""

import cv2
import numpy as np

from dyko.slides.appearance import Appearance, Channel
from dyko.slides.ink_detection import detect_ink
from dyko.slides.masks import Components, close_mask, compute_local_mean, dilate_mask, open_mask
from dyko.slides.slide import Mask, RGBImage

# Chroma is the difference between a pixel's highest and lowest channel, with the glass at 255.
MIN_STAIN_CHROMA = 12
MIN_FAINT_CHROMA = 3
MIN_BROWN_CHROMA = 40  # shadows, mounting medium and dirt are brownish too
MIN_TEXTURE = 1.0
FAT_CELL_RADIUS_PX = 3
MAX_GAP_RADIUS_PX = 24
MAX_LINE_WIDTH_PX = 16
MIN_LINE_ASPECT = 30


def detect_tissue(pixels: RGBImage) -> tuple[Mask, Mask]:
    """Segment a slide's overview.

    Args:
        pixels: RGB of shape (height, width, 3), at about 16 µm per pixel.

    Returns:
        The mask of tissue and the mask of ink and black borders, each of shape (height, width).
    """
    appearance = Appearance.from_pixels(pixels)
    ink = detect_ink(appearance)
    is_stained = _match_clear_stains(appearance) & ~dilate_mask(ink, 1)
    is_pink = 2 * (appearance.red - appearance.green) > abs(appearance.blue - appearance.green)
    has_eosin = bool((is_pink & is_stained).sum() > 0.5 * is_stained.sum())
    # The texture of a stained or inked edge spreads to the glass beside it.
    is_faint = _match_faint_stains(appearance, has_eosin=has_eosin) & ~dilate_mask(is_stained | ink, 2)
    is_stained = _trim_edges(is_stained, appearance)
    is_membrane = is_faint | (is_stained & (appearance.lowest > 210))
    is_fat = close_mask(is_stained | is_faint, FAT_CELL_RADIUS_PX) & dilate_mask(
        is_membrane, FAT_CELL_RADIUS_PX
    )
    # Hysteresis: fat and pale stroma count where they continue tissue that is clearly stained.
    components = Components(is_fat | close_mask(is_stained, 1))
    is_tissue = components.count_pixels(is_stained) > 0.05 * components.count_pixels(is_faint)
    tissue = _remove_straight_lines(components.select(is_tissue))
    if not has_eosin:  # a counterstain alone leaves fat and matrix colorless
        tissue |= _find_textured_gaps(tissue, appearance)
    return tissue & ~ink, ink


def _match_tint(appearance: Appearance, tint: Channel, min_tint: int) -> Mask:
    """Mask the pixels whose `tint` reaches `min_tint` with a hue from blue to red, as both H and E have."""
    # Dust and shadows have as little chroma as faint stains but are darker, so darkness raises the threshold.
    return (tint >= min_tint + (255 - appearance.highest) // 16) & (appearance.blue >= appearance.green)


def _match_clear_stains(appearance: Appearance) -> Mask:
    chroma = appearance.chroma
    is_stained = _match_tint(appearance, chroma, MIN_STAIN_CHROMA) | (chroma >= MIN_BROWN_CHROMA)
    # DAB mixed with hematoxylin is nearly gray.
    is_mixture = (appearance.highest < 215) & (appearance.texture >= 2 * MIN_TEXTURE)
    return is_stained | (is_mixture & (compute_local_mean(is_stained, 4) >= 0.25))


def _match_faint_stains(appearance: Appearance, *, has_eosin: bool) -> Mask:
    """Mask the textured pixels with a trace of eosin if `has_eosin`, or else of hematoxylin or DAB."""
    redness, blueness = appearance.red - appearance.green, appearance.blue - appearance.green
    if has_eosin:  # then a bluish trace is dried mounting medium
        is_pink = compute_local_mean(3 * redness - 2 * blueness, 2) >= 0
        is_tinted = _match_tint(appearance, redness, MIN_FAINT_CHROMA) & is_pink
    else:
        is_brown = redness - blueness >= 2 * MIN_STAIN_CHROMA
        is_tinted = _match_tint(appearance, np.maximum(redness, blueness), MIN_FAINT_CHROMA) | is_brown
    is_faint = is_tinted & (appearance.texture >= MIN_TEXTURE)
    return is_faint & (compute_local_mean(is_faint, FAT_CELL_RADIUS_PX) >= 0.15)


def _trim_edges(is_stained: Mask, appearance: Appearance) -> Mask:
    """Remove the edge pixels of `is_stained` that are mostly glass, judging by their darkest neighbor."""
    absorption = (255 - appearance.lowest).astype(np.uint8)
    is_mostly_glass = absorption < 0.3 * cv2.dilate(absorption, np.ones((5, 5), np.uint8))
    return is_stained & ~(is_mostly_glass & dilate_mask(~is_stained, 2))


def _find_textured_gaps(tissue: Mask, appearance: Appearance) -> Mask:
    """Mask the gaps in `tissue` that are rougher than the glass outside it."""
    envelope = close_mask(open_mask(tissue, 2), MAX_GAP_RADIUS_PX)
    if envelope.mean() > 0.95:
        return np.zeros_like(tissue)
    is_interior = ~dilate_mask(tissue, 2)
    min_texture = 0.1 + 2 * np.median(appearance.texture[~envelope][::7])
    is_gap = compute_local_mean((np.minimum(appearance.texture, 1) - min_texture) * is_interior, 8) > 0
    return envelope & dilate_mask(open_mask(is_gap & is_interior, 2), 2)


def _remove_straight_lines(mask: Mask) -> Mask:
    """Remove from `mask` the components that are straighter and thinner than a needle biopsy."""
    if min(mask.shape) <= 2 * MAX_LINE_WIDTH_PX:  # the image itself is that thin
        return mask
    result = mask.astype(np.uint8)
    for contour in cv2.findContours(result, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
        width, length = sorted(cv2.minAreaRect(contour)[1])
        if width <= MAX_LINE_WIDTH_PX and length >= MIN_LINE_ASPECT * (width + 1):
            cv2.drawContours(result, [contour], -1, 0, cv2.FILLED)
    return result > 0
