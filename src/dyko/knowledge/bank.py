"""The concept bank and its file format."""

from collections.abc import Iterable, Set
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from pydantic import NonNegativeInt
from torch import Tensor

from dyko.cohort.bag import MAX_FEATURE_DIM
from dyko.cohort.features import read_bag
from dyko.cohort.metadata import Origin
from dyko.core.container import FileFormat
from dyko.core.errors import InputError
from dyko.core.files import StrPath, require_path, validate_output_file
from dyko.core.records import StoredRecord, stored_as
from dyko.encoders.registry import resolve_encoder
from dyko.knowledge import MAX_BANK_SIZE

type BankKind = Literal["text", "examples", "imported"]

UNIT_NORM_TOLERANCE = 0.01


class BankHeader(StoredRecord):
    """The JSON header of a bank file."""

    kind: Annotated[BankKind, stored_as("kind")]
    origin: Annotated[Origin, stored_as("origin")]
    names: Annotated[tuple[str, ...] | None, stored_as("names")]
    sources: Annotated[tuple[str, ...] | None, stored_as("sources")]
    fingerprints: Annotated[tuple[str, ...], stored_as("fingerprints")]
    slide_count: Annotated[NonNegativeInt, stored_as("slides")]


BANK_FORMAT = FileFormat("bank", BankHeader)
# The stored key of each tensor attribute of `ConceptBank`.
TENSOR_KEYS = {
    "vectors": "vectors",
    "tissue_fractions": "shares",
    "within_covariance": "within",
    "between_covariance": "between",
}


@dataclass(frozen=True, eq=False)
class ConceptBank:
    """Named vectors that tiles are compared with.

    Create one with `dyko.concepts`, `bank_from_examples`, `from_vectors` or `load`.

    Attributes:
        vectors: (n, d) float32. Text embeddings have unit length; means of example tiles are not scaled.
        kind: "text", "examples", or "imported" for unnamed text embeddings from a `.pt` file.
        origin: The encoder and the embedding space of `vectors`, as far as they are known.
        names: One name for each vector. Names may repeat.
        sources: A description of each vector's source, which holds no path and no slide id.
        fingerprints: The fingerprints of the example slides.
        slide_count: The number of example slides that `within_covariance` is estimated from.
        tissue_fractions: (n,) each concept's fraction of the example tissue of its name.
        within_covariance: (d, d) the covariance of tiles about their slide's mean, averaged over slides.
        between_covariance: (d, d) the covariance of slide means about their name's mean.
    """

    vectors: Tensor
    kind: BankKind
    origin: Origin = field(default_factory=Origin)
    names: tuple[str, ...] | None = None
    sources: tuple[str, ...] | None = None
    fingerprints: frozenset[str] = frozenset()
    slide_count: int = 0
    tissue_fractions: Tensor | None = None
    within_covariance: Tensor | None = None
    between_covariance: Tensor | None = None

    @classmethod
    def from_vectors(
        cls,
        vectors: ArrayLike | Tensor,
        names: Iterable[str],
        kind: Literal["text", "examples"] = "text",
        *,
        encoder: str | None = None,
    ) -> Self:
        """Create a bank from existing embeddings.

        Args:
            vectors: (n, d) finite real numbers, one row for each concept. They are copied.
            names: n concept names in row order. A name may repeat.
            kind: "text" for text embeddings, which are scaled to unit length, or "examples" for tile
                features or their means, which are not scaled.
            encoder: The encoder that produced `vectors`. Without it, the bank is accepted for features
                that name no encoder either and have width d, and is assumed to lie in their space.

        Returns:
            A bank to pass as `concepts`, or to `save`.
        """
        if kind not in ("text", "examples"):
            raise InputError(f"`kind` is {kind!r}, expected 'text' or 'examples'.")
        matrix = _validate_vectors(vectors)
        concept_names = _validate_names(names, len(matrix))
        if kind == "text":
            matrix = _scale_to_unit_length(matrix)
        return cls(matrix, kind, _resolve_origin(encoder, kind), concept_names)

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Read a bank from a file.

        Args:
            path: A bank file, or a `.pt` file of unit-length text embeddings as DyKo's authors save them.

        Returns:
            The bank. One from a `.pt` file has the kind "imported", and neither names nor an origin.
        """
        if is_embedding_file(path):
            return cls(_read_embedding_file(path), "imported")
        header, tensors = BANK_FORMAT.read(path)
        if problem := _find_inconsistency(header, tensors):
            raise InputError(f"{path} is corrupt: {problem}. Create the bank again.")
        return cls(
            kind=header.kind,
            origin=header.origin,
            names=header.names,
            sources=header.sources,
            fingerprints=frozenset(header.fingerprints),
            slide_count=header.slide_count,
            **{attribute: tensors[key] for attribute, key in TENSOR_KEYS.items() if key in tensors},
        )

    def save(self, path: StrPath, *, overwrite: bool = False) -> None:
        """Write the bank as one safetensors file.

        Args:
            path: The file to write. An existing bank is replaced.
            overwrite: Whether to replace an existing file that is not a bank.
        """
        output_path = validate_output_file(path, is_replaceable=BANK_FORMAT.matches, overwrite=overwrite)
        fields = {
            "kind": self.kind,
            "origin": self.origin,
            "names": self.names,
            "sources": self.sources,
            "fingerprints": sorted(self.fingerprints),
            "slide_count": self.slide_count,
        }
        tensors = {
            key: tensor
            for attribute, key in TENSOR_KEYS.items()
            if (tensor := getattr(self, attribute)) is not None
        }
        BANK_FORMAT.write(output_path, BankHeader.parse(fields, "The bank"), tensors)


def is_embedding_file(path: StrPath) -> bool:
    """Return whether `path` is a PyTorch file of embeddings rather than a bank file."""
    file = require_path(path)
    return file.suffix.lower() in (".pt", ".pth") and not BANK_FORMAT.matches(file)


def _read_embedding_file(path: StrPath) -> Tensor:
    vectors = torch.tensor(read_bag(path).features)
    if len(vectors) > MAX_BANK_SIZE or (vectors.norm(dim=1) - 1).abs().max() > UNIT_NORM_TOLERANCE:
        raise InputError(
            f"{path} is not a concept bank: expected at most {MAX_BANK_SIZE:,} text embeddings of unit "
            "length. To create a bank from tile features, pass them to dyko concepts as `examples`."
        )
    return vectors


def _find_inconsistency(header: BankHeader, tensors: dict[str, Tensor]) -> str | None:
    """Describe the first mismatch between `header`, `tensors` and the schema, or return None."""
    vectors = tensors.get("vectors")
    if vectors is None or vectors.ndim != 2 or not vectors.numel():
        return "tensor 'vectors' is missing, or is not a non-empty matrix"
    count, dim = vectors.shape
    for key, texts in (("names", header.names), ("sources", header.sources)):
        if texts is not None and len(texts) != count:
            return f"{key!r} has length {len(texts)}, expected {count}"
    expected_shapes = {
        "vectors": (count, dim),
        "shares": (count,),
        "within": (dim, dim),
        "between": (dim, dim),
    }
    for key, tensor in tensors.items():
        if key not in expected_shapes:
            return f"tensor {key!r} is not part of the format"
        if tensor.shape != expected_shapes[key]:
            return f"tensor {key!r} has shape {tuple(tensor.shape)}, expected {expected_shapes[key]}"
        if tensor.dtype != torch.float32 or not tensor.isfinite().all():
            return f"tensor {key!r} holds values that are not finite float32 numbers"
    return None


def _validate_vectors(vectors: Any) -> Tensor:
    """Return a float32 copy (n, d) of `vectors`."""
    try:
        if isinstance(vectors, Tensor):  # NumPy has no bfloat16
            vectors = (vectors.float() if vectors.is_floating_point() else vectors).numpy(force=True)
        array = np.asarray(vectors)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError("`vectors` is not a dense array with rows of equal length.") from error
    if array.dtype.kind not in "fiu":
        raise InputError(f"`vectors` has dtype {array.dtype}, expected real numbers.")
    if array.ndim != 2 or not array.size:
        raise InputError(f"`vectors` has shape {array.shape}, expected a non-empty (concepts, width) matrix.")
    if array.shape[0] > MAX_BANK_SIZE or array.shape[1] > MAX_FEATURE_DIM:
        raise InputError(
            f"`vectors` has shape {array.shape}. The limits are {MAX_BANK_SIZE:,} concepts and width "
            f"{MAX_FEATURE_DIM:,}."
        )
    with np.errstate(over="ignore"):
        matrix = torch.from_numpy(np.array(array, np.float32, order="C"))
    if invalid_rows := (~matrix.norm(dim=1).isfinite()).nonzero().flatten().tolist():
        raise InputError(f"Row {invalid_rows[0]} of `vectors` is NaN, infinite or too large for float32.")
    return matrix


def _validate_names(names: Iterable[str], expected_count: int) -> tuple[str, ...]:
    if isinstance(names, str | Set) or not isinstance(names, Iterable):
        raise InputError(f"`names` has type {type(names).__name__}, expected a sequence of strings.")
    items = list(names)
    if len(items) != expected_count:
        raise InputError(f"`names` has length {len(items)}, but `vectors` has {expected_count} rows.")
    for index, name in enumerate(items):
        if not isinstance(name, str) or not name.strip():
            raise InputError(f"Item {index} of `names` is {name!r}, expected a non-blank string.")
    return tuple(map(str, items))


def _scale_to_unit_length(vectors: Tensor) -> Tensor:
    norms: Tensor = vectors.double().norm(dim=1, keepdim=True)
    if not norms.all():
        raise InputError(f"Row {int(norms.argmin())} of `vectors` is zero, so it has no direction.")
    return (vectors / norms).float()


def _resolve_origin(encoder: str | None, kind: BankKind) -> Origin:
    """Return the origin of vectors of this `kind` from `encoder`."""
    if encoder is None:
        return Origin()
    spec = resolve_encoder(encoder)
    space = spec.space if kind == "examples" else spec.text_space
    if space is None:
        raise InputError(f"{spec.name} has no text tower. For its tile features, set `kind` to 'examples'.")
    return Origin(encoder=spec.name, space=space)
