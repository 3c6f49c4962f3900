import json

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dyko.core.errors import InputError
from dyko.slides.regions import Region, is_ignored_name, parse_annotations, read_regions


@pytest.mark.parametrize(
    "text",
    ["", "{}", "[1]", '{"type": "Point"}', '{"type": "Polygon", "coordinates": [[[0, NaN]]]}', "[" * 9999],
)
def test_invalid_geojson_is_rejected(tmp_path, text):
    (tmp_path / "a.geojson").write_text(text)
    with pytest.raises(InputError, match=r"a\.geojson"):
        read_regions(tmp_path / "a.geojson")


SQUARE = [[0, 0], [9, 0], [9, 9], [0, 9], [0, 0]]


def write_geometries(path, *geometries):
    path.write_text(json.dumps([{"type": "Feature", "geometry": geometry} for geometry in geometries]))
    return path


@pytest.mark.parametrize(
    "geometry",
    [
        None,
        {},
        {"type": "polygon", "coordinates": [SQUARE]},
        {"type": "Polygon", "coordinates": []},
        {"type": "Polygon", "coordinates": SQUARE},
        {"type": "Polygon", "coordinates": [SQUARE[:2]]},
        {"type": "Polygon", "coordinates": [[[0, 0], [1, 1], [2, 2], [0, 0]]]},
        {"type": "MultiPolygon", "coordinates": [[]]},
        {"type": "GeometryCollection"},
    ],
)
def test_malformed_geometry_beside_a_valid_one_is_rejected(tmp_path, geometry):
    path = write_geometries(tmp_path / "a.geojson", {"type": "Polygon", "coordinates": [SQUARE]}, geometry)
    with pytest.raises(InputError, match=r"a\.geojson"):
        read_regions(path)


def test_closed_line_is_an_area_and_open_line_is_not(tmp_path):
    lines = [{"type": "LineString", "coordinates": points} for points in (SQUARE, SQUARE[:4])]
    (region,) = read_regions(write_geometries(tmp_path / "a.geojson", *lines))
    assert region.contains([[5, 5], [10, 5]]).tolist() == [True, False]


def test_points_and_open_lines_are_parsed_with_the_offset():
    geometries = [
        {"type": "Point", "coordinates": [1, 2, 0]},
        {"type": "LineString", "coordinates": SQUARE[:2]},
    ]
    parsed = [(item.points.tolist(), item.is_line) for item in parse_annotations(geometries, (10, 20))]
    assert parsed == [([[11, 22]], False), ([[10, 20], [19, 20]], True)]


def test_exclusion_names_are_recognized_and_tissue_names_are_not():
    ignored = ["Ignore*", "Ignore*: Fold", "Artefact", "ARTIFACTS", "exclude_2", "Pen mark", "Tissue fold"]
    included = ["", "Region*", "Tumor at ink", "Vocal fold", "Artifact-free", "Ground glass", "Penis"]
    assert list(filter(is_ignored_name, ignored + included)) == ignored


@given(st.integers(0, 10_000))
def test_containment_agrees_with_opencv(seed):
    rng = np.random.default_rng(seed)
    ring, points = rng.uniform(0, 100, (7, 2)).astype(np.float32), rng.integers(-10, 110, (60, 2))
    expected = [cv2.pointPolygonTest(ring, point, False) > 0 for point in points.tolist()]
    assert Region("", (ring.astype(float),)).contains(points).tolist() == expected
