"""Encoders from `register_encoder` and from entry points."""

import pickle
import sys

import cloudpickle
import pytest
import torch
from torch import nn

from dyko.core.errors import InputError
from dyko.encoders import image, registry
from dyko.encoders.loading import load_image_encoder
from dyko.encoders.registry import register_encoder, resolve_encoder, resolve_stored_encoder
from dyko.encoders.spec import Preprocessing
from tests.encoders.checkpoints import make_tiles, make_weights
from tests.encoders.test_images import assert_close, normalize_tiles

PLUGIN_SOURCE = """
from torch import nn

def create_network():
    return nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten())
"""


@pytest.fixture(autouse=True)
def _isolate_registry(monkeypatch):
    monkeypatch.setattr(registry, "_plugin_specs", {})


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    """A function that installs `source` as the module `lab_plugin`, with the entry point `lab-encoder`."""

    def install_package(source):
        metadata_directory = tmp_path / "site" / "lab_plugin-1.0.dist-info"
        metadata_directory.mkdir(parents=True)
        (metadata_directory / "METADATA").write_text("Name: lab-plugin\nVersion: 1.0\n")
        entry_points = "[dyko.encoders]\nlab-encoder = lab_plugin:create_network\n"
        (metadata_directory / "entry_points.txt").write_text(entry_points)
        (tmp_path / "site" / "lab_plugin.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path / "site")

    yield install_package
    sys.modules.pop("lab_plugin", None)


def create_network():
    network = nn.Sequential(nn.Conv2d(3, 8, 4), nn.Dropout(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    network.load_state_dict(make_weights({"0.weight": (8, 3, 4, 4), "0.bias": (8,)}))
    return network


def load_plugin(factory=create_network, **options):
    register_encoder("lab-encoder", factory, **{"tile_px": 32} | options)
    return load_image_encoder(resolve_encoder("lab-encoder"), "cpu")


def test_features_equal_the_module_output_in_evaluation_mode():
    encoder = load_plugin(mean=[0.5] * 3, std=[0.2] * 3)
    expected = create_network().eval()(normalize_tiles(make_tiles(32), Preprocessing([0.5], [0.2])))
    assert encoder.feature_dim == 8
    assert_close(encoder(make_tiles(32)), expected)


def test_revision_depends_on_weights_and_preprocessing():
    modified = create_network()
    modified[0].bias.data += 1
    encoders = [load_plugin(), load_plugin(lambda: modified), load_plugin(tile_px=16)]
    encoders += [load_plugin(std=[1] * 3), load_plugin(mean=[0] * 3), load_plugin(interpolation="bilinear")]
    assert len({encoder.revision for encoder in encoders}) == len(encoders)
    assert encoders[0].revision == "2607fdc8c06177d4"  # stored in feature files


def test_shared_module_is_not_modified(monkeypatch):
    monkeypatch.setattr(image, "select_inference_dtype", lambda device: torch.bfloat16)
    network = create_network()
    assert load_plugin(lambda: network).revision == load_plugin(lambda: network).revision
    assert (network.training, network[0].weight.dtype) == (True, torch.float32)


def test_pickled_spec_is_equal_and_loads_without_the_registry():
    expected = load_plugin(lambda: create_network())(make_tiles(32))
    spec = resolve_encoder("lab-encoder")
    received = pickle.loads(cloudpickle.dumps(spec))
    assert (received, hash(received)) == (spec, hash(spec))
    load_plugin(create_network)
    assert resolve_encoder("lab-encoder") != spec  # a worker must not reuse the replaced encoder
    registry._plugin_specs.clear()
    assert_close(load_image_encoder(received, "cpu")(make_tiles(32)), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "Uni_2"}, "reserved"),
        ({"name": "local-0123456789ab"}, "reserved"),
        ({"name": "lab/encoder"}, "`name`"),
        ({"name": ""}, "`name`"),
        ({"factory": nn.Flatten()}, "`factory`.*got a Flatten"),
        ({"factory": "lab_plugin:create_network"}, "`factory`"),
        ({"tile_px": 0}, "`tile_px`"),
        ({"tile_um": float("nan")}, "`tile_um`"),
        ({"mean": [0.5]}, "`mean`"),
        ({"std": [1, 0, 1]}, "`std`"),
        ({"interpolation": "nearest"}, "`interpolation`"),
    ],
)
def test_invalid_registration_is_rejected(arguments, message):
    with pytest.raises(InputError, match=message):
        register_encoder(**{"name": "lab-encoder", "factory": create_network} | arguments)
    assert registry.get_registered_encoders() == ()


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (dict, "returned a dict, expected an nn.Module"),
        (nn.Identity, r"returned \(1, 3, 32, 32\), expected shape"),
        (nn.Linear, "lab-encoder cannot be loaded.*TypeError"),
    ],
)
def test_invalid_network_is_rejected(factory, message):
    with pytest.raises(InputError, match=message):
        load_plugin(factory)


def test_entry_point_is_imported_only_when_it_is_requested(install_plugin):
    install_plugin(PLUGIN_SOURCE)
    resolve_encoder("keep")
    with pytest.raises(InputError, match=r"The names are: .*lab-encoder"):
        resolve_encoder("unknown")
    assert "lab_plugin" not in sys.modules
    assert load_image_encoder(resolve_stored_encoder("lab-encoder", "lab-encoder"), "cpu").feature_dim == 12


def test_entry_point_module_can_register_its_options(install_plugin):
    install_plugin(
        PLUGIN_SOURCE + "import dyko\ndyko.register_encoder('lab-encoder', create_network, tile_px=8)"
    )
    assert resolve_encoder("lab-encoder").tile_px == 8


def test_broken_entry_point_is_reported(install_plugin):
    install_plugin("import absent_dependency")
    with pytest.raises(InputError, match=r"plug-in 'lab-encoder' .*absent_dependency"):
        resolve_encoder("lab-encoder")


@pytest.mark.parametrize("name", ["lab_plugin", "lab_plugin:create_network", "lab_plugin.create_network"])
def test_stored_name_is_never_imported(install_plugin, name):
    install_plugin(PLUGIN_SOURCE)
    with pytest.raises(InputError, match=r"plug-in .* is not available"):
        resolve_stored_encoder(name, name)
    assert "lab_plugin" not in sys.modules


def test_plugin_does_not_replace_a_local_encoder_of_the_same_name():
    register_encoder("lab-encoder", create_network)
    with pytest.raises(InputError, match="local directory"):
        resolve_stored_encoder("lab-encoder", "local-0123456789ab")
