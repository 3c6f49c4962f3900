import json
from dataclasses import replace
from typing import Annotated

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import dyko
from dyko.core.container import FileFormat
from dyko.core.errors import InputError
from dyko.core.records import StoredRecord, stored_as


class HeaderV1(StoredRecord):
    feature_dim: Annotated[int, stored_as("width")]


class HeaderV2(StoredRecord):
    feature_dim: Annotated[int, stored_as("dim")]


class HeaderV3(HeaderV2):
    weight_count: Annotated[int, stored_as("weight_count")]


def migrate_v1(header, tensors):
    return {"dim": header["width"]}, {"head.weight": tensors["weight"].T}


def migrate_v2(header, tensors):
    weight = tensors["head.weight"]
    return header | {"weight_count": weight.numel()}, {"head.weight": weight + 1}


V1 = FileFormat("model", HeaderV1)
V2 = FileFormat("model", HeaderV2, (migrate_v1,))
V3 = FileFormat("model", HeaderV3, (migrate_v1, migrate_v2))
WEIGHT = torch.arange(6.0).reshape(2, 3)


@pytest.fixture
def path(tmp_path):
    """A file of version 1."""
    V1.write(tmp_path / "model", HeaderV1(feature_dim=3), {"weight": WEIGHT, "count": torch.tensor(2)})
    return tmp_path / "model"


def read_envelope(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["dyko"])


def edit_envelope(path, **changes):
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    save_file(tensors, path, {"dyko": json.dumps(read_envelope(path) | changes)})


def test_the_envelope_and_checksum_are_those_of_released_files(path):
    assert read_envelope(path) == {
        "dyko_version": dyko.__version__,  # the released reader ignores this key
        "kind": "model",
        "version": 1,
        "checksum": "449b7669c7cc38b34a294c00fe15ac44092b4dba1ae1305880777193cdb2d30a",
        "header": '{"width":3}',
    }


@pytest.mark.parametrize("stored_format", [V1, V2, V3], ids=["v1", "v2", "v3"])
def test_each_migration_from_the_stored_version_runs_once_in_order(path, stored_format):
    stored_format.write(path, *stored_format.read(path))
    content = path.read_bytes()
    header, tensors = V3.read(path)
    assert header == HeaderV3(feature_dim=3, weight_count=6)
    torch.testing.assert_close(tensors, {"head.weight": WEIGHT.T + 1})
    assert path.read_bytes() == content


def test_the_checksum_is_verified_before_any_migration(path):
    edit_envelope(path, header='{"width":4}')
    file_format = replace(V2, migrations=(lambda *_: pytest.fail("migrated a corrupt file"),))
    with pytest.raises(InputError, match="checksum does not match"):
        file_format.read(path)


def test_a_key_that_a_migration_requires_is_reported(path):
    V1.write(path, HeaderV1(feature_dim=3), {})
    with pytest.raises(InputError, match="version 1 requires the key 'weight'"):
        V3.read(path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 4}, "version 4, and this dyko reads up to version 3. Upgrade"),
        ({"version": 0}, "version is 0"),
        ({"version": 1.5}, "version is 1.5"),
        ({"version": "1"}, "version is '1'"),
        ({"kind": "bank"}, "is a dyko bank, not a model"),
        ({"header": 3}, "not a valid dyko model"),
    ],
)
def test_an_invalid_envelope_is_rejected(path, changes, message):
    assert V3.matches(path)
    edit_envelope(path, **changes)
    with pytest.raises(InputError, match=message):
        V3.read(path)
    assert not V3.matches(path)
