"""Few-shot tasks on the real cohorts in DYKO_DATA, each as a list of draws."""

import os
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import dyko
from dyko.classifier.inputs import CachedBag
from dyko.cohort.labels import read_labels
from dyko.core.progress import suppress_logs
from dyko.embedding.inputs import find_inputs
from dyko.evaluation.design import DesignConfig, build_design
from dyko.evaluation.metrics import METRICS, compute_metrics
from dyko.knowledge.examples import bank_from_examples

DRAW_COUNT, FOLD_COUNT = 24, 4
IMAGE_COHORT_MPP = {"glas": 0.62, "lung-fields": 0.5}
FEATURE_DIRECTORY = Path("results/features")
CPU = torch.device("cpu")


@dataclass(frozen=True)
class BenchmarkDraw:
    """`train` and `test` are tables with the columns bag, label and patient."""

    train: pd.DataFrame
    test: pd.DataFrame
    options: dict = field(default_factory=dict)  # of the classifier
    fit_options: dict = field(default_factory=dict)

    def fit(self, method, **options):
        model = dyko.Classifier(method, device="cpu", **self.options | options)
        with suppress_logs():
            return model.fit(
                self.train["bag"], self.train["label"], patients=self.train["patient"], **self.fit_options
            )


def predict_draws(draws, method, **options):
    """Yield each draw's class indices (n,) and probabilities (n, C) of its test bags."""
    for seed, draw in enumerate(draws):
        model = draw.fit(method, seed=seed, **options)
        yield np.searchsorted(model.classes_, draw.test["label"]), model.predict_proba(draw.test["bag"])


def compute_mean_metrics(draws, method, **options):
    """Return the mean of each slide-level metric of `method` over `draws`."""
    rows = [
        compute_metrics(targets, probabilities, np.ones((1, len(targets))))[0]
        for targets, probabilities in predict_draws(draws, method, **options)
    ]
    return pd.DataFrame(rows, columns=list(METRICS)).mean()


def get_data_directory():
    return Path(os.environ["DYKO_DATA"])


@cache
def find_feature_files(name, encoder=None):
    """Return the feature files of cohort `name`. A cohort of images is embedded with `encoder` once."""
    if name not in IMAGE_COHORT_MPP:
        return find_inputs(get_data_directory() / name / "features").files
    directory = FEATURE_DIRECTORY / f"{name}-{Path(encoder).name}"
    if not (directory / "status.csv").exists():
        dyko.embed(
            get_data_directory() / name / "images", directory, mpp=IMAGE_COHORT_MPP[name], encoder=encoder
        )
    return find_inputs(directory).files


load_bag = cache(lambda path: CachedBag(path, CPU))


@cache
def load_cohort(name, classes=(), encoder="dinov2-small", clinical_column=None):
    """Return the labels of cohort `name`, and its table by slide id.

    `classes` selects cancer types. `clinical_column` replaces them by the labels in that column.
    """
    files, table = (
        find_feature_files(name, encoder),
        pd.read_csv(get_data_directory() / name / "labels.csv", dtype=str),
    )
    if classes:
        table = table[table["label"].isin(classes)]
    if clinical_column:
        clinical = pd.read_csv(get_data_directory() / f"clinical/{name}.csv", dtype=str, index_col="slide_id")
        table = table.assign(label=table["slide_id"].map(clinical[clinical_column])).dropna(subset="label")
    with suppress_logs():
        labels = read_labels(table, {slide_id: files[slide_id] for slide_id in table["slide_id"]})
    bags = [load_bag(files[slide_id]) for slide_id in labels.slide_ids]
    columns = {"bag": bags, "label": labels.labels, "patient": labels.patient_ids}
    return labels, pd.DataFrame(columns, index=labels.slide_ids)


def make_patient_draws(name, shots, hold_out=None, classes=(), **cohort_options):
    """Return the draws of `dyko evaluate --repeats 6` on cohort `name`, with `shots` patients per class."""
    labels, slides = load_cohort(name, classes, **cohort_options)
    config = DesignConfig(
        shots=(shots,), folds=FOLD_COUNT, repeats=DRAW_COUNT // FOLD_COUNT, hold_out=hold_out
    )
    draws = build_design(labels, config).draws[shots]
    return [BenchmarkDraw(slides.loc[list(draw.train)], slides.loc[list(draw.test)]) for draw in draws]


def make_imbalanced_draws(name, common_count, rare_count):
    """Return draws of one slide per patient, in which each class in turn has only `rare_count` patients."""
    draws = []
    for index, draw in enumerate(make_patient_draws(name, 16)):
        groups = [group.drop_duplicates("patient") for _, group in draw.train.groupby("label")]
        counts = np.roll([rare_count] + [common_count] * (len(groups) - 1), index)
        samples = (
            group.sample(count, random_state=index) for group, count in zip(groups, counts, strict=True)
        )
        draws.append(BenchmarkDraw(pd.concat(samples), draw.test))
    return draws


def make_image_draws(name, shots, encoder):
    """Return draws of `shots` images per class, with the images of other patients as the test set."""
    return [
        BenchmarkDraw(draw.train.groupby("label").sample(shots, random_state=seed), draw.test)
        for seed, draw in enumerate(make_patient_draws(name, "all", encoder=encoder))
    ]


@cache
def build_other_organs_bank():
    """Build the bank of `dyko concepts --examples other-organs`."""
    labels, _ = load_cohort("other-organs")
    files = find_feature_files("other-organs")
    return bank_from_examples(labels.labels, (files[slide_id] for slide_id in labels.slide_ids))
