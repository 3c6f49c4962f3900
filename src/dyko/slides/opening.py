"""Open a slide with the fastest reader that decodes it correctly."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from openslide import OpenSlide, OpenSlideError
from tifffile import TIFF, TiffFile

from dyko.core.files import StrPath
from dyko.slides.discovery import is_dicom, list_slide_files, require_slide_path
from dyko.slides.openslide_reader import OpenSlideReader, crashes_openslide
from dyko.slides.resolution import MAX_DPI_TAG_MPP, MAX_MPP, find_resolution_problem
from dyko.slides.slide import Box, CorruptSlideError, PyramidLevel, Slide, UnsupportedSlideError
from dyko.slides.tiff_reader import (
    build_tiff_levels,
    find_pyramid,
    has_rgb_blocks,
    has_wrong_color_tag,
    is_interleaved_jpeg,
    is_raw_ycbcr,
    is_sparse,
    read_objective_power,
)
from dyko.slides.vips_reader import VipsLevel

MAX_SIDE_PX = 2_000_000
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_AND_JPEG_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff")

# tifffile logs irregularities of scanner files, on which a user cannot act.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


class _Pyramid(NamedTuple):
    levels: Sequence[PyramidLevel]
    mpp_xy: Sequence[float]  # 0 if unknown
    max_mpp: float = MAX_MPP
    objective_power: float | None = None
    bounds: Box | None = None


def open_slide(path: StrPath, mpp: float | None = None, *, override_mpp: bool = False) -> Slide:
    """Open a slide, for use as a context manager.

    Args:
        path: The slide's main file, or its directory for OME-Zarr.
        mpp: The µm per pixel to use if the file stores no plausible resolution.
        override_mpp: Whether `mpp` also replaces a plausible stored resolution.

    Returns:
        The open slide.

    Raises:
        UnsupportedSlideError: The format or size is not supported.
        CorruptSlideError: The file cannot be parsed.
    """
    file = require_slide_path(path)
    with ExitStack() as resources:
        try:
            pyramid = _open_pyramid(file, resources)
            if max(pyramid.levels[0].size) > MAX_SIDE_PX:
                raise UnsupportedSlideError(f"a slide may be at most {MAX_SIDE_PX:,} px per side")
        except UnsupportedSlideError as error:
            raise UnsupportedSlideError(f"{file} is not supported: {error}.") from error
        except Exception as error:  # several libraries parse untrusted bytes, with many exception types
            cause = " ".join(str(error).split()) or type(error).__name__
            if isinstance(error, OpenSlideError) and "unsupported" in cause.lower():
                raise UnsupportedSlideError(f"{file} is not supported ({cause}). Convert it.") from error
            raise CorruptSlideError(
                f"{file} cannot be opened ({cause}). It may be truncated. Copy it again."
            ) from error
        levels, mpp_xy, max_mpp, objective_power, bounds = pyramid
        if bounds is None or bounds.is_empty:
            bounds = Box(0, 0, *levels[0].size)
        problem = find_resolution_problem(mpp_xy, bounds[2:], max_mpp, objective_power)
        stored_mpp = None if problem else sum(mpp_xy) / 2
        resolved_mpp = (mpp or stored_mpp) if override_mpp else (stored_mpp or mpp)
        return Slide(file, levels, bounds, stored_mpp, resolved_mpp, problem, resources.pop_all())


def _open_pyramid(path: Path, resources: ExitStack) -> _Pyramid:
    """Select a reader by the content of `path`, and register its handles in `resources`."""
    if path.is_dir():
        from dyko.slides.zarr_reader import open_zarr_pyramid  # slow to import

        return _Pyramid(*open_zarr_pyramid(path))
    if is_dicom(path):
        return _open_dicom_pyramid(path, resources)
    with path.open("rb") as file:
        signature = file.read(4)
    vendor = OpenSlide.detect_format(path)
    if vendor not in (None, "generic-tiff"):
        return _open_vendor_pyramid(path, resources, is_aperio=vendor == "aperio")
    if signature in _TIFF_SIGNATURES and path.suffix.lower() != ".vsi":
        return _open_tiff_pyramid(path, resources, supports_openslide=vendor is not None)
    if signature.startswith(_PNG_AND_JPEG_SIGNATURES):
        level = VipsLevel(path)
        return _Pyramid([level], level.mpp_xy, MAX_DPI_TAG_MPP)
    raise UnsupportedSlideError(
        "it is in no format that dyko reads. Convert it to OME-TIFF, or copy it again"
    )


def _open_dicom_pyramid(path: Path, resources: ExitStack) -> _Pyramid:
    from dyko.slides import dicom_reader  # slow to import

    instances = dicom_reader.open_pyramid_instances(list_slide_files(path), resources)
    if all(instance.syntax in dicom_reader.OPENSLIDE_SYNTAXES for instance in instances):
        return _open_vendor_pyramid(path, resources, is_aperio=False)
    levels = dicom_reader.build_dicom_levels(instances)
    return _Pyramid(levels, instances[0].mpp_xy, objective_power=instances[0].objective_power)


def _open_vendor_pyramid(path: Path, resources: ExitStack, *, is_aperio: bool) -> _Pyramid:
    if not is_aperio and crashes_openslide(path.absolute(), path.stat().st_mtime_ns):
        raise CorruptSlideError("it crashes OpenSlide")
    reader = _open_openslide_reader(path, resources)
    tiff_levels = _build_aperio_levels(_open_tiff_file(path, resources)) if is_aperio else None
    return _Pyramid(
        tiff_levels or reader.levels, reader.mpp_xy, MAX_MPP, reader.objective_power, reader.bounds
    )


def _open_tiff_pyramid(path: Path, resources: ExitStack, *, supports_openslide: bool) -> _Pyramid:
    tiff = _open_tiff_file(path, resources)
    stored_levels, mpp_xy = find_pyramid(tiff)
    base_planes, bounds = stored_levels[0], None
    if (compression := base_planes[0].compression) not in TIFF.DECOMPRESSORS:
        raise UnsupportedSlideError(f"its compression, {compression!r}, has no decoder. Save it with JPEG")
    if has_rgb_blocks(base_planes):
        levels = build_tiff_levels(stored_levels)
        if supports_openslide and not tiff.is_ome and is_sparse(base_planes):
            bounds = _open_openslide_reader(path, resources).bounds
    elif is_raw_ycbcr(base_planes):  # libvips would interpret these channels as RGB
        raise UnsupportedSlideError("its colors are stored as YCbCr without JPEG. Save it as RGB")
    else:
        levels = [VipsLevel(path, [page.index for page in base_planes])]
    max_mpp = MAX_MPP if tiff.is_ome else MAX_DPI_TAG_MPP
    return _Pyramid(levels, mpp_xy, max_mpp, read_objective_power(tiff), bounds)


def _open_openslide_reader(path: Path, resources: ExitStack) -> OpenSlideReader:
    return resources.enter_context(closing(OpenSlideReader(path)))


def _open_tiff_file(path: Path, resources: ExitStack) -> TiffFile:
    # `_multifile=False`: never open other files that an OME header references.
    tiff = resources.enter_context(TiffFile(path, _multifile=False))
    tiff.filehandle.set_lock(True)
    return tiff


def _build_aperio_levels(tiff: TiffFile) -> list[PyramidLevel] | None:
    """Return levels that decode `tiff` directly, or None if OpenSlide reads it better."""
    stored_levels, _ = find_pyramid(tiff)
    # Only OpenSlide handles Aperio's JPEG 2000 and reconstructs missing blocks, but it trusts the color tag.
    if not all(has_rgb_blocks(planes) and is_interleaved_jpeg(planes) for planes in stored_levels):
        return None
    if any(map(is_sparse, stored_levels)) and not any(map(has_wrong_color_tag, stored_levels)):
        return None
    return build_tiff_levels(stored_levels)
