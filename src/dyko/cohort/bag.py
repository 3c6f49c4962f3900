"""A bag: the features and coordinates of one slide's tiles."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dyko.cohort.duplicates import compute_signature
from dyko.cohort.metadata import Origin, Unit
from dyko.core.errors import InputError

MAX_TILE_COUNT = 10_000_000
MAX_FEATURE_DIM = 65_536
MAX_VALUE_COUNT = 2**32  # 16 GiB of float32: a million tiles of width 4,096 fit
MAX_MAGNITUDE = 1e15  # beyond it, a squared norm can overflow float32


class EmptyBagError(InputError):
    """The slide has no tiles, which usually means that no tissue was detected."""


class NotABagError(InputError):
    """A valid file of another kind: coordinates only, or one vector for a whole slide."""


@dataclass(frozen=True, eq=False)
class Bag:
    """The features of one slide's tiles.

    Args:
        features: An array or tensor (N, d) of finite real numbers, with N >= 1. It is stored as float32.
        coords: The x and y of each tile's top left corner (N, 2), in `unit` from the top left of level 0.
        slide_id: The slide's name in tables and messages.
        origin: How the features were extracted.
        tile_side: The side of a tile, in `unit`.
        mpp: The slide's resolution, in µm per level-0 pixel.
        slide_fingerprint: The digest of the slide file, if dyko embedded it.
        unit: "px" for level-0 pixels, or "um" for a file that stores µm and no resolution, as STAMP's do.

    Raises:
        InputError: If a shape or a value is invalid, or exceeds the limits.
    """

    features: NDArray[np.float32]
    coords: NDArray[np.float64] | None = None
    slide_id: str = "bag"
    origin: Origin = field(default_factory=Origin)
    tile_side: float | None = None
    mpp: float | None = None
    slide_fingerprint: str | None = None
    unit: Unit = "px"

    def __post_init__(self) -> None:
        features = _as_real_array(self.features, self.slide_id)
        validate_feature_shape(features.shape, self.slide_id)
        with np.errstate(over="ignore"):
            object.__setattr__(self, "features", np.require(features, np.float32, ("C", "W", "E")))
        # The sum of squares takes one fast pass, and bounds every value for nearly all bags.
        sum_of_squares = np.vdot(self.features, self.features)
        if not (sum_of_squares <= MAX_MAGNITUDE**2 or np.abs(self._column_extrema).max() <= MAX_MAGNITUDE):
            raise InputError(
                f"{self.slide_id} has features that are NaN, infinite or above {MAX_MAGNITUDE:g} in "
                "magnitude. Embed the slide again, in float32 if half precision overflowed."
            )
        if self.coords is not None:
            coords = _as_real_array(self.coords, self.slide_id)
            validate_coords_shape(coords.shape, len(features), self.slide_id)
            if not np.isfinite(coords).all():
                raise InputError(f"{self.slide_id} has coordinates that are not finite. Embed it again.")
            object.__setattr__(self, "coords", np.asarray(coords, np.float64))
        for name, value in (("tile_side", self.tile_side), ("mpp", self.mpp)):
            if value is not None and not 0 < value < np.inf:
                raise InputError(f"{self.slide_id} has {name} {value}, but it must be a positive number.")

    @cached_property
    def _column_extrema(self) -> NDArray[np.float32]:
        """Each column's minimum and maximum (2, d). They propagate NaN without allocating a mask."""
        return np.stack([self.features.min(0), self.features.max(0)])

    @cached_property
    def fingerprints(self) -> frozenset[str]:
        """Digests that identify this slide under any name or row order, and after rounding to float16."""
        # Models and banks store these digests, so the hashed bytes are a stored format.
        # The extrema cover every column; the columns of largest range cover every row, even in a sparse bag.
        fits_float16 = 2**-10 <= np.abs(self._column_extrema).max() <= np.finfo(np.float16).max
        dtype = np.float16 if fits_float16 else np.float32
        extrema = self._column_extrema.astype(dtype)
        column_indices = np.argsort(np.subtract(*extrema, dtype=np.float32), kind="stable")[:4]
        columns = np.sort(self.features[:, column_indices].T).astype(dtype)
        content = (extrema + 0).tobytes() + (columns + 0).tobytes()  # adding 0 turns -0.0 into 0.0
        return frozenset(filter(None, (hashlib.sha256(content).hexdigest()[:24], self.slide_fingerprint)))

    @cached_property
    def signature(self) -> NDArray[np.float32]:
        """The summary by which `find_near_duplicates` recognizes a copy or a rescan of this slide."""
        return compute_signature(self.features)

    @cached_property
    def effective_tile_side(self) -> float | None:
        """`tile_side`, or else the most common stride between adjacent tiles, in `unit`."""
        if self.tile_side is not None or self.coords is None:
            return self.tile_side
        return infer_tile_stride(self.coords)

    def get_pixel_geometry(self, mpp: float | None = None) -> tuple[NDArray[np.float64], float] | None:
        """Convert the coordinates and the tile side to level-0 pixels.

        Args:
            mpp: The slide's µm per pixel. It is used only if `unit` is "um" and the bag has no `mpp`.

        Returns:
            The top left corners (N, 2) and the tile side, or None if either is unknown.
        """
        units_per_pixel = 1.0 if self.unit == "px" else self.mpp or mpp
        if self.coords is None or self.effective_tile_side is None or units_per_pixel is None:
            return None
        return self.coords / units_per_pixel, self.effective_tile_side / units_per_pixel


def validate_feature_shape(shape: tuple[int, ...], source: object) -> None:
    """Reject the features of `source` unless `shape` is that of a bag within the limits."""
    if shape[:1] == (0,):
        raise EmptyBagError(f"{source} is an empty bag: it has no tiles. Check the slide for tissue.")
    if len(shape) == 1:
        raise NotABagError(f"{source} is one vector for a whole slide. Give tile features: a row per tile.")
    if len(shape) != 2 or not shape[1]:
        raise InputError(f"{source} has shape {shape}, but a bag is tiles × width.")
    tile_count, feature_dim = shape
    if (
        tile_count > MAX_TILE_COUNT
        or feature_dim > MAX_FEATURE_DIM
        or tile_count * feature_dim > MAX_VALUE_COUNT
    ):
        raise InputError(
            f"{source} has {tile_count:,} tiles of width {feature_dim:,}. The limits are "
            f"{MAX_TILE_COUNT:,} tiles, width {MAX_FEATURE_DIM:,} and {MAX_VALUE_COUNT:,} values in total. "
            "Use fewer or larger tiles."
        )


def validate_coords_shape(shape: tuple[int, ...], tile_count: int, source: object) -> None:
    """Reject the coordinates of `source` unless `shape` is (`tile_count`, 2)."""
    if shape != (tile_count, 2):
        raise InputError(
            f"{source} has {tile_count:,} tiles, but coordinates of shape {shape}. Give each an x and a y."
        )


def validate_real_dtype(dtype: np.dtype[Any], source: object) -> None:
    """Reject the values of `source` unless `dtype` is a float, integer or boolean type."""
    if dtype.kind not in "fiub":
        raise InputError(f"{source} contains values of type {dtype}, but a bag is an array of real numbers.")


def infer_tile_stride(coords: NDArray[np.float64]) -> float | None:
    """Return the most common distance between consecutive `coords` (N, 2) in a row or a column."""
    all_strides = np.concatenate([_compute_row_strides(coords), _compute_row_strides(coords[:, ::-1])])
    strides, counts = np.unique(all_strides, return_counts=True)
    return float(strides[counts.argmax()]) if len(strides) else None


def _compute_row_strides(coords: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the differences in x between consecutive `coords` of equal y. No common grid is assumed."""
    deltas = np.diff(coords[np.lexsort(coords.T)], axis=0)
    return np.compress((deltas[:, 1] == 0) & (deltas[:, 0] > 0), deltas[:, 0]).round(2)


def _as_real_array(values: Any, source: object) -> NDArray[Any]:
    if hasattr(values, "detach"):  # detects a tensor without importing PyTorch
        tensor = values.detach().cpu()
        values = tensor.float() if "bfloat" in str(values.dtype) else tensor
    try:
        array = np.asarray(values)
    except (TypeError, ValueError) as error:
        raise InputError(f"{source} is not a dense array with rows of equal length.") from error
    validate_real_dtype(array.dtype, source)
    return array
