"""From the arguments of `dyko review` to a session. Bad input is refused before a project is created."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from dyko.classifier.estimator import Classifier, load
from dyko.classifier.inputs import merge_bag_origins
from dyko.cohort.labels import LabelSource
from dyko.core.devices import select_device
from dyko.core.errors import InputError
from dyko.core.files import StrPath, atomic_write
from dyko.core.progress import logger
from dyko.embedding.config import EmbedOptions
from dyko.embedding.feature_directory import FeatureDirectory
from dyko.embedding.inputs import find_inputs
from dyko.knowledge.bank import ConceptBank
from dyko.server.cohort import (
    FEATURE_DIRECTORY_NAME,
    Cohort,
    has_current_features,
    list_embedded_slides,
    list_feature_slides,
    resolve_embed_options,
)
from dyko.server.database import Client
from dyko.server.embedding import EmbeddingProcess
from dyko.server.imports import read_tables
from dyko.server.project import Project, format_count, validate_class_name
from dyko.server.session import Session
from dyko.server.trainer import BANK_FILE_NAME, NamedModel


@contextmanager
def open_session(
    source: StrPath,
    output: StrPath,
    labels: LabelSource | None,
    patients: LabelSource | None,
    model: StrPath | None,
    slides: StrPath | None,
    concepts: StrPath | None,
    options: EmbedOptions,
) -> Iterator[Session]:
    """Yield the session of the project `output`. `dyko.review` documents the parameters."""
    inputs, device = find_inputs(source), select_device(options.device)
    source_path = Path(source).expanduser().absolute()
    imported = None if model is None else NamedModel(Path(model).name, load(model, device=options.device))
    if inputs.are_slides:
        if slides is not None:
            raise InputError(f"{source} contains slides, not feature files. Omit `slides`.")
        directory = FeatureDirectory(Path(output, FEATURE_DIRECTORY_NAME), overwrite=False)
        options = resolve_embed_options(directory, options, imported.classifier.origin_ if imported else None)
        cohort = Cohort(list_embedded_slides(inputs, directory), directory.path, None, device)
    else:
        cohort = Cohort(list_feature_slides(inputs, slides, options), source_path, options.encoder, device)
        _check_features(cohort, imported.classifier if imported else None)
    table_labels, patient_ids = read_tables(labels, patients, cohort.slides)
    model_classes = imported.classes if imported else []
    for name in {*table_labels.values(), *model_classes}:
        validate_class_name(name)
    if concepts is not None:
        ConceptBank.load(concepts)

    with ExitStack() as resources:
        project = resources.enter_context(closing(Project(output)))
        _import_new_labels(project, table_labels, patient_ids, model_classes)
        if concepts is not None:
            with atomic_write(project.directory / BANK_FILE_NAME) as temporary_path:
                shutil.copyfile(Path(concepts).expanduser(), temporary_path)
        if inputs.are_slides and not all(
            slide.failure or has_current_features(slide) for slide in cohort.slides.values()
        ):
            process = EmbeddingProcess(source_path, cohort.feature_source, options)
            cohort.embedding = resources.enter_context(closing(process))
        yield resources.enter_context(closing(Session(project, cohort, imported)))


def _check_features(cohort: Cohort, model: Classifier | None) -> None:
    """Refuse feature files of which none can be read, or that contradict `encoder` or `model`."""
    while cohort.first_bag is None and cohort.load_batch(()):
        pass
    if cohort.first_bag is None:
        slide = next(iter(cohort.slides.values()))
        raise InputError(f"No feature file can be used. {slide.id}: {slide.failure}")
    merge_bag_origins([cohort.first_bag], cohort.encoder)
    if model is not None:
        model.assess(cohort.first_bag)


def _import_new_labels(
    project: Project, labels: dict[str, str], patient_ids: dict[str, str], classes: list[str]
) -> None:
    """Import `labels` of slides that never had one, so that repeating a command keeps the corrections."""
    labeled_ids = project.database.read_edited_keys("label")
    new_labels = {slide_id: name for slide_id, name in labels.items() if slide_id not in labeled_ids}
    current = project.snapshot.labels
    if kept_count := sum(
        key not in current or current[key].name != labels[key] for key in labeled_ids & labels.keys()
    ):
        logger.warning(
            "The project differs from the table on %s, which it keeps. "
            "To replace them, import the table in the app.",
            format_count(kept_count, "label"),
        )
    new_classes = set(classes) - project.database.read_edited_keys("class")
    project.import_labels(Client("command", project.snapshot.revision), new_labels, patient_ids, new_classes)
