import numpy as np
import pandas as pd
import pytest

from dyko.cohort.labels import LabelTable, read_labels
from dyko.cohort.slide_table import read_mpp_table
from dyko.cohort.splits import read_splits
from dyko.core.errors import InputError


def read_values(directory, values):
    slide_ids = [f"s{index:03}" for index in range(len(values))]
    pd.DataFrame({"slide_id": slide_ids, "label": values}).to_csv(directory / "labels.csv", index=False)
    return read_labels(directory / "labels.csv", slide_ids)


def test_missing_value_markers_are_not_classes(tmp_path):
    markers = ["[Not Available]", "[Unknown]", "[Discrepancy]", "not reported", "'--", "--", "-", "Unknown"]
    markers += ["#VALUE!", "#REF!", "#N/A", "n.a.", "null", "?", ".", "Not Applicable", "\u2014"]
    labels = read_values(tmp_path, ["x", "y", *markers])
    assert (labels.classes, len(labels.unlabeled_ids)) == (("x", "y"), len(markers))


@pytest.mark.parametrize(
    "values",
    [
        ["+", "-", "++"],
        ["None", "Micro", "Macro"],
        ["Not otherwise specified", "Unknown primary"],
        [str(index) for index in range(32)] * 2,
        ["0.0", "1.0", "2.0"],
        ["6", "7", "8", "9", "10"],
        ["8140", "8070", "8041", "8012", "8240", "8560", "8250"] * 3,
        ["3+3", "3+4", "4+3", "4+4", "4+5", "5+4", "5+5"],
    ],
)
def test_classes_that_resemble_markers_or_measurements_are_kept(tmp_path, values):
    assert read_values(tmp_path, values).labels == tuple(values)


@pytest.mark.parametrize(
    "values",
    [
        np.random.default_rng(0).integers(20, 90, 500),
        [61, 45, 70, 58, 45, 83, 39, ">89"],
        [0.31, 0.72, 0.18, 0.5],
        ["0,31", "0,72", "0,18", "NA"],
        [f"{index}%" for index in range(3, 60, 7)],
        range(40),
    ],
)
def test_a_continuous_column_is_rejected(tmp_path, values):
    with pytest.raises(InputError, match=r"column label has \d+ different numbers.*`label_column`"):
        read_values(tmp_path, values)


@pytest.mark.parametrize(
    "transform",
    [
        lambda frame: frame,
        lambda frame: frame.set_index("slide_id"),
        lambda frame: frame.set_index("slide_id", drop=False),
        lambda frame: frame.set_index("slide_id").rename_axis(None),
        lambda frame: frame.set_index(["case_id", "slide_id"]),
        lambda frame: frame.iloc[::-1].convert_dtypes(),
        lambda frame: frame.astype("category"),
    ],
)
def test_a_data_frame_is_a_label_table(transform):
    frame = pd.DataFrame({"slide_id": ["001", "b", "c"], "label": [1, 0, None], "case_id": [7, 8, 8]})
    labels = read_labels(transform(frame), ["001", "b", "c"])
    assert (labels.slide_ids, labels.labels, labels.patient_ids) == (("001", "b"), ("1", "0"), ("7", "8"))


def test_data_frames_give_patients_resolutions_and_splits():
    patients = pd.DataFrame({"slide": list("abc"), "patient": list("ppq"), "mpp": [0.25, None, 1]})
    labels = read_labels(
        LabelTable(pd.DataFrame({"patient": list("pq"), "label": list("xy")}), patients), "abc"
    )
    assert labels.labels == ("x", "x", "y")
    assert read_mpp_table(patients, "abc") == {"a": 0.25, "c": 1}
    (split,) = read_splits(pd.DataFrame({"train": ["a", "b"], "test": ["c", None]}), labels)
    assert (split.train, split.test) == (("a", "b"), ("c",))


def test_a_data_frame_without_column_names_has_no_header():
    assert read_labels(pd.DataFrame([["a", "x"], ["b", "y"]]), "ab").labels == ("x", "y")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pd.DataFrame(), "the DataFrame is empty"),
        (pd.DataFrame({"slide_id": ["z"], "label": ["x"]}), "the DataFrame: no file for 1"),
        ({"a": "x"}, "path or a pandas DataFrame, but this is a dict"),
    ],
)
def test_an_invalid_table_in_memory_is_rejected(table, message):
    with pytest.raises(InputError, match=message):
        read_labels(table, "a")
