import numpy as np
import pytest

import dyko

SMALL_RUN = {"methods": ["abmil"], "settings": {"updates": 2}, "shots": [2], "folds": 2, "repeats": 2}


def read_outputs(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.suffix in (".csv", ".html")}


def test_an_interrupted_run_resumes_to_the_same_result(cohort, fit_log, tmp_path):
    fit_log.interrupt_index = 3
    with pytest.raises(KeyboardInterrupt):
        cohort.evaluate(**SMALL_RUN)
    fit_log.interrupt_index = None
    next(cohort.output.glob("fits/*/2-0-0.json")).write_text("{")
    resumed = cohort.evaluate(**SMALL_RUN)
    assert fit_log[3:] == [("abmil", 0, 0), ("abmil", 1, 1)]
    assert resumed.results.predictions.equals(
        cohort.evaluate(output=tmp_path / "uninterrupted", **SMALL_RUN).results.predictions
    )


def test_other_labels_features_or_settings_are_refused(cohort):
    cohort.evaluate(**SMALL_RUN)
    before = read_outputs(cohort.output)

    def assert_refused(cause, **changes):
        with pytest.raises(dyko.InputError, match=f"differs? in (its|their) {cause}"):
            cohort.evaluate(**SMALL_RUN | changes)

    assert_refused("settings", settings={"updates": 3})
    assert_refused("seed", seed=1)
    assert_refused("draws", shots=[1])
    features = np.load(cohort.features / "s003.npy")
    features[0, -1] += 1e-3
    cohort.write_features("s003", features)
    assert_refused("features")
    assert_refused("features", methods=["probe"], settings={})
    cohort.write_labels(label=list("baaaabbbba"))
    assert_refused("slides, labels or patients")
    assert read_outputs(cohort.output) == before


def test_a_tag_adds_other_features_on_shared_draws(cohort, fit_log):
    cohort.evaluate(**SMALL_RUN)
    for slide in cohort.table["slide_id"]:
        cohort.write_features(slide, np.load(cohort.features / f"{slide}.npy")[:, :9])
    results = cohort.evaluate(tag="narrow", max_draws=2, **SMALL_RUN).results
    assert len(fit_log) == 6
    loss = results.by_draw.query("repeat == 0").groupby("method")["log_loss"].mean()
    (difference,) = results.select_scores("log_loss", "slide", paired=True).to_dict("records")
    assert (difference["method"], difference["minus"], difference["draws"]) == ("abmil [narrow]", "abmil", 2)
    assert difference["value"] == pytest.approx(loss["abmil [narrow]"] - loss["abmil"])


def test_overwrite_keeps_the_old_result_until_the_new_one_is_complete(cohort, fit_log):
    cohort.evaluate(**SMALL_RUN)
    before, fit_log.interrupt_index = read_outputs(cohort.output), 5
    with pytest.raises(KeyboardInterrupt):
        cohort.evaluate(overwrite=True, **SMALL_RUN | {"shots": [1]})
    assert read_outputs(cohort.output) == before
    fit_log.interrupt_index = None
    cohort.evaluate(**SMALL_RUN | {"shots": [1]})
    assert {path.parent.name for path in cohort.output.glob("splits/*/*")} == {"1-shots"}
    assert sorted(path.name[0] for path in cohort.output.glob("fits/*/*.json")) == ["1"] * 4


@pytest.mark.parametrize(
    "name", ["results.csv", "index.html", "splits/4-shots/splits_0.csv", "fits/study.json"]
)
def test_foreign_files_are_replaced_only_with_overwrite(cohort, name):
    foreign_file = cohort.output / name
    foreign_file.parent.mkdir(parents=True)
    foreign_file.write_text("method,shots,fold,repeat\n")
    with pytest.raises(dyko.InputError, match="`overwrite`"):
        cohort.evaluate(folds=2, repeats=1)
    assert foreign_file.read_text() == "method,shots,fold,repeat\n"
    assert cohort.evaluate(folds=2, repeats=1, overwrite=True).report.exists()
