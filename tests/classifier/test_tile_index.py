import numpy as np
import pytest
import torch

import dyko
from dyko.classifier import summary_cache, tile_shards
from dyko.classifier.search_queries import build_concept_query, embed_phrase
from dyko.classifier.tile_index import SearchQuery, TileIndex
from dyko.core.files import get_cache_directory

COORDS = np.array([(256 * (index % 10), 256 * (index // 10)) for index in range(50)])


@pytest.fixture
def features():
    return np.random.default_rng(0).normal(size=(4, 50, 64)).astype(np.float32)


@pytest.fixture
def files(tmp_path, features):
    files = {f"s{index}": tmp_path / f"s{index}.h5" for index in range(len(features))}
    for path, rows in zip(files.values(), features, strict=True):
        dyko.write_bag(path, dyko.Bag(rows, COORDS, tile_side=256))
    return files


def assert_matches_equal_brute_force(matches, features, vector):
    cosines = features @ vector / np.linalg.norm(features, axis=2) / np.linalg.norm(vector)
    found = [cosines[int(match.slide_id[1]), match.tile_index] for match in matches]
    assert [match.score for match in matches] == pytest.approx(found, abs=5e-3)
    assert found == pytest.approx(np.sort(cosines, axis=None)[::-1][: len(matches)], abs=5e-3)


def test_matches_equal_a_brute_force_search(files, features):
    matches = TileIndex(files).search(features[2, 13], 30)
    first = matches[0]
    assert (first.slide_id, first.tile_index, first.x_px, first.y_px, first.side_px) == (
        "s2",
        13,
        768,
        256,
        256,
    )
    assert len(matches) == 30
    assert_matches_equal_brute_force(matches, features, features[2, 13])


def test_a_projected_query_searches_projected_tiles(files, features):
    projection = torch.randn(64, 48, generator=torch.Generator().manual_seed(0))
    projected = features @ projection.numpy()
    matches = TileIndex(files).search(SearchQuery(torch.tensor(projected[1, 2]), projection))
    assert_matches_equal_brute_force(matches, projected, projected[1, 2])


def test_slides_can_be_excluded_and_limited(files, features):
    matches = TileIndex(files).search(features[0, :3], 1000, exclude={"s0"}, max_per_slide=2)
    assert sorted(match.slide_id for match in matches) == ["s1", "s1", "s2", "s2", "s3", "s3"]


def test_only_changed_files_and_corrupt_shards_are_indexed_again(files, features, monkeypatch):
    monkeypatch.setattr(summary_cache, "TIMESTAMP_RESOLUTION_NS", 0)  # the files are new
    TileIndex(files)
    read_paths = []
    monkeypatch.setattr(tile_shards, "read_bag", lambda path: read_paths.append(path) or dyko.read_bag(path))
    dyko.write_bag(files["s1"], dyko.Bag(features[1, ::-1], COORDS, tile_side=256))
    assert TileIndex(files).search(features[1, 0])[0].tile_index == 49
    assert read_paths == [files["s1"]]
    for path in get_cache_directory().rglob("*.safetensors"):
        path.write_bytes(b"truncated")
    assert TileIndex(files).search(features[1, 0])[0].tile_index == 49


def test_an_unreadable_file_is_a_failure_and_another_dimension_is_refused(files, features):
    files["s0"].write_bytes(b"not HDF5")
    assert list(TileIndex(files).failures) == ["s0"]
    dyko.write_bag(files["s0"], dyko.Bag(features[0, :, :8]))
    with pytest.raises(dyko.InputError, match="feature dimension"):
        TileIndex(files)


@pytest.mark.parametrize("query", [np.zeros(64), np.ones(8), np.full(64, np.nan)])
def test_an_invalid_query_is_refused(files, query):
    with pytest.raises(dyko.InputError, match="vector of dimension 64"):
        TileIndex(files).search(query)


@pytest.mark.parametrize("kind", ["text", "examples"])
def test_a_concept_finds_its_tiles(files, features, kind):
    index = TileIndex(files)
    bank = dyko.ConceptBank.from_vectors(features[3, :2], ["necrosis", "stroma"], kind)
    match = index.search(build_concept_query("Stroma", bank, index))[0]
    assert (match.slide_id, match.tile_index) == ("s3", 1)
    with pytest.raises(dyko.InputError, match="Choose from: necrosis"):
        build_concept_query("necrotic", bank, index)


def test_a_phrase_needs_an_aligned_encoder(files):
    with pytest.raises(dyko.InputError, match="one space"):
        embed_phrase("necrosis", TileIndex(files))
