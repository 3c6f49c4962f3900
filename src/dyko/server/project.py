"""A review project: its directory, and the changes that a user can make to its entries."""

import random
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from threading import RLock

from filelock import FileLock, Timeout

from dyko.cohort.ids import normalize_id
from dyko.cohort.values import is_missing
from dyko.core.errors import InputError, format_truncated_list
from dyko.core.files import StrPath, validate_output_file
from dyko.core.records import StoredRecord
from dyko.knowledge.names import normalize_name
from dyko.server.database import Change, Client, ConflictError, Database, Edits, EntryKey
from dyko.server.entries import (
    BlindedEntry,
    ClassEntry,
    LabelEntry,
    LabelSource,
    MarkEntry,
    PatientEntry,
    Snapshot,
)
from dyko.slides.regions import is_ignored_name

type EntryEdits = dict[EntryKey, StoredRecord | None]

DATABASE_FILE_NAME = "project.sqlite"
MAX_NAME_LENGTH = 200


class Project:
    """The project in `directory`, which is created if necessary and locked until `close`.

    Each method that takes a `client` makes one change: it is atomic, on disk when the method returns, and
    listed in the history.
    """

    def __init__(self, directory: StrPath) -> None:
        self.directory = Path(directory).expanduser().absolute()
        path = self.directory / DATABASE_FILE_NAME
        validate_output_file(path, is_replaceable=Path.is_file, overwrite=False)
        if not path.exists() and any(self.directory.glob("[!.]*")):
            raise InputError(f"{directory} contains other files. Choose a new directory, or a project.")
        self.directory.mkdir(parents=True, exist_ok=True)
        self._file_lock = FileLock(self.directory / ".lock", blocking=False, thread_local=False)
        try:
            self._file_lock.acquire()
        except Timeout as error:
            raise InputError(f"{directory} is open in another dyko review. Use that, or stop it.") from error
        self._lock = RLock()
        try:
            self.database = Database(path)
        except InputError:
            self._file_lock.release()
            raise
        revision = max((change.revision for change in self.database.read_changes(1)), default=0)
        self.snapshot = Snapshot(revision).apply_edits(self.database.read_entries())

    def close(self) -> None:
        self.database.close()
        self._file_lock.release()

    def save_class(self, client: Client, name: str, description: str, old_name: str | None = None) -> Change:
        """Add the class `name`, or edit the class `old_name`. Its labels and marks follow a new name."""
        with self._lock:
            snapshot, name = self.snapshot, validate_class_name(name)
            if self._find_class(name) not in (None, old_name):
                raise InputError(f"There is already a class named {self._find_class(name)!r}.")
            if old_name is None:
                entry = ClassEntry(index=self._get_next_class_index(), description=description.strip())
                return self._commit(client, f"Add the class {name}", {("class", name): entry})
            entry = ClassEntry(index=self._require_class(old_name).index, description=description.strip())
            if name == old_name:
                return self._commit(client, f"Describe the class {name}", {("class", name): entry})
            edits: EntryEdits = {
                key: user.model_copy(update={"name": name})
                for key, user in _find_class_users(snapshot, old_name).items()
            }
            edits |= {("class", old_name): None, ("class", name): entry}
            return self._commit(client, f"Rename the class {old_name} to {name}", edits)

    def delete_class(self, client: Client, name: str) -> Change:
        """Delete the class `name`, with its labels and marks."""
        with self._lock:
            self._require_class(name)
            keys = [("class", name), *_find_class_users(self.snapshot, name)]
            return self._commit(client, f"Delete the class {name}", dict.fromkeys(keys))

    def set_label(
        self, client: Client, slide_id: str, name: str | None, source: LabelSource
    ) -> Change | None:
        """Label `slide_id` with the class `name`, or remove its label. None if it has that label."""
        current = self.snapshot.labels.get(slide_id)
        if name == (current and current.name):
            return None
        entry = None if name is None else LabelEntry(name=name, source=source)
        description = f"Label {slide_id} as {name}" if entry else f"Remove the label of {slide_id}"
        return self._commit(client, description, {("label", slide_id): entry})

    def import_labels(
        self,
        client: Client,
        labels: Mapping[str, str],
        patient_ids: Mapping[str, str],
        classes: Iterable[str] = (),
    ) -> Change | None:
        """Set `labels` and `patient_ids` by slide id, and add missing classes. None if nothing differs."""
        with self._lock:
            snapshot = self.snapshot
            edits: EntryEdits = {}
            spellings = {normalize_name(name): name for name in snapshot.classes}
            for name in map(validate_class_name, sorted({*labels.values(), *classes})):
                if normalize_name(name) not in spellings:
                    spellings[normalize_name(name)] = name
                    edits["class", name] = ClassEntry(index=self._get_next_class_index() + len(edits))
            label_count = 0
            for slide_id, label in labels.items():
                name, current = spellings[normalize_name(normalize_id(label))], snapshot.labels.get(slide_id)
                if current is None or current.name != name:
                    edits["label", slide_id] = LabelEntry(name=name, source="imported")
                    label_count += 1
            for slide_id, patient_id in patient_ids.items():
                if patient_id != snapshot.get_patient_id(slide_id):
                    edits["patient", slide_id] = PatientEntry(patient_id=patient_id)
            kinds = {kind for kind, _ in edits}
            subject = "patients" if "patient" in kinds else "classes"
            description = f"Import {format_count(label_count, 'label') if label_count else subject}"
            return self._commit(client, description, edits) if edits else None

    def add_marks(self, client: Client, marks: Iterable[MarkEntry]) -> Change | None:
        """Add `marks`, except those that the project already has. None if it has all."""
        with self._lock:
            known = {mark.model_dump_json() for mark in self.snapshot.marks.values()}
            added = [mark for mark in map(self._normalize_mark, marks) if mark.model_dump_json() not in known]
            if not added:
                return None
            description = (
                f"Mark {added[0].name} on {added[0].slide_id}"
                if len(added) == 1
                else f"Import {len(added):,} marks"
            )
            return self._commit(client, description, {("mark", uuid.uuid4().hex): mark for mark in added})

    def get_mark(self, mark_id: str) -> MarkEntry:
        if (mark := self.snapshot.marks.get(mark_id)) is None:
            raise ConflictError("This mark has been deleted.")
        return mark

    def replace_mark(self, client: Client, mark_id: str, mark: MarkEntry | None) -> Change:
        """Replace the mark `mark_id` with `mark`, or delete it."""
        with self._lock:
            old = self.get_mark(mark_id)
            description = f"{'Edit' if mark else 'Delete'} the mark {old.name} on {old.slide_id}"
            return self._commit(client, description, {("mark", mark_id): mark and self._normalize_mark(mark)})

    def list_test_candidates(
        self, slide_ids: Iterable[str], excluded_ids: Collection[str]
    ) -> list[list[str]]:
        """Return the slides of each patient whom no one has labeled, marked or inspected in the app."""
        snapshot, slides_by_patient = self.snapshot, defaultdict(list)
        used_ids = {
            *excluded_ids,
            *self.database.read_viewed_slides(),
            *snapshot.marks_by_slide,
            *snapshot.test_slides,
            *(slide_id for slide_id, label in snapshot.labels.items() if label.source != "imported"),
        }
        for slide_id in slide_ids:
            slides_by_patient[snapshot.get_patient_id(slide_id)].append(slide_id)
        used_patient_ids = set(map(snapshot.get_patient_id, used_ids))
        return [slides for patient, slides in slides_by_patient.items() if patient not in used_patient_ids]

    def draw_test_set(self, client: Client, candidates: list[list[str]], patient_count: int) -> Change:
        """Add `patient_count` random `candidates` to the test set. An undo would allow retrying."""
        if not 0 < patient_count <= len(candidates):
            raise InputError(f"Only {format_count(len(candidates), 'patient')} can be drawn.")
        drawn = random.SystemRandom().sample(candidates, patient_count)
        edits: EntryEdits = {("test", slide_id): BlindedEntry() for slides in drawn for slide_id in slides}
        description = f"Draw {format_count(patient_count, 'test patient')}"
        return self._commit(client, description, edits, is_revertible=False)

    def revert_change(self, client: Client, revision: int) -> Change:
        """Undo the change `revision` with a new change. Reverting that one redoes the first."""
        with self._lock:
            change, edits = self.database.read_inverse_edits(revision)
            is_redo = change.description.startswith("Undo: ")
            subject = change.description.removeprefix("Undo: ").removeprefix("Redo: ")
            return self._write(client, f"{'Redo' if is_redo else 'Undo'}: {subject}", edits)

    def _commit(
        self, client: Client, description: str, edits: EntryEdits, *, is_revertible: bool = True
    ) -> Change:
        values = {key: None if entry is None else entry.model_dump_json() for key, entry in edits.items()}
        return self._write(client, description, values, is_revertible=is_revertible)

    def _write(self, client: Client, description: str, edits: Edits, *, is_revertible: bool = True) -> Change:
        with self._lock:
            snapshot = self.snapshot.apply_edits(edits)
            if missing := {label.name for label in snapshot.labels.values()} - snapshot.classes.keys():
                raise ConflictError(
                    f"This would leave slides labeled {format_truncated_list(sorted(missing))}, "
                    "which would not be a class."
                )
            change = self.database.write_change(edits, description, client, is_revertible=is_revertible)
            self.snapshot = replace(snapshot, revision=change.revision)
            return change

    def _find_class(self, name: str) -> str | None:
        """Return the class that `name` spells, in any case."""
        key = normalize_name(name)
        return next((other for other in self.snapshot.classes if normalize_name(other) == key), None)

    def _require_class(self, name: str) -> ClassEntry:
        if name not in self.snapshot.classes:
            raise ConflictError(f"The class {name!r} has been renamed or deleted.")
        return self.snapshot.classes[name]

    def _get_next_class_index(self) -> int:
        return max((entry.index + 1 for entry in self.snapshot.classes.values()), default=0)

    def _normalize_mark(self, mark: MarkEntry) -> MarkEntry:
        name = _validate_name(mark.name)
        return mark.model_copy(update={"name": self._find_class(name) or name})


def validate_class_name(name: str) -> str:
    """Return `name` as a label table would read it back, and refuse a name that cannot be a class."""
    name = _validate_name(name)
    if is_missing(name) or is_ignored_name(name):
        meaning = "a missing label" if is_missing(name) else "an artifact to ignore"
        raise InputError(f"{name!r} means {meaning}. Give the class another name.")
    return name


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _validate_name(name: str) -> str:
    name = normalize_id(name)
    if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        raise InputError(f"A name must have 1 to {MAX_NAME_LENGTH} printable characters.")
    return name


def _find_class_users(snapshot: Snapshot, name: str) -> dict[EntryKey, LabelEntry | MarkEntry]:
    """Return the labels and the marks of the class `name`."""
    return {
        **{("label", key): label for key, label in snapshot.labels.items() if label.name == name},
        **{("mark", key): mark for key, mark in snapshot.marks.items() if mark.name == name},
    }
