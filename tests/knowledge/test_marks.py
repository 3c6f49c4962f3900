import json

import numpy as np
import pytest

import dyko
from dyko.knowledge.mark_files import append_points
from dyko.knowledge.marks import locate_marks, resolve_roles, validate_marks
from dyko.slides.regions import parse_annotations, read_annotations

# A grid of 4 × 4 tiles of 100 px from (1000, 1000), in row-major order.
COORDS = [(1000 + 100 * column, 1000 + 100 * row) for row in range(4) for column in range(4)]
BAG = dyko.Bag(np.ones((16, 2)), COORDS, "slide", tile_side=100)
CLASSES = [("LUAD", "adenocarcinoma"), ("tumor",)]


def make_feature(name, geometry_type, coordinates):
    geometry = {"type": geometry_type, "coordinates": coordinates}
    return {"type": "Feature", "geometry": geometry, "properties": {"classification": {"name": name}}}


def make_square(name, x, y, side):
    return make_feature(
        name, "Polygon", [[[x, y], [x + side, y], [x + side, y + side], [x, y + side], [x, y]]]
    )


def locate_features(*features, bag=BAG, offset=(0, 0)):
    marks = locate_marks(parse_annotations(list(features), offset), bag)
    return {name: indices.tolist() for name, indices in marks.items()}


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ([make_feature("a", "Point", [1199, 1001])], {"a": [1]}),
        ([make_feature("a", "MultiPoint", [[1050, 1350], [1060, 1350], [1399, 1399]])], {"a": [12, 15]}),
        ([make_square("a", 1000, 1000, 200)], {"a": [0, 1, 4, 5]}),
        ([make_square("a", 1205, 1005, 20)], {"a": [2]}),
        (
            [make_square("a", 1000, 1000, 200), make_square("Ignore*", 1100, 1100, 100)],
            {"a": [0, 1, 4], "Ignore*": [5]},
        ),
        ([make_square("Region*", 1000, 1000, 200)], {}),
        ([make_square("Ignore*", 100, 100, 200)], {}),
    ],
)
def test_shapes_mark_the_tiles_under_them(features, expected):
    assert locate_features(*features) == expected


def test_qupath_coordinates_are_relative_to_the_slide_bounds():
    assert locate_features(make_feature("a", "Point", [150, 50]), offset=(1000, 1000)) == {"a": [1]}


@pytest.mark.parametrize(
    ("feature", "message"),
    [
        (
            make_feature("a", "MultiPoint", [[1050, 1050], [1450, 1050]]),
            "x=1450, y=1050 is outside the slide",
        ),
        (make_square("a", 100, 100, 200), "outside the slide"),
        (make_feature("Ignore*", "Point", [90_000, 1050]), "outside the slide"),
        (make_feature("Ignore*", "Point", [-5, 1050]), "outside the slide"),
        (make_feature("", "Point", [1050, 1050]), "no class"),
    ],
)
def test_a_shape_that_marks_no_tile_is_refused(feature, message):
    with pytest.raises(dyko.InputError, match=message):
        locate_features(feature)


def test_features_without_coordinates_are_refused():
    with pytest.raises(dyko.InputError, match="no tile coordinates"):
        locate_features(make_feature("a", "Point", [1, 1]), bag=dyko.Bag(np.ones((4, 2))))


def test_a_name_is_a_class_an_artifact_or_a_concept():
    roles = resolve_roles(["Adenocarcinoma", "TUMOR", "Ignore*", "Artefact", "tumor necrosis"], CLASSES)
    assert {name: (role.class_index, role.is_ignored) for name, role in roles.items()} == {
        "Adenocarcinoma": (0, False),
        "TUMOR": (1, False),
        "Ignore*": (None, True),
        "Artefact": (None, True),
        "tumor necrosis": (None, False),
    }


@pytest.mark.parametrize("name", ["tumour", "Tumors", "LUDA", "adenocarcinma"])
def test_a_misspelled_class_is_refused(name):
    with pytest.raises(dyko.InputError, match="unknown class name"):
        resolve_roles([name], CLASSES)


@pytest.mark.parametrize("indices", [[3, 1, 1], {1, 3}, np.array([False, True, False, True]), range(1, 4, 2)])
def test_tile_indices_are_accepted_in_common_types(indices):
    assert validate_marks({"a": indices}, 4, "bag")["a"].tolist() == [1, 3]


@pytest.mark.parametrize("marks", [{"a": [4]}, {"a": [-1]}, {"a": [0.5]}, {"a": "1"}, {" ": [1]}, [1]])
def test_invalid_marks_are_refused(marks):
    with pytest.raises(dyko.InputError):
        validate_marks(marks, 4, "bag")


@pytest.mark.parametrize("container", [list, lambda features: features[0]])
def test_appended_points_keep_earlier_annotations_and_are_not_repeated(container, tmp_path):
    path = tmp_path / "slide.geojson"
    path.write_text(json.dumps(container([make_square("a", 0, 0, 9)])))
    for _ in range(2):
        append_points(path, "b", np.array([[1.0, 2.0]]))
    assert [shape.name for shape in read_annotations(path)] == ["a", "b"]
