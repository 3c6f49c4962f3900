"""State dicts: reading them without running code, renaming their keys, and loading them strictly."""

import hashlib
import pickle
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile, is_zipfile

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from dyko.core.errors import InputError, format_truncated_list
from dyko.core.files import validate_declared_size, validate_zip_size
from dyko.core.pickles import load_torch_file
from dyko.encoders.checkpoint import BUILTIN_COPY_HINT, WEIGHT_FILES, Checkpoint


@dataclass(frozen=True, eq=False)
class Weights:
    """An immutable state dict. Every `pattern` parameter is a regular expression."""

    tensors: Mapping[str, Tensor]
    source: str | Path  # for error messages

    def __getitem__(self, key: str) -> Tensor:
        check_weight_keys(self.source, missing={key} - self.tensors.keys())
        return self.tensors[key]

    def require_prefix(self, pattern: str) -> Weights:
        """Return these weights, or raise `InputError` if a key does not start with `pattern`."""
        check_weight_keys(self.source, unexpected=[key for key in self.tensors if not re.match(pattern, key)])
        return self

    def select_prefix(self, prefix: str) -> Weights:
        """Return the tensors whose keys start with `prefix`, with `prefix` removed."""
        tensors = {
            key.removeprefix(prefix): tensor for key, tensor in self.tensors.items() if key.startswith(prefix)
        }
        return Weights(tensors, self.source)

    def drop_keys(self, pattern: str) -> Weights:
        tensors = {key: tensor for key, tensor in self.tensors.items() if not re.search(pattern, key)}
        return Weights(tensors, self.source)

    def add_tensors(self, tensors: Mapping[str, Tensor]) -> Weights:
        return Weights({**self.tensors, **tensors}, self.source)

    def rename_keys(self, replacements: Mapping[str, str]) -> Weights:
        """Apply `replacements`, from pattern to replacement, to every key in order."""
        tensors = dict(self.tensors)
        for pattern, replacement in replacements.items():
            tensors = {re.sub(pattern, replacement, key): tensor for key, tensor in tensors.items()}
        return Weights(tensors, self.source)

    def fuse_qkv(self) -> Weights:
        """Concatenate each attention layer's `q`, `k` and `v` tensors into one `qkv` tensor."""
        fused = {
            key.replace(".q.", ".qkv."): torch.cat([self[key.replace(".q.", f".{part}.")] for part in "qkv"])
            for key in self.tensors
            if ".q." in key
        }
        return self.drop_keys(r"\.[qkv]\.").add_tensors(fused)

    def get_logit_scale(self) -> float:
        return self["logit_scale"].float().exp().item()

    def compute_revision(self) -> str:
        return hash_tensors(self.tensors.values())

    def load_into[M: nn.Module](self, module: M) -> M:
        """Assign these weights to `module`, which may be on the meta device, and freeze it."""
        expected, actual = module.state_dict(), self.tensors
        common_keys = expected.keys() & actual.keys()
        check_weight_keys(
            self.source,
            missing=expected.keys() - actual.keys(),
            unexpected=actual.keys() - expected.keys(),
            mismatched=[key for key in common_keys if expected[key].shape != actual[key].shape],
        )
        module.load_state_dict({key: actual[key].to(expected[key].dtype) for key in expected}, assign=True)
        return module.eval().requires_grad_(False)


def read_weights(checkpoint: Checkpoint, names: Sequence[str] = WEIGHT_FILES) -> Weights:
    """Read the first weight file of `checkpoint` among `names`."""
    paths = checkpoint.list_weight_files(names)
    tensors = {key: tensor for path in paths for key, tensor in _read_state_dict(path).items()}
    return Weights(tensors, checkpoint.source)


def hash_tensors(tensors: Iterable[Tensor]) -> str:
    """Hash a sample of each of `tensors`, independently of file format, key names and order.

    Feature files and models store the result as the encoder's revision. Neither this computation nor the
    set of tensors that a loader passes to it may change.
    """
    vectors = [tensor.flatten() for tensor in tensors if tensor.is_floating_point()]
    samples = sorted(vector[:: len(vector) // 251 + 1].float().cpu().numpy().tobytes() for vector in vectors)
    return hashlib.sha256(b"".join(samples)).hexdigest()[:16]


def check_weight_keys(
    source: str | Path,
    *,
    missing: Collection[str] = (),
    unexpected: Collection[str] = (),
    mismatched: Collection[str] = (),
) -> None:
    """Raise `InputError` if `source` has `missing` or `unexpected` keys, or `mismatched` shapes."""
    groups = {"missing": missing, "unexpected": unexpected, "shape mismatch": mismatched}
    problems = [f"{kind}: {format_truncated_list(sorted(keys), 3)}" for kind, keys in groups.items() if keys]
    if problems:
        raise InputError(
            f"The weights in {source} do not match this encoder ({'; '.join(problems)}). "
            f"Check that they are complete. {BUILTIN_COPY_HINT}"
        )


def _read_state_dict(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        return load_file(path)
    if is_zipfile(path):
        validate_zip_size(path)
    try:
        state = load_torch_file(path, mmap=True)
    except (pickle.UnpicklingError, BadZipFile) as error:
        raise InputError(
            f"{path} is corrupt, or contains more than tensors and could run code. Use a safetensors copy."
        ) from error
    # A training checkpoint nests the weights, and DistributedDataParallel prefixes their keys.
    tensors = {
        key.removeprefix("module."): tensor.detach() for key, tensor in state.get("state_dict", state).items()
    }
    # A view can repeat one stored value any number of times. Tied weights do so a few times.
    validate_declared_size(path, sum(tensor.nbytes for tensor in tensors.values()), compressed=True)
    return tensors
