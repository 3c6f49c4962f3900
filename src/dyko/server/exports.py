"""The files that a project exports. Each function writes one into a directory, and returns its path."""

import json
import shlex
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

import pandas as pd

from dyko.cohort.ids import encode_file_stem
from dyko.cohort.tables import write_table
from dyko.core.errors import InputError
from dyko.knowledge.tasks import save_task
from dyko.server.entries import MarkEntry, Snapshot
from dyko.server.marks import build_geojson
from dyko.server.session import Session
from dyko.server.trainer import BANK_FILE_NAME, NamedModel
from dyko.server.training_set import TrainingSet

README_TEXT = """The training inputs of a dyko review project. Test patients are left out.
In this directory, the following command fits the project's model:

{command}
"""


def export_labels(session: Session, directory: Path) -> Path:
    snapshot = session.project.snapshot
    table = _build_label_table(snapshot, sorted(snapshot.labels))
    table["label_source"] = [snapshot.labels[slide_id].source for slide_id in table["slide_id"]]
    table["test_set"] = list(map(snapshot.is_held_out, table["slide_id"]))
    write_table(directory / "labels.csv", table)
    return directory / "labels.csv"


def export_annotations(session: Session, directory: Path) -> Path:
    marks_by_slide: Mapping[str, Mapping[str, MarkEntry]] = session.project.snapshot.marks_by_slide
    if not marks_by_slide:
        raise InputError("The project has no marks.")
    for slide_id, marks in marks_by_slide.items():
        _write_geojson(directory / "annotations", slide_id, marks.values(), (0, 0))
    return _create_archive(directory / "annotations")


def export_predictions(session: Session, directory: Path) -> Path:
    """Write the prediction table, without the test slides that are still to be labeled."""
    state, snapshot = session.trainer.state, session.project.snapshot
    if state.model is None or state.table is None:
        raise InputError("The predictions are not complete yet. Try again in a moment.")
    is_visible = [key in snapshot.labels or not snapshot.is_held_out(key) for key in state.table["slide_id"]]
    path = directory / f"predictions-{format_file_stem(state.model)}.csv"
    write_table(path, state.table[is_visible])
    return path


def export_model(session: Session, directory: Path) -> Path:
    model = session.get_model()
    path = directory / f"{format_file_stem(model)}.dyko"
    model.classifier.save(path)
    return path


def export_project(session: Session, directory: Path) -> Path:
    """Write the arguments of `dyko train`, and a README with the command."""
    snapshot, cohort, root = session.project.snapshot, session.cohort, directory / "training-inputs"
    training_set = TrainingSet.collect(snapshot, cohort.slides, session.locator)
    if len(training_set.classes) < 2:
        raise InputError("Training needs labeled slides of two classes.")
    labeled_ids = [entry.slide.id for entry in training_set.labeled_slides]
    write_table(root / "labels.csv", _build_label_table(snapshot, labeled_ids))
    command = ["dyko", "train", str(cohort.feature_source), "--labels", "labels.csv", "-o", "model.dyko"]
    if marked := [entry for entry in training_set.slides if entry.tile_marks]:
        command += ["--annotations", "annotations"]
        for entry in marked:
            # For feature files, `dyko train` measures marks from the image's corner.
            offset = session.locator.get_offset(entry.slide)
            _write_geojson(root / "annotations", entry.slide.id, entry.marks, offset)
    if training_set.task:
        command += ["--task", "task.toml"]
        save_task(root / "task.toml", training_set.task, "Exported by dyko review.")
    if session.trainer.bank_path:
        command += ["--concepts", BANK_FILE_NAME]
        shutil.copyfile(session.trainer.bank_path, root / BANK_FILE_NAME)
    if cohort.encoder:
        command += ["--encoder", cohort.encoder]
    (root / "README.txt").write_text(README_TEXT.format(command=shlex.join(command)), "utf-8", "replace")
    return _create_archive(root)


def format_file_stem(model: NamedModel) -> str:
    return encode_file_stem(model.title.removesuffix(".dyko").lower().replace(" ", "-"))


def _build_label_table(snapshot: Snapshot, slide_ids: Iterable[str]) -> pd.DataFrame:
    rows = [(key, snapshot.labels[key].name, snapshot.get_patient_id(key)) for key in slide_ids]
    return pd.DataFrame(rows, columns=["slide_id", "label", "patient_id"])


def _write_geojson(
    directory: Path, slide_id: str, marks: Iterable[MarkEntry], offset: tuple[int, int]
) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    (directory / f"{slide_id}.geojson").write_text(json.dumps(build_geojson(marks, offset)), "utf-8")


def _create_archive(directory: Path) -> Path:
    return Path(shutil.make_archive(str(directory), "zip", directory))
