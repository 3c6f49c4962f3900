import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import dyko
from dyko.encoders.loading import load_text_tower
from dyko.encoders.registry import resolve_encoder
from dyko.knowledge import grounding
from dyko.knowledge.phrases import embed_phrases
from tests.bags import make_planted_bags
from tests.encoders import checkpoints

LESION_TILE_COUNT = 10  # the first row of the grid, in the slides s2 and s3


@pytest.fixture(autouse=True)
def _write_features(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    coords = np.array([(100 * (index % 10), 100 * (index // 10)) for index in range(50)])
    for index, features in enumerate(make_planted_bags(shots=2, tile_count=50, lesion_fraction=0.2)[0]):
        dyko.write_bag(f"features/s{index}.h5", dyko.Bag(features, coords, tile_side=100))
    ring = [[0, 0], [300, 0], [300, 100], [0, 100], [0, 0]]
    Path("region.geojson").write_text(json.dumps({"type": "Polygon", "coordinates": [ring]}))
    lesion = dyko.read_bag("features/s2.h5").features[:3]
    dyko.ConceptBank.from_vectors(lesion, ["lesion"] * 3, "examples").save("bank.dyko")


@pytest.mark.parametrize(
    "query",
    [
        ("--slide", "s2", "--tile", 0, "--tile", 1),
        ("--slide", "s2.h5", "--region", "region.geojson"),
        ("--concept", "lesion", "--concepts", "bank.dyko"),
    ],
)
def test_each_kind_of_query_finds_the_lesion_in_both_slides(run_cli, query):
    assert [run_cli("search", "features", *query, "-o", "found.csv").exit_code for _ in range(2)] == [0, 0]
    found = pd.read_csv("found.csv")
    expected = [(slide_id, 100 * index, 0) for slide_id in ("s2", "s3") for index in range(LESION_TILE_COUNT)]
    assert sorted(zip(found["slide_id"], found["x_px"], found["y_px"], strict=True)) == expected
    assert found["score"].is_monotonic_decreasing


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ((), "exactly one query"),
        (("--tile", 0), "need --slide"),
        (("--slide", "s9", "--tile", 0), "s9"),
        (("--slide", "s0", "--tile", 50), "from 0 to 49"),
        (("--concept", "lesion"), "--concepts"),
        (("--phrase", "necrosis"), "one space"),
    ],
)
def test_an_invalid_query_is_refused(run_cli, query, message):
    result = run_cli("search", "features", *query)
    assert (result.exit_code, message in result.stderr) == (2, True)


def test_a_corrupt_file_is_reported_and_the_others_are_searched(run_cli):
    Path("features/s0.h5").write_text("corrupt")
    result = run_cli("search", "features", "--slide", "s2", "--tile", 0)
    assert (result.exit_code, "s0 was not searched" in result.stderr, "s3" in result.stdout) == (
        1,
        True,
        True,
    )


@pytest.mark.parametrize("encoder_name", ["keep", "conch"])
def test_a_phrase_finds_the_tile_nearest_to_its_embedding(encoder_name, tmp_path, monkeypatch):
    checkpoints.shrink_architectures(monkeypatch)
    monkeypatch.setattr(
        grounding, "resolve_encoder", lambda value: replace(resolve_encoder(value), feature_dim=None)
    )
    encoder = f"{encoder_name}={checkpoints.save_builtin_checkpoint(encoder_name, tmp_path / encoder_name)}"
    tower = load_text_tower(resolve_encoder(encoder), torch.device("cpu"))
    vector = embed_phrases(["tumor cells"], tower)[0]
    features = torch.randn(30, tower.embedding_dim, generator=torch.Generator().manual_seed(0))
    # CONCH's features are stored before the projection into the text space.
    features[7] = 9 * (vector if tower.projection is None else vector @ tower.projection.pinverse())
    dyko.write_bag("aligned/slide.h5", dyko.Bag(features))
    first = dyko.search("aligned", phrase="tumor cells", encoder=encoder).tiles.iloc[0]
    assert (first["tile_index"], first["score"]) == (7, pytest.approx(1, abs=0.01))
