"""Keep a model and its predictions in step with the project."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from itertools import batched
from pathlib import Path

import pandas as pd

from dyko.classifier.estimator import Classifier
from dyko.classifier.inference import build_prediction_table
from dyko.classifier.prediction import Prediction
from dyko.knowledge.bank import ConceptBank
from dyko.knowledge.grounding import Knowledge
from dyko.server.cohort import Cohort
from dyko.server.marks import MarkLocator
from dyko.server.project import Project
from dyko.server.training_set import TrainingSet
from dyko.server.worker import describe_error
from dyko.slides.fingerprint import compute_checksum

MODEL_FILE_NAME = "model.dyko"
BANK_FILE_NAME = "bank.dyko"
PREDICTION_BATCH_SIZE = 32
PREDICTION_STEP_SECONDS = 0.25  # a change waits at most this long for the next fit to start


@dataclass(frozen=True, eq=False)
class NamedModel:
    """A fitted classifier, with the title that accompanies all of its figures."""

    title: str
    classifier: Classifier
    training_set: TrainingSet | None = None  # None for an imported model

    @property
    def classes(self) -> list[str]:
        return [str(label) for label in self.classifier.classes_]


@dataclass(frozen=True, eq=False)
class SlidePrediction:
    model_title: str
    class_name: str
    prediction: Prediction
    previous: tuple[str, str] | None = None  # the preceding model's title and class, if that differs


@dataclass(frozen=True, eq=False)
class TrainerState:
    """The model and the predictions. Until `table` is set, some predictions may be of earlier models."""

    model: NamedModel | None = None
    predictions: Mapping[str, SlidePrediction] = field(default_factory=dict)
    table: pd.DataFrame | None = None
    revision: int = -1  # of the project, when `model` was last checked against it
    activity: str = ""
    error: str = ""


class Trainer:
    """Refits after each change, and then predicts the cohort in steps that a further change interrupts."""

    def __init__(
        self, project: Project, cohort: Cohort, locator: MarkLocator, imported_model: NamedModel | None
    ) -> None:
        self.state = TrainerState()
        self.imported_model, self.uses_imported_model = imported_model, imported_model is not None
        bank_path = project.directory / BANK_FILE_NAME
        self.bank_path: Path | None = bank_path if bank_path.exists() else None
        self._bank = self.bank_path and ConceptBank.load(bank_path)
        self._context = f"{version('dyko')} {cohort.encoder} {self.bank_path and compute_checksum(bank_path)}"
        self._project, self._cohort, self._locator = project, cohort, locator
        self._inputs: object = None
        self._unpredicted_ids: list[str] = []
        self._knowledge: tuple[object, Knowledge] | None = None

    def run_step(self) -> bool:
        """Update the model if its inputs have changed, or else predict some slides."""
        # `queued_ids` is read first, since the cohort publishes a slide before it dequeues it.
        queued_ids, snapshot = self._cohort.queued_ids, self._project.snapshot
        inputs = snapshot, self._cohort.slides, self.uses_imported_model
        if not queued_ids.isdisjoint(snapshot.used_slide_ids):
            return False  # they will be loaded in a moment
        try:
            if inputs != self._inputs:
                self._inputs = inputs
                self._set_model(self.imported_model if inputs[2] else self._fit_model(), snapshot.revision)
            elif not self.state.activity:
                return False
            self._predict_slides()
        except Exception as error:  # the page shows it, and the next change tries again
            self.state = replace(
                self.state, revision=snapshot.revision, activity="", error=describe_error(error)
            )
        return True

    def _fit_model(self) -> NamedModel | None:
        """Return the model of the project's labels and marks. Equal inputs always get the same title."""
        training_set = TrainingSet.collect(self._project.snapshot, self._cohort.slides, self._locator)
        if len(training_set.classes) < 2:
            return None
        title = (
            f"Model {self._project.database.assign_model_number(training_set.compute_digest(self._context))}"
        )
        if self.state.model and self.state.model.title == title:
            return self.state.model
        self.state = replace(self.state, activity="Fitting")
        classifier = Classifier(
            task=training_set.task,
            concepts=self._bank,
            encoder=self._cohort.encoder,
            device=str(self._cohort.device),
        )
        slides, knowledge_key = training_set.slides, (training_set.classes, training_set.task)
        bags = [slide.bag for slide in slides]
        if self._knowledge is None or self._knowledge[0] != knowledge_key:
            tower = self._knowledge[1].tower if self._knowledge else None
            self._knowledge = (
                knowledge_key,
                classifier.resolve_knowledge(bags, training_set.classes, tower=tower),
            )
        classifier.fit(
            bags,
            [slide.class_name for slide in slides],
            annotations=[slide.tile_marks for slide in slides],
            patients=[slide.patient_id for slide in slides],
            knowledge=self._knowledge[1],
        )
        classifier.save(self._project.directory / MODEL_FILE_NAME)
        return NamedModel(title, classifier, training_set)

    def _set_model(self, model: NamedModel | None, revision: int) -> None:
        """Publish `model`, and queue the slides that it has not predicted."""
        if model is None:
            self.state = TrainerState(revision=revision)
            return
        predictions = self.state.predictions
        self._unpredicted_ids = [
            slide.id
            for slide in self._cohort.slides.values()
            if slide.bag and (slide.id not in predictions or predictions[slide.id].model_title != model.title)
        ]
        is_current = not self._unpredicted_ids and model is self.state.model and self.state.table is not None
        table, activity = (self.state.table, "") if is_current else (None, "Predicting")
        self.state = TrainerState(model, predictions, table, revision, activity)

    def _predict_slides(self) -> None:
        model, slides = self.state.model, self._cohort.slides
        if model is None or not self.state.activity:
            return
        predictions, deadline = dict(self.state.predictions), time.monotonic() + PREDICTION_STEP_SECONDS
        for slide_ids in batched(self._unpredicted_ids, PREDICTION_BATCH_SIZE, strict=False):
            results = model.classifier.assess_many(filter(None, (slides[key].bag for key in slide_ids)))
            for slide_id, result in zip(slide_ids, results, strict=True):
                predictions[slide_id] = _compare_prediction(model, result, predictions.get(slide_id))
            self._unpredicted_ids = self._unpredicted_ids[len(slide_ids) :]
            if time.monotonic() > deadline:
                break
        if self._unpredicted_ids:
            activity, table = f"Predicting, {len(self._unpredicted_ids):,} left", None
        else:
            results_by_id = {slide_id: entry.prediction for slide_id, entry in predictions.items()}
            activity, table = "", build_prediction_table(model.classifier, results_by_id)
        self.state = replace(self.state, predictions=predictions, table=table, activity=activity)


def _compare_prediction(
    model: NamedModel, result: Prediction, old: SlidePrediction | None
) -> SlidePrediction:
    class_name = model.classes[result.probabilities.argmax()]
    previous = (old.model_title, old.class_name) if old and old.class_name != class_name else None
    return SlidePrediction(model.title, class_name, result, previous)
