"""The metadata of an encoder, which is available before its weights are loaded."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal
from uuid import UUID, uuid4

if TYPE_CHECKING:
    from torch import nn

type Interpolation = Literal["bicubic", "bilinear"]
type Pooling = Literal["default", "class", "class+mean"]  # the library's output, or these tokens
type EncoderFactory = Callable[[], nn.Module]

DEFAULT_TILE_PX = 224
DEFAULT_TILE_UM = 112.0
PILLOW_FILTERS: dict[int, Interpolation] = {2: "bilinear", 3: "bicubic"}


@dataclass(frozen=True)
class Preprocessing:
    """The per-channel normalization of RGB values in [0, 1], and the resize filter."""

    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    interpolation: Interpolation = "bicubic"

    def apply_processor_config(self, config: dict[str, Any]) -> Preprocessing:
        """Return these values, overridden by `config` of a transformers image processor."""
        interpolation = PILLOW_FILTERS.get(config.get("resample", 0), self.interpolation)
        if not config.get("do_normalize", True):
            return Preprocessing((0.0,), (1.0,), interpolation)
        mean, std = config.get("image_mean", self.mean), config.get("image_std", self.std)
        return Preprocessing(mean, std, interpolation)

    def apply_timm_config(self, config: dict[str, Any]) -> Preprocessing:
        """Return these values, overridden by `config` in the format of timm and open_clip."""
        interpolation = "bilinear" if config.get("interpolation") == "bilinear" else self.interpolation
        return Preprocessing(config.get("mean", self.mean), config.get("std", self.std), interpolation)


IMAGENET_PREPROCESSING = Preprocessing()
CLIP_PREPROCESSING = Preprocessing((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))


@dataclass(frozen=True)
class EncoderPlugin:
    """A user's factory, which is sent to Dask workers as part of the spec."""

    # Unpickling can create a new function object, so equality uses `registration_id`.
    # Otherwise a worker would miss its encoder cache for every slide.
    factory: EncoderFactory = field(compare=False)
    preprocessing: Preprocessing
    registration_id: UUID = field(default_factory=uuid4)


@dataclass(frozen=True)
class EncoderSpec:
    """An encoder's metadata. Feature files, banks and models store `name`, `space` and `text_space`."""

    name: str  # never a path
    source: str | Path  # a hub id, a directory, or a plug-in's name
    family: str  # selects the loaders in `dyko.encoders.loading`
    space: str  # of the stored tile features
    text_space: str | None = None  # equals `space` unless the features need a projection or a learned map
    aligned: bool = True  # whether the text tower, if any, was trained against these tile features
    tile_px: int = DEFAULT_TILE_PX  # the network's input size
    tile_um: float = DEFAULT_TILE_UM
    feature_dim: int | None = None
    license: str = "see its model card"
    gated: bool = False  # whether the hub requires approval
    preprocessing: Preprocessing | None = None  # None: that of the family, or of the checkpoint's files
    pooling: Pooling = "default"
    text_source: str | None = None  # the hub id of the text tower, if it is not `source`
    plugin: EncoderPlugin | None = None

    @property
    def text_alignment(self) -> Literal["aligned", "unaligned"] | None:
        """The relation of the text tower to the tile features, or None if there is no text tower."""
        if self.text_space is None:
            return None
        return "aligned" if self.aligned else "unaligned"
