"""The container of models and banks: one safetensors file with a versioned JSON header."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from dyko.core.errors import InputError
from dyko.core.files import StrPath, atomic_write, require_path
from dyko.core.records import Record

type RawHeader = dict[str, Any]
type Tensors = dict[str, Tensor]
type Migration = Callable[[RawHeader, Tensors], tuple[RawHeader, Tensors]]

# One key holds everything: safetensors writes several in any order, and equal content must give equal bytes.
_METADATA_KEY = "dyko"


@dataclass(frozen=True)
class FileFormat[Header: Record]:
    """One kind of stored file.

    Attributes:
        kind: The name that is stored in the file, such as "model".
        header_type: The schema of the current version's header.
        migrations: Functions of the stored keys. The first upgrades version 1 to 2, the second 2 to 3,
            and so on. Appending one is what increments `version`.
    """

    kind: str
    header_type: type[Header]
    migrations: tuple[Migration, ...] = ()

    @property
    def version(self) -> int:
        """The version that `write` produces."""
        return len(self.migrations) + 1

    def write(self, path: Path, header: Header, tensors: Mapping[str, Tensor]) -> None:
        """Write `header` and `tensors` to `path` atomically."""
        copies = {key: tensor.detach().cpu().contiguous().clone() for key, tensor in tensors.items()}
        header_json = header.model_dump_json()
        envelope = {
            "kind": self.kind,
            "version": self.version,
            "checksum": _compute_checksum(header_json, copies),
            "header": header_json,
            "dyko_version": metadata.version("dyko"),  # informational: readers do not require it
        }
        with atomic_write(path) as temporary_path:
            temporary_path.write_bytes(save(copies, {_METADATA_KEY: json.dumps(envelope)}))

    def read(self, path: StrPath) -> tuple[Header, Tensors]:
        """Return the header and the tensors in `path`, migrated in memory to the current version."""
        version, raw_header, tensors = self._read_verified(path)
        for source_version, migrate in enumerate(self.migrations[version - 1 :], version):
            try:
                raw_header, tensors = migrate(raw_header, tensors)
            except KeyError as error:
                raise InputError(
                    f"{path} is corrupt: {self.kind} format version {source_version} requires the key "
                    f"{error}. Copy or create it again."
                ) from error
        return self.header_type.parse(raw_header, path), tensors

    def matches(self, path: Path) -> bool:
        """Return whether `path` is a valid file of this format."""
        try:
            self.read(path)
        except InputError:
            return False
        return True

    def _read_verified(self, path: StrPath) -> tuple[int, RawHeader, Tensors]:
        """Return the version, header and tensors as stored in `path`, once the checksum matches."""
        try:
            with safe_open(require_path(path), "pt") as file:
                envelope = json.loads(file.metadata()[_METADATA_KEY])
                tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
            kind, version, header_json = envelope["kind"], envelope["version"], envelope["header"]
            if kind != self.kind:
                raise InputError(f"{path} is a dyko {kind}, not a {self.kind}.")
            if type(version) is not int or version < 1:
                raise InputError(
                    f"{path} is corrupt: its format version is {version!r}, expected a positive integer. "
                    "Copy or create it again."
                )
            if version > self.version:
                raise InputError(
                    f"{path} has {kind} format version {version}, and this dyko reads up to "
                    f"version {self.version}. Upgrade dyko."
                )
            if envelope["checksum"] != _compute_checksum(header_json, tensors):
                raise InputError(f"{path} is corrupt: its checksum does not match. Copy or create it again.")
            return version, json.loads(header_json), tensors
        except (SafetensorError, OSError, TypeError, KeyError, AttributeError, json.JSONDecodeError) as error:
            raise InputError(
                f"{path} is not a valid dyko {self.kind}: it is truncated, or has another format."
            ) from error


def read_envelope(path: Path) -> tuple[str, int, str | None] | None:
    """Return the unverified kind, format version and dyko version of `path`, if it is a container."""
    if not path.is_file():
        return None
    try:
        with safe_open(path, "pt") as file:
            envelope = json.loads(file.metadata()[_METADATA_KEY])
        return envelope["kind"], envelope["version"], envelope.get("dyko_version")
    except SafetensorError, TypeError, KeyError, json.JSONDecodeError:
        return None


def _compute_checksum(header_json: str, tensors: Mapping[str, Tensor]) -> str:
    """Return the SHA-256 of `header_json` and `tensors`. The hashed bytes are part of every version's schema.

    After the header come the tensors, sorted by key: a label such as "weighttorch.float32(2, 3)", then data.
    """
    digest = hashlib.sha256(header_json.encode())
    for key, tensor in sorted(tensors.items()):
        digest.update(f"{key}{tensor.dtype}{tuple(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
