import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors import safe_open

import dyko
from dyko.cohort.metadata import Origin
from dyko.core.errors import InputError
from dyko.knowledge import MAX_BANK_SIZE
from dyko.knowledge.bank import BANK_FORMAT, ConceptBank
from dyko.knowledge.tasks import Task

VERSION_1_PATH = Path(__file__).with_name("bank-v1.dyko")
BANK = ConceptBank(
    torch.tensor([[1.0, 2], [3, 4], [5, 6]]),
    "examples",
    Origin(encoder="uni", space="uni", tile_um=128),
    ("stroma", "stroma", "Sézary"),
    ("one", "two", "three"),
    frozenset({"ab", "cd"}),
    slide_count=2,
    tissue_fractions=torch.tensor([0.25, 0.75, 1]),
    within_covariance=torch.eye(2),
    between_covariance=2 * torch.eye(2),
)


def get_fields(bank):
    return {
        name: value.tolist() if isinstance(value, torch.Tensor) else value
        for name, value in vars(bank).items()
    }


def read_stored_content(path):
    with safe_open(path, "pt") as file:
        header = json.loads(json.loads(file.metadata()["dyko"])["header"])
        return header, {key: file.get_tensor(key).tolist() for key in file.keys()}  # noqa: SIM118


def test_format_version_1_loads():
    assert get_fields(ConceptBank.load(VERSION_1_PATH)) == get_fields(BANK)


def test_saved_header_and_tensor_keys_equal_format_version_1(tmp_path):
    BANK.save(tmp_path / "bank.dyko")
    header, tensors = read_stored_content(tmp_path / "bank.dyko")
    assert list(header) == ["kind", "origin", "names", "sources", "fingerprints", "slides"]
    assert tensors.keys() == {"vectors", "shares", "within", "between"}
    assert (header, tensors) == read_stored_content(VERSION_1_PATH)


@pytest.mark.parametrize("name", ["bank.dyko", "bank.pt"])
@pytest.mark.parametrize(
    "bank", [BANK, ConceptBank(torch.eye(2), "imported"), ConceptBank.from_vectors([[3, 4]], ["Sézary"])]
)
def test_save_and_load_round_trip(tmp_path, bank, name):
    bank.save(tmp_path / name)
    assert get_fields(ConceptBank.load(tmp_path / name)) == get_fields(bank)


def test_save_replaces_a_bank_and_requires_overwrite_for_other_files(tmp_path):
    (path := tmp_path / "notes.txt").write_text("user content")
    with pytest.raises(InputError, match="`overwrite`"):
        BANK.save(path)
    assert path.read_text() == "user content"
    BANK.save(path, overwrite=True)
    replace(BANK, slide_count=7).save(path)
    assert ConceptBank.load(path).slide_count == 7


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"names": ("one",)}, "'names' has length 1, expected 3"),
        ({"within_covariance": torch.eye(3)}, r"'within' has shape \(3, 3\), expected \(2, 2\)"),
        ({"vectors": torch.ones(3)}, "'vectors' is missing, or is not a non-empty matrix"),
        ({"tissue_fractions": torch.ones(3) / 0}, "'shares' holds values that are not finite"),
    ],
)
def test_inconsistent_file_is_refused(tmp_path, overrides, message):
    replace(BANK, **overrides).save(tmp_path / "bank")
    with pytest.raises(InputError, match=f"is corrupt: .*{message}"):
        ConceptBank.load(tmp_path / "bank")


def test_newer_format_version_is_refused(tmp_path, monkeypatch):
    newer_format = replace(BANK_FORMAT, migrations=(lambda header, tensors: (header, tensors),))
    with monkeypatch.context() as patch:
        patch.setattr("dyko.knowledge.bank.BANK_FORMAT", newer_format)
        BANK.save(tmp_path / "bank")
    with pytest.raises(InputError, match="version 2"):
        ConceptBank.load(tmp_path / "bank")


def test_tile_features_are_refused_as_bank(tmp_path):
    torch.save(torch.ones(5, 8), tmp_path / "slide.pt")
    with pytest.raises(InputError, match="`examples`"):
        ConceptBank.load(tmp_path / "slide.pt")


def test_loading_a_pickle_runs_no_code(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    torch.save(DirectoryCreator(), tmp_path / "bank.pt")
    with pytest.raises(InputError, match=r"bank\.pt"):
        ConceptBank.load(tmp_path / "bank.pt")
    assert not (tmp_path / "created").exists()


def test_embeddings_of_dyko_authors_load(data_directory):
    bank = ConceptBank.load(data_directory / "peer-files/dyko/text_embeddings_NSCLC.pt")
    assert (bank.kind, bank.vectors.shape) == ("imported", (1000, 768))
    assert (bank.names, bank.origin) == (None, Origin())


@pytest.mark.parametrize(
    "convert",
    [
        list,
        np.array,
        pd.DataFrame,
        lambda rows: np.array(rows, ">f8"),
        lambda rows: 1e-30 * np.array(rows),
        lambda rows: torch.tensor(rows, dtype=torch.bfloat16, requires_grad=True),
    ],
)
def test_from_vectors_scales_text_embeddings_to_unit_length(convert):
    bank = ConceptBank.from_vectors(convert([[3, 4], [0, -2]]), np.array(["glands", "stroma"]))
    torch.testing.assert_close(bank.vectors, torch.tensor([[0.6, 0.8], [0, -1]]))
    assert (bank.kind, bank.names, bank.origin) == ("text", ("glands", "stroma"), Origin())


def test_from_vectors_copies_examples_without_scaling():
    vectors = torch.tensor([[3.0, 4], [1, 0]])
    bank = ConceptBank.from_vectors(vectors, ["fat", "fat"], kind="examples")
    vectors.zero_()
    assert (bank.kind, bank.vectors.tolist()) == ("examples", [[3, 4], [1, 0]])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"vectors": np.ones(2)}, r"shape \(2,\)"),
        ({"vectors": np.ones((0, 2)), "names": []}, r"shape \(0, 2\)"),
        ({"vectors": np.ones((MAX_BANK_SIZE + 1, 2))}, "limits"),
        ({"vectors": [[1, 2], [3]]}, "equal length"),
        ({"vectors": torch.eye(2).to_sparse()}, "dense"),
        ({"vectors": [["1"], ["2"]]}, "real numbers"),
        ({"vectors": torch.eye(2) * 1j}, "real numbers"),
        ({"vectors": [[1, 0], [np.nan, 1]]}, "Row 1 of `vectors` is NaN"),
        ({"vectors": [[1e300, 0], [0, 1]]}, "Row 0 of `vectors` is NaN"),
        ({"vectors": [[1, 0], [0, 0]]}, "Row 1 of `vectors` is zero"),
        ({"names": ["a"]}, "length 1, but `vectors` has 2 rows"),
        ({"names": "ab"}, "type str"),
        ({"names": {"a", "b"}}, "type set"),
        ({"names": None}, "type NoneType"),
        ({"names": ["a", " "]}, "Item 1"),
        ({"names": [0, "b"]}, "Item 0"),
        ({"kind": "imported"}, "expected 'text' or 'examples'"),
        ({"encoder": "uni"}, "no text tower"),
    ],
)
def test_from_vectors_refuses_invalid_arguments(overrides, message):
    with pytest.raises(InputError, match=message):
        ConceptBank.from_vectors(**{"vectors": np.eye(2), "names": ["a", "b"]} | overrides)


@pytest.mark.parametrize("kind", ["text", "examples"])
def test_from_vectors_names_the_tiles_of_an_unknown_encoder(tmp_path, kind):
    rng, names = np.random.default_rng(0), ["stroma", "carcinoma", "fat", "necrosis"]
    vectors = 6 * np.eye(16)[: len(names)]

    def make_bag(lesion_tile_count):
        return vectors[(np.arange(48) < lesion_tile_count).astype(int)] + rng.normal(0, 0.3, (48, 16))

    dyko.ConceptBank.from_vectors(vectors, names, kind).save(tmp_path / "bank.dyko")
    task = Task(classes={"normal": {}, "tumor": {"like": ["carcinoma"]}})
    model = dyko.Classifier(concepts=tmp_path / "bank.dyko", task=task)
    model.fit([make_bag(count) for count in (0, 8) * 3], ["normal", "tumor"] * 3).save(
        tmp_path / "model.dyko"
    )
    explanation = dyko.load(tmp_path / "model.dyko").explain(make_bag(8))
    assert explanation.logits.argmax() == 1
    for tile_index, expected_name in ((0, "carcinoma"), (47, "stroma")):
        concept = explanation.prototypes[explanation.members[tile_index]].concepts[0]
        assert (concept.name, concept.close) == (expected_name, True)
