import pandas as pd
import pytest

from dyko.cohort.ids import create_id_matcher
from dyko.cohort.labels import LabelTable, read_labels
from dyko.cohort.slide_table import read_mpp_table
from dyko.core.errors import InputError

TCGA_IDS = ["TCGA-AA-0001-01Z-DX1.ab", "TCGA-AA-0001-01Z-DX2.cd", "TCGA-AB-0002-01Z-DX1.ef"]


@pytest.fixture
def write_csv(tmp_path):
    def write_file(text, name="labels.csv"):
        (tmp_path / name).write_text(text.replace("|", "\n"), "utf-8")
        return tmp_path / name

    return write_file


@pytest.mark.parametrize(
    "text",
    [
        "slide_id,label|a,x|b,y|c,x",
        "Study 4||Diagnosis; Image ID ;age|x;c.svs;5|y ;scans\\b.ome.tif;6|x;a;7",
        "a,x,1|b,y,2|c,x,3",
        "My cohort|a,x|b,y|c,x",
        "slide_id,label|\u200ba,x\u00a0|b\ufeff,y|c,\u202ax\u202c",
        "Probe,Befund|a,x|b,y|c,x",
        ",slide_id,FILENAME,label|0,a,a.h5,x|1,b,b.h5,y|2,c,c.h5,x|3,c,c.h5,x",
        "sep=;|slide_id;label;|a;x;|b;y;look again|c;x;",
    ],
)
def test_equivalent_tables_give_equal_labels(write_csv, text):
    labels = read_labels(write_csv(text), ["d", "c", "b", "a"])
    assert (labels.slide_ids, labels.labels, labels.unlabeled_ids) == (
        ("a", "b", "c"),
        ("x", "y", "x"),
        ("d",),
    )
    assert (labels.patient_ids, labels.patient_source) == (labels.slide_ids, "slide")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("001", "001"),
        ("1", None),
        ("NA.SVS", "NA"),
        ("a.1", "a.1"),
        ("a.2", None),
        ("123.0", "123"),
        ("b", "b.svs"),
        ("é.tif", "e\u0301"),
        ("c\u00a0 d", "c d"),
    ],
)
def test_ids_are_matched_as_text(text, expected):
    match_id = create_id_matcher(["001", "NA", "a", "a.1", "123", "b.svs", "e\u0301", "c d"])
    assert match_id(text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("slide_id,label|a,Tumor|b,tumor ", r"'Tumor' \(row 2\) and 'tumor' \(row 3\)"),
        ("a,Tumor|b,Normal|c,TUMOR", "two spellings"),
        ("slide_id,label|a,Tumor|b,<b>Tumor</b>&nbsp;", "two spellings"),
        ("slide_id,label|a,1|b,1.0", "two spellings"),
        ("slide_id,label|a,Tumor|b,Tumor.", "two spellings"),
        ("slide_id,label|a,x|a.svs,y", r"two labels: a is 'x' \(row 2\) and 'y' \(row 3\)"),
        ("slide_id,label|one/a,x|two/a,x", "two directories"),
        ("slide_id,label,case_id|a,x,1|a,x,2", "two patients"),
        ("slide_id,label,case_id|a,x,P1|b,y,p1", "one patient has two spellings"),
        ("slide_id,label,case_id|a,x,1|b,y,", "no patient: row 3"),
        ("slide_id,label|a,x|,y", "no slide: row 3"),
        ("slide_id,label|a,x|B,y", r"B \(row 3\)\. Is B the file b\?"),
        ("z1,x|a,x|b,y|c,y", r"z1 \(row 1\)"),
        ("slide_id,label,diagnosis|a,x,y", "label, diagnosis.*`label_column`"),
        ("slide_id,label,label|a,x,y", "several columns"),
        ("slide_id,image_id,label|a,b,x|b,a,y", "`slide_column`"),
        ("slide_id,label,sex|a,,f|b,,m", "no slide has a label"),
        ("a,p1,x|b,p2,y|c,p3,x", "`label_column`"),
        ("PATIENT,label|p1,x", "`patients`"),
        (f"slide_id,label,case_id|{TCGA_IDS[0]},x,1|{TCGA_IDS[1]},x,2", "barcode has two patients"),
    ],
)
def test_ambiguity_is_rejected(write_csv, text, message):
    with pytest.raises(InputError, match=message):
        read_labels(write_csv(text), ["a", "b", "c", *TCGA_IDS])


def test_classes_that_differ_by_a_sign_or_only_in_encoding(write_csv):
    labels = read_labels(write_csv("slide_id,label|a,ER+|b,ER-|c,é|d,e\u0301"), "abcd")
    assert labels.classes == ("ER+", "ER-", "é")


@pytest.mark.parametrize(
    "text", ["1,case|2,control|3,case", "2,control|1,case|3,case", "2024|1,case|2,control|3,case"]
)
def test_a_label_equal_to_a_column_name_is_not_a_header(write_csv, text):
    assert read_labels(write_csv(text), "123").labels == ("case", "control", "case")


def test_a_slide_may_be_named_like_a_column(write_csv):
    assert read_labels(write_csv("image,label|image,x|b,y"), ["image", "b"]).labels == ("y", "x")


def test_omitted_slides_are_logged(write_csv, caplog):
    labels = read_labels(write_csv("slide_id,label|a,x|b,NA|absent,y"), ["a", "b"], skip_missing=True)
    assert (labels.slide_ids, labels.missing_ids, labels.unlabeled_ids) == (("a",), ("absent",), ("b",))
    assert "row 3: no label for b" in caplog.text
    assert "absent (row 4)" in caplog.text


def test_stamp_clinical_and_slide_tables_are_joined(write_csv, caplog):
    clinical_table = write_csv("PATIENT,isMSIH,site|p1,MSI,u|p2,MSS,v|p3,,v|p4,MSS,v")
    slides = write_csv("PATIENT,FILENAME,scanner|p2,c.h5,s|p1,x/a.h5,t|p1,b.h5,s|p3,d.h5,s", "slide.csv")
    labels = read_labels(LabelTable(clinical_table, slides, label_column="ismsih"), "abcd")
    assert (labels.labels, labels.patient_ids) == (("MSI", "MSI", "MSS"), ("p1", "p1", "p2"))
    assert (labels.get_column("Site"), labels.get_column("scanner")) == (("u", "u", "v"), ("t", "s", "s"))
    assert "no slide for p4" in caplog.text


@pytest.mark.parametrize(
    ("slides", "message"),
    [
        ("p1,a|p1,b|p2,c", r"slides of .*slide.csv: one class has two spellings: 'x' \(row 2\)"),
        ("p1,a|p2,a", "one slide has two patients"),
        ("1,a|2,b", "share no patient: one has p1, p2, the other 1, 2"),
    ],
)
def test_conflicts_between_two_tables_are_rejected(write_csv, slides, message):
    tables = LabelTable(
        write_csv("PATIENT,label|p1,x|p2,X"), write_csv(f"PATIENT,FILENAME|{slides}", "slide.csv")
    )
    with pytest.raises(InputError, match=message):
        read_labels(tables, "abc")


def test_patients_from_barcodes(write_csv):
    by_slide = read_labels(
        write_csv(f"slide_id,label|{TCGA_IDS[0]},x|{TCGA_IDS[1]},x|{TCGA_IDS[2]},y"), TCGA_IDS
    )
    by_patient = read_labels(write_csv("case_id,label|TCGA-AB-0002,y|TCGA-AA-0001,x"), TCGA_IDS)
    assert by_slide.patient_source == "barcode"
    assert by_slide.patient_ids == by_patient.patient_ids == ("TCGA-AA-0001", "TCGA-AA-0001", "TCGA-AB-0002")
    assert by_slide.labels == by_patient.labels


def test_an_mpp_table_is_parsed_and_validated(write_csv, caplog):
    assert read_mpp_table(write_csv("slide_id,mpp|a\u00a01,0.5"), ["a 1"]) == {"a 1": 0.5}
    assert read_mpp_table(write_csv("slide_id,mpp|z,0.5"), "a") == {}
    assert "names none of the slides" in caplog.text
    assert read_mpp_table(write_csv("wsi;MPP (µm)|a.svs;0,25|b;|c;0.5 µm|z;9"), "abc") == {
        "a": 0.25,
        "c": 0.5,
    }
    assert read_mpp_table(write_csv("slide_id,mpp|a,\uff10\uff0e\uff15"), "a") == {"a": 0.5}
    with pytest.raises(InputError, match="row 2: '40x'"):
        read_mpp_table(write_csv("slide_id,mpp|a,40x"), "a")
    with pytest.raises(InputError, match="rows 2, 3"):
        read_mpp_table(write_csv("slide_id,mpp|a,0.5|a,0.25"), "a")


@pytest.mark.parametrize(
    ("name", "header", "slide", "label"),
    [
        ("camelyon16-reference", None, 0, 1),
        ("tcga-kidney", 0, "slide_id", "oncotree_code"),
        ("ubc-ocean", 0, "image_id", "label"),
    ],
)
def test_real_tables_match_pandas(data_directory, name, header, slide, label):
    path = data_directory / f"peer-files/tables/{name}.csv"
    frame = pd.read_csv(path, header=header, dtype=str)
    expected = dict(zip(frame[slide].str.removesuffix(".svs"), frame[label], strict=True))
    labels = read_labels(path, expected)
    assert dict(zip(labels.slide_ids, labels.labels, strict=True)) == expected


@pytest.mark.parametrize("column", ["site", "Hospital", "scanner_id"])
def test_a_site_is_the_label_only_on_request(write_csv, column):
    path = write_csv(f"slide_id,{column}|a,x|b,y|c,x|d,y|")
    with pytest.raises(InputError, match="`label_column`"):
        read_labels(path, list("abcd"))
    assert list(read_labels(LabelTable(path, label_column=column), list("abcd")).labels) == list("xyxy")
