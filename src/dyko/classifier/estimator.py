"""`Classifier`, the scikit-learn estimator, and `load`."""

import os
from collections.abc import Collection, Iterable, Sequence
from enum import Enum
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn import exceptions
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags

from dyko.classifier.explanation import Explanation, explain_bag
from dyko.classifier.fitting import FitConfig, fit_model
from dyko.classifier.inputs import BagLike, CachedBag, merge_bag_origins, require_many_bags
from dyko.classifier.labels import find_classes, find_task_classes
from dyko.classifier.method_support import check_method_support, project_example_bank
from dyko.classifier.model_file import MODEL_FORMAT, Label, ModelState, read_model_file, write_model_file
from dyko.classifier.patterns import mark_pattern
from dyko.classifier.prediction import (
    Prediction,
    build_predictions,
    compute_probabilities,
    iter_batch_logits,
    prepare_bag,
)
from dyko.classifier.supervision import Bags, check_supervision, prepare_supervision
from dyko.cohort.metadata import Origin
from dyko.core.devices import select_device
from dyko.core.errors import InputError
from dyko.core.files import StrPath, validate_output_file
from dyko.core.records import Record
from dyko.encoders.text import TextTower
from dyko.knowledge.bank import ConceptBank
from dyko.knowledge.grounding import Knowledge, infer_feature_space, resolve_knowledge
from dyko.knowledge.marks import Marks
from dyko.knowledge.tasks import Task
from dyko.methods.registry import resolve_method


class NotFittedError(InputError, exceptions.NotFittedError):  # type: ignore[misc]
    """The classifier was used before `fit`."""


class Placeholder(Enum):
    """The value of a loaded model's parameter that its file does not store. It survives `clone`."""

    NOT_STORED = "not stored in the model file"


class Classifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A scikit-learn classifier whose samples are bags.

    A bag is a feature file, an array or tensor of shape (tiles, feature_dim), or a `dyko.Bag`. As usual in
    scikit-learn, parameter values are validated by `fit`.

    Args:
        method: The name of a built-in or registered method.
        seed: The seed of the fit, from 0 to 2**63 - 1.
        task: Class descriptions: a preset's name or a TOML file.
        concepts: A `ConceptBank` or its file.
        encoder: The encoder of features that do not name theirs.
        text: Whether to use the encoder's text tower, if it has one.
        device: "cpu", "cuda" or "cuda:N". The default is a GPU if there is one.
        **settings: The method's settings. `get_params` and `set_params` treat them as parameters.

    Attributes:
        holdout_logits_: After `fit`, the logits (bags, classes) of each of its bags from a fit without that
            bag's patient. A row is NaN if the bag has no label, or the method makes no such fit.
    """

    _state: ModelState | None = None
    holdout_logits_: NDArray[np.float64]

    def __init__(
        self,
        method: str = "dyko",
        *,
        seed: int = 0,
        task: Task | StrPath | None = None,
        concepts: ConceptBank | StrPath | None = None,
        encoder: StrPath | None = None,
        text: bool = True,
        device: str | None = None,
        **settings: Any,
    ) -> None:
        _check_setting_names(method, settings)
        self.method = method
        self.seed = seed
        self.task = task
        self.concepts = concepts
        self.encoder = encoder
        self.text = text
        self.device = device
        self._settings = settings

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters and the method's settings.

        Args:
            deep: Whether to include the settings that were left at their defaults. `clone` omits them, so a
                clone whose `method` is changed gets the defaults of the new method.

        Returns:
            The values by name.
        """
        defaults = _find_default_settings(self.method) if deep else None
        return {**super().get_params(deep=False), **(defaults or {}), **self._settings}

    def set_params(self, **params: Any) -> Self:
        """Set parameters and method settings for the next `fit`.

        Args:
            **params: The new values by name.

        Returns:
            This classifier.
        """
        parameter_names = self._get_param_names()
        settings = {name: value for name, value in params.items() if name not in parameter_names}
        _check_setting_names(params.get("method", self.method), settings)
        for name in params.keys() - settings.keys():
            setattr(self, name, params[name])
        self._settings = self._settings | settings
        return self

    def validate_params(self) -> None:
        """Raise `InputError` if a parameter or a setting is invalid. `fit` calls this first."""
        params = self.get_params(deep=False)
        if names := [f"`{name}`" for name, value in params.items() if value is Placeholder.NOT_STORED]:
            raise InputError(
                f"This model was loaded from a file, which does not store {', '.join(names)}. To fit it "
                "again, pass each of them to set_params first: the original value, or None if there was none."
            )
        if not isinstance(self.seed, int | np.integer) or not 0 <= self.seed < 2**63:
            raise InputError(f"`seed` must be an integer from 0 to 2**63 - 1, not {self.seed!r}.")
        resolve_method(self.method, self._settings)
        select_device(self.device)

    def __sklearn_is_fitted__(self) -> bool:
        return self._state is not None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True  # a sample is a matrix
        return tags

    @property
    def settings(self) -> Record:
        """All of the method's settings, validated."""
        return resolve_method(self.method, self._settings)[1]

    @property
    def state_(self) -> ModelState:
        """The result of the last fit, or the content of the model file."""
        if self._state is None:
            raise NotFittedError("This classifier has not been fitted. Call fit first, or use dyko.load.")
        return self._state

    @property
    def classes_(self) -> NDArray[Any]:
        """The sorted class labels, of shape (classes,)."""
        return np.array(self.state_.header.classes)

    @property
    def origin_(self) -> Origin:
        """The encoder and tile scale of the training features."""
        return self.state_.header.origin

    def resolve_knowledge(
        self,
        bags: Sequence[CachedBag],
        classes: Sequence[Label],
        marked_names: Collection[str] = (),
        *,
        tower: TextTower | None = None,
    ) -> Knowledge:
        """Load the text tower, concept bank and class descriptions that the method uses.

        Args:
            bags: Bags of the cohort, which determine the encoder and the feature dimension.
            classes: The sorted class labels.
            marked_names: The names in `annotations`, which the task's `like` may use.
            tower: The `tower` of an earlier result for this cohort, so that it is not loaded again.

        Returns:
            The `knowledge` argument for any fit on this cohort and these classes.
        """
        method_class, _ = resolve_method(self.method, self._settings)
        knowledge = resolve_knowledge(
            [str(label) for label in classes],
            *self._find_feature_space(bags),
            encoder=None if self.encoder is None else os.fspath(self.encoder),
            task=self.task,
            concepts=self.concepts,
            use_text=self.text and method_class.text_requirement != "unused",
            use_bank=method_class.uses_bank,
            device=select_device(self.device),
            marked_names=marked_names,
            tower=tower,
        )
        check_method_support(self.method, method_class, knowledge)
        return project_example_bank(knowledge)

    def fit(
        self,
        bags: Bags,
        labels: Iterable[Label | None] | None = None,
        *,
        annotations: Iterable[Marks | None] | None = None,
        unlabeled: Bags | None = None,
        patients: Iterable[object] | None = None,
        validation: tuple[Bags, Iterable[Label]] | None = None,
        knowledge: Knowledge | None = None,
    ) -> Self:
        """Fit the method. The result depends neither on the order of the bags nor on other threads.

        Args:
            bags: The training bags, each of shape (tiles, feature_dim).
            labels: A string or an integer for each bag. A bag with marks may have None. With no label at all,
                the classes are those of `task`, and the probabilities are uncalibrated.
            annotations: For each bag, None or a mapping from a name to tile indices. A class's name marks
                evidence for it, "Ignore*" marks an artifact, and any other name makes a concept.
            unlabeled: Bags without labels for the method to learn from.
            patients: A patient id for each bag. Internal cross-validation keeps a patient's bags in one fold.
            validation: Bags and their labels, for methods with early stopping.
            knowledge: The result of `resolve_knowledge`, to share one text tower and bank between fits.

        Returns:
            This classifier.
        """
        self.validate_params()
        device = select_device(self.device)
        supervision = prepare_supervision(bags, labels, patients, annotations, validation, unlabeled, device)
        samples = supervision.samples
        known_labels = [sample.label for sample in samples if sample.label is not None]
        classes = find_classes(known_labels) if known_labels else find_task_classes(self.task)
        pool = [sample.bag for sample in supervision.unlabeled]
        cohort = [sample.bag for sample in samples + supervision.validation] or pool
        origin, feature_dim = self._find_feature_space(cohort)
        if pool:  # it must match the cohort, but does not decide the model's origin
            merge_bag_origins(cohort + pool, self.encoder)
        check_supervision(supervision)
        marked_names = sorted({name for sample in samples for name in sample.marks})
        knowledge = knowledge or self.resolve_knowledge(cohort, classes, marked_names)
        method_class, settings = resolve_method(self.method, self._settings)
        config = FitConfig(
            self.method, method_class, settings, int(self.seed), device, classes, origin, feature_dim
        )
        self._state = fit_model(config, supervision, knowledge)
        self.holdout_logits_ = np.full((len(samples), len(classes)), np.nan)
        if (logits := self._state.method.holdout_logits) is not None:
            self.holdout_logits_[[sample.position for sample in supervision.labeled]] = logits.numpy(
                force=True
            )
        return self

    @torch.no_grad()
    def predict_proba(self, bags: Bags) -> NDArray[np.float64]:
        """Predict class probabilities.

        Args:
            bags: Bags of shape (tiles, feature_dim), from the encoder of the training bags.

        Returns:
            An array (bags, classes), with columns in the order of `classes_`.
        """
        header = self.state_.header
        batches = [logits for _, logits in iter_batch_logits(self.state_, require_many_bags(bags))]
        logits = torch.cat(batches) if batches else torch.zeros(0, len(header.classes))
        return compute_probabilities(logits, header.method)

    def predict(self, bags: Bags) -> NDArray[Any]:
        """Predict the most probable class.

        Args:
            bags: Bags of shape (tiles, feature_dim), from the encoder of the training bags.

        Returns:
            An array (bags,) of labels from `classes_`.
        """
        return np.asarray(self.classes_[self.predict_proba(bags).argmax(1)])

    def assess(self, bag: BagLike | CachedBag) -> Prediction:
        """Predict one bag, and test whether it is out of distribution or was seen in training.

        Args:
            bag: A bag of shape (tiles, feature_dim).

        Returns:
            Its `probabilities` (classes,), and the flags `unfamiliar` and `seen`.
        """
        return self.assess_many([bag])[0]

    @torch.no_grad()
    def assess_many(self, bags: Bags) -> list[Prediction]:
        """Do what `assess` does, in batches.

        Args:
            bags: Bags of shape (tiles, feature_dim). A generator is consumed one batch at a time.

        Returns:
            A prediction for each bag.
        """
        return build_predictions(self.state_, iter_batch_logits(self.state_, require_many_bags(bags)))

    @torch.no_grad()
    def explain(self, bag: BagLike | CachedBag) -> Explanation:
        """Decompose one bag's prediction into the evidence of its tiles.

        Args:
            bag: A bag of shape (tiles, feature_dim).

        Returns:
            The prediction with its evidence (tiles, classes), attention, prototypes and concepts.
        """
        return explain_bag(self.state_, prepare_bag(self.state_, bag))

    def mark_pattern(
        self, bags: Bags, number: int, name: str, annotations: Iterable[Marks | None] | None = None
    ) -> list[Marks | None]:
        """Mark the tiles of a pattern that explanations show. Unlike its number, marks survive a refit.

        Args:
            bags: The bags in which to mark the pattern, each of shape (tiles, feature_dim).
            number: The pattern's number in this model, such as 7 for "pattern 7".
            name: A name for the pattern, or "Ignore*" to ignore it.
            annotations: Earlier marks of `bags`, to which the new ones are added.

        Returns:
            The `annotations` argument for a `fit` on `bags`.
        """
        return mark_pattern(
            [self.explain(bag).patterns for bag in require_many_bags(bags)], number, name, annotations
        )

    def compute_diagnostics(self, bags: Bags) -> dict[str, float]:
        """Measure the fitted method's internals, for an evaluation report.

        Args:
            bags: The bags to measure on, each of shape (tiles, feature_dim).

        Returns:
            The values by name. Most baselines have none.
        """
        tiles = [prepare_bag(self.state_, bag).tiles for bag in require_many_bags(bags)]
        return self.state_.method.compute_diagnostics(tiles)

    def save(self, path: StrPath, *, overwrite: bool = False) -> None:
        """Write the model file, which `dyko.load` reads.

        Args:
            path: The output file. An existing model is replaced.
            overwrite: Whether to replace an existing file that is not a model.
        """
        state = self.state_
        output_path = validate_output_file(path, is_replaceable=MODEL_FORMAT.matches, overwrite=overwrite)
        write_model_file(output_path, state)

    def _find_feature_space(self, bags: Sequence[CachedBag]) -> tuple[Origin, int]:
        """Return the origin and the feature dimension of `bags`, or else those of the encoder or the bank."""
        if bags:
            return merge_bag_origins(bags, self.encoder), bags[0].feature_dim
        return infer_feature_space(None if self.encoder is None else os.fspath(self.encoder), self.concepts)


def load(path: StrPath, *, device: str | None = None) -> Classifier:
    """Read a model file.

    The file stores what prediction needs, which excludes the task, the whole concept bank and the text tower.
    If the model used a bank or a tower, `fit` raises `InputError` until `set_params` has restored them.

    Args:
        path: A file that `Classifier.save` or `dyko train` wrote.
        device: "cpu", "cuda" or "cuda:N". The default is a GPU if there is one.

    Returns:
        The fitted classifier.
    """
    state = read_model_file(path, select_device(device))
    model = Classifier(device=device, **_infer_params(state))
    model._state = state
    return model


def _infer_params(state: ModelState) -> dict[str, Any]:
    """Return the parameters that repeat the fit of `state`, with a placeholder for each unknown one."""
    header, defaults = state.header, _find_default_settings(state.header.method) or {}
    settings = {
        name: value
        for name, value in state.method.settings
        if name not in defaults or value != defaults[name]
    }
    params = {"method": header.method, "seed": header.seed, **settings}
    if header.training and header.training.task:
        params["task"] = header.training.task
    if header.training.bank if header.training else header.bank_kind:
        params |= dict.fromkeys(("task", "concepts"), Placeholder.NOT_STORED)
    if header.dims.text_dim:
        params |= dict.fromkeys(("task", "encoder"), Placeholder.NOT_STORED)
    elif header.origin.encoder and state.method.text_requirement == "optional":
        params["text"] = False  # the encoder may have a text tower, and the fit used none
    return params


def _find_default_settings(method: object) -> dict[str, Any] | None:
    """Return the default settings of `method`, or None if it is invalid, which `fit` reports."""
    try:
        return dict(resolve_method(str(method))[1])
    except InputError:
        return None


def _check_setting_names(method: object, settings: dict[str, Any]) -> None:
    """Refuse a name in `settings` that `method` lacks, as Python refuses an unknown keyword argument."""
    defaults = _find_default_settings(method) if settings else None
    if defaults is not None and not settings.keys() <= defaults.keys():
        resolve_method(str(method), settings)  # raises, and lists the valid names
