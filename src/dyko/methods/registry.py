"""Methods by name: built in, registered at run time, or installed as entry points."""

import inspect
from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import Any

from dyko.core.errors import InputError
from dyko.core.records import Record
from dyko.methods.base import Method
from dyko.methods.baselines import BASELINES
from dyko.methods.dyko.default import DyKo
from dyko.methods.dyko.paper import PaperDyKo

type MethodClass = type[Method[Any]]

ENTRY_POINT_GROUP = "dyko.methods"

# Each name's class, and the defaults that the name overrides.
BUILTIN_METHODS: dict[str, tuple[MethodClass, dict[str, object]]] = {
    "dyko": (DyKo, {}),
    "dyko-no-sc": (DyKo, {"consistency": 0}),
    "dyko-no-dsca": (DyKo, {"dsca": False}),
    "dyko-no-waki": (DyKo, {"waki": False}),
    "dyko-no-contrast": (DyKo, {"contrast": False}),
    "dyko-linear": (DyKo, {"waki": False, "dsca": False, "contrast": False, "updates": 0}),
    "dyko-paper": (PaperDyKo, {}),
    **{name: (method_class, {}) for name, method_class in BASELINES.items()},
}

_registered_methods: dict[str, MethodClass] = {}


def register_method(name: str, method_class: MethodClass) -> None:
    """Make a method available by name in this process and in the workers of its evaluations.

    An installed package can declare `name = "module:Class"` in the entry point group `dyko.methods` instead.

    Args:
        name: The value of `method` that selects it: letters, digits, "-", "_" and ".". It cannot be a
            built-in name. Registering a name again replaces the earlier class.
        method_class: A subclass of `dyko.Method` that implements `fit` and `forward`.
    """
    if not isinstance(name, str) or not name or not all(char.isalnum() or char in "-_." for char in name):
        raise InputError(f"`name` must consist of letters, digits, '-', '_' and '.', but is {name!r}.")
    if name in BUILTIN_METHODS or name == "all":
        raise InputError(f"The method name {name!r} is reserved. Choose another `name`.")
    _registered_methods[name] = _validate_method_class(name, method_class)


def get_registered_methods() -> dict[str, MethodClass]:
    """Return the methods that `register_method` added, which a worker process must register again."""
    return dict(_registered_methods)


def list_method_names() -> list[str]:
    """Return the built-in names and then those of plug-ins, without importing any plug-in."""
    plugin_names = _registered_methods.keys() | entry_points(group=ENTRY_POINT_GROUP).names
    return [*BUILTIN_METHODS, *sorted(plugin_names - BUILTIN_METHODS.keys())]


def resolve_method(name: str, settings: Mapping[str, object] | None = None) -> tuple[MethodClass, Record]:
    """Return the class of the method `name`, and its validated `settings` with the defaults filled in."""
    method_class, defaults = BUILTIN_METHODS.get(name) or (_load_plugin(name), {})
    fields = method_class.settings_class.model_fields
    if unknown := [key for key in settings or {} if key not in fields]:
        raise InputError(f"{name} has no setting {unknown[0]!r}. It has: {', '.join(fields) or 'none'}.")
    return method_class, method_class.settings_class.parse({**defaults, **(settings or {})}, name)


def _load_plugin(name: str) -> MethodClass:
    """Return the registered or installed class. `name` may come from a file, so it is never a module path."""
    if name in _registered_methods:
        return _registered_methods[name]
    for entry_point in entry_points(group=ENTRY_POINT_GROUP, name=name):
        try:
            method_class = entry_point.load()
        except Exception as error:
            raise InputError(
                f"The plug-in for method {name!r} ({entry_point.value}) failed to load: {error}"
            ) from error
        return _validate_method_class(name, method_class)
    raise InputError(
        f"There is no method {name!r}. Choose from: {', '.join(list_method_names())}. "
        "If it is a plug-in, install its package, or call dyko.register_method first."
    )


def _validate_method_class(name: str, method_class: object) -> MethodClass:
    if not (isinstance(method_class, type) and issubclass(method_class, Method)):
        raise InputError(f"Method {name!r} must be a subclass of dyko.Method, but is {method_class!r}.")
    if inspect.isabstract(method_class):
        missing = ", ".join(sorted(method_class.__abstractmethods__))
        raise InputError(f"Method {name!r} does not implement: {missing}.")
    if not issubclass(method_class.settings_class, Record):
        raise InputError(f"The settings_class of method {name!r} must subclass dyko.core.records.Record.")
    return method_class
