"""Read DICOM whole-slide images through pydicom and imagecodecs, for codecs that OpenSlide lacks.

JPEG is read here too, since OpenSlide does not check the declared color space.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from math import ceil
from pathlib import Path
from threading import RLock
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from pydicom import dcmread, encaps, uid
from pydicom.pixels.processing import convert_color_space

from dyko.slides.blocks import BlockCache, BlockLevel, compute_downsample
from dyko.slides.colors import ColorSpace
from dyko.slides.jpeg import decode_jpeg, resolve_color_space, select_probe_indices, set_color_space
from dyko.slides.slide import RGBImage, UnsupportedSlideError

type Cell = tuple[int, int]  # a frame's column and row

OPENSLIDE_SYNTAXES = (uid.ExplicitVRLittleEndian, uid.JPEG2000Lossless, uid.JPEG2000)
_JPEG_SYNTAXES = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)
_JPEG_XL_SYNTAXES = [f"1.2.840.10008.1.2.4.{number}" for number in (110, 111, 112)]
_DECODERS: dict[str, Callable[[bytes], NDArray[Any]]] = {
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, imagecodecs.jpegls_decode),
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, imagecodecs.jpeg2k_decode),
    **dict.fromkeys(_JPEG_XL_SYNTAXES, imagecodecs.jpegxl_decode),
}
MAX_FRAME_COUNT = 4_000_000
_ELEMENT_HEADER_BYTES, _ITEM_HEADER_BYTES = 12, 8


class DicomInstance:
    """One file of a series, which stays open until `resources` is closed."""

    def __init__(self, path: Path, resources: ExitStack) -> None:
        self.path, self._file = path, resources.enter_context(path.open("rb"))
        self.dataset = dcmread(self._file, stop_before_pixels=True)
        self.syntax = uid.UID(self.dataset.file_meta.TransferSyntaxUID)
        self._pixel_data_offset = self._file.tell() + _ELEMENT_HEADER_BYTES
        self._lock = RLock()

    @property
    def is_pyramid_level(self) -> bool:
        """Whether this is not a label, overview or thumbnail image, which can identify the patient."""
        return "TotalPixelMatrixColumns" in self.dataset and "VOLUME" in self.dataset.get("ImageType", ())

    @property
    def size(self) -> tuple[int, int]:
        return self.dataset.TotalPixelMatrixColumns, self.dataset.TotalPixelMatrixRows

    @property
    def mpp_xy(self) -> tuple[float, float]:
        try:
            y_mm, x_mm = self.dataset.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].PixelSpacing
        except AttributeError, IndexError, TypeError:
            return 0.0, 0.0
        return 1000 * float(x_mm), 1000 * float(y_mm)

    @property
    def objective_power(self) -> float | None:
        optical_paths = self.dataset.get("OpticalPathSequence") or [{}]
        return float(optical_paths[0].get("ObjectiveLensPower") or 0) or None

    def list_cells(self) -> Iterator[Cell]:
        """Yield the cell of each frame. In a full tiling, further focal planes lie below the image."""
        dataset = self.dataset
        frames = dataset.get("PerFrameFunctionalGroupsSequence")
        if dataset.get("DimensionOrganizationType") == "TILED_FULL" or not frames:
            column_count = ceil(self.size[0] / dataset.Columns)
            start = dataset.get("ConcatenationFrameOffsetNumber", 0)
            for index in range(start, start + len(self._frame_extents)):
                yield index % column_count, index // column_count
            return
        for frame in frames:
            position = frame.PlanePositionSlideSequence[0]
            column, x_remainder = divmod(position.ColumnPositionInTotalImagePixelMatrix - 1, dataset.Columns)
            row, y_remainder = divmod(position.RowPositionInTotalImagePixelMatrix - 1, dataset.Rows)
            if x_remainder or y_remainder:
                raise UnsupportedSlideError(f"{self.path} has frames off the grid. Convert it to OME-TIFF.")
            yield column, row

    def decode_frame(self, index: int) -> RGBImage:
        """Decode frame `index` to RGB."""
        stream, frame_size = self._read_frame(index), (self.dataset.Columns, self.dataset.Rows)
        if self.syntax in _JPEG_SYNTAXES:
            return decode_jpeg(set_color_space(stream, self._jpeg_color_space), frame_size)
        pixels = _DECODERS[self.syntax](stream)
        if pixels.shape == (3, *frame_size[::-1]):
            pixels = np.moveaxis(pixels, 0, -1)
        # The JPEG 2000 and JPEG XL decoders undo their own color transforms, which have other names.
        if self.dataset.PhotometricInterpretation == "YBR_FULL":
            pixels = convert_color_space(pixels, "YBR_FULL", "RGB")
        return np.asarray(pixels, np.uint8)

    @cached_property
    def _jpeg_color_space(self) -> ColorSpace:
        indices = select_probe_indices(sum(size for _, size in frame) for frame in self._frame_extents)
        declared: ColorSpace = "rgb" if self.dataset.PhotometricInterpretation == "RGB" else "ycbcr"
        frame_size = self.dataset.Columns, self.dataset.Rows
        return resolve_color_space(map(self._read_frame, indices), frame_size, declared)

    @cached_property
    def _frame_extents(self) -> list[list[tuple[int, int]]]:
        """The file offset and the size of each fragment of each frame."""
        with self._lock:
            self._file.seek(self._pixel_data_offset)
            frame_offsets = encaps.parse_basic_offsets(self._file)
            _, offsets = encaps.parse_fragments(self._file)
            file_size = self._file.seek(0, 2)
            frame_count = int(self.dataset.get("NumberOfFrames", 1))
            starts = {offsets[0] + offset for offset in frame_offsets}
            frames: list[list[tuple[int, int]]] = []
            for offset in offsets:
                self._file.seek(offset + 4)
                header = self._file.read(6)  # the item's length, and the start of its data
                is_start = offset in starts if starts else header[4:6] in (b"\xff\xd8", b"\xff\x4f")
                if is_start or not frames or len(offsets) == frame_count:
                    frames.append([])
                size = min(int.from_bytes(header[:4], "little"), file_size)
                frames[-1].append((offset + _ITEM_HEADER_BYTES, size))
        # The frames that a truncated file lacks are empty, so they are corrupt rather than unscanned.
        return frames + [[]] * (min(frame_count, MAX_FRAME_COUNT) - len(frames))

    def _read_frame(self, index: int) -> bytes:
        fragments = []
        with self._lock:
            for offset, size in self._frame_extents[index]:
                self._file.seek(offset)
                fragments.append(self._file.read(size))
        return b"".join(fragments)


class DicomLevel(BlockLevel):
    """The level that `instances` store. There are several if it is split, or has several focal planes."""

    def __init__(self, instances: Sequence[DicomInstance], downsample: float, cache: BlockCache) -> None:
        first = instances[0]
        super().__init__(first.path, (first.dataset.Columns, first.dataset.Rows), cache)
        self._instances, self.size, self.downsample = instances, first.size, downsample

    @cached_property
    def _frames(self) -> dict[Cell, tuple[DicomInstance, int]]:
        frames: dict[Cell, tuple[DicomInstance, int]] = {}
        for instance in self._instances:
            for index, cell in enumerate(instance.list_cells()):
                frames.setdefault(cell, (instance, index))
        return frames

    def _decode_block(self, column: int, row: int) -> RGBImage:
        if frame := self._frames.get((column, row)):
            instance, index = frame
            return instance.decode_frame(index)
        if self._instances[0].dataset.get("DimensionOrganizationType") == "TILED_FULL":
            raise ValueError("its frame is missing")
        return self._create_blank_block()


def open_pyramid_instances(paths: Sequence[Path], resources: ExitStack) -> list[DicomInstance]:
    """Open the pyramid levels among the files at `paths`, finest first."""
    instances = [DicomInstance(path, resources) for path in paths]
    levels = sorted((item for item in instances if item.is_pyramid_level), key=lambda item: -item.size[0])
    if not levels:
        raise UnsupportedSlideError("it is a DICOM file, but not a whole-slide image")
    if levels[0].dataset.SamplesPerPixel != 3:
        raise UnsupportedSlideError("it is not a brightfield color image")
    if levels[0].dataset.BitsAllocated != 8:
        raise UnsupportedSlideError("it has more than 8 bits per channel. Convert it to 8 bits")
    return levels


def build_dicom_levels(instances: Sequence[DicomInstance]) -> list[DicomLevel]:
    """Build the levels of `instances`, finest first, omitting reduced levels that have no decoder."""
    instances_by_size = defaultdict(list)
    for instance in instances:
        if instance.syntax in (*_JPEG_SYNTAXES, *_DECODERS):
            instances_by_size[instance.size].append(instance)
        elif instance is instances[0]:
            raise UnsupportedSlideError(
                f"its transfer syntax is {instance.syntax.name}. Convert it to JPEG, JPEG-LS or JPEG 2000"
            )
    cache = BlockCache()
    return [
        DicomLevel(group, compute_downsample(instances[0].size, size), cache)
        for size, group in instances_by_size.items()
    ]
