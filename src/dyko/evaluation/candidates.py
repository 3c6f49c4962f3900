"""The candidates that an evaluation compares: each method, at each point of a parameter sweep."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from pydantic import Field

from dyko.core.errors import InputError, format_truncated_list
from dyko.core.progress import logger
from dyko.core.records import Record
from dyko.evaluation.folds import Draw
from dyko.evaluation.schema import SUGGESTED_POINT, format_entry_name
from dyko.knowledge.tasks import Task, load_task
from dyko.methods.registry import get_registered_methods, list_method_names, resolve_method
from dyko.methods.training import GradientMethod, TrainingSchedule

MAX_CANDIDATE_COUNT = 200


class SweepConfig(Record):
    """A setting applies to every method that has it. `sweep` accepts settings, `task` and `concepts`."""

    methods: tuple[str, ...] = Field(default=("dyko", "probe", "simpleshot"), min_length=1)  # or ("all",)
    settings: dict[str, Any] = Field(default_factory=dict)
    sweep: dict[str, tuple[Any, ...]] = Field(default_factory=dict)
    task: str | Path | None = None
    concepts: Path | None = None
    text: bool = True
    suggest: bool = False  # adds each candidate again, with its training slides chosen by `rank_bags`
    tag: str = ""  # distinguishes these candidates from others in the directory, such as another encoder's


class Candidate(Record):
    name: str
    method: str
    algorithm: str
    settings: dict[str, Any]  # all of the method's, including defaults
    overrides: dict[str, Any]  # the settings that the user set, which a fit may treat differently
    default_settings: dict[str, Any]
    task: Task | None
    task_name: str
    concepts: Path | None
    text: bool
    is_suggested: bool


def build_candidates(config: SweepConfig) -> list[Candidate]:
    """Validate `config`, and expand it into one candidate for each method and sweep point."""
    methods = list_method_names() if config.methods == ("all",) else list(dict.fromkeys(config.methods))
    _validate_options(config, methods)
    candidates = {}
    for method in methods:
        for point in _generate_sweep_points(method, config):
            candidate = _create_candidate(method, point, config)
            candidates[candidate.name] = candidate
            if len(candidates) > MAX_CANDIDATE_COUNT:
                raise InputError(
                    f"`sweep` has more than {MAX_CANDIDATE_COUNT} points. Sweep fewer settings at once."
                )
    return list(candidates.values())


def get_algorithm_id(method: str) -> str:
    """Return the stored identifier of the code that the name `method` refers to in this process.

    A plug-in's includes its class, since users can register another class under the same name.
    """
    method_class, _ = resolve_method(method)
    if method_class.__module__.startswith("dyko.") and method not in get_registered_methods():
        return str(method_class.algorithm_version)
    return f"{method_class.__module__}.{method_class.__name__} {method_class.algorithm_version}"


def describe_algorithm(candidate: Candidate, draws: Sequence[Draw]) -> str:
    """Return the algorithm of `candidate`, and its update limit on `draws` if its settings do not show it."""
    method_class, settings = resolve_method(candidate.method, candidate.overrides)
    if issubclass(method_class, GradientMethod) and isinstance(settings, TrainingSchedule):
        draw = max(draws, key=lambda draw: len(draw.train))
        limit = method_class.compute_update_limit(settings, len(draw.train), bool(draw.validation))
        if limit != settings.updates:
            return f"{candidate.algorithm}, up to {limit} updates"
    return candidate.algorithm


def _validate_options(config: SweepConfig, methods: list[str]) -> None:
    valid = {option for method in methods for option in _get_option_names(method)}
    if unknown := (config.settings.keys() - (valid - {"task", "concepts"})) | (config.sweep.keys() - valid):
        raise InputError(
            f"No setting of {format_truncated_list(methods)} is named "
            f"{format_truncated_list(sorted(unknown))}. "
            f"Valid names: {format_truncated_list(sorted(valid), 30) or 'none'}."
        )
    if empty := [option for option, values in config.sweep.items() if not values]:
        raise InputError(
            f"`sweep` has no values for {format_truncated_list(empty)}. List them, as in prototypes=5,10."
        )
    for option, value in {"task": config.task, "concepts": config.concepts}.items():
        if value and option not in valid:
            logger.warning("`%s` has no effect on %s.", option, format_truncated_list(methods))


def _get_option_names(method: str) -> set[str]:
    """Return the options that affect `method`: its settings, and `task` and `concepts` if it uses them."""
    method_class, settings = resolve_method(method)
    names = set(type(settings).model_fields)
    if method_class.uses_bank:
        names |= {"task", "concepts"}
    if method_class.text_requirement != "unused":
        names.add("task")
    return names


def _generate_sweep_points(method: str, config: SweepConfig) -> Iterator[dict[str, Any]]:
    options = [option for option in config.sweep if option in _get_option_names(method)]
    for values in product(*(config.sweep[option] for option in options)):
        point = dict(zip(options, values, strict=True))
        yield point
        if config.suggest:
            yield point | SUGGESTED_POINT


def _create_candidate(method: str, point: Mapping[str, Any], config: SweepConfig) -> Candidate:
    options = {**config.settings, "task": config.task, "concepts": config.concepts, **point}
    overrides = {option: options[option] for option in options.keys() & _get_option_names(method)}
    task, concepts = overrides.pop("task", None), overrides.pop("concepts", None)
    method_class, settings = resolve_method(method, overrides)
    return Candidate(
        name=format_entry_name(method, point, config.tag),
        method=method,
        algorithm=get_algorithm_id(method),
        settings=settings.model_dump(mode="json"),
        overrides=settings.model_dump(mode="json", include=set(overrides)),
        default_settings=resolve_method(method)[1].model_dump(mode="json"),
        task=load_task(task) if task else None,
        task_name=Path(task or "").name,
        concepts=concepts and Path(concepts).expanduser().absolute(),
        text=config.text or method_class.text_requirement == "unused",
        is_suggested=all(point.get(key) == value for key, value in SUGGESTED_POINT.items()),
    )
