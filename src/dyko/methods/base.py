"""The interface of all methods: their inputs, their construction and their stored tensors."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from dyko.core.records import Record, StoredRecord, stored_as
from dyko.knowledge.grounding import Knowledge
from dyko.methods.seeding import redirect_random_operators, seed_thread
from dyko.methods.tile_features import TileFeatures

type TextRequirement = Literal["unused", "optional", "required", "aligned"]


class ModelDims(StoredRecord):
    """The dimensions that, with a method's settings, determine the shape of every stored tensor.

    Attributes:
        feature_dim: The length of a tile's feature vector, as the method receives it.
        class_count: The number of classes.
        text_dim: The length of a text embedding, or 0 without a text tower.
        concept_count: The number of concepts in the bank, or 0 without a bank.
        concept_dim: The length of a concept's vector, or 0 without a bank.
        text_aligned: Whether text embeddings lie in the feature space of the tiles.
        concepts_aligned: Whether the concepts lie in the feature space of the tiles.
    """

    feature_dim: Annotated[int, stored_as("width")]
    class_count: Annotated[int, stored_as("classes")]
    text_dim: Annotated[int, stored_as("text_width")] = 0
    concept_count: Annotated[int, stored_as("concepts")] = 0
    concept_dim: Annotated[int, stored_as("concept_width")] = 0
    text_aligned: Annotated[bool, stored_as("aligned")] = False
    concepts_aligned: Annotated[bool, stored_as("concepts_aligned")] = True


@dataclass(frozen=True)
class LabeledBags:
    """Bags with their class indices.

    Attributes:
        bags: The bags.
        labels: Each bag's class index.
        patients: Each bag's patient. If None, each bag is a separate patient.
        marks: For each bag, a mapping from a class index to the indices of tiles that are evidence for it.
    """

    bags: Sequence[TileFeatures]
    labels: Sequence[int]
    patients: Sequence[str] | None = None
    marks: Sequence[Mapping[int, Tensor]] | None = None

    def select_indices_per_class(self, max_count: int) -> list[int]:
        """Return the indices of the first `max_count` bags of each class."""
        counts: Counter[int] = Counter()
        indices = []
        for index, label in enumerate(self.labels):
            counts[label] += 1
            if counts[label] <= max_count:
                indices.append(index)
        return indices


@dataclass(frozen=True)
class FitContext:
    """The inputs of a fit: training bags, prior knowledge, bags for early stopping, and unlabeled bags."""

    training: LabeledBags
    knowledge: Knowledge = field(default_factory=Knowledge)
    validation: LabeledBags | None = None
    unlabeled: Sequence[TileFeatures] = ()


class TensorMismatchError(ValueError):
    """A stored tensor is missing, is unexpected, or has the wrong shape."""


class Method[S: Record](nn.Module, ABC):
    """A bag classifier. Its parameters and buffers hold all that prediction needs.

    A subclass creates its tensors in `__init__(dims, settings)`, and implements `fit` and `forward`.
    A buffer that is created with zero rows may receive any number of rows in `fit`.

    Attributes:
        settings_class: The record that declares and validates the method's settings.
        text_requirement: Whether the method needs a text tower; "aligned" needs one in the tiles' space.
        uses_bank: Whether the method reads the concept bank.
        uses_marks: Whether the method reads `LabeledBags.marks`.
        uses_unlabeled: Whether the method reads `FitContext.unlabeled`.
        supports_zero_shot: Whether `fit` accepts an empty training set, given text or `like` concepts.
        holdout_logits: Optionally set by `fit`, and not stored: the logits (bag_count, class_count) of each
            training bag from a fit without its patient, or NaN where no such fit exists.
        algorithm_version: Keeps an evaluation from mixing two algorithms under one name. Increment it when
            the same settings give different results, or a default changes. A class that takes over a name
            must exceed the previous class's value. A new setting that defaults to the old behavior needs
            no increment.
        stored_keys: Maps a key in the model file to the attribute path of a tensor, or of a `torch.nn`
            layer, whose tensors keep PyTorch's suffixes. An unlisted tensor is stored under its attribute
            path, so a plug-in needs no table.
    """

    settings_class: ClassVar[type[Record]] = Record
    text_requirement: ClassVar[TextRequirement] = "unused"
    uses_bank: ClassVar[bool] = False
    uses_marks: ClassVar[bool] = False
    uses_unlabeled: ClassVar[bool] = False
    supports_zero_shot: ClassVar[bool] = False
    algorithm_version: ClassVar[int] = 1
    stored_keys: ClassVar[Mapping[str, str]] = {}

    def __init__(self, dims: ModelDims, settings: S) -> None:
        super().__init__()
        self.dims = dims
        self.settings = settings
        self.holdout_logits: Tensor | None = None

    @property
    def focal_classes(self) -> list[int]:
        """The indices of the classes that the fitted method detects from a few tiles."""
        return []

    @abstractmethod
    def fit(self, context: FitContext) -> None:
        """Learn the parameters and buffers. `create_fitted` has seeded PyTorch's random functions.

        Args:
            context: The training bags, the prior knowledge and any validation bags.
        """

    @abstractmethod
    def forward(self, tiles: TileFeatures) -> Tensor:
        """Classify one bag.

        Args:
            tiles: The bag; `tiles.features` has shape (tile_count, feature_dim).

        Returns:
            Logits of shape (class_count,), whose softmax is the prediction.
        """

    def forward_batch(self, bags: Sequence[TileFeatures]) -> Tensor:
        """Return the logits (bag_count, class_count) of at least one bag. Override it to share work."""
        return torch.stack([self(tiles) for tiles in bags])

    def compute_attention(self, tiles: TileFeatures) -> Tensor | None:
        """Return weights (tile_count,) of `tiles` that sum to 1, or None if the method has no attention."""
        return None

    def compute_diagnostics(self, bags: Sequence[TileFeatures]) -> dict[str, float]:
        """Return named statistics of the fitted method on `bags`, for an evaluation report."""
        return {}

    @classmethod
    def create(cls, dims: ModelDims, settings: S) -> Self:
        """Return an unfitted instance for `dims` and `settings`, without using the global generator."""
        with seed_thread(0), redirect_random_operators():
            return cls(dims, settings)

    @classmethod
    def create_fitted(
        cls, dims: ModelDims, settings: S, context: FitContext, *, seed: int, device: torch.device
    ) -> Self:
        """Return an instance on `device` that is fitted to `context`, with random numbers from `seed`."""
        # Redirection slows every operator, so the built-in methods pass the generator themselves in `fit`.
        is_builtin = cls.__module__.startswith("dyko.methods.")
        with seed_thread(seed), torch.enable_grad():
            with redirect_random_operators():
                method = cls(dims, settings)
            with nullcontext() if is_builtin else redirect_random_operators():
                method.to(device).fit(context)
        return method.eval()

    def export_tensors(self) -> dict[str, Tensor]:
        """Return the parameters and buffers under their keys in the model file."""
        return {self._get_stored_key(path): tensor for path, tensor in self.state_dict().items()}

    def import_tensors(self, tensors: Mapping[str, Tensor], prefix: str = "") -> None:
        """Load the `tensors` whose keys start with `prefix`, or raise `TensorMismatchError`."""
        state = self.state_dict(keep_vars=True)
        paths = {prefix + self._get_stored_key(path): path for path in state}
        for key in tensors:
            if key.startswith(prefix) and key not in paths:
                raise TensorMismatchError(f"tensor {key!r} is unexpected")
        for key, path in paths.items():
            if key not in tensors:
                raise TensorMismatchError(f"tensor {key!r} is missing")
            target, shape = state[path], tuple(tensors[key].shape)
            if target.shape[:1] == (0,) and shape:
                target.resize_(shape[0], *target.shape[1:])
            if shape != target.shape:
                raise TensorMismatchError(f"tensor {key!r} has shape {shape}, expected {tuple(target.shape)}")
        self.load_state_dict({path: tensors[key] for key, path in paths.items()})

    def _get_stored_key(self, path: str) -> str:
        keys = {attribute_path: key for key, attribute_path in self.stored_keys.items()}
        layer_path, _, suffix = path.rpartition(".")
        return f"{keys[layer_path]}.{suffix}" if layer_path in keys else keys.get(path, path)


def prefix_stored_keys(key_prefix: str, path_prefix: str, stored_keys: Mapping[str, str]) -> dict[str, str]:
    """Return the `stored_keys` of the submodule at `path_prefix`, which is stored under `key_prefix`."""
    return {f"{key_prefix}.{key}": f"{path_prefix}.{path}" for key, path in stored_keys.items()}
