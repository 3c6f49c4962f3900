"""Decode the JPEG streams inside TIFF and DICOM files in their true color space.

Both formats declare the color space in a tag, which overrides the stream's markers (TIFF Technical Note 2;
DICOM PS3.5, section 8.2.1). Converters do write the wrong tag, so it is checked against the pixels.
"""

from collections.abc import Iterable
from contextlib import suppress
from math import ceil

import numpy as np
import simplejpeg

from dyko.slides.colors import ColorSpace, infer_color_space
from dyko.slides.slide import RGBImage

PROBE_BLOCK_COUNT = 6
PROBE_PX = 32
_START_OF_IMAGE = b"\xff\xd8"
_START_OF_SCAN = b"\xff\xda"
_COLOR_MARKERS = (b"\xff\xe0", b"\xff\xee")  # JFIF and Adobe
_ADOBE_SEGMENT_PREFIX = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00"  # a transform flag follows


def set_color_space(stream: bytes, color_space: ColorSpace) -> bytes:
    """Replace the color markers of `stream` with one that declares `color_space`."""
    segments = [_START_OF_IMAGE, _ADOBE_SEGMENT_PREFIX, bytes([color_space == "ycbcr"])]
    offset = len(_START_OF_IMAGE)
    while (marker := stream[offset : offset + 2]) != _START_OF_SCAN:
        if len(marker) < 2 or marker[0] != 0xFF:
            raise ValueError("its JPEG header is truncated or invalid")
        if marker[1] == 0xFF:  # a fill byte
            offset += 1
            continue
        end = offset + 2 + int.from_bytes(stream[offset + 2 : offset + 4])
        if marker not in _COLOR_MARKERS:
            segments.append(stream[offset:end])
        offset = end
    return b"".join([*segments, stream[offset:]])


def decode_jpeg(stream: bytes, max_size: tuple[int, int], reduction: int = 1) -> RGBImage:
    """Decode `stream`, of at most `max_size` (width, height), downsampled by `reduction`."""
    height, width = simplejpeg.decode_jpeg_header(stream)[:2]
    if width > max_size[0] or height > max_size[1]:
        raise ValueError(f"its JPEG header declares {width} × {height} pixels")
    width, height = ceil(width / reduction), ceil(height / reduction)
    # Without `strict`, the decoder fills corrupt areas with gray and reports no error.
    pixels: RGBImage = simplejpeg.decode_jpeg(stream, min_width=width, min_height=height, strict=True)
    return pixels


def select_probe_indices(block_sizes: Iterable[int]) -> list[int]:
    """Return the indices of a few blocks in the upper half of `block_sizes`, where tissue is likely."""
    sizes = np.fromiter(block_sizes, np.int64)
    indices = np.argsort(sizes, kind="stable")[(sizes == 0).sum() :]
    ranks = np.linspace(len(indices) - 1, len(indices) // 2, min(PROBE_BLOCK_COUNT, len(indices)))
    return list(map(int, indices[np.unique(ranks.astype(int))]))


def resolve_color_space(
    streams: Iterable[bytes], max_size: tuple[int, int], declared: ColorSpace
) -> ColorSpace:
    """Return the `declared` color space, unless the sample `streams` of at most `max_size` contradict it."""
    reduction = int(np.clip(min(max_size) // PROBE_PX, 1, 8))
    votes: list[ColorSpace | None] = []
    for stream in streams:
        with suppress(ValueError):  # a corrupt block is reported when it is read
            if simplejpeg.decode_jpeg_header(stream)[3] not in ("444", "Gray", "unknown"):
                return "ycbcr"  # only chroma is ever subsampled
            votes.append(infer_color_space(decode_jpeg(set_color_space(stream, "rgb"), max_size, reduction)))
    other: ColorSpace = "rgb" if declared == "ycbcr" else "ycbcr"
    return other if votes.count(other) > votes.count(declared) else declared
