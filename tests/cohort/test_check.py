import shutil

import numpy as np

import dyko
from tests.cohort.files import make_features, save_trident
from tests.slides.slide_files import make_tissue, save_png, save_tiff


def test_a_valid_cohort_is_summarized(run_cli, tmp_path):
    for seed, name in enumerate("abcd"):
        save_trident(tmp_path / f"{name}.h5", make_features(seed=seed))
    (tmp_path / "t.csv").write_text("slide_id,label,case_id\na,x,1\nb,x,1\nc,y,2\n")
    result = run_cli("check", tmp_path, "--labels", tmp_path / "t.csv")
    assert result.exit_code == 0
    for line in ("Class x: slides 2, patients 1.", "With no label (1): d.", "Problems: none."):
        assert line in result.stdout


def test_all_feature_and_label_problems_are_reported(run_cli, tmp_path):
    save_trident(tmp_path / "a.h5", make_features())
    save_trident(tmp_path / "copy.h5", make_features()[::-1].astype(np.float16))
    save_trident(tmp_path / "nan.h5", make_features() * np.nan)
    save_trident(tmp_path / "empty.h5", make_features(0))
    save_trident(tmp_path / "other.h5", make_features(seed=1), "virchow")
    save_trident(tmp_path / "coarse.h5", make_features(seed=2), magnification=10)
    save_trident(tmp_path / "wide.h5", make_features(feature_dim=9))
    (tmp_path / "t.csv").write_text("slide_id,label\na,Tumor\ncopy,tumor\nmissing,Normal\n")
    result = run_cli("check", tmp_path, "--labels", tmp_path / "t.csv")
    assert result.exit_code == 2
    messages = ["a, copy: one slide", "NaN", "empty bag", "other has encoder", "coarse has tiles of 256"]
    for message in (*messages, "wide: width 9", "two spellings", "missing (row 4)", "Problems: 8."):
        assert message in result.stdout


def test_split_leaks_and_patients_in_two_classes_are_reported(run_cli, tmp_path):
    for seed, name in enumerate("abc"):
        np.save(tmp_path / name, make_features(seed=seed))
    (tmp_path / "t.csv").write_text("slide_id,label,case_id\na,x,p\nb,y,p\nc,y,q\n")
    (tmp_path / "s.csv").write_text("train,test\na,b\n")
    result = run_cli("check", tmp_path, "--labels", tmp_path / "t.csv", "--splits", tmp_path / "s.csv")
    for line in ("Patients: 2, from the table.", "several classes (1): p.", "Problems: 1.", "both sides: p"):
        assert line in result.stdout
    assert "Add --labels" in run_cli("check", tmp_path, "--splits", tmp_path / "s.csv").stderr


def test_slide_problems_are_reported(tmp_path):
    save_tiff(tmp_path / "a.tif", make_tissue(512, 512))
    shutil.copy(tmp_path / "a.tif", tmp_path / "b.tif")
    save_png(tmp_path / "c.png", make_tissue(300, 300))
    (tmp_path / "d.svs").write_text("not a slide")
    missing_mpp, unreadable, duplicates = dyko.check(tmp_path).problems
    assert (missing_mpp[:2], unreadable[:2], duplicates[:5]) == ("c:", "d:", "a, b:")
    assert "`mpp`" in missing_mpp
    assert dyko.check(tmp_path, mpp=0.5).problems == [unreadable, duplicates]


def test_the_table_is_checked_even_if_slide_ids_collide(tmp_path):
    for name in ("x/a", "y/a"):
        save_trident(tmp_path / f"{name}.h5", make_features())
    (tmp_path / "t.csv").write_text("slide_id,label\na,x\n")
    collision, one_class = dyko.check(tmp_path, tmp_path / "t.csv").problems
    assert "Two files" in collision
    assert "two classes" in one_class


def test_a_large_cohort_reports_the_unread_bags(run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr("dyko.workflows.check.MAX_CHECKED_VALUE_COUNT", 100)
    for name, features in {
        "a": make_features(),
        "b": make_features(),
        "c": make_features(2) * np.nan,
    }.items():
        np.save(tmp_path / name, features)
    report = dyko.check(tmp_path)
    assert "set --thorough" in run_cli("check", tmp_path).stdout
    assert "2 of 3 bags" in report.facts[-1]
    assert (len(report.problems), len(dyko.check(tmp_path, thorough=True).problems)) == (1, 2)
