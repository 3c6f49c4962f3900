"""Tasks: a description of each class, and the keywords that select concepts."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import tomli_w
from pydantic import Field, StringConstraints

from dyko.core.errors import InputError, format_truncated_list
from dyko.core.files import StrPath, atomic_write
from dyko.core.records import StoredRecord, stored_as
from dyko.knowledge.names import normalize_name

PRESET_PATHS = {file.stem: file for file in sorted(Path(__file__).with_name("presets").glob("*.toml"))}
PROMPT_COLUMNS = ("Prompt", "Classnames")
MAX_TASK_BYTES = 2**20

type NonBlankText = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class TaskClass(StoredRecord):
    """One class of a task.

    Attributes:
        description: A sentence about the class's morphology.
        like: The names of the bank's concepts that the class resembles.
        aliases: Other spellings of the class's label.
    """

    description: Annotated[NonBlankText | None, stored_as("description")] = None
    like: Annotated[tuple[NonBlankText, ...], stored_as("like")] = ()
    aliases: Annotated[tuple[NonBlankText, ...], stored_as("aliases")] = ()


class Task(StoredRecord):
    """The content of a task file.

    Attributes:
        keywords: Word prefixes that select phrases from a corpus or from the built-in vocabulary.
        classes: The entry of each class, by name.
    """

    keywords: Annotated[tuple[NonBlankText, ...], stored_as("keywords")] = ()
    classes: Annotated[dict[NonBlankText, TaskClass], stored_as("classes")] = Field(default_factory=dict)

    def get_spellings(self, class_name: str) -> tuple[str, ...]:
        """Return `class_name` and its aliases."""
        return (class_name, *self.classes[class_name].aliases)

    def list_label_spellings(self, label: str) -> tuple[str, ...]:
        """Return `label`, and then the name and the aliases of the class that it matches."""
        spellings = (
            spelling for name in self.find_class_names(label) for spelling in self.get_spellings(name)
        )
        return tuple(dict.fromkeys((label, *spellings)))

    def find_class_names(self, label: str) -> list[str]:
        """Return the classes that match `label`: exactly, else by normalized name, else by alias."""
        if label in self.classes:
            return [label]
        key = normalize_name(label)
        return [name for name in self.classes if normalize_name(name) == key] or [
            name for name in self.classes if key in map(normalize_name, self.get_spellings(name))
        ]

    def resolve_labels(self, labels: Sequence[str], task_name: object) -> list[TaskClass]:
        """Return the entry of each of `labels`, empty if the task has no classes. Errors name `task_name`."""
        if not self.classes:
            return [TaskClass()] * len(labels)
        matches = {label: self.find_class_names(label) for label in labels}
        if missing := [repr(label) for label in labels if not matches[label]]:
            raise InputError(
                f"{task_name} has no class {format_truncated_list(missing)}; it has "
                f"{format_truncated_list(map(repr, self.classes), 30)}. "
                "In a task file, add the class, or list the label in a class's `aliases`."
            )
        label_by_class: dict[str, str] = {}
        for label, (name, *other_names) in matches.items():
            if other_names:
                raise InputError(
                    f"{task_name}: {label!r} matches both {name!r} and {other_names[0]!r}. Rename one."
                )
            if label_by_class.setdefault(name, label) != label:
                raise InputError(
                    f"{task_name}: the labels {label_by_class[name]!r} and {label!r} both match {name!r}. "
                    "Merge the labels, or give each its own class."
                )
        return [self.classes[matches[label][0]] for label in labels]


def load_task(name_or_path: StrPath) -> Task:
    """Load a task.

    Args:
        name_or_path: A TOML task file, a table with the columns Prompt and Classnames, or a preset's name.

    Returns:
        The validated task.
    """
    path = Path(name_or_path).expanduser()
    if not path.is_file():
        if (preset := str(name_or_path).lower().replace("_", "-")) not in PRESET_PATHS:
            raise InputError(
                f"{name_or_path} is neither a task file nor a preset ({', '.join(PRESET_PATHS)})."
            )
        path = PRESET_PATHS[preset]
    if path.stat().st_size > MAX_TASK_BYTES:
        raise InputError(f"{path} is too large for a task: the limit is {MAX_TASK_BYTES // 2**20} MB.")
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx"):
        return _read_prompt_table(path)
    return _read_toml_task(path)


def save_task(path: Path, task: Task, comment: str) -> None:
    """Write `task` to `path` as TOML, with `comment` on the first line."""
    text = f"# {comment}\n\n" + tomli_w.dumps(task.model_dump(exclude_defaults=True))
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def _read_toml_task(path: Path) -> Task:
    try:
        task = Task.parse(tomllib.loads(path.read_text(encoding="utf-8-sig")), path)
    except (tomllib.TOMLDecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"{path} is not a task file, which is TOML in UTF-8: {error}.") from error
    if task == Task():
        raise InputError(f"{path} has no keywords and no classes. Add some, or omit `task`.")
    return task


def _read_prompt_table(path: Path) -> Task:
    """Read the table format of DyKo's authors. Class names that a preset knows get its aliases."""
    from dyko.cohort.ids import normalize_id
    from dyko.cohort.tables import find_columns, read_table

    frame = read_table(path, PROMPT_COLUMNS)
    column_matches = [find_columns(frame, [name]) for name in PROMPT_COLUMNS]
    if frame.empty or any(len(matches) != 1 for matches in column_matches):
        raise InputError(
            f"{path} needs one Prompt and one Classnames column, and a row for each class. "
            f"It has {len(frame)} rows, and the columns {format_truncated_list(frame.columns)}."
        )
    presets = [_read_toml_task(file) for file in PRESET_PATHS.values()]
    classes = {}
    for row_number, prompt, name in (
        frame[[matches[0] for matches in column_matches]].map(normalize_id).itertuples()
    ):
        if not prompt or not name or name in classes:
            raise InputError(f"{path}, row {row_number}: each row needs a prompt and a unique class name.")
        aliases = tuple(
            spelling
            for preset in presets
            for class_name in preset.find_class_names(name)
            for spelling in preset.get_spellings(class_name)
        )
        classes[name] = TaskClass(description=prompt, aliases=aliases)
    return Task(classes=classes)
