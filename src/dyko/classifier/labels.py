"""The labels that the estimator receives."""

from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from typing import Any

from dyko.classifier.model_file import Label
from dyko.core.errors import InputError, format_truncated_list
from dyko.core.files import StrPath
from dyko.knowledge.tasks import Task, load_task


def validate_length(values: Iterable[Any], bag_count: int, parameter: str) -> list[Any]:
    """Convert `values`, the argument named `parameter`, to a list of `bag_count` items."""
    if isinstance(values, Mapping | Set):
        raise InputError(f"Pass `{parameter}` as a list, in the order of the bags.")
    items = list(values)
    if len(items) != bag_count:
        raise InputError(f"`{parameter}` has {len(items)} values for {bag_count} bags. Pass one per bag.")
    return items


def validate_labels(values: Iterable[Any], bag_count: int, parameter: str) -> list[Label]:
    """Convert `values`, the argument named `parameter`, to `bag_count` built-in strings or integers."""
    return [validate_label(value, parameter) for value in validate_length(values, bag_count, parameter)]


def validate_label(value: Any, parameter: str) -> Label:
    """Convert `value`, an item of the argument named `parameter`, to a built-in string or integer."""
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, str | int):
        raise InputError(f"`{parameter}` must contain strings or integers, not {value!r}.")
    return value


def find_classes(labels: Collection[Label]) -> tuple[Label, ...]:
    """Return the distinct `labels` in sorted order, and refuse fewer than two."""
    if len({isinstance(label, str) for label in labels}) > 1:
        raise InputError("`labels` mixes strings and integers. Use one type.")
    classes = tuple(sorted(set(labels)))
    if len(classes) < 2:
        cause = f"All slides are labeled {classes[0]!r}" if classes else "There is no labeled slide"
        raise InputError(f"{cause}. Training needs at least two classes.")
    return classes


def find_task_classes(task: Task | StrPath | None) -> tuple[str, ...]:
    """Return the sorted classes of `task`, for a fit without labels."""
    classes = {} if task is None else (task if isinstance(task, Task) else load_task(task)).classes
    if len(classes) < 2:
        raise InputError("There is no labeled slide. Pass `labels`, or a `task` with at least two classes.")
    return tuple(sorted(classes))


def encode_labels(labels: Sequence[Label], classes: Sequence[Label]) -> list[int]:
    """Return the index in `classes` of each of `labels`."""
    if unknown := set(labels) - set(classes):
        raise InputError(f"No training slide has the label {format_truncated_list(unknown)}.")
    return [classes.index(label) for label in labels]
