import shutil
from pathlib import Path

import pandas as pd
import pytest

import dyko

SUGGEST_ARGS = ("suggest", "pool", "-o", "next.csv")


@pytest.fixture
def table(write_cohort):
    return write_cohort("pool", 0, shots=6).assign(case_id=list("aabbccddeeff"))


def test_slides_of_both_classes_are_suggested_without_labels(table, run_cli):
    assert [run_cli(*SUGGEST_ARGS, "--count", 3).exit_code for _ in range(2)] == [0, 0]
    rows = pd.read_csv("next.csv")
    assert rows["rank"].tolist() == [1, 2, 3]
    assert rows["reason"].str.endswith(".").all()
    assert rows.merge(table, on="slide_id")["label"].nunique() == 2


@pytest.mark.parametrize(("labeled_rows", "expected"), [([], "abcdef"), ([0, 11], "bcde")])
def test_each_unlabeled_patient_is_suggested_once(table, labeled_rows, expected):
    table["label"] = table["label"].where(table.index.isin(labeled_rows))
    slides = dyko.suggest("pool", "next.csv", labels=table, count=10).slides
    assert "".join(sorted(slides["patient_id"])) == expected


def test_a_copy_of_a_labeled_slide_is_not_suggested_and_a_corrupt_file_stops_nothing(table, run_cli):
    table[:10].drop(columns="case_id").to_csv("labels.csv", index=False)
    shutil.copy("pool/pool00.npy", "pool/copy.npy")
    Path("pool/pool10.npy").write_text("corrupt")
    assert run_cli(*SUGGEST_ARGS, "--labels", "labels.csv").exit_code == 1
    assert pd.read_csv("next.csv")["slide_id"].tolist() == ["pool11"]


def test_a_fully_labeled_pool_and_a_foreign_output_are_refused(table, run_cli):
    assert "Every slide" in run_cli(*SUGGEST_ARGS, "--labels", "pool.csv").stderr
    assert run_cli("suggest", "pool", "-o", "pool.csv").exit_code == 2
    assert len(pd.read_csv("pool.csv")) == 12
