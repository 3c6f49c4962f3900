"""The user's embedding options, and the encoder and tiling that they resolve to."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self

import pandas as pd
from pydantic import BeforeValidator, Field, InstanceOf, PositiveInt

from dyko.cohort.metadata import Origin
from dyko.core.errors import InputError
from dyko.core.records import Record
from dyko.embedding.provenance import load_encoder_path
from dyko.embedding.refinement import Refinement
from dyko.encoders.registry import DEFAULT_ENCODER, resolve_encoder, resolve_stored_encoder
from dyko.encoders.spec import EncoderSpec
from dyko.slides.tiling import TILING_VERSION, TilingConfig

TILING_FIELDS = ("tile_um", "tile_px", "max_tiles")  # in `EmbedOptions`, `TilingConfig` and `Origin`


class EmbedOptions(Record):
    """None selects the value of the model or the output directory, or else the encoder's default."""

    encoder: Annotated[str, BeforeValidator(str)] | None = None  # a name, a hub id or a directory
    # A number is for the slides that store none. A table overrides the stored value of the slides it lists.
    mpp: float | InstanceOf[pd.DataFrame] | Path | None = Field(None, union_mode="left_to_right")
    tile_px: int | None = Field(None, ge=16, le=4096)
    tile_um: float | None = Field(None, ge=1, le=8192)
    max_tiles: PositiveInt | None = None
    regions: Path | None = None  # a GeoJSON file, or a directory of <slide_id>.geojson
    scheduler: str | None = None
    device: str | None = None


class InheritedOptions(EmbedOptions):
    """Options that were completed from existing features, which new features must match."""

    origin: Origin
    # Set if `regions` comes from the output directory's last run, and so may belong to other slides.
    regions_digests: dict[str, str] | None = None  # by slide id


def inherit_options(options: EmbedOptions, origin: Origin) -> InheritedOptions:
    """Fill the unset encoder and tiling fields of `options` from `origin`, that of existing features."""
    encoder = options.encoder or load_encoder_path(origin)
    if encoder is None:
        encoder = origin.encoder or ""
        resolve_stored_encoder(encoder, origin.space)  # raises if the name alone does not locate it
    inherited = {name: getattr(origin, name) for name in TILING_FIELDS} | {
        "encoder": encoder,
        "origin": origin,
    }
    given = {name: value for name, value in options if value is not None}
    return InheritedOptions.parse(inherited | given, "The existing features")


@dataclass(frozen=True)
class ExtractionConfig:
    """All that must be equal for the features of two slides to be comparable."""

    spec: EncoderSpec
    tiling: TilingConfig
    revision: str | None = None  # known once the encoder is loaded
    refinement: Refinement | None = None  # selects the fast mode, whose files stay in the cache

    @classmethod
    def from_options(cls, options: EmbedOptions) -> Self:
        origin = options.origin if isinstance(options, InheritedOptions) else None
        version = origin.tiling_version if origin else TILING_VERSION
        if version > TILING_VERSION:
            raise InputError(
                f"The existing features have tiling version {version}, and this dyko has up to version "
                f"{TILING_VERSION}. Upgrade dyko."
            )
        spec = resolve_encoder(options.encoder or DEFAULT_ENCODER, origin.space if origin else None)
        tile_um, tile_px = float(options.tile_um or spec.tile_um), options.tile_px or spec.tile_px
        return cls(spec, TilingConfig(tile_um, tile_px, options.max_tiles, version))

    @property
    def origin(self) -> Origin:
        return Origin(
            encoder=self.spec.name,
            revision=self.revision,
            space=self.spec.space,
            tile_um=self.tiling.tile_um,
            tile_px=self.tiling.tile_px,
            max_tiles=self.tiling.max_tiles,
            repeatable=True,
            tiling_version=self.tiling.version,
        )

    def describe_differences(self, other: Origin) -> list[str]:
        """Describe each difference between `other` and this configuration, except the encoder's name."""
        differences = [
            f"`{name}` {getattr(other, name) or 'unset'}, not {getattr(self.tiling, name) or 'unset'}"
            for name in TILING_FIELDS
            if getattr(other, name) != getattr(self.tiling, name)
        ]
        if other.tiling_version != self.tiling.version:
            differences.append(f"tiling version {other.tiling_version}, not {self.tiling.version}")
        if other.space != self.spec.space and other.encoder != self.spec.name:
            return [f"the encoder {other.encoder}, not {self.spec.name}", *differences]
        if other.space != self.spec.space or self.revision not in (None, other.revision):
            return [f"other weights of {other.encoder} (revision {other.revision})", *differences]
        return differences
