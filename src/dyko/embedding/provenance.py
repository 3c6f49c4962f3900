"""Which encoder produced a set of features: its feature space, and its directory on this machine.

Models and feature files are shared, so they store no path. The cache records the paths of local encoders.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

from dyko.cohort.metadata import Origin
from dyko.core.errors import InputError
from dyko.core.files import atomic_write
from dyko.embedding.cache import get_encoder_record_path
from dyko.encoders.catalog import AMBIGUOUS_EXTERNAL_NAMES
from dyko.encoders.registry import find_registered_encoder, resolve_encoder
from dyko.encoders.spec import EncoderSpec


def resolve_space(origin: Origin, declared_encoder: str | None = None) -> Origin:
    """Return `origin` with a canonical encoder name and a space, or raise if `declared_encoder` conflicts."""
    normalized = _normalize_encoder_name(origin)
    if declared_encoder is None or (
        declared_encoder == origin.encoder and origin.space in (None, declared_encoder)
    ):
        return normalized
    spec = resolve_encoder(declared_encoder, origin.space)
    # An unregistered name may be another tool's name for the declared hub id or directory.
    is_unverifiable = (
        origin.space is None
        and not find_registered_encoder(normalized.encoder or "")
        and not find_registered_encoder(spec.name)
    )
    if normalized.space not in (None, spec.space) and not is_unverifiable:
        raise InputError(
            f"These features were made by {normalized.encoder}, but `encoder` is {spec.name}, a different "
            "encoder. Omit `encoder`, or embed the slides with it."
        )
    return origin if origin.space else origin.model_copy(update={"encoder": spec.name, "space": spec.space})


def find_origin_encoder(origin: Origin) -> EncoderSpec | None:
    """Return the registered encoder of `origin`. The space must match too: a directory can have any name."""
    spec = find_registered_encoder(origin.encoder or "")
    return spec if spec and spec.space == origin.space else None


def save_encoder_path(spec: EncoderSpec, revision: str) -> None:
    """Record in the cache that the weights with `revision` are in `spec.source`, if that is a directory."""
    if isinstance(spec.source, Path):
        with suppress(OSError), atomic_write(get_encoder_record_path(spec.name, revision)) as temporary_path:
            temporary_path.write_bytes(os.fsencode(spec.source))


def load_encoder_path(origin: Origin) -> str | None:
    """Return the `encoder` value for the recorded directory of the weights of `origin`, if it exists."""
    with suppress(OSError):
        directory = Path(os.fsdecode(get_encoder_record_path(origin.encoder, origin.revision).read_bytes()))
        if directory.is_dir():
            return format_encoder_argument(origin, directory)
    return None


def format_encoder_argument(origin: Origin, directory: Path) -> str:
    """Return the `encoder` value that loads the encoder of `origin` from `directory`."""
    spec = find_origin_encoder(origin)
    return f"{spec.name}={directory}" if spec else str(directory)


def _normalize_encoder_name(origin: Origin) -> Origin:
    """Translate another tool's encoder name in `origin` to the registered name and its space."""
    if origin.space or not origin.encoder:
        return origin
    name = re.sub(r"-[0-9a-f]{8}$", "", origin.encoder)  # STAMP may append a hash of its own code
    spec = None if name in AMBIGUOUS_EXTERNAL_NAMES else find_registered_encoder(name)
    return origin.model_copy(
        update={"encoder": spec.name if spec else name, "space": spec.space if spec else name}
    )
