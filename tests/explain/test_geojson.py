import json

import numpy as np
import pytest

import dyko
from dyko.reports.explanation.geojson import trace_outlines
from dyko.slides.regions import Region, read_regions
from tests.explain.helpers import (
    CLASSES,
    make_grid,
    read_tiles,
    write_features,
)


@pytest.fixture(scope="module")
def path_and_explanation(model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("geojson")
    dyko.explain(model, write_features(directory / "features", lesion_indices=(9, 10, 18)), directory / "out")
    return directory / "out/explanations/case.geojson", model.explain(directory / "features/case.h5")


def test_geojson_has_fields_that_qupath_requires(path_and_explanation):
    path, explanation = path_and_explanation
    collection = json.loads(path.read_text(), parse_constant=pytest.fail)
    assert collection["type"] == "FeatureCollection"
    kinds = [feature["properties"]["objectType"] for feature in collection["features"]]
    assert kinds == ["annotation"] * len(explanation.prototypes) + ["tile"] * 48
    for feature in collection["features"]:
        properties, geometry = feature["properties"], feature["geometry"]
        assert feature["type"] == "Feature"
        assert all(type(value) in (int, float) for value in properties["measurements"].values())
        polygons = {"Polygon": [geometry["coordinates"]], "MultiPolygon": geometry["coordinates"]}
        assert all(
            ring[0] == ring[-1] and len(ring) > 4 for rings in polygons[geometry["type"]] for ring in rings
        )
        if properties["objectType"] == "annotation":
            assert properties["classification"].keys() == {"name", "color"}
            assert [type(value) for value in properties["classification"]["color"]] == [int] * 3


def test_measurements_equal_explanation_and_sum_to_logits(path_and_explanation):
    path, explanation = path_and_explanation
    tiles = read_tiles(path)
    evidence = tiles[[f"Evidence: {name}" for name in CLASSES]].to_numpy()
    np.testing.assert_array_equal(tiles[["x", "y"]], make_grid(8, 6, 64))
    np.testing.assert_allclose(evidence.sum(0) + explanation.constant, explanation.logits, atol=1e-4)
    for stream, weights in explanation.attention.items():
        np.testing.assert_allclose(tiles[f"Attention: {stream}"], 48 * weights, rtol=1e-4)


def test_region_contains_exactly_the_tiles_of_its_prototype(path_and_explanation):
    path, _ = path_and_explanation
    numbers = read_tiles(path)["Prototype"]
    regions = [region for region in read_regions(path) if region.name]
    assert len(regions) == numbers.max()
    for number, region in enumerate(regions, 1):
        assert region.name == f"Prototype {number}"
        np.testing.assert_array_equal(region.contains(make_grid(8, 6, 64) + 32), numbers == number)


@pytest.mark.parametrize("step", [64, 1], ids=["on a lattice", "on no lattice"])
def test_outlines_cover_boxes_and_never_touch(step):
    rng = np.random.default_rng(0)
    corners = rng.integers(-128 // step, 900 // step, (220, 2)) * step
    polygons = trace_outlines(np.hstack([corners, corners + 64]))
    points = rng.integers(-150, 1000, (4000, 1, 2)) + 0.5
    inside = sum(Region("", tuple(map(np.array, rings))).contains(points).astype(int) for rings in polygons)
    np.testing.assert_array_equal(inside, ((points > corners) & (points < corners + 64)).all(2).any(1))
    assert max(map(len, polygons)) > 1  # there are holes
    vertices = [tuple(point) for rings in polygons for ring in rings for point in ring[1:]]
    assert len(set(vertices)) == len(vertices)
