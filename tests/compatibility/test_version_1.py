"""Files that version 0.1.0 stored must open whole, and give the results that it computed from them.

`version-1.tar.xz` was written by commit b1c6367 and is never regenerated. All its data is synthetic. To keep
it small, each large weight tensor repeats its first 61 values; the expected results are of those weights.
"""

import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dyko

ARCHIVE = Path(__file__).with_name("version-1.tar.xz")
with tarfile.open(ARCHIVE) as archive:
    MODEL_NAMES = [Path(name).stem for name in archive.getnames() if name.startswith("models/")]

pytestmark = pytest.mark.xdist_group("version-1")


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    directory = tmp_path_factory.mktemp("version-1")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(directory)
    return directory


@pytest.fixture
def workspace(release, tmp_path, monkeypatch):
    """A copy of the stored directories that a test may change, as the working directory."""
    shutil.copytree(release, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("models"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DYKO_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def bags(release):
    return [np.load(path) for path in sorted((release / "bags").iterdir())]


def snapshot_files(pattern):
    """Return the inode and content of each matching file: an atomic rewrite changes the inode."""
    files = {path: (path.stat().st_ino, path.read_bytes()) for path in Path().glob(pattern)}
    assert files
    return files


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_model_gives_stored_probabilities_evidence_and_flags(release, bags, name, tmp_path):
    model, expected = dyko.load(release / f"models/{name}.dyko"), np.load(release / f"expected/{name}.npz")
    assert model.classes_.tolist() == expected["classes"].tolist()
    probabilities = model.predict_proba(bags)
    np.testing.assert_allclose(np.log(probabilities), np.log(expected["probabilities"]), rtol=1e-4, atol=1e-3)
    assert [model.assess(bag).unfamiliar for bag in bags] == expected["unfamiliar"].tolist()
    assert [model.assess(bag).seen for bag in bags] == expected["seen"].tolist()

    explanations = [model.explain(bag) for bag in bags]
    if "attention" in expected:
        attention = np.concatenate([explanation.attention["visual"] for explanation in explanations])
        np.testing.assert_allclose(attention, expected["attention"], rtol=1e-3, atol=1e-7)
    if "evidence" in expected:
        evidence = np.concatenate([explanation.evidence for explanation in explanations])
        np.testing.assert_allclose(evidence, expected["evidence"], rtol=1e-3, atol=2e-5)
        np.testing.assert_allclose(explanations[0].constant, expected["constant"], atol=1e-5)
        concepts = [prototype.concepts for prototype in explanations[2].prototypes if prototype.concepts]
        for retrieved, expected_name in zip(concepts, expected["concepts"], strict=True):
            assert max(retrieved, key=lambda concept: concept.weight).name == (expected_name or None)

    model.save(tmp_path / "saved.dyko")
    np.testing.assert_array_equal(dyko.load(tmp_path / "saved.dyko").predict_proba(bags), probabilities)


@pytest.mark.parametrize("kind", ["examples", "text", "imported"])
def test_bank_has_stored_vectors_and_names(release, kind):
    bank = dyko.ConceptBank.load(release / f"banks/{kind}.dyko")
    expected = np.load(release / f"expected/bank-{kind}.npz")
    assert bank.kind == kind
    assert list(bank.names or ()) == expected["names"].tolist()
    np.testing.assert_array_equal(bank.vectors, expected["vectors"])


@pytest.mark.usefixtures("workspace")
def test_feature_directory_resumes_without_embedding():
    before = snapshot_files("features/*.h5")
    statuses = dyko.embed("slides", "features", encoder="encoder")
    assert snapshot_files("features/*.h5") == before
    columns = ["slide_id", "status", "tiles"]
    assert statuses[columns].to_numpy().tolist() == (
        pd.read_csv("expected/status.csv")[columns].to_numpy().tolist()
    )


@pytest.mark.usefixtures("workspace")
def test_sampled_region_features_resume_without_embedding():
    before = snapshot_files("region-features/*.h5")
    statuses = dyko.embed("slides/slide-0.tif", "region-features", encoder="encoder", regions="regions")
    assert statuses["status"].tolist() == ["done"]
    assert snapshot_files("region-features/*.h5") == before


@pytest.mark.usefixtures("workspace")
@pytest.mark.parametrize("source", ["features", "slides"])
def test_model_predicts_from_stored_features_and_cached_slides(source):
    before = snapshot_files("cache/features/*/*.h5")
    dyko.predict("slides.dyko", source, "predictions.csv", encoder="encoder")
    assert snapshot_files("cache/features/*/*.h5") == before
    expected = pd.read_csv("expected/slides.csv", index_col="slide_id").drop(columns="reason")
    actual = pd.read_csv("predictions.csv", index_col="slide_id")
    pd.testing.assert_frame_equal(
        actual.loc[expected.index, expected.columns], expected, atol=1e-4, check_dtype=False
    )


@pytest.mark.usefixtures("workspace")
def test_unfinished_evaluation_resumes_on_the_same_draws():
    before = snapshot_files("evaluation/fits/*/*.json")
    methods = ["dyko", "probe", "simpleshot"]
    dyko.evaluate(
        "cohort", "cohort.csv", "evaluation", methods=methods, shots=[2], folds=2, repeats=2, jobs=1
    )
    assert before.items() <= snapshot_files("evaluation/fits/*/*.json").items()
    actual, expected = (pd.read_csv(f"{name}/predictions.csv") for name in ("evaluation", "expected"))
    for method in ("probe", "simpleshot"):
        pd.testing.assert_frame_equal(
            actual.loc[actual["method"] == method, expected.columns].reset_index(drop=True),
            expected[expected["method"] == method].reset_index(drop=True),
            atol=1e-3,
        )
    assert (actual["method"] == "dyko").sum() == (expected["method"] == "dyko").sum()
