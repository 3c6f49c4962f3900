"""`dyko train`: fit a classifier on labeled slides, and write the model file."""

from collections.abc import Collection, Mapping
from typing import Any

from dyko.classifier.estimator import Classifier
from dyko.classifier.inputs import MAX_RESIDENT_BYTES, CachedBag, cache_bags, merge_bag_origins
from dyko.classifier.labels import find_classes, find_task_classes
from dyko.classifier.model_file import MODEL_FORMAT
from dyko.classifier.training_patients import save_training_patients
from dyko.cohort.duplicates import find_near_duplicates
from dyko.cohort.input_paths import InputPaths
from dyko.cohort.labels import LabelSource, SlideLabels, read_labels
from dyko.core.devices import select_device
from dyko.core.errors import InputError
from dyko.core.files import StrPath, validate_output_file
from dyko.core.progress import logger, track_progress
from dyko.embedding.config import TILING_FIELDS, EmbedOptions
from dyko.embedding.confounding import require_unconfounded_extraction
from dyko.embedding.inputs import InputFiles, LoadedInputs, Preflight, find_inputs, load_inputs
from dyko.embedding.status import ExtractionResult, summarize_failures
from dyko.knowledge.bank import ConceptBank
from dyko.knowledge.mark_files import find_mark_files, load_marks
from dyko.knowledge.marks import resolve_roles
from dyko.knowledge.tasks import Task, load_task
from dyko.methods.registry import resolve_method
from dyko.slides.regions import read_annotations

ZERO_SHOT_SLIDE_COUNT = 16  # from which a model without labels learns what familiar features are


def train(
    source: InputPaths,
    labels: LabelSource | None = None,
    output: StrPath | None = None,
    *,
    annotations: StrPath | None = None,
    unlabeled: StrPath | None = None,
    method: str = "dyko",
    task: StrPath | None = None,
    concepts: StrPath | None = None,
    text: bool = True,
    seed: int = 0,
    settings: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Classifier:
    """Fit a classifier on the slides that the table labels, and write the model file.

    Args:
        source: A slide, a feature file or a directory, a list of these, or a `.txt` file of them.
        labels: The label table. Without it, the classes are those of `task`, and the model is uncalibrated.
        output: The model file, which is required. An existing model is replaced.
        annotations: A directory of QuPath GeoJSON files, each named after a slide of `source`.
        unlabeled: A directory of slides or of feature files to learn from without labels.
        method: The name of a built-in or registered method.
        task: Class descriptions: a preset's name or a TOML file.
        concepts: A concept bank file.
        text: Whether to use the encoder's text tower, if it has one.
        seed: The seed of the fit.
        settings: The method's settings by name.
        overwrite: Whether to replace an existing `output` that is not a model.
        **options: The fields of `EmbedOptions`, such as `encoder`, `mpp` and `device`.

    Returns:
        The fitted classifier.
    """
    if output is None:
        raise InputError("`output` is missing. Give the path of the model file to write.")
    embed_options = EmbedOptions.parse(options, "dyko train")
    method_class, _ = resolve_method(method, settings)
    model = Classifier(
        method,
        seed=seed,
        task=None if task is None else load_task(task),
        concepts=None if concepts is None else ConceptBank.load(concepts),
        encoder=embed_options.encoder,
        text=text,
        device=embed_options.device,
        **settings or {},
    )
    model.validate_params()
    validate_output_file(output, is_replaceable=MODEL_FORMAT.matches, overwrite=overwrite)
    inputs = find_inputs(source)
    table = None if labels is None else read_labels(labels, inputs.files)
    classes = find_task_classes(model.task) if table is None else find_classes(table.labels)
    mark_files = {} if annotations is None else find_mark_files(annotations, inputs)
    marked_names = sorted({shape.name for file in mark_files.values() for shape in read_annotations(file)})
    task_record = model.task if isinstance(model.task, Task) else Task()
    resolve_roles(marked_names, [task_record.list_label_spellings(str(label)) for label in classes])
    pool_inputs = None if unlabeled is None else find_inputs(unlabeled)
    if concepts is not None and not method_class.uses_bank:
        logger.warning("`concepts` has no effect, since %s uses no bank.", method)
    if task is not None and not method_class.uses_bank and method_class.text_requirement == "unused":
        logger.warning("`task` has no effect, since %s uses neither text nor a bank.", method)
    if pool_inputs and not method_class.uses_unlabeled:
        raise InputError(f"{method} learns only from labeled slides. Omit `unlabeled`.")

    slide_ids = _select_reference_ids(inputs) if table is None else table.slide_ids
    selected, knowledge = inputs.select([*slide_ids, *mark_files]), None
    if inputs.are_slides:
        preflight = Preflight(selected, embed_options)
        if table is not None:
            _check_no_failures(preflight.failures, selected)
            _check_duplicate_labels(preflight.fingerprints, table)
        if sample := _read_bags(preflight.embed_smallest_slide(), model.device):
            knowledge = model.resolve_knowledge(list(sample.values()), classes, marked_names)
    loaded = load_inputs(selected, embed_options)
    required_ids = selected.files if table is not None or not loaded.files else mark_files
    _check_no_failures(
        {key: value for key, value in loaded.failures.items() if key in required_ids}, selected
    )
    bags = _read_bags(loaded, model.device)
    marks = load_marks(annotations, inputs, loaded.files) if annotations and mark_files else {}
    label_by_id = {} if table is None else dict(zip(table.slide_ids, table.labels, strict=True))
    patient_by_id = {} if table is None else dict(zip(table.slide_ids, table.patient_ids, strict=True))
    if table is None:
        logger.warning("Training without labels. The model's probabilities will be uncalibrated.")
    else:
        _check_duplicate_labels({slide_id: bag.fingerprints for slide_id, bag in bags.items()}, table)
        _check_near_duplicate_labels(bags, table)
        require_unconfounded_extraction([bags[slide_id].origin for slide_id in table.slide_ids], table.labels)
        bags = {
            slide_id: bag for slide_id, bag in bags.items() if slide_id in label_by_id or slide_id in marks
        }
        class_counts = ", ".join(f"{table.labels.count(str(label))} {label}" for label in classes)
        logger.info("Training on %d of %d slides: %s.", len(label_by_id), len(inputs.files), class_counts)
    model.fit(
        bags.values(),
        [label_by_id.get(slide_id) for slide_id in bags],
        annotations=[marks.get(slide_id) for slide_id in bags],
        unlabeled=_read_pool(pool_inputs, embed_options, list(bags.values())) if pool_inputs else None,
        patients=[patient_by_id.get(slide_id) for slide_id in bags],
        knowledge=knowledge,
    )
    if (record := model.state_.header.training) and record.mark_counts:
        counts = ", ".join(f"{count} {name}" for name, count in record.mark_counts.items())
        logger.info("Marked tiles: %s.", counts)
    model.save(output, overwrite=overwrite)
    if table is not None:
        save_training_patients(model, table)
    return model


def _select_reference_ids(inputs: InputFiles) -> list[str]:
    """Return at most `ZERO_SHOT_SLIDE_COUNT` evenly spaced slide ids of `inputs`."""
    slide_ids = sorted(inputs.files)
    return slide_ids[:: -(-len(slide_ids) // ZERO_SHOT_SLIDE_COUNT)]


def _read_bags(loaded: LoadedInputs, device: str | None) -> dict[str, CachedBag]:
    """Return the bags of `loaded` by slide id."""
    bags = cache_bags(list(loaded.files.values()), select_device(device))
    return dict(zip(loaded.files, bags, strict=True))


def _read_pool(inputs: InputFiles, options: EmbedOptions, training_bags: list[CachedBag]) -> list[CachedBag]:
    """Return the usable bags of `inputs`. Slides are embedded as `training_bags` were."""
    if not inputs.are_slides:
        options = options.model_copy(update=dict.fromkeys(TILING_FIELDS))
    origin = merge_bag_origins(training_bags, options.encoder)
    loaded = load_inputs(inputs, options, reference_origin=origin)
    bags, failures, device = [], dict(loaded.failures), select_device(options.device)
    for slide_id, path in track_progress(loaded.files.items(), "Reading unlabeled bags", len(loaded.files)):
        try:
            bags.append(CachedBag(path, device, MAX_RESIDENT_BYTES / len(loaded.files)))
        except InputError as error:
            failures[slide_id] = ExtractionResult.from_error(error)
    causes = summarize_failures(failures, inputs.files)
    if not bags:
        raise InputError("\n  ".join(["No slide of `unlabeled` can be used:", *causes]))
    if causes:
        logger.warning("\n  ".join(["Skipped these slides of `unlabeled`:", *causes]))
    return bags


def _check_no_failures(failures: Mapping[str, ExtractionResult], inputs: InputFiles) -> None:
    if causes := summarize_failures(failures, inputs.files):
        raise InputError("\n  ".join(["Fix these labeled slides, or remove them from the table:", *causes]))


def _check_near_duplicate_labels(bags: Mapping[str, CachedBag], table: SlideLabels) -> None:
    """Refuse two slides of `table` whose `bags` are near-duplicates but have different labels."""
    slide_ids, labels = table.slide_ids, table.labels
    for first, second in find_near_duplicates([bags[slide_id].signature for slide_id in slide_ids]):
        if labels[first] != labels[second]:
            raise InputError(
                f"{slide_ids[first]} and {slide_ids[second]} are scans or copies of one slide, labeled "
                f"{labels[first]!r} and {labels[second]!r}. Keep one of them in the table."
            )


def _check_duplicate_labels(fingerprints: Mapping[str, Collection[str]], table: SlideLabels) -> None:
    """Refuse two slides of `table` that share one of their `fingerprints` but have different labels."""
    first_by_fingerprint: dict[str, tuple[str, str]] = {}
    for slide_id, label in zip(table.slide_ids, table.labels, strict=True):
        for fingerprint in fingerprints[slide_id]:
            first_id, first_label = first_by_fingerprint.setdefault(fingerprint, (slide_id, label))
            if first_label != label:
                raise InputError(
                    f"{first_id} and {slide_id} are the same slide, labeled {first_label!r} and {label!r}. "
                    "Keep one of them in the table."
                )
