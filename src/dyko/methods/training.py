"""The training loop of all gradient-based methods, with class-balanced sampling and early stopping."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from dyko.core.progress import track_progress
from dyko.core.records import Record
from dyko.methods.base import FitContext, LabeledBags, Method
from dyko.methods.prompts import PromptEmbeddings
from dyko.methods.seeding import get_generator
from dyko.methods.tile_features import TileFeatures

type Batch = Sequence[tuple[TileFeatures, Tensor]]

MIN_EPOCH_COUNT = 2


class TrainingSchedule(Record):
    """The settings of every gradient-based method: `updates` is the number of optimizer steps."""

    updates: NonNegativeInt = 100


class GradientMethod[S: TrainingSchedule](Method[S]):
    """A method that is trained by gradient descent. A subclass implements `forward` and `create_optimizer`.

    Attributes:
        batch_size: The number of bags in one update.
        early_stopping_epochs: With validation bags, training stops after this many epochs without a
            better validation score, and the best weights are restored.
        max_epochs: If set, the default of `updates` is raised to this many epochs with validation bags, and
            to MIN_EPOCH_COUNT epochs without. A value of `updates` that the user set always holds.
    """

    settings_class: ClassVar[type[Record]] = TrainingSchedule
    batch_size: ClassVar[int] = 1
    early_stopping_epochs: ClassVar[int] = 20
    max_epochs: ClassVar[int | None] = None

    @abstractmethod
    def create_optimizer(self) -> Optimizer:
        """Return the optimizer of `self.parameters()`."""

    def prepare_training(self, context: FitContext) -> None:
        """Initialize the tensors that depend on `context`, before the first update."""

    def get_max_update_count(self, context: FitContext) -> int:
        """Return the number of updates for `context`, unless training stops early."""
        bag_count, has_validation = len(context.training.bags), context.validation is not None
        return self.compute_update_limit(self.settings, bag_count, has_validation)

    @classmethod
    def compute_update_limit(cls, settings: TrainingSchedule, bag_count: int, has_validation: bool) -> int:
        """Return the maximum number of updates of a fit with `settings` on `bag_count` training bags."""
        if cls.max_epochs is None or "updates" in settings.model_fields_set:
            return settings.updates
        epoch_count = cls.max_epochs if has_validation else MIN_EPOCH_COUNT
        return max(settings.updates, epoch_count * cls.count_updates_per_epoch(bag_count))

    @classmethod
    def count_updates_per_epoch(cls, bag_count: int) -> int:
        """Return the number of updates that see each of `bag_count` bags about once."""
        return math.ceil(bag_count / cls.batch_size)

    def compute_lr_factor(self, progress: float) -> float:
        """Return the learning rate's multiplier after the fraction `progress` of the updates."""
        return 1.0

    def compute_loss(self, tiles: TileFeatures, label: Tensor) -> Tensor:
        """Return the loss of the bag `tiles`, whose `label` is a scalar on the model's device."""
        return F.cross_entropy(self(tiles), label)

    def compute_validation_score(self, logits: Tensor, labels: Tensor) -> float:
        """Score `logits` (n, C) against `labels` (n,). Higher is better."""
        return -float(F.cross_entropy(logits, labels))

    def fit(self, context: FitContext) -> None:
        self.prepare_training(context)
        bags, update_count = context.training.bags, self.get_max_update_count(context)
        labels = torch.tensor(context.training.labels, device=next(self.parameters()).device)
        optimizer = self.create_optimizer()
        scheduler = LambdaLR(optimizer, lambda step: self.compute_lr_factor(step / max(update_count, 1)))
        indices = _sample_balanced_indices(context.training.labels)
        updates_per_epoch = self.count_updates_per_epoch(len(bags))
        early_stopping = _EarlyStopping(self, context.validation) if context.validation else None
        self.train()
        for step in track_progress(range(1, update_count + 1), "Training", update_count):
            batch = [(bags[index], labels[index]) for index in itertools.islice(indices, self.batch_size)]
            self.run_update(optimizer, batch)
            scheduler.step()
            if early_stopping and (step % updates_per_epoch == 0 or step == update_count):
                early_stopping.validate_epoch()
                if early_stopping.epochs_since_best >= self.early_stopping_epochs:
                    break
        self.prepare_inference()
        if early_stopping and early_stopping.best_state:
            self.load_state_dict(early_stopping.best_state)
        for prompts in self._get_prompts():
            prompts.detach_tower()

    def run_update(self, optimizer: Optimizer, batch: Batch) -> None:
        """Take one step of `optimizer` on the mean loss of the (bag, label) pairs in `batch`."""
        for prompts in self._get_prompts():
            prompts.update_vectors()
        optimizer.zero_grad()
        torch.stack([self.compute_loss(tiles, label) for tiles, label in batch]).mean().backward()
        optimizer.step()

    @torch.no_grad()
    def prepare_inference(self) -> None:
        """Enter evaluation mode, and recompute the buffers that depend on the weights."""
        self.eval()
        for prompts in self._get_prompts():
            prompts.update_vectors()

    def _get_prompts(self) -> list[PromptEmbeddings]:
        return [module for module in self.children() if isinstance(module, PromptEmbeddings)]


class _EarlyStopping:
    """Tracks the state of `method` that scores best on `validation`."""

    def __init__(self, method: GradientMethod[Any], validation: LabeledBags) -> None:
        self.method, self.validation = method, validation
        self.best_score = -math.inf
        self.best_state: dict[str, Tensor] = {}
        self.epochs_since_best = 0

    @torch.no_grad()
    def validate_epoch(self) -> None:
        self.method.prepare_inference()
        logits = torch.stack([self.method(tiles) for tiles in self.validation.bags])
        labels = torch.tensor(self.validation.labels, device=logits.device)
        score = self.method.compute_validation_score(logits, labels)
        self.method.train()
        self.epochs_since_best += 1
        if score > self.best_score:
            self.best_score, self.epochs_since_best = score, 0
            self.best_state = {path: tensor.clone() for path, tensor in self.method.state_dict().items()}


def _sample_balanced_indices(labels: Sequence[int]) -> Iterator[int]:
    """Yield indices into `labels` indefinitely, round-robin over the classes and shuffled within each."""
    class_samplers = [
        _cycle_shuffled([index for index, label in enumerate(labels) if label == class_index])
        for class_index in sorted(set(labels))
    ]
    return map(next, _cycle_shuffled(class_samplers))


def _cycle_shuffled[T](items: Sequence[T]) -> Iterator[T]:
    while True:
        yield from (items[index] for index in torch.randperm(len(items), generator=get_generator()).tolist())
