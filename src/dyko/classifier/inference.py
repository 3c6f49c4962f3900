"""Apply a model to a command's input: read its bags, and tabulate their predictions."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dyko.classifier.confidence import DEFAULT_ERROR_RATE, assess_confidence
from dyko.classifier.estimator import Classifier
from dyko.classifier.fast_mode import create_refinement
from dyko.classifier.inputs import CachedBag
from dyko.classifier.model_file import ModelHeader
from dyko.classifier.prediction import Prediction
from dyko.classifier.prevalence import PrevalenceOption
from dyko.cohort.bag import Bag, EmptyBagError
from dyko.cohort.features import read_bag
from dyko.cohort.labels import SlideLabels
from dyko.cohort.tables import read_csv_header
from dyko.core.errors import InputError, format_truncated_list
from dyko.core.progress import logger, track_progress
from dyko.embedding.config import EmbedOptions
from dyko.embedding.inputs import InputFiles, LoadedInputs, load_inputs
from dyko.embedding.provenance import resolve_space
from dyko.embedding.status import ExtractionResult
from dyko.knowledge.names import normalize_name

# A column `p_<class>` for each class follows "prediction", and `adjusted_p_<class>` follows the last name.
PREDICTION_COLUMNS = (
    *("slide_id", "prediction", "status", "seen_in_training", "reason"),
    *("confident", "calibrated", "prevalence_source", "adjusted_prediction"),
)


@dataclass(frozen=True, eq=False)
class CohortPredictions:
    """The results of a command's input by slide id, with what identifies each predicted slide's content."""

    predictions: dict[str, Prediction] = field(default_factory=dict)
    failures: dict[str, ExtractionResult] = field(default_factory=dict)
    fingerprints: dict[str, frozenset[str]] = field(default_factory=dict)
    signatures: dict[str, NDArray[np.float32]] = field(default_factory=dict)


def iter_loaded_bags[B](
    loaded: LoadedInputs, read: Callable[[Path, str], B]
) -> Iterator[tuple[str, B | ExtractionResult]]:
    """Yield each slide id of `loaded` with `read(path, slide_id)`, then the failures. Raise if all fail."""
    failures = dict(loaded.failures)
    for slide_id, path in track_progress(loaded.files.items(), "Slides", len(loaded.files)):
        try:
            bag = read(path, slide_id)
        except EmptyBagError as error:
            failures[slide_id] = ExtractionResult("no tissue", str(error))
        except (InputError, OSError) as error:
            failures[slide_id] = ExtractionResult.from_error(error)
        else:
            yield slide_id, bag
    if failures.keys() >= loaded.files.keys():
        slide_id, failure = next(iter(failures.items()))
        suffix = " No other input can be used either." if len(failures) > 1 else ""
        raise InputError(f"{slide_id}: {failure.reason}{suffix}")
    for slide_id, failure in failures.items():
        logger.warning("%s: %s. %s", slide_id, failure.status, failure.reason)
        yield slide_id, failure


def iter_input_bags(
    model: Classifier, inputs: InputFiles, options: EmbedOptions
) -> Iterator[tuple[str, Bag | ExtractionResult]]:
    """Yield the slide id and the bag or failure of each of `inputs`, embedded as those of `model` were."""
    return _iter_model_inputs(model, inputs, options, read_bag)


def predict_inputs(
    model: Classifier, inputs: InputFiles, options: EmbedOptions, *, fast: bool = False
) -> CohortPredictions:
    """Predict all of `inputs` in batches, without keeping their features in memory."""
    cohort, device = CohortPredictions(), model.state_.device

    def iter_handles() -> Iterator[CachedBag]:
        for slide_id, bag in _iter_model_inputs(
            model, inputs, options, lambda path, _: CachedBag(path, device), fast
        ):
            if isinstance(bag, ExtractionResult):
                cohort.failures[slide_id] = bag
            else:
                cohort.fingerprints[slide_id], cohort.signatures[slide_id] = bag.fingerprints, bag.signature
                yield bag

    predictions = model.assess_many(iter_handles())
    cohort.predictions.update(zip(cohort.fingerprints, predictions, strict=True))
    return cohort


def build_prediction_table(
    model: Classifier,
    results: Mapping[str, Prediction | ExtractionResult],
    *,
    prevalence: PrevalenceOption = None,
    error_rate: float = DEFAULT_ERROR_RATE,
) -> pd.DataFrame:
    """Return a row for each slide id in `results`, in sorted order.

    `prevalence` and `error_rate` are those of `assess_confidence`. The frame's `attrs` hold its "notes", and
    the "prevalence" of each class that was used.
    """
    header = model.state_.header
    classes = np.array([str(label) for label in header.classes], object)
    slide_ids = sorted(results)
    predictions = {key: result for key in slide_ids if isinstance(result := results[key], Prediction)}
    confidence = assess_confidence(header, list(predictions.values()), prevalence, error_rate)
    probabilities = np.reshape([result.probabilities for result in predictions.values()], (-1, len(classes)))
    adjusted = confidence.prevalence.adjust_probabilities(probabilities)
    columns = {
        "prediction": classes[probabilities.argmax(1)],
        **{f"p_{label}": column for label, column in zip(classes, probabilities.T, strict=True)},
        "status": ["unfamiliar" if result.unfamiliar else "done" for result in predictions.values()],
        "seen_in_training": [result.seen for result in predictions.values()],
        "reason": [result.reason for result in predictions.values()],
        "confident": confidence.is_confident,
        "calibrated": header.calibrated,
        "prevalence_source": confidence.prevalence.source,
        "adjusted_prediction": classes[adjusted.argmax(1)],
        **{f"adjusted_p_{label}": column for label, column in zip(classes, adjusted.T, strict=True)},
    }
    frame = pd.DataFrame(columns, index=list(predictions))
    if failures := {key: result for key, result in results.items() if isinstance(result, ExtractionResult)}:
        rows = [(failure.status, failure.reason, False) for failure in failures.values()]
        failed = pd.DataFrame(rows, index=list(failures), columns=["status", "reason", "confident"])
        frame = pd.concat([frame, failed]).loc[slide_ids]
    frame = frame.reset_index(names="slide_id")
    frame.attrs = {
        "notes": confidence.notes,
        "prevalence": dict(zip(classes, confidence.prevalence.values.tolist(), strict=True)),
    }
    return frame


def resolve_label_aliases(table: SlideLabels, header: ModelHeader) -> SlideLabels:
    """Respell each label of `table` that matches one class of `header`, or an alias of it, as that class."""
    classes = [str(label) for label in header.classes]
    spellings = {name: set(map(normalize_name, (name, *header.aliases.get(name, ())))) for name in classes}
    class_by_label = {}
    for label in set(table.labels) - set(classes):
        matches = [name for name in classes if normalize_name(label) in spellings[name]]
        if len(matches) == 1:
            class_by_label[label] = matches[0]
    labels = tuple(class_by_label.get(label, label) for label in table.labels)
    if set(classes).isdisjoint(labels):
        raise InputError(
            f"The table's labels are {format_truncated_list(table.classes)}, but the model's classes are "
            f"{format_truncated_list(classes)}. Spell the labels as the model does, or omit `labels`."
        )
    return replace(table, labels=labels)


def is_generated_table(path: Path, columns: tuple[str, ...] = PREDICTION_COLUMNS) -> bool:
    """Return whether the header of `path` is that of a table with `columns`, to which no user has added any.

    Probability columns are skipped. The last columns may be absent, since new ones are always appended.
    """
    names = [name for name in read_csv_header(path) if not name.startswith(("p_", "adjusted_p_"))]
    return len(names) >= min(len(columns), 5) and tuple(names) == columns[: len(names)]


def _iter_model_inputs[B: (Bag, CachedBag)](
    model: Classifier,
    inputs: InputFiles,
    options: EmbedOptions,
    read: Callable[[Path, str], B],
    fast: bool = False,
) -> Iterator[tuple[str, B | ExtractionResult]]:
    """Yield as `iter_loaded_bags` does, and check the encoder that `options` declares against `model`."""
    loaded = load_inputs(inputs, options, model.origin_, create_refinement(model) if fast else None)
    declared_encoder = None if inputs.are_slides else options.encoder
    has_unknown_encoder = False
    for slide_id, bag in iter_loaded_bags(loaded, read):
        if not isinstance(bag, ExtractionResult):
            if declared_encoder:
                model.origin_.merge(resolve_space(bag.origin, declared_encoder), "the model", slide_id)
            has_unknown_encoder |= not (declared_encoder or bag.origin.encoder)
        yield slide_id, bag
    if has_unknown_encoder and (encoder := model.origin_.encoder):
        logger.warning("These features name no encoder. The predictions hold only if %s made them.", encoder)
