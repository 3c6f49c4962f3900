import numpy as np
import pandas as pd
import pytest

from dyko.cohort.labels import LabelTable, create_label_table, read_labels
from dyko.cohort.patient_columns import resembles_patient_column
from dyko.core.errors import InputError

SLIDE_IDS = [f"s{index:02}" for index in range(48)]
PATIENT_INDICES = np.arange(48) // 3


def save_table(path, **columns):
    pd.DataFrame(columns).to_csv(path, index=False)
    return path


@pytest.fixture
def save_cohort(tmp_path):
    labels = np.where(PATIENT_INDICES % 2, "x", "y")
    return lambda **columns: save_table(tmp_path / "labels.csv", slide_id=SLIDE_IDS, label=labels, **columns)


@pytest.mark.parametrize("name", ["MRN", "case_submitter_id", "cases.submitter_id", "Donor ID", "PID"])
def test_usual_patient_columns_are_recognized(save_cohort, name):
    labels = read_labels(save_cohort(**{name: PATIENT_INDICES}), SLIDE_IDS)
    assert labels.patient_ids == tuple(map(str, PATIENT_INDICES))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("Fallnummer", PATIENT_INDICES + 1000),
        ("who", [f"H21-{index:03}" for index in np.arange(48) // 2]),
        ("surname", ["abcdefghijklmnop"[index] * 3 for index in PATIENT_INDICES]),
        ("accession", [*range(47), 0]),
        ("hospital_id", PATIENT_INDICES),
    ],
)
def test_a_column_that_groups_like_patients_needs_a_decision(save_cohort, name, values):
    path = save_cohort(**{name: values})
    with pytest.raises(InputError, match=f"column {name} puts 48 slides.*`patient_column`"):
        read_labels(path, SLIDE_IDS)
    assert read_labels(LabelTable(path, patient_column=name), SLIDE_IDS).patient_ids == tuple(
        map(str, values)
    )
    assert read_labels(LabelTable(path, patient_column="none"), SLIDE_IDS).patient_ids == tuple(SLIDE_IDS)
    assert read_labels(path, SLIDE_IDS, needs_patients=False).slide_ids == tuple(SLIDE_IDS)


def test_attributes_of_slides_are_not_taken_for_patients(save_cohort):
    generator = np.random.default_rng(0)
    path = save_cohort(
        site=PATIENT_INDICES % 8,
        scanner_id=PATIENT_INDICES % 2,
        grade=[f"G{index % 4}" for index in PATIENT_INDICES],
        age=PATIENT_INDICES + 50,
        purity=generator.integers(1, 9, 48) / 10,
        differentiation=[("well", "poor", "moderate", "none")[index % 4] for index in PATIENT_INDICES],
        scan_id=range(48),
        notes=["check", "check", *[""] * 46],
    )
    assert read_labels(path, SLIDE_IDS).patient_source == "slide"


def test_random_integers_are_rarely_taken_for_patients():
    generator, labels = np.random.default_rng(0), ["x"] * 24 + ["y"] * 24
    columns = generator.integers(40, 80, (1000, 48)).astype(str)
    assert sum(resembles_patient_column("Alter", list(column), labels) for column in columns) <= 5


def test_equivalent_patient_columns_are_accepted_and_different_ones_are_not(save_cohort):
    labels = read_labels(save_cohort(case_id=PATIENT_INDICES, MRN=PATIENT_INDICES + 500), SLIDE_IDS)
    assert len(set(labels.patient_ids)) == 16
    with pytest.raises(InputError, match="could be the patient: case_id, MRN"):
        read_labels(save_cohort(case_id=PATIENT_INDICES, MRN=PATIENT_INDICES // 2), SLIDE_IDS)


def test_a_gdc_clinical_table_is_joined_by_barcode(tmp_path):
    barcodes = ["TCGA-AA-0001", "TCGA-AA-0002"]
    path = save_table(tmp_path / "a.csv", case_id=["f3", "9c"], case_submitter_id=barcodes, label=["x", "y"])
    labels = read_labels(path, [f"{barcode}-01Z" for barcode in barcodes])
    assert (labels.patient_ids, labels.labels) == (tuple(barcodes), ("x", "y"))


def test_a_missing_value_marker_is_not_a_patient(save_cohort):
    with pytest.raises(InputError, match="no patient: row 2"):
        read_labels(save_cohort(case_id=["[Not Available]", *PATIENT_INDICES[1:]]), SLIDE_IDS)


@pytest.mark.parametrize("own_columns", [{}, {"PATIENT": ["p1", "", "p2"]}, {"case_id": ["p1", "p1", "p2"]}])
def test_labels_by_slide_take_their_patients_from_a_second_table(tmp_path, own_columns):
    path = save_table(tmp_path / "a.csv", slide_id=list("abc"), label=list("xyx"), **own_columns)
    patients = save_table(
        tmp_path / "b.csv",
        FILENAME=["d.h5", "c.h5", "b.h5", "a.h5"],
        PATIENT=["p2", "p2", "p1", "p1"],
        site=list("wwvu"),
    )
    labels = read_labels(LabelTable(path, patients), "abcd")
    assert (labels.labels, labels.patient_ids) == (("x", "y", "x"), ("p1", "p1", "p2"))
    assert (labels.unlabeled_ids, labels.get_column("site")) == (("d",), ("u", "v", "w"))


@pytest.mark.parametrize(
    ("own_columns", "slide_ids", "message"),
    [
        ({"patient": ["p1", "p3"]}, "ab", "row 3: .* another patient for b"),
        ({}, "ac", "no patient: row 3"),
        ({}, "aa", "two patients"),
    ],
)
def test_a_second_table_that_contradicts_or_omits_a_slide_is_rejected(
    tmp_path, own_columns, slide_ids, message
):
    path = save_table(tmp_path / "a.csv", slide_id=list("ab"), label=list("xy"), **own_columns)
    patients = save_table(tmp_path / "b.csv", slide_id=list(slide_ids), patient=["p1", "p2"])
    with pytest.raises(InputError, match=message):
        read_labels(LabelTable(path, patients), "abc")


@pytest.mark.parametrize("name", ["patients", "slide_column", "label_column", "patient_column"])
def test_table_arguments_need_labels(name):
    assert create_label_table(None) is None
    assert create_label_table("a.csv", **{name: "b"}) == LabelTable("a.csv", **{name: "b"})
    with pytest.raises(InputError, match=f"`{name}` would have no effect"):
        create_label_table(None, **{name: "b"})


@pytest.mark.parametrize(
    "name", ["glas/labels", "lung-fields/labels", "nsclc/labels", "rcc/labels", "clinical/rcc"]
)
def test_real_tables_are_rejected_only_for_their_patients(data_directory, name):
    frame = pd.read_csv(data_directory / f"{name}.csv", dtype=str).rename(columns={"cancer_type": "label"})
    frame["slide_id"] = slide_ids = [f"s{index}" for index in frame.index]  # without barcodes
    assert read_labels(frame.drop(columns="case_id"), slide_ids).patient_source == "slide"
    frame["case_id"] = frame["case_id"].factorize()[0]
    with pytest.raises(InputError, match="column x puts"):
        read_labels(frame.rename(columns={"case_id": "x"}), slide_ids)
