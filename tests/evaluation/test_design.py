from collections import Counter
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dyko.cohort.labels import read_labels
from dyko.cohort.tables import read_table
from dyko.core.errors import InputError
from dyko.evaluation.design import DesignConfig, build_design
from dyko.evaluation.sites import generate_site_warnings
from tests.evaluation.cohorts import make_labels


def collect_values(design, slides, field):
    return {getattr(design.slides[slide], field) for slide in slides}


def count_patients(design, slides):
    return Counter(label for label, _ in {design.slides[slide][1:3] for slide in slides})


@given(
    slides=st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 40), st.integers(0, 7)), max_size=60),
    hold_out=st.sampled_from([None, "site"]),
    validation=st.integers(0, 1),
    seed=st.integers(0, 99),
)
def test_draws_nest_count_patients_and_keep_subsets_disjoint(slides, hold_out, validation, seed):
    # Random slides give patients a second class, and a second site.
    slides += [(label, 8 * number + row, row) for number, label in enumerate("abcabcabc") for row in range(8)]
    labels, patients, sites = zip(*slides, strict=True)
    config = DesignConfig(shots=("all", 3, 1), repeats=2, hold_out=hold_out, validation=validation, seed=seed)
    design = build_design(make_labels(labels, patients, site=list(map(str, sites))), config)

    assert list(design.draws) == [1, 3, "all"]
    for shots, draws in design.draws.items():
        for draw in draws:
            train_patients, validation_patients, test_patients = (
                collect_values(design, part, "patient") for part in (draw.train, draw.validation, draw.test)
            )
            assert len(train_patients | validation_patients | test_patients) == sum(
                map(len, (train_patients, validation_patients, test_patients))
            )
            assert not collect_values(design, draw.train + draw.validation, "group") & collect_values(
                design, draw.test, "group"
            )
            assert count_patients(design, draw.validation) == Counter("abc" * validation)
            assert shots == "all" or count_patients(design, draw.train) == Counter("abc" * shots)
        assert Counter(slide for draw in draws for slide in draw.test) == dict.fromkeys(design.slides, 2)
    for fewer, more in pairwise(design.draws.values()):
        assert all(
            set(a.train) <= set(b.train) and a.test == b.test for a, b in zip(fewer, more, strict=True)
        )


def test_a_large_cohort_gets_stratified_folds_that_differ_by_repeat_and_seed():
    labels = make_labels("a" * 60 + "b" * 24)
    design = build_design(labels, DesignConfig())
    assert {shots: len(draws) for shots, draws in design.draws.items()} == {4: 12, 8: 12, 16: 12}
    assert all(count_patients(design, draw.test) == {"a": 15, "b": 6} for draw in design.draws[4])
    assert len({draw.test for draw in design.draws[4]}) == 12
    assert build_design(labels, DesignConfig(seed=1)).draws != design.draws
    assert build_design(labels, DesignConfig(shots=(8,))).draws[8] == design.draws[8]
    reversed_labels = replace(
        labels,
        slide_ids=labels.slide_ids[::-1],
        labels=labels.labels[::-1],
        patient_ids=labels.patient_ids[::-1],
    )
    assert build_design(reversed_labels, DesignConfig()).draws == design.draws


def test_nine_against_three_leaves_out_every_pair():
    design = build_design(make_labels("a" * 9 + "b" * 3), DesignConfig())
    assert (design.kind, list(design.draws)) == ("pairs", ["all"])
    assert len({draw.test for draw in design.draws["all"]}) == 27
    assert all(count_patients(design, draw.train) == {"a": 8, "b": 2} for draw in design.draws["all"])


@pytest.mark.parametrize(("counts", "fit_count"), [((16, 16), 64), ((90, 4), 90), ((200, 4), 12)])
def test_the_number_of_pairs_is_bounded_and_all_are_tested_evenly(counts, fit_count):
    design = build_design(make_labels("a" * counts[0] + "b" * counts[1]), DesignConfig())
    test_counts = Counter(slide for draw in design.draws["all"] for slide in draw.test)
    assert len(design.draws["all"]) == fit_count
    assert test_counts.keys() == design.slides.keys()
    first_class_counts = [test_counts[slide] for slide in list(design.slides)[: counts[0]]]
    assert max(first_class_counts) - min(first_class_counts) <= 2


def test_the_default_folds_all_hold_every_class():
    by_site = build_design(make_labels("aaaabbbb", site=list("wwxxyyzz")), DesignConfig(hold_out="site"))
    by_patient = build_design(make_labels("a" * 9 + "b" * 3), DesignConfig(shots=(2,)))
    for design, draw_count in ((by_site, 6), (by_patient, 9)):
        (draws,) = design.draws.values()
        assert [collect_values(design, draw.test, "label") for draw in draws] == [{"a", "b"}] * draw_count


def test_shots_and_folds_that_cannot_be_supplied_are_reported():
    design = build_design(make_labels("a" * 30 + "b" * 12), DesignConfig(shots=(4, 8, 16, 32)))
    assert list(design.draws) == [4, 8]
    assert design.notes == (
        "Skipped 16, 32 shots: some folds leave only 9 of the patients of class b to train on.",
    )
    design = build_design(
        make_labels("aaaaaabb", site=list("11223333")), DesignConfig(hold_out="site", folds=3, repeats=1)
    )
    assert len(design.draws["all"]) == 2
    assert "Skipped 1 of 3 folds" in design.notes[0]


@pytest.mark.parametrize(
    ("labels", "config", "message"),
    [
        ("aaaa", {}, "at least two classes"),
        ("aaab", {}, "Only one patient has the class b"),
        ("aabb", {"shots": (4,)}, "cannot supply 4 shots"),
        ("aabb", {"hold_out": "site"}, "In every fold, no patient of class a, b"),
        ("aabb", {"hold_out": "scanner"}, "no column 'scanner'"),
        ("aabb", {"hold_out": "incomplete"}, "empty for s001"),
        ("aabb", {"hold_out": "same"}, "at least two"),
        ("aabb", {"validation": "all"}, "only with `splits`"),
        ("aabb", {"splits": ".", "folds": 2}, "Omit `folds`"),
    ],
)
def test_an_impossible_design_is_refused(labels, config, message):
    columns = {"site": list("xxyy"), "incomplete": ["x", "", "y", "y"], "same": list("xxxx")}
    with pytest.raises(InputError, match=message):
        build_design(make_labels(labels, **columns), DesignConfig(**config))


def test_given_splits_use_their_validation_slides_only_on_request(tmp_path):
    path = tmp_path / "splits_0.csv"
    path.write_text(",train,val,test\n0,s000,s002,s004\n1,s001,s003,s005\n")
    labels = make_labels("abababab")
    design = build_design(labels, DesignConfig(splits=path))
    assert [(draw.train, draw.validation) for draw in design.draws["all"]] == [(("s000", "s001"), ())]
    assert design.notes == ("Excluded slides that are in no split (2): s006, s007.",)
    assert build_design(labels, DesignConfig(splits=path, validation="all")).draws["all"][0].validation == (
        "s002",
        "s003",
    )
    with pytest.raises(InputError, match="both sides"):
        build_design(make_labels("abababab", "01230567"), DesignConfig(splits=path))


def test_only_a_site_like_column_that_predicts_the_label_is_reported():
    confounded = list("x" * 9 + "y" * 3)
    labels = make_labels(
        "a" * 9 + "b" * 3,
        Hospital=confounded,
        grade=confounded,
        scanner=list("xyz" * 4),
        batch=list("abcdefghijkl"),
    )
    (warning,) = generate_site_warnings(labels, None)
    assert "Hospital alone predicts the label (balanced accuracy 1.00; chance is 0.50)" in warning
    assert "`hold_out` set to Hospital" in warning
    assert "held out here" in next(generate_site_warnings(labels, "hospital"))


def test_tcga_barcodes_give_the_patients_and_sites_that_the_columns_do(data_directory, tmp_path):
    table = read_table(data_directory / "nsclc" / "labels.csv")
    table[["slide_id", "label"]].to_csv(tmp_path / "minimal.csv", index=False)
    full, minimal = (
        read_labels(path, set(table["slide_id"]))
        for path in (data_directory / "nsclc" / "labels.csv", tmp_path / "minimal.csv")
    )
    assert build_design(minimal, DesignConfig(hold_out="site")) == build_design(
        full, DesignConfig(hold_out="site")
    )
    assert "site alone predicts" in next(generate_site_warnings(minimal, None))
