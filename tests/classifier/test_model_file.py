from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dyko
from dyko.classifier.model_file import MODEL_FORMAT
from tests.bags import make_planted_bags

BAGS, LABELS = make_planted_bags(class_count=3, shots=2, tile_count=20)


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.dyko"
    bags = [dyko.Bag(bag, slide_id=f"Ward-7-{index}") for index, bag in enumerate(BAGS)]
    dyko.Classifier().fit(bags, LABELS, patients=[f"Ward-7-{index}" for index in range(6)]).save(path)
    return path


@pytest.mark.parametrize("method", ["dyko", "dyko-no-waki", "dyko-linear", "dyko-paper", "abmil", "probe"])
def test_a_reloaded_model_predicts_and_explains_the_same(method, tmp_path):
    model = dyko.Classifier(method, **({} if method == "probe" else {"updates": 3})).fit(BAGS, "aabbcc")
    model.save(tmp_path / "model.dyko")
    reloaded = dyko.load(tmp_path / "model.dyko")
    assert reloaded.classes_.tolist() == ["a", "b", "c"]
    assert np.array_equal(reloaded.predict_proba(BAGS), model.predict_proba(BAGS))
    assert np.array_equal(reloaded.explain(BAGS[0]).evidence, model.explain(BAGS[0]).evidence)


def test_the_file_contains_no_slide_id_and_no_patient_id(model_path):
    assert b"Ward-7" not in model_path.read_bytes()


@given(st.floats(0, 1, exclude_max=True), st.booleans())
def test_a_truncation_or_a_flipped_bit_is_refused_or_harmless(model_path, position, truncate):
    content = bytearray(model_path.read_bytes())
    offset = int(position**3 * len(content))  # mostly in the header, which the checksum covers only in part
    content[offset] ^= 4
    corrupt_path = model_path.with_name("corrupt.dyko")
    corrupt_path.write_bytes(content[:offset] if truncate else content)
    try:
        result = dyko.load(corrupt_path).predict_proba(BAGS)
    except dyko.InputError as error:
        result = str(error)
    if truncate or isinstance(result, str):
        assert "corrupt.dyko" in result
    else:
        assert np.array_equal(result, dyko.load(model_path).predict_proba(BAGS))


def test_a_newer_format_is_refused_by_name(model_path, tmp_path):
    newer_format = replace(MODEL_FORMAT, migrations=(*MODEL_FORMAT.migrations, lambda *content: content))
    newer_format.write(tmp_path / "new.dyko", *MODEL_FORMAT.read(model_path))
    with pytest.raises(dyko.InputError, match=f"format version {MODEL_FORMAT.version + 1}"):
        dyko.load(tmp_path / "new.dyko")


def test_saving_does_not_replace_a_file_that_is_not_a_model(model_path, tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("mine")
    with pytest.raises(dyko.InputError, match="overwrite"):
        dyko.load(model_path).save(notes)
    assert notes.read_text() == "mine"


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_earlier_model(model_path, tmp_path, monkeypatch, failure):
    path = tmp_path / "model.dyko"
    path.write_bytes(model_path.read_bytes())

    def raise_failure(_):
        raise failure

    monkeypatch.setattr("os.fsync", raise_failure)
    with pytest.raises(type(failure)):
        dyko.Classifier("probe").fit(BAGS, LABELS).save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == model_path.read_bytes()


@pytest.mark.parametrize("key", ["method.centre", "familiarity.limit"])
def test_a_missing_tensor_is_named(model_path, tmp_path, key):
    header, tensors = MODEL_FORMAT.read(model_path)
    del tensors[key]
    MODEL_FORMAT.write(tmp_path / "model.dyko", header, tensors)
    with pytest.raises(dyko.InputError, match=f"model.dyko is corrupt: tensor '{key}' is missing"):
        dyko.load(tmp_path / "model.dyko")
