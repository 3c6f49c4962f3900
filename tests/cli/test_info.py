import json
import tarfile
import tomllib
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import yaml

import dyko
from tests.bags import make_planted_bags

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The files that format version 1 stored."""
    directory = tmp_path_factory.mktemp("version-1")
    with tarfile.open(ROOT / "tests/compatibility/version-1.tar.xz") as archive:
        archive.extractall(directory)
    return directory


def test_model_reports_its_settings_and_counts(run_cli, tmp_path):
    bags = make_planted_bags()[0][:7]
    labels, patients = list("aaaabbb"), [0, 0, 1, 2, 3, 4, 5]
    dyko.Classifier(seed=3, prototypes=4).fit(bags, labels, patients=patients).save(tmp_path / "model")
    facts = dyko.info(tmp_path / "model")
    assert facts["class_counts"] == {"a": {"slides": 4, "patients": 3}, "b": {"slides": 3, "patients": 3}}
    assert (facts["kind"], facts["dyko_version"], facts["seed"]) == ("model", version("dyko"), 3)
    assert facts["settings"]["prototypes"] == 4
    assert json.loads(run_cli("info", tmp_path / "model", "--json").stdout) == facts
    text = run_cli("info", tmp_path / "model").stdout
    assert "\n  encoder: not recorded\n" in text
    assert "prototypes=4" in text


def test_bank_reports_its_names_without_control_characters(run_cli, tmp_path):
    names = ["fat", "fat", "\x1b[2J", *map(str, range(60))]
    dyko.ConceptBank.from_vectors(np.eye(63), names).save(tmp_path / "bank.dyko")
    facts = dyko.info(tmp_path / "bank.dyko")
    assert (facts["kind"], facts["concept_count"], facts["concept_counts_by_name"]["fat"]) == ("bank", 63, 2)
    assert facts["dyko_version"] == version("dyko")
    text = run_cli("info", tmp_path / "bank.dyko").stdout
    assert "\x1b" not in text
    assert "and 12 more" in text


def test_evaluation_reports_its_fits_and_counts(tmp_path):
    bags = make_planted_bags(shots=5)[0][:9]
    options = {"methods": ["probe"], "shots": [2, "all"], "folds": 2, "repeats": 2, "seed": 5}
    dyko.evaluate(bags, list("aaaaabbbb"), tmp_path / "out", **options)
    facts = dyko.info(tmp_path / "out")
    assert (facts["kind"], facts["seed"]) == ("evaluation", 5)
    assert {name: counts["slides"] for name, counts in facts["tested_class_counts"].items()} == {
        "a": 5,
        "b": 4,
    }
    assert facts["methods"]["probe"]["fit_counts_by_shots"] == {"2": 4, "all": 4}
    assert json.loads(json.dumps(facts)) == facts


def test_mixed_directory_reports_each_extraction_and_each_corrupt_file(tmp_path):
    for name, tile_count, tile_um in [("a", 3, 128), ("b", 4, 256), ("c", 5, 256)]:
        origin = dyko.Origin(encoder="uni", tile_um=tile_um)
        dyko.write_bag(tmp_path / f"{name}.h5", dyko.Bag(np.ones((tile_count, 8)), origin=origin))
    (tmp_path / "d.h5").write_bytes(b"truncated")
    facts = dyko.info(tmp_path)
    groups = [(it["file_count"], it["tile_count"], it["features"]["tile_um"]) for it in facts["groups"]]
    assert (groups, list(facts["failures"])) == ([(2, 9, 256), (1, 3, 128)], ["d"])


def test_version_1_files_are_described(release, run_cli):
    model, file = dyko.info(release / "slides.dyko"), dyko.info(release / "features/slide-0.h5")
    bag = dyko.read_bag(release / "features/slide-0.h5")
    assert (model["format_version"], model["dyko_version"], model["class_counts"]) == (1, None, None)
    assert model["features"]["revision"] == file["features"]["revision"] == bag.origin.revision
    assert (file["tile_count"], file["feature_dim"]) == bag.features.shape
    assert (file["features"]["area"], file["features"]["tiling_version"]) == ("tissue", 1)
    assert dyko.info(release / "region-features")["groups"][0]["features"]["area"] == "regions"
    for kind in ("examples", "imported", "text"):
        assert dyko.info(release / f"banks/{kind}.dyko")["bank_kind"] == kind
    evaluation = dyko.info(release / "evaluation")
    assert list(evaluation["methods"]) == ["dyko", "probe", "simpleshot"]
    assert evaluation["methods"]["dyko"]["fit_counts_by_shots"] == {"2": 2}
    for path in (*release.glob("models/*"), release / "evaluation", release / "features"):
        result = run_cli("info", path)
        assert (result.exit_code, result.stdout.startswith("kind: ")) == (0, True), result.stderr


@pytest.mark.parametrize(
    "name", ["truncated.dyko", "changed.dyko", "table.csv", "list.txt", "empty", "study"]
)
def test_other_or_corrupt_path_is_refused(release, run_cli, tmp_path, name):
    content = (release / "slides.dyko").read_bytes()
    (tmp_path / "truncated.dyko").write_bytes(content[:-9])
    (tmp_path / "changed.dyko").write_bytes(content[:-9] + b"123456789")
    (tmp_path / "table.csv").write_text("a,b\n")
    (tmp_path / "list.txt").write_text(str(release / "features"))
    (tmp_path / "empty").mkdir()
    (tmp_path / "study/fits").mkdir(parents=True)
    (tmp_path / "study/fits/study.json").write_text("{")
    result = run_cli("info", tmp_path / name)
    assert (result.exit_code, result.stdout) == (2, "")
    assert name in result.stderr


def test_citation_has_the_package_version():
    citation = yaml.safe_load((ROOT / "CITATION.cff").read_text("utf-8"))
    assert (
        citation["version"]
        == tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"]
    )
