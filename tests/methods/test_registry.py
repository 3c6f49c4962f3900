"""Plug-in methods: registered at run time, or installed with an entry point."""

import sys

import numpy as np
import pytest
import torch

import dyko
from dyko.core.errors import InputError
from dyko.methods import registry
from dyko.methods.registry import get_registered_methods, list_method_names, resolve_method
from tests.bags import make_planted_bags

PLUGIN_SOURCE = "from tests.methods.test_registry import NearestNeighbor"


class NearestNeighbor(dyko.Method):
    """A plug-in with no settings and no `stored_keys`, whose buffers have one row per training bag."""

    def __init__(self, dims, settings):
        super().__init__(dims, settings)
        self.register_buffer("bag_means", torch.zeros(0, dims.feature_dim))
        self.register_buffer("targets", torch.zeros(0, dims.class_count))

    def fit(self, context):
        self.bag_means = torch.stack([bag.mean for bag in context.training.bags])
        self.targets = torch.eye(self.dims.class_count)[context.training.labels]

    def forward(self, tiles):
        return self.targets[(self.bag_means - tiles.mean).norm(dim=1).argmin()]


@pytest.fixture(autouse=True)
def _isolate_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered_methods", {})


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    """A function that puts a distribution with one entry point on `sys.path`."""

    def install(name, source=PLUGIN_SOURCE):
        metadata_directory = tmp_path / "example_plugin-1.0.dist-info"
        metadata_directory.mkdir()
        (metadata_directory / "METADATA").write_text("Name: example-plugin\nVersion: 1.0\n")
        entry_point = f"[dyko.methods]\n{name} = example_plugin:NearestNeighbor\n"
        (metadata_directory / "entry_points.txt").write_text(entry_point)
        (tmp_path / "example_plugin.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)

    yield install
    sys.modules.pop("example_plugin", None)


def test_registered_method_fits_saves_and_loads_only_while_registered(tmp_path):
    dyko.register_method("nearest", NearestNeighbor)
    assert list_method_names()[-1] == "nearest"
    bags, labels = make_planted_bags()
    model = dyko.Classifier("nearest").fit(bags, labels)
    assert model.predict(bags).tolist() == labels
    model.save(tmp_path / "model.dyko")
    np.testing.assert_array_equal(dyko.load(tmp_path / "model.dyko").predict(bags), labels)

    registry._registered_methods.clear()
    with pytest.raises(InputError, match=r"no method 'nearest'.*install its package.*register_method"):
        dyko.load(tmp_path / "model.dyko")


def test_registering_a_name_again_replaces_the_class():
    replacement = type("Replacement", (NearestNeighbor,), {})
    dyko.register_method("nearest", NearestNeighbor)
    dyko.register_method("nearest", replacement)
    assert get_registered_methods() == {"nearest": replacement}


@pytest.mark.parametrize(
    ("name", "method_class", "message"),
    [
        ("dyko", NearestNeighbor, "reserved"),
        ("all", NearestNeighbor, "reserved"),
        ("a,b", NearestNeighbor, "must consist of"),
        ("", NearestNeighbor, "must consist of"),
        ("linear", torch.nn.Linear, "subclass of dyko.Method"),
        ("abstract", dyko.Method, "does not implement: fit, forward"),
        ("untyped", type("Untyped", (NearestNeighbor,), {"settings_class": dict}), "settings_class"),
    ],
)
def test_invalid_registration_is_refused(name, method_class, message):
    with pytest.raises(InputError, match=message):
        dyko.register_method(name, method_class)
    assert not get_registered_methods()


def test_entry_point_is_imported_only_when_its_method_is_resolved(install_plugin):
    install_plugin("nearest")
    assert "nearest" in list_method_names()
    resolve_method("probe")
    assert "example_plugin" not in sys.modules
    assert resolve_method("nearest")[0].__name__ == "NearestNeighbor"


@pytest.mark.parametrize("name", ["example_plugin", "example_plugin:NearestNeighbor"])
def test_method_name_is_never_imported_as_a_module(install_plugin, name):
    install_plugin("nearest")
    with pytest.raises(InputError, match="no method"):
        resolve_method(name)
    assert "example_plugin" not in sys.modules


def test_entry_point_cannot_replace_a_builtin_method(install_plugin):
    install_plugin("probe")
    assert resolve_method("probe")[0].__name__ == "LinearProbe"
    assert list_method_names().count("probe") == 1


def test_entry_point_that_fails_to_import_is_an_input_error(install_plugin):
    install_plugin("nearest", source="import missing_dependency")
    with pytest.raises(InputError, match=r"'nearest' .*failed to load.*missing_dependency"):
        resolve_method("nearest")
