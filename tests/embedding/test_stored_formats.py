"""The keys that embedding stores. A failure here means that users' existing files would not be recognized."""

import hashlib
import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import dyko
from dyko.cohort.features import read_feature_header
from dyko.cohort.metadata import Origin
from dyko.embedding.cache import get_cached_feature_path, get_encoder_record_path
from dyko.slides.tiling import TILING_VERSION

ORIGIN = Origin(encoder="tiny", revision="r1", space="local-1", tile_um=112, tile_px=32, repeatable=True)


def compute_version_1_key(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def test_cache_paths_are_pinned():
    path = get_cached_feature_path(ORIGIN, "abc", 0.5, "")
    assert (
        path.relative_to(dyko.cache().path).as_posix()
        == "features/9f55a3b97b9a059fb809cfe1/8a383288cfde6856141a3090.h5"
    )
    record_path = get_encoder_record_path("tiny", "r1")
    assert record_path.relative_to(dyko.cache().path).as_posix() == "encoders/2a181a5f836a91e3c61071ee"


@given(name=st.text(), mpp=st.floats(0.01, 100))
@example(name='it\'s a \\ "dir"\N{NO-BREAK SPACE}µ\n', mpp=2.0)
def test_cache_keys_equal_those_of_version_1_for_any_encoder_name(name, mpp):
    origin = ORIGIN.model_copy(update={"encoder": name})
    path = get_cached_feature_path(origin, "abc", mpp, "def")
    assert path.parent.name == compute_version_1_key(1, origin.model_dump_json())
    assert path.stem == compute_version_1_key("abc", mpp, "def")


@pytest.fixture
def feature_directory(write_slides, output_directory, encoder_path):
    dyko.embed(write_slides("a"), output_directory, encoder=encoder_path)
    return output_directory


def test_feature_directory_stores_the_pinned_keys(feature_directory, encoder_path):
    extra = read_feature_header(feature_directory / "a.h5").extra
    released_keys = {"checksum", "stamp", "place", "regions", "tiles_found", "tiles_damaged", "note"}
    assert set(extra) == released_keys | {"precision", "dyko_version"}
    settings = json.loads((feature_directory / ".dyko/settings.json").read_text())
    origin_keys = ["encoder", "revision", "space", "tile_um", "tile_px", "max_tiles", "repeatable"]
    assert list(settings.pop("origin")) == origin_keys + ["tiling_version"] * (TILING_VERSION > 1)
    assert settings == {"encoder": str(encoder_path), "regions": None}
    status_lines = (feature_directory / "status.csv").read_text("utf-8-sig").splitlines()
    assert status_lines == ["slide_id,status,tiles,reason", "a,done,48,"]
