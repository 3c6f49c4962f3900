"""Classify whole-slide pathology images from a few labeled cases.

Public names are imported on first access, so that `dyko --help` does not import PyTorch.
"""

import importlib
import pkgutil
from typing import Any

from dyko import workflows

# Each public name and the module that defines it.
_EXPORTS = {
    "Bag": "cohort.bag",
    "Classifier": "classifier.estimator",
    "ConceptBank": "knowledge.bank",
    "InputError": "core.errors",
    "LabelTable": "cohort.labels",
    "Origin": "cohort.metadata",
    "load": "classifier.estimator",
    "read_bag": "cohort.features",
    "select_bags": "classifier.selection",
    "review": "server.review",
    "write_bag": "cohort.features",
    # For plug-ins.
    "FitContext": "methods.base",
    "GradientMethod": "methods.training",
    "Method": "methods.base",
    "ModelDims": "methods.base",
    "Record": "core.records",
    "TileFeatures": "methods.tile_features",
    "register_encoder": "encoders.registry",
    "register_method": "methods.registry",
    # `workflows/<name>.py` defines the function `<name>`.
    **{module.name: f"workflows.{module.name}" for module in pkgutil.iter_modules(workflows.__path__)},
}
__all__ = sorted(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("dyko")
    if name not in _EXPORTS:
        raise AttributeError(f"module 'dyko' has no attribute {name!r}")
    return getattr(importlib.import_module(f"dyko.{_EXPORTS[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
