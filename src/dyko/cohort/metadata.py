"""The metadata of a bag, and its schema in feature files.

The keys and the order of the fields are a stored format: the feature cache hashes the JSON of `Origin`.
"""

import math
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from numpy.typing import NDArray
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from dyko.core.errors import InputError
from dyko.core.records import StoredRecord, stored_as

type Unit = Literal["px", "um"]
type Area = Literal["tissue", "regions", "mixed"]

SCALE_TOLERANCE = 0.05  # the largest relative difference between tile scales that count as equal


class Origin(StoredRecord):
    """How features were extracted. None means unknown, and is never replaced with a default.

    Attributes:
        encoder: A short name, a hub id, or a local directory's name (never its path).
        revision: The identifier of the encoder's weights.
        space: The embedding space. Vectors are comparable only within one space.
        tile_um: The side of a tile in µm.
        tile_px: The side of a tile in pixels, as it was extracted.
        max_tiles: The limit on the tile count of a slide.
        repeatable: Whether dyko extracted the features, and can process more slides identically.
        tiling_version: The version of dyko's tissue detection, if `repeatable`.
        area: Whether the tiles cover the detected tissue or drawn regions. A cohort can be "mixed".
    """

    encoder: Annotated[str | None, stored_as("encoder")] = None
    revision: Annotated[str | None, stored_as("revision")] = None
    space: Annotated[str | None, stored_as("space")] = None
    tile_um: Annotated[PositiveFloat | None, stored_as("tile_um")] = None
    tile_px: Annotated[PositiveInt | None, stored_as("tile_px")] = None
    max_tiles: Annotated[PositiveInt | None, stored_as("max_tiles")] = None
    repeatable: Annotated[bool, stored_as("repeatable")] = False
    # The defaults of later fields are not serialized, so that the JSON of version 1 keeps its hash.
    tiling_version: Annotated[
        PositiveInt, stored_as("tiling_version"), Field(exclude_if=lambda version: version == 1)
    ] = 1
    area: Annotated[Area | None, stored_as("area"), Field(exclude_if=lambda area: area is None)] = None

    def merge(self, other: Origin, name: object, other_name: object) -> Origin:
        """Fill unknown fields from `other`, or reject a conflict between `name` and `other_name`."""
        identifiers = {"space": (self.space, other.space), "revision": (self.revision, other.revision)}
        for field, (value, other_value) in identifiers.items():
            if (
                value is not None
                and other_value is not None
                and normalize_name(value) != normalize_name(other_value)
            ):
                raise InputError(
                    f"{other_name} has encoder {field} {other_value}, but {name} has {value}. "
                    "Use one encoder for both."
                )
        tile_um, other_tile_um = self.tile_um, other.tile_um
        if tile_um and other_tile_um and not math.isclose(tile_um, other_tile_um, rel_tol=SCALE_TOLERANCE):
            raise InputError(
                f"{other_name} has tiles of {other_tile_um:.0f} µm, but {name} has {tile_um:.0f} µm. "
                "Use one tile scale for both."
            )
        known = other.model_dump(exclude_none=True) | self.model_dump(exclude_none=True)
        combined = {
            "repeatable": self.repeatable and other.repeatable,
            "tiling_version": max(self.tiling_version, other.tiling_version),
        }
        if self.area and other.area and self.area != other.area:
            known["area"] = "mixed"
        return Origin.model_validate(known | combined)

    def require_area(self, other: Origin, other_name: object) -> None:
        """Reject `other` if it covers all tissue, and this origin is that of a model trained on regions."""
        if (self.area, other.area) == ("regions", "tissue"):
            raise InputError(
                f"{other_name} covers all its tissue, but the model was trained inside drawn regions. "
                "Draw the same kind of region on it, and set `regions`. To predict on whole slides, train "
                "on whole slides, with the regions as `annotations`."
            )


def normalize_name(name: str) -> str:
    """Return `name` in lower case without hyphens and underscores, in which tools' spellings differ."""
    return re.sub(r"[-_]", "", name).lower()


class FeatureMetadata(StoredRecord):
    """The JSON attribute `dyko` of a feature file. The fields have the same meaning as in `Bag`."""

    origin: Annotated[Origin, stored_as("origin")] = Origin()
    tile_side: Annotated[PositiveFloat | None, stored_as("tile_side")] = None
    mpp: Annotated[PositiveFloat | None, stored_as("mpp")] = None
    slide_fingerprint: Annotated[str | None, stored_as("slide_fingerprint")] = None
    unit: Annotated[Unit, stored_as("unit")] = "px"
    extra: Annotated[dict[str, str | int | float], stored_as("extra")] = {}  # noqa: RUF012 (pydantic copies it)


class FeatureHeader(FeatureMetadata):
    """All that is known about a feature file without reading its arrays."""

    tile_count: Annotated[int, stored_as("tile_count")]
    feature_dim: Annotated[int, stored_as("feature_dim")]
    written_by_dyko: Annotated[bool, stored_as("written_by_dyko")] = False

    @model_validator(mode="before")
    @classmethod
    def _add_version_1_area(cls, values: Any) -> Any:
        """Derive the area of a version 1 file from its digest of the regions, which is empty for none."""
        origin, digest = values.get("origin"), values.get("extra", {}).get("regions")
        if not isinstance(origin, dict) or digest is None:
            return values
        return values | {"origin": {"area": "regions" if digest else "tissue"} | origin}


@dataclass(frozen=True)
class FeatureFileContents:
    """The result of a format's reader, before the values are validated."""

    header: FeatureHeader
    features: Any = None  # an array or a tensor; may be None if only the header was requested
    coords: NDArray[Any] | None = None
