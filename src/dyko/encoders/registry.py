"""Resolution of encoder names to specs, and registration of plug-ins. This module does not import PyTorch."""

import math
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

from dyko.cohort.metadata import normalize_name
from dyko.core.errors import InputError
from dyko.encoders.catalog import BUILTIN_ENCODERS, EXTERNAL_NAMES
from dyko.encoders.checkpoint import Checkpoint
from dyko.encoders.detection import LOCAL_SPACE_PREFIX, detect_encoder
from dyko.encoders.spec import (
    DEFAULT_TILE_PX,
    DEFAULT_TILE_UM,
    IMAGENET_PREPROCESSING,
    EncoderFactory,
    EncoderPlugin,
    EncoderSpec,
    Interpolation,
    Preprocessing,
)

DEFAULT_ENCODER = "keep"
ENTRY_POINT_GROUP = "dyko.encoders"
PLUGIN_NAME_PATTERN = re.compile(r"\w[\w.-]*", re.ASCII)
HUB_ID_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
PLUGIN_HINT = "install the package that provides it, or call dyko.register_encoder"

# Both are keyed by normalized name.
_BUILTIN_SPECS = {
    normalize_name(alias): spec
    for name, spec in BUILTIN_ENCODERS.items()
    for alias in (name, str(spec.source), *EXTERNAL_NAMES.get(name, ()))
}
_plugin_specs: dict[str, EncoderSpec] = {}


def register_encoder(
    name: str,
    factory: EncoderFactory,
    *,
    tile_px: int = DEFAULT_TILE_PX,
    tile_um: float = DEFAULT_TILE_UM,
    mean: Sequence[float] = IMAGENET_PREPROCESSING.mean,
    std: Sequence[float] = IMAGENET_PREPROCESSING.std,
    interpolation: Interpolation = "bicubic",
) -> None:
    """Make an image encoder available as `encoder=name` in this process.

    A package can instead declare `name = "module:factory"` in the `dyko.encoders` entry point group. That
    uses the defaults below, unless importing the module calls this function with the same name.

    Args:
        name: The name that feature files and models store. It identifies the feature space, so a different
            network needs a different name. Registering a name again replaces its factory.
        factory: A function or class that takes no arguments and returns an `nn.Module` with its weights
            loaded. The module maps normalized images (batch, 3, tile_px, tile_px) to features
            (batch, feature_dim).
        tile_px: The input size of the module, in pixels.
        tile_um: The default side length of a tile on the slide, in micrometers.
        mean: The three channel means that are subtracted from RGB values in [0, 1].
        std: The three channel standard deviations by which the result is divided.
        interpolation: The filter that resizes a tile to `tile_px`: "bicubic" or "bilinear".

    Raises:
        InputError: If `name` is malformed or built in, or another argument is invalid.
    """
    if not PLUGIN_NAME_PATTERN.fullmatch(name):
        raise InputError(f"`name` must consist of letters, digits, '_', '.' and '-', got {name!r}.")
    if normalize_name(name) in _BUILTIN_SPECS or name.startswith(LOCAL_SPACE_PREFIX):
        raise InputError(f"The encoder name {name!r} is reserved. Choose another `name`.")
    # A module instance is callable too, but calling it runs its forward pass.
    if not callable(factory) or (hasattr(factory, "state_dict") and not isinstance(factory, type)):
        raise InputError(
            f"`factory` must be a function or class that returns an nn.Module, "
            f"got a {type(factory).__name__}."
        )
    if not (isinstance(tile_px, int) and tile_px > 0 and 0 < tile_um < math.inf):
        raise InputError(
            f"`tile_px` must be a positive integer and `tile_um` positive, got {tile_px} and {tile_um}."
        )
    plugin = EncoderPlugin(factory, _parse_preprocessing(mean, std, interpolation))
    register_encoder_spec(
        EncoderSpec(name, name, "plugin", space=name, tile_px=tile_px, tile_um=tile_um, plugin=plugin)
    )


def register_encoder_spec(spec: EncoderSpec) -> None:
    """Register the plug-in `spec`, for example on a worker that received it from the client."""
    _plugin_specs[normalize_name(spec.name)] = spec


def get_registered_encoders() -> tuple[EncoderSpec, ...]:
    """Return the specs of the plug-ins that are registered in this process."""
    return tuple(_plugin_specs.values())


def find_registered_encoder(name: str) -> EncoderSpec | None:
    """Return the built-in encoder or plug-in called `name`, or None, without opening any checkpoint."""
    key = normalize_name(name)
    if spec := _BUILTIN_SPECS.get(key) or _plugin_specs.get(key):
        return spec
    if entry_point := _find_entry_points(tuple(sys.path)).get(key):
        _load_entry_point(entry_point)
    return _plugin_specs.get(key)


def resolve_encoder(name: str, stored_space: str | None = None) -> EncoderSpec:
    """Return the spec for a user's `name`: a registered name, a hub id, a directory or NAME=DIRECTORY.

    `stored_space` is that of existing features which the encoder must match. Where version 1 read the same
    checkpoint differently, it selects that reading.
    """
    spec = find_registered_encoder(name)
    if spec and not (stored_space == name != spec.space and HUB_ID_PATTERN.fullmatch(name)):
        return spec
    builtin_name, separator, directory = name.partition("=")
    if separator and (spec := _BUILTIN_SPECS.get(normalize_name(builtin_name))):
        source = _resolve_directory(directory)
        has_text_tower = (source / "tokenizer.json").is_file()
        return replace(spec, source=source, text_source=None if has_text_tower else spec.text_source)
    if name and Path(name).expanduser().exists():
        return detect_encoder(Checkpoint(_resolve_directory(name)), stored_space)
    if HUB_ID_PATTERN.fullmatch(name):
        return detect_encoder(Checkpoint(name), stored_space)
    installed_names = {entry_point.name for entry_point in _find_entry_points(tuple(sys.path)).values()}
    names = [*BUILTIN_ENCODERS, *sorted(installed_names | {spec.name for spec in _plugin_specs.values()})]
    raise InputError(
        f"The encoder {name!r} is not a known name, a directory or a hub id (owner/model). "
        f"The names are: {', '.join(names)}. For a plug-in, {PLUGIN_HINT}."
    )


def resolve_stored_encoder(name: str, space: str | None) -> EncoderSpec:
    """Return the spec for the `name` and `space` in a stored file. The name is never used as a path."""
    if (spec := find_registered_encoder(name)) and spec.space == space:
        return spec
    if HUB_ID_PATTERN.fullmatch(name):
        return detect_encoder(Checkpoint(name), space)
    if space == name:
        raise InputError(
            f"The earlier features were made by the encoder plug-in {name!r}, which is not available. "
            f"To use it, {PLUGIN_HINT}."
        )
    raise InputError(
        f"The earlier features were made by an encoder in a local directory, named {name}. "
        "Set `encoder` to that directory."
    )


def _parse_preprocessing(
    mean: Sequence[float], std: Sequence[float], interpolation: Interpolation
) -> Preprocessing:
    if len(mean) != 3 or len(std) != 3 or not all(map(math.isfinite, (*mean, *std))) or min(std) <= 0:
        raise InputError(f"`mean` needs 3 finite values and `std` 3 positive values, got {mean} and {std}.")
    if interpolation not in ("bicubic", "bilinear"):
        raise InputError(f"`interpolation` must be 'bicubic' or 'bilinear', got {interpolation!r}.")
    return Preprocessing(tuple(map(float, mean)), tuple(map(float, std)), interpolation)


@lru_cache(maxsize=1)
def _find_entry_points(search_path: tuple[str, ...]) -> dict[str, EntryPoint]:
    """Scan the installed packages once per `search_path`, since every feature file causes a lookup."""
    return {normalize_name(entry.name): entry for entry in entry_points(group=ENTRY_POINT_GROUP)}


def _load_entry_point(entry_point: EntryPoint) -> None:
    try:
        factory = entry_point.load()
        if normalize_name(entry_point.name) not in _plugin_specs:
            register_encoder(entry_point.name, factory)
    except Exception as error:  # a third-party import can raise any exception
        raise InputError(
            f"The encoder plug-in {entry_point.name!r} ({entry_point.value}) cannot be loaded "
            f"({type(error).__name__}: {error}). Reinstall or remove its package."
        ) from error


def _resolve_directory(path: str) -> Path:
    directory = Path(path).expanduser()
    if not path or not directory.is_dir():
        raise InputError(f"{path!r} is not a directory. Set `encoder` to the directory of the checkpoint.")
    return directory.resolve()
