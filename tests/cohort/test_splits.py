import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dyko.cohort.labels import read_labels
from dyko.cohort.splits import Split, read_splits
from dyko.core.errors import InputError

SUBSETS = ["train", "val", "test"]


def make_labels(directory, slides, patients=None):
    pd.DataFrame({"slide_id": slides, "label": "x", "case_id": patients or slides}).to_csv(
        directory / "labels"
    )
    return read_labels(directory / "labels", slides)


@given(st.lists(st.sampled_from(SUBSETS), max_size=12), st.sampled_from(["lists", "flags", "authors"]))
def test_each_format_gives_the_split(tmp_path_factory, extra_subsets, layout):
    directory, assignments = tmp_path_factory.getbasetemp(), pd.Series(["train", "test", *extra_subsets])
    assignments.index += 10
    lists = pd.DataFrame(
        {subset: pd.Series(assignments.index[assignments == subset]) for subset in SUBSETS}
    )  # 10.0, if ragged
    if layout == "flags":
        pd.DataFrame({subset: assignments == subset for subset in SUBSETS}).to_csv(directory / "s.csv")
    else:
        lists.add_suffix("_slide_id" * (layout == "authors")).to_csv(
            directory / "s.csv", index=layout == "lists"
        )
    expected = Split("s", *(tuple(map(str, assignments.index[assignments == subset])) for subset in SUBSETS))
    assert read_splits(directory / "s.csv", make_labels(directory, [*map(str, assignments.index)])) == [
        expected
    ]


@pytest.mark.parametrize(
    "text",
    ["test,train,label,slide_id\nFALSE,TRUE,x,a 1\nTRUE,FALSE,x,b", "Fold 1\n\nTest;Train\nb.svs;a\u00a01"],
)
def test_a_manually_edited_split_is_read(tmp_path, text):
    (tmp_path / "s.csv").write_text(text, "utf-8")
    assert read_splits(tmp_path / "s.csv", make_labels(tmp_path, ["a 1", "b"])) == [
        Split("s", ("a 1",), (), ("b",))
    ]


def test_a_directory_gives_each_split_once_in_order(tmp_path, caplog):
    for number in (10, 2):
        (tmp_path / f"splits_{number}.csv").write_text(",train,val,test\n0,a,,b\n1,absent,,\n")
        (tmp_path / f"splits_{number}_bool.csv").write_text(",train,val,test\na,True,False,False\n")
        (tmp_path / f"splits_{number}_descriptor.csv").write_text(",train,val,test\nx,1,0,1\n")
    labels = make_labels(tmp_path, ["a", "b"])
    assert [split.name for split in read_splits(tmp_path, labels)] == ["splits_2", "splits_10"]
    assert "absent" in caplog.text
    with pytest.raises(InputError, match="only counts"):
        read_splits(tmp_path / "splits_2_descriptor.csv", labels)


@pytest.mark.parametrize("row", ["a,c,b", "a,b,c", "c,a,b"])
def test_a_patient_on_both_sides_is_rejected(tmp_path, row):
    (tmp_path / "s.csv").write_text(f"train,val,test\n{row}\n")
    with pytest.raises(InputError, match="both sides: p "):
        read_splits(tmp_path / "s.csv", make_labels(tmp_path, ["a", "b", "c"], ["p", "p", "q"]))


@pytest.mark.parametrize(
    ("name", "suffix"), [("clam/numeric-id-splits/splits_0", ""), ("dyko/fold0", "_slide_id")]
)
def test_real_splits_match_pandas(data_directory, tmp_path, name, suffix):
    path = data_directory / f"peer-files/{name}.csv"
    frame = pd.read_csv(path, dtype=str)
    subsets = [tuple(sorted(frame[subset + suffix].dropna())) for subset in SUBSETS]
    assert read_splits(path, make_labels(tmp_path, [*{*sum(subsets, ())}])) == [Split(path.stem, *subsets)]


def test_the_real_lung_split_has_patients_on_both_sides(data_directory):
    directory = data_directory / "peer-files/clam/nsclc-splits"
    slides = pd.read_csv(data_directory / "nsclc/labels.csv")
    with pytest.raises(InputError, match="both sides: TCGA-33-4532"):
        read_splits(directory, read_labels(data_directory / "nsclc/labels.csv", set(slides["slide_id"])))
    one_slide_per_patient = set(slides.drop_duplicates("case_id")["slide_id"])
    labels = read_labels(data_directory / "nsclc/labels.csv", one_slide_per_patient, skip_missing=True)
    (split,) = read_splits(directory, labels)
    assert [split] == read_splits(directory / "splits_0_bool.csv", labels)
    assert set(split.test) == one_slide_per_patient & set(pd.read_csv(directory / "splits_0.csv")["test"])
