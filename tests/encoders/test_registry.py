import json
import shutil
import subprocess
import sys

import pytest
import torch

from dyko.core.errors import InputError
from dyko.encoders.loading import load_image_encoder
from dyko.encoders.registry import DEFAULT_ENCODER, find_registered_encoder, resolve_encoder
from tests.encoders.checkpoints import save_builtin_checkpoint
from tests.encoders.tiny import save_image_model


@pytest.mark.parametrize(
    ("external_name", "builtin_name"),
    [
        ("conch_v1", "conch"),
        ("conch_v15", "conch_v15"),
        ("conch1_5", "conch_v15"),
        ("hoptimus1", "h-optimus-1"),
        ("owkin/phikon", "phikon"),
        ("uni_v1", "uni"),
        ("uni_v2", "uni2"),
        ("hoptimus0", "h-optimus"),
        ("h-optimus-0", "h-optimus"),
        ("phikon_v2", "phikon-v2"),
        ("MahmoodLab/uni", "uni"),
        ("facebook/dinov2-small", "dinov2-small"),
    ],
)
def test_external_names_resolve_to_builtin_encoders(external_name, builtin_name):
    assert find_registered_encoder(external_name).name == builtin_name


@pytest.mark.parametrize("name", ["h-optimus-2", "virchow3", "None", ""])
def test_similar_name_does_not_match_a_builtin_encoder(name):
    assert find_registered_encoder(name) is None


def test_text_alignment():
    alignments = [
        resolve_encoder(name).text_alignment for name in (DEFAULT_ENCODER, "conch-z", "titan", "uni")
    ]
    assert alignments == ["aligned", "aligned", "unaligned", None]


def test_resolving_does_not_import_pytorch(tmp_path):
    code = (
        "import sys; from dyko.encoders.registry import *; resolve_encoder(sys.argv[1]); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", code, save_image_model(tmp_path)], text=True)
    assert "torch" not in modules.split()


def test_local_space_depends_on_weights_and_not_on_path(tmp_path):
    first = resolve_encoder(str(save_image_model(tmp_path / "a" / "model")))
    other = resolve_encoder(str(save_image_model(tmp_path / "b" / "model", seed=1)))
    moved = resolve_encoder(str(shutil.copytree(first.source, tmp_path / "moved")))
    assert (first.name, first.tile_px) == ("model", 32)
    assert moved.space == first.space != other.space
    revisions = [load_image_encoder(spec, "cpu").revision for spec in (moved, first, other)]
    assert revisions[0] == revisions[1] != revisions[2]


@pytest.mark.parametrize("name", ["keep", "titan"])
def test_builtin_encoder_is_detected_from_model_type(tmp_path, name):
    assert resolve_encoder(str(save_builtin_checkpoint(name, tmp_path))) == resolve_encoder(
        f"{name}={tmp_path}"
    )


def test_directory_with_wrong_builtin_name_is_rejected(tmp_path):
    with pytest.raises(InputError, match="is not dinov2-small"):
        load_image_encoder(resolve_encoder(f"dinov2-small={save_image_model(tmp_path)}"), "cpu")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("kep", "The names are: keep"),
        ("", "not a known name"),
        ("{0}/absent", "not a known name"),
        ("keep=", "not a directory"),
        ("keep={0}/absent", "not a directory"),
        ("{0}", "uni=DIRECTORY"),
    ],
)
def test_invalid_name_is_rejected(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        resolve_encoder(name.format(tmp_path))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_truncated_file_is_rejected(tmp_path, name):
    path = save_image_model(tmp_path) / name
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match="cannot be loaded"):
        load_image_encoder(resolve_encoder(str(tmp_path)), "cpu")


@pytest.mark.parametrize(
    "code", [{"auto_map": {"AutoModel": "own.Model"}}, {"_attn_implementation_internal": "someone/kernel"}]
)
def test_remote_code_is_rejected(tmp_path, code):
    path = save_image_model(tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | code))
    with pytest.raises(InputError, match="requires remote code"):
        resolve_encoder(str(tmp_path))


def test_pickle_cannot_run_code(tmp_path):
    marker = tmp_path / "ran"

    class FileCreator:
        def __reduce__(self):
            return marker.touch, ()

    torch.save({"weight": FileCreator()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="could run code"):
        load_image_encoder(resolve_encoder(f"uni={tmp_path}"), "cpu")
    assert not marker.exists()


class LargeByteArray:
    def __reduce__(self):
        return bytearray, (2**26,)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (LargeByteArray(), "more than tensors"),
        (torch.zeros(1).expand(2**12, 2**12), r"declares [\d,]+ bytes"),
    ],
)
def test_small_file_that_declares_large_tensors_is_rejected(tmp_path, value, message):
    torch.save({"weight": value}, tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match=message):
        load_image_encoder(resolve_encoder(f"uni={tmp_path}"), "cpu")


def test_legacy_torch_format_is_rejected(tmp_path):
    path = tmp_path / "pytorch_model.bin"
    torch.save({"weight": LargeByteArray()}, path, _use_new_zipfile_serialization=False)
    with pytest.raises(InputError, match="legacy format"):
        load_image_encoder(resolve_encoder(f"uni={tmp_path}"), "cpu")


def test_truncated_torch_file_is_rejected(tmp_path):
    path = save_builtin_checkpoint("uni", tmp_path) / "pytorch_model.bin"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="is corrupt"):
        load_image_encoder(resolve_encoder(f"uni={tmp_path}"), "cpu")
