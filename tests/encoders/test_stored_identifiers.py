"""Feature files, banks and models store these names, spaces and revisions, which must never change."""

import pytest
from safetensors.torch import load_file, save_file

from dyko.encoders.loading import load_image_encoder
from dyko.encoders.registry import resolve_encoder
from tests.encoders.checkpoints import make_weights
from tests.encoders.tiny import save_image_model

SPACES = {
    "keep": ("keep", "keep"),
    "titan": ("conch-v1.5", "titan-text"),
    "conch-z": ("conch-v1.5", "conch-z-text"),
    "conch": ("conch", "conch-text"),
    "plip": ("plip", "plip"),
    "quiltnet": ("quiltnet", "quiltnet"),
    "uni": ("uni", None),
    "uni2": ("uni2", None),
    "virchow2": ("virchow2", None),
    "h-optimus": ("h-optimus", None),
    "phikon-v2": ("phikon-v2", None),
    "dinov2-small": ("dinov2-small", None),
    "conch_v15": ("conch-v1.5", "titan-text"),
    "quiltnet-b-16": ("wisdomik/QuiltNet-B-16", "wisdomik/QuiltNet-B-16"),
    "h-optimus-1": ("hoptimus1", None),
    "midnight": ("midnight12k", None),
    "hibou-b": ("hibou_b", None),
    "hibou-l": ("hibou_l", None),
    "ctranspath": ("1aurent/swin_tiny_patch4_window7_224.CTransPath", None),
    **{name: (name, None) for name in ("virchow", "h0-mini", "gigapath", "mstar", "musk", "phikon")},
    **{f"kaiko-vit{size}": (f"kaiko-vit{size}", None) for size in ("s16", "s8", "b16", "b8", "l14")},
}
# Of the small checkpoints in `tests.encoders.checkpoints`.
REVISIONS = {
    "uni": "a389b6cf55b0219e",
    "uni2": "418259a7bfc885a9",
    "virchow2": "8f27c4b96f6be118",
    "h-optimus": "3671cc97cc88dc3c",
    "keep": "cef510f6764ffac0",
    "titan": "c0b3649fcb49f7ce",
    "conch": "90c3a2ac3bc67a48",
    "conch-z": "c0b3649fcb49f7ce",
}


@pytest.mark.parametrize("name", SPACES)
def test_builtin_name_and_spaces(name):
    spec = resolve_encoder(name)
    assert (spec.name, spec.space, spec.text_space) == (name, *SPACES[name])


@pytest.mark.parametrize("name", REVISIONS)
def test_builtin_revision(make_builtin_spec, name):
    assert load_image_encoder(make_builtin_spec(name), "cpu").revision == REVISIONS[name]


def test_local_space_and_revision(tmp_path):
    path = save_image_model(tmp_path) / "model.safetensors"
    # Unlike `torch.randn`, `make_weights` gives the same values on every processor.
    save_file(make_weights({key: tuple(tensor.shape) for key, tensor in load_file(path).items()}), path)
    spec = resolve_encoder(str(tmp_path))
    assert (spec.space, load_image_encoder(spec, "cpu").revision) == (
        "local-ed8f9dafd3f9",
        "24adc798b01e05dd",
    )


@pytest.mark.usefixtures("data_directory")  # like the other tests of real data, this one needs a download
def test_dinov2_small_revision():
    assert load_image_encoder(resolve_encoder("dinov2-small"), "cpu").revision == "539b76fca0b2b53e"
