"""Write pages that show the evidence for each of a model's predictions."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from PIL import Image

from dyko.classifier.estimator import Classifier, load
from dyko.classifier.inference import build_prediction_table, iter_input_bags, resolve_label_aliases
from dyko.classifier.prediction import Prediction
from dyko.cohort.bag import Bag
from dyko.cohort.ids import create_id_matcher
from dyko.cohort.input_paths import InputPaths
from dyko.cohort.labels import LabelSource, read_labels
from dyko.core.errors import InputError, format_truncated_list
from dyko.core.files import StrPath
from dyko.core.progress import logger
from dyko.embedding.config import EmbedOptions
from dyko.embedding.inputs import InputFiles, find_inputs
from dyko.embedding.inspection import resolve_mpps
from dyko.embedding.status import ExtractionResult
from dyko.reports.explanation.directory import INDEX_FILE, ReportDirectory, get_slide_file
from dyko.reports.explanation.report import ExplanationWriter
from dyko.reports.explanation.similarity import TrainingSlide, find_nearest_tiles, find_similar_slides
from dyko.reports.explanation.slide_view import SlideView
from dyko.reports.explanation.unusual_tiles import compute_ood_contributions
from dyko.reports.page import render_template
from dyko.slides.discovery import find_slides
from dyko.slides.fingerprint import compute_fingerprint

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False)
class ExplainResult:
    """The result of `explain`.

    Attributes:
        slides: One row for each slide, as `predict` returns them.
        page: The path of the index page.
        pixel_errors: By slide id, why the pixels that were requested are not shown.
    """

    slides: pd.DataFrame
    page: Path
    pixel_errors: dict[str, str]

    def plot(self, slide_id: str | None = None) -> Figure:
        """Show the PNG file of one slide: its tissue under the evidence, with a legend and a scale bar.

        Args:
            slide_id: The slide to show. By default, it is the first one that has a prediction.

        Returns:
            A Matplotlib figure.
        """
        from matplotlib.figure import Figure

        slide_ids = self.slides.dropna(subset="prediction")["slide_id"].tolist()
        slide_id = slide_ids[0] if slide_id is None else slide_id
        if slide_id not in slide_ids:
            raise InputError(
                f"`slide_id` is {slide_id!r}, expected one of {format_truncated_list(slide_ids)}."
            )
        path = self.page.parent / get_slide_file(slide_id, ".png")
        if not path.exists():
            raise InputError(f"{path} does not exist. Only features with tile coordinates have a map.")
        with Image.open(path) as image:
            figure = Figure((image.width, image.height, "px"))
            axes = figure.add_axes((0, 0, 1, 1))
            axes.imshow(image.convert("RGB"))
        axes.set_axis_off()
        return figure

    def _repr_html_(self) -> str:
        return render_template(
            "explanation/result.html",
            page=self.page,
            is_calibrated=self.slides["calibrated"].all(),
            table=self.slides.loc[:, :"confident"].to_html(escape=True, index=False, max_rows=20, na_rep=""),
        )


def explain(
    model: Classifier | StrPath,
    source: InputPaths,
    output: StrPath,
    *,
    slides: StrPath | None = None,
    training: StrPath | None = None,
    labels: LabelSource | None = None,
    note: str = "",
    overwrite: bool = False,
    **options: Any,
) -> ExplainResult:
    """Write `index.html`, `predictions.csv`, and for each slide a page, a PNG and a GeoJSON file.

    Args:
        model: A fitted classifier, or a model file.
        source: A slide, a feature file or a directory, a list of these, or a `.txt` file of them.
        output: The output directory.
        slides: The slides of the feature files in `source`, whose pixels the pages show.
        training: The model's training slides or their features. Each page shows the most similar ones.
        labels: A label table. The pages show each label, and flag the predictions that differ from it.
        note: A text to show on every page.
        overwrite: Whether to replace conflicting files that `explain` did not write.
        **options: `encoder`, `mpp`, `max_tiles`, `regions`, `scheduler` and `device`, as for `embed`.

    Returns:
        The predictions, the path of the index page, and the errors in reading pixels.
    """
    embed_options = EmbedOptions.parse(options, "dyko explain")
    model = model if isinstance(model, Classifier) else load(model, device=embed_options.device)
    inputs = find_inputs(source)
    directory = ReportDirectory(output, inputs.files, overwrite)
    available_slides = {} if slides is None else find_slides(slides)
    slide_paths = _match_slide_paths(inputs, available_slides)
    mpps = resolve_mpps(embed_options.mpp, inputs.files)
    if slides is not None and not slide_paths:
        raise InputError(
            f"{slides} has no slide named {format_truncated_list(inputs.files)}. Check `slides`."
        )
    labels_by_slide = {} if labels is None else _read_slide_labels(model, labels, inputs)
    training_slides = (
        [] if training is None else _load_training_slides(model, training, available_slides, embed_options)
    )
    classes = [str(name) for name in model.classes_]
    results: dict[str, Prediction | ExtractionResult] = {}
    pixel_errors = {}
    with directory.stage_files() as staging_directory:
        writer = ExplanationWriter(
            staging_directory, model.method, classes, inputs.files, note, labels_by_slide
        )
        for slide_id, bag in iter_input_bags(model, inputs, embed_options):
            if not isinstance(bag, Bag):
                results[slide_id] = bag
                continue
            view = SlideView.from_bag(bag, classes, model.explain(bag), mpps.get(slide_id))
            prediction = results[slide_id] = view.explanation.prediction
            if prediction.ood_score > prediction.ood_threshold:
                view = replace(view, ood_contributions=compute_ood_contributions(model.state_, bag))
            if slide_paths:
                view = _try_load_pixels(view, bag, slide_paths.get(slide_id), mpps.get(slide_id))
            if view.pixel_error:
                pixel_errors[slide_id] = view.pixel_error
                logger.warning("%s: %s", slide_id, view.pixel_error)
            nearest_tiles = find_nearest_tiles(bag, view.unusual_tiles, training_slides)
            writer.write_slide(view, find_similar_slides(bag, training_slides), nearest_tiles)
        predictions = build_prediction_table(model, results)
        writer.write_index(predictions)
    return ExplainResult(predictions, directory.path / INDEX_FILE, pixel_errors)


def _read_slide_labels(model: Classifier, labels: LabelSource, inputs: InputFiles) -> dict[str, str]:
    """Return the label of each of `inputs` that `labels` lists, spelled as the class of `model`."""
    table = read_labels(labels, inputs.files, skip_missing=True, needs_patients=False)
    return dict(zip(table.slide_ids, resolve_label_aliases(table, model.state_.header).labels, strict=True))


def _match_slide_paths(inputs: InputFiles, available_slides: Mapping[str, Path]) -> dict[str, Path]:
    """Return the slide file of each of `inputs`: the input itself, or its match in `available_slides`."""
    if inputs.are_slides:
        return inputs.files
    match_id = create_id_matcher(available_slides)
    return {slide_id: available_slides[match] for slide_id in inputs.files if (match := match_id(slide_id))}


def _try_load_pixels(view: SlideView, bag: Bag, slide_path: Path | None, mpp: float | None) -> SlideView:
    """Return `view` with the pixels of `slide_path`, or else with a `pixel_error`."""
    if slide_path is None:
        reason = "`slides` has no slide of this name."
    else:
        try:
            return view.load_pixels(bag, slide_path, mpp)
        except (InputError, OSError) as error:
            # Pages are shared, so they name the file and not its directory.
            reason = str(error).replace(str(slide_path), slide_path.name)
    return replace(view, pixel_error=f"The tissue is not shown. {reason}")


def _load_training_slides(
    model: Classifier, path: StrPath, available_slides: Mapping[str, Path], options: EmbedOptions
) -> list[TrainingSlide]:
    """Load the inputs at `path` whose fingerprints `model` has recorded."""
    inputs, fingerprints = find_inputs(path), set(model.state_.header.fingerprints)
    if inputs.are_slides:  # the other slides need not be embedded
        inputs = inputs.select(
            slide_id for slide_id, file in inputs.files.items() if compute_fingerprint(file) in fingerprints
        )
    slide_paths, training_slides = _match_slide_paths(inputs, available_slides), []
    options = options.model_copy(update={"max_tiles": model.origin_.max_tiles})
    for slide_id, bag in iter_input_bags(model, inputs, options) if inputs.files else ():
        if isinstance(bag, Bag) and not fingerprints.isdisjoint(bag.fingerprints):
            caption = _describe_training_label(model, bag)
            training_slides.append(TrainingSlide.from_bag(bag, caption, slide_paths.get(slide_id)))
    if not training_slides:
        raise InputError(
            f"{path} holds nothing that this model was trained on. Set `training` to its training slides."
        )
    return training_slides


def _describe_training_label(model: Classifier, bag: Bag) -> str:
    """Name the label that `bag` had in training, or its prediction if `model` stores no label for it."""
    prediction, record = model.assess(bag), model.state_.header.training
    if record is None or prediction.training_index is None:
        return f"Predicted {model.classes_[prediction.probabilities.argmax()]}"
    return f"Labeled {model.classes_[record.slides[prediction.training_index].class_index]}"
