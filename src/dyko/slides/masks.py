"""Morphology and connected-component statistics on boolean masks."""

import cv2
import numpy as np
from numpy.typing import NDArray

from dyko.slides.slide import Mask

MAX_KERNEL_RADIUS = 30


def dilate_mask(mask: Mask, radius: int) -> Mask:
    """Mask the pixels that are within `radius` of `mask`, in x and in y."""
    size = (2 * radius + 1,) * 2
    if radius <= MAX_KERNEL_RADIUS:
        return cv2.dilate(mask.view(np.uint8), np.ones(size, np.uint8)).view(np.bool_)
    return cv2.boxFilter(mask.view(np.uint8), cv2.CV_32S, size, normalize=False) > 0  # constant time


def open_mask(mask: Mask, radius: int) -> Mask:
    """Remove the parts of `mask` that are no wider than twice `radius`."""
    return dilate_mask(~dilate_mask(~mask, radius), radius)


def close_mask(mask: Mask, radius: int) -> Mask:
    """Fill the gaps in `mask` that are no wider than twice `radius`."""
    # Without the padding, gaps between the mask and the image's border would be filled too.
    return ~open_mask(~np.pad(mask, radius, "edge"), radius)[radius:-radius, radius:-radius]


def compute_local_mean(values: NDArray[np.generic], radius: int) -> NDArray[np.float32]:
    """Average `values` over the square of `radius` around each pixel."""
    return np.asarray(cv2.blur(values.astype(np.float32), (2 * radius + 1,) * 2), np.float32)


class Components:
    """The 8-connected components of `mask`. Component 0 is the background."""

    def __init__(self, mask: Mask) -> None:
        self._mask = mask
        self.count, labels = cv2.connectedComponents(mask.view(np.uint8))
        self._pixel_labels = np.asarray(labels[mask], np.intp)

    def count_pixels(self, mask: Mask) -> NDArray[np.int64]:
        """Return the number of pixels of `mask` in each component."""
        return np.bincount(self._pixel_labels[mask[self._mask]], minlength=self.count)

    def select(self, is_selected: Mask) -> Mask:
        """Return the mask of the components for which `is_selected` (count,) is true."""
        selected = np.zeros_like(self._mask)
        selected[self._mask] = is_selected[self._pixel_labels]
        return selected
