"""What a fit receives: nothing of its test slides, whether as a duplicate, a mark or an unlabeled slide."""

import json

import numpy as np
import pandas as pd
import pytest

import dyko
from dyko.cohort.features import write_bag
from dyko.evaluation import simulation
from dyko.methods import registry
from tests.evaluation.cohorts import create_cohort

RUN = {"methods": ["recorder"], "shots": [2], "folds": 3, "repeats": 1}


@pytest.fixture
def contexts(monkeypatch):
    """Register the method "recorder", and return the context of each of its fits."""
    recorded = []

    class Recorder(registry.resolve_method("simpleshot")[0]):
        uses_marks = uses_unlabeled = True

        def fit(self, context):
            recorded.append(context)
            super().fit(context)

    monkeypatch.setattr(registry, "_registered_methods", {"recorder": Recorder})
    return recorded


@pytest.fixture
def cohort(tmp_path):
    return create_cohort(tmp_path, (9, 9))


def read_features(cohort, slide_id):
    return np.load(cohort.features / f"{slide_id}.npy")


def identify_bags(bags, *directories):
    """Return the names of the files in `directories` that hold `bags`."""
    names = {np.load(path).tobytes(): path.stem for root in directories for path in root.glob("*.npy")}
    return {names[bag.features.numpy().tobytes()] for bag in bags}


def write_unlabeled(cohort, slide_ids):
    directory = cohort.directory / "pool"
    directory.mkdir()
    for seed, slide_id in enumerate(slide_ids, 100):
        np.save(directory / slide_id, np.random.default_rng(seed).normal(size=(20, 16)).astype(np.float32))
    return directory


def add_rows(cohort, **columns):
    cohort.table = pd.concat([cohort.table, pd.DataFrame({"label": "", **columns})])
    cohort.write_labels()


@pytest.mark.parametrize("slide_id", ["s001", "s012"], ids=["same label", "other label"])
def test_near_duplicates_stay_on_one_side_of_every_split(cohort, slide_id):
    features = read_features(cohort, "s000")
    cohort.write_features(slide_id, features + np.random.default_rng(0).normal(0, 0.01, features.shape))
    evaluation = cohort.evaluate(shots=["all"], folds=3, repeats=4)
    for draw in evaluation.results.design.list_draws():
        assert ("s000" in draw.test) == (slide_id in draw.test)
    assert f"p{slide_id} with ps000" in evaluation.warnings[0]


def test_a_given_split_that_separates_near_duplicates_is_refused(cohort, tmp_path):
    cohort.write_features("s001", read_features(cohort, "s000") * 1.002)
    slide_ids = cohort.table["slide_id"]
    pd.DataFrame({"train": list(slide_ids[::2]), "test": list(slide_ids[1::2])}).to_csv(
        tmp_path / "split.csv"
    )
    with pytest.raises(dyko.InputError, match="s000 in train, s001 in test"):
        cohort.evaluate(splits=tmp_path / "split.csv")


def test_classes_stored_at_different_scales_are_refused(cohort):
    for slide_id in cohort.table.query("label == 'b'")["slide_id"]:
        features = read_features(cohort, slide_id)
        cohort.write_features(slide_id, features / np.linalg.norm(features, axis=1, keepdims=True))
    with pytest.raises(dyko.InputError, match=r"scale|norm"):
        cohort.evaluate()
    assert not cohort.output.exists()


def test_a_fit_receives_only_the_marks_of_its_training_slides(cohort, contexts, run_cli):
    annotations = cohort.directory / "annotations"
    annotations.mkdir()
    coords = np.stack([100 * np.arange(20), np.zeros(20)], 1)
    for index, (slide_id, label) in enumerate(
        zip(cohort.table["slide_id"], cohort.table["label"], strict=True)
    ):
        bag = dyko.Bag(read_features(cohort, slide_id), coords, tile_side=100)
        (cohort.features / f"{slide_id}.npy").unlink()
        write_bag(cohort.features / f"{slide_id}.h5", bag)
        point = {"type": "Point", "coordinates": [100 * index + 50, 50]}  # the tile index names the slide
        feature = {"type": "Feature", "geometry": point, "properties": {"classification": {"name": label}}}
        (annotations / f"{slide_id}.geojson").write_text(json.dumps([feature]))

    evaluation = cohort.evaluate(annotations=annotations, **RUN)
    for draw, context in zip(evaluation.results.design.list_draws(), contexts, strict=True):
        marked = {f"s{int(tile):03}" for marks in context.training.marks for tile in marks.values()}
        assert marked == set(draw.train)
    assert "18 slides with annotations" in evaluation.methods_paragraph

    (annotations / "s000.geojson").unlink()
    flags = ["--methods", "recorder", "--shots", "2", "--folds", "3", "--repeats", "1", "--annotations"]
    result = run_cli(*cohort.arguments, *flags, annotations)
    assert (result.exit_code, "differ in their annotations" in result.stderr) == (2, True)


def test_the_cohort_as_its_own_pool_gives_only_the_rest_of_the_training_folds(cohort, contexts):
    evaluation = cohort.evaluate(unlabeled=cohort.features, validation=1, **RUN)
    for draw, context in zip(evaluation.results.design.list_draws(), contexts, strict=True):
        expected = set(cohort.table["slide_id"]) - {*draw.train, *draw.validation, *draw.test}
        assert identify_bags(context.unlabeled, cohort.features) == expected
    assert evaluation.results.by_draw["unlabeled_slides"].tolist() == [6] * 3


@pytest.mark.parametrize("hold_out", [None, "site"])
def test_unlabeled_slides_never_come_from_test_patients_or_sites(cohort, contexts, hold_out):
    cohort.write_labels(site=list("xyz" * 6))
    pool = write_unlabeled(cohort, ["same_patient", "same_site", "unrelated", "unlisted"])
    add_rows(
        cohort,
        slide_id=["same_patient", "same_site", "unrelated", "rescan"],
        case_id=["ps000", "q1", "q2", "q3"],
        site=["w", "y", "w", "w"],
    )
    np.save(pool / "rescan.npy", read_features(cohort, "s002") * 1.002)
    evaluation = cohort.evaluate(unlabeled=pool, hold_out=hold_out, **RUN)
    for draw, context in zip(evaluation.results.design.list_draws(), contexts, strict=True):
        is_expected = {
            "unrelated": True,
            "same_patient": "s000" not in draw.test,
            "same_site": not hold_out or "s001" not in draw.test,
            "rescan": "s002" not in draw.test + draw.train,
        }
        assert identify_bags(context.unlabeled, pool) == set(filter(is_expected.get, is_expected))
    assert "might belong to a test set: unlisted. They were not used" in evaluation.warnings[0]


def test_barcodes_give_the_patients_and_sites_of_unlabeled_slides(cohort, contexts):
    barcodes = [f"TCGA-A{index % 3}-{index:04}-01Z" for index in range(18)]
    for slide_id, barcode in zip(cohort.table["slide_id"], barcodes, strict=True):
        (cohort.features / f"{slide_id}.npy").rename(cohort.features / f"{barcode}.npy")
    cohort.table = cohort.table.drop(columns="case_id")
    cohort.write_labels(slide_id=barcodes)
    pool_ids = [f"TCGA-A{site}-9999-01Z" for site in range(3)]
    pool = write_unlabeled(cohort, pool_ids)
    evaluation = cohort.evaluate(unlabeled=pool, hold_out="site", **RUN)
    for draw, context in zip(evaluation.results.design.list_draws(), contexts, strict=True):
        assert identify_bags(context.unlabeled, pool) == {
            name for name in pool_ids if name[:7] != draw.test[0][:7]
        }


def test_an_unreadable_pool_file_is_reported_and_the_rest_is_used(cohort, contexts):
    pool = write_unlabeled(cohort, ["good"])
    (pool / "damaged.npy").write_bytes(b"truncated")
    add_rows(cohort, slide_id=["good"], case_id=["q"])
    assert list(cohort.evaluate(unlabeled=pool, **RUN).failures) == ["damaged"]
    assert [len(context.unlabeled) for context in contexts] == [1] * 3


def test_a_pool_that_cannot_be_used_is_refused(cohort, contexts):
    pool = write_unlabeled(cohort, ["unlisted"])
    with pytest.raises(dyko.InputError, match="Add a row for each, with its patient and an empty label"):
        cohort.evaluate(unlabeled=pool, **RUN)
    with pytest.raises(dyko.InputError, match="None of `methods` learns from unlabeled"):
        cohort.evaluate(unlabeled=pool, methods=["probe"])


def test_suggestions_come_from_the_training_folds_and_see_only_chosen_labels(cohort, contexts, monkeypatch):
    rounds, rank_bags = [], simulation.rank_bags

    def record_round(similarity, labels, count, patients):
        rounds.append(sum(label is not None for label in labels))
        return rank_bags(similarity, labels, count, patients)

    monkeypatch.setattr(simulation, "rank_bags", record_round)
    evaluation = cohort.evaluate(suggest=True, **RUN | {"shots": [2, 3]})
    results = evaluation.results
    assert rounds[:3] == [0, 2, 4]
    assert rounds.count(0) == 3  # the shot counts of a fold share one simulation
    assert list(results.fits) == ["recorder", "recorder labels=suggested"]
    fits = results.fits["recorder labels=suggested"]
    for (draw, fit), context in zip(fits.items(), contexts[6:], strict=True):
        assert identify_bags(context.training.bags, cohort.features) == set(fit.suggested_ids)
        class_counts = np.bincount(context.training.labels)
        assert class_counts.sum() == 2 * draw.shots or class_counts.min() == 1  # it had to find a class
        assert set(fit.suggested_ids).isdisjoint(draw.test)
    assert any(fit.suggested_ids != draw.train for draw, fit in fits.items())
    assert [text.get_text() for text in evaluation.plot().axes[0].get_legend().texts] == list(results.fits)


def test_labeling_continues_until_every_class_is_found_and_the_extra_labels_are_reported(tmp_path):
    cohort = create_cohort(tmp_path, (20, 2), lesion_fraction=0.0)
    evaluation = cohort.evaluate(suggest=True, shots=[1], folds=2, repeats=2)
    assert evaluation.results.by_draw["train_patients"].max() > 2
    assert any("until it had found every class" in note for note in evaluation.notes)
    with pytest.raises(dyko.InputError, match="needs a budget of labels"):
        cohort.evaluate(suggest=True, output=tmp_path / "other")
