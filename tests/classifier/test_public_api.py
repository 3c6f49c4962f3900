"""The names that the `dyko` package exports, and a plug-in method that uses only those."""

import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dyko
from tests.bags import make_planted_bags

PLUGIN_SOURCE = """
import torch

import dyko


class CentroidSettings(dyko.Record):
    scale: float = 1.0


class NearestCentroid(dyko.Method):
    settings_class = CentroidSettings

    def __init__(self, dims, settings):
        super().__init__(dims, settings)
        self.register_buffer("centroids", torch.zeros(dims.class_count, dims.feature_dim))

    def fit(self, context):
        means = torch.stack([bag.mean for bag in context.training.bags])
        labels = torch.tensor(context.training.labels)
        self.centroids = torch.stack([means[labels == label].mean(0) for label in labels.unique()])

    def forward(self, tiles):
        return -self.settings.scale * (self.centroids - tiles.mean).norm(dim=1)
"""


def run_python(program, *args):
    return subprocess.run([sys.executable, "-c", program, *args], capture_output=True, text=True)


def test_every_name_in_dir_resolves():
    expected = {"Classifier", "ConceptBank", "read_bag", "write_bag", "register_method", "register_encoder"}
    assert expected | {"train", "predict", "__version__"} <= set(dir(dyko))
    for name in dyko.__all__:
        assert getattr(dyko, name).__name__ == name
    assert not hasattr(dyko, "no_such_name")


def test_the_version_is_the_projects():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert dyko.__version__ == project["version"]


def test_listing_the_names_imports_no_heavy_library():
    program = "import sys, dyko; dir(dyko), dyko.__version__; print({'torch', 'numpy'} & set(sys.modules))"
    assert run_python(program).stdout == "set()\n"


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("features").mkdir()
    bags, labels = make_planted_bags()
    for index, bag in enumerate(bags):
        dyko.write_bag(f"features/s{index}.h5", dyko.Bag(bag))
    slide_ids = [f"s{index}" for index in range(len(bags))]
    pd.DataFrame({"slide_id": slide_ids, "label": labels}).to_csv("labels.csv", index=False)
    return tmp_path


@pytest.mark.usefixtures("workspace")
def test_a_plugin_method_trains_predicts_and_explains_and_is_required_for_loading(run_cli):
    # In another process, so that this process's registry stays as it is.
    program = f"""{PLUGIN_SOURCE}
dyko.register_method("centroid", NearestCentroid)
assert dyko.Classifier("centroid").get_params()["scale"] == 1
dyko.train("features", "labels.csv", "model.dyko", method="centroid", settings={{"scale": 3}})
assert dyko.load("model.dyko").settings.scale == 3
dyko.predict("model.dyko", "features", "out.csv")
dyko.explain("model.dyko", "features/s0.h5", "explained")
"""
    process = run_python(program)
    assert process.returncode == 0, process.stderr
    assert np.array_equal(pd.read_csv("out.csv")["prediction"], pd.read_csv("labels.csv")["label"])
    assert Path("explained/index.html").exists()

    result = run_cli("predict", "model.dyko", "features", "-o", "other.csv")
    assert result.exit_code == 2
    assert "'centroid'" in result.stderr
    assert "plug-in" in result.stderr
