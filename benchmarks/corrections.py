"""Whether `Ignore*` marks undo an artifact that is in one class in training, and in the other in testing.

The artifact is tissue of another organ, added as a quarter of a slide's tiles. The features are real and the
bags are composed. Training and test slides share no patient, as host or as artifact.

    python -m benchmarks.corrections [--method NAME] [--draws N] [--single-source]
"""

import argparse
from functools import cache

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import dyko
from benchmarks.cohorts import get_data_directory
from dyko.classifier.inputs import CachedBag

COHORTS = {"nsclc": ("LUAD", "LUSC"), "rcc": ("CCRCC", "PRCC")}
# The detector's constants were chosen on the first four pairs.
PAIRS = [
    ("nsclc", "THCA"),
    ("nsclc", "PRAD"),
    ("rcc", "GBMLGG"),
    ("rcc", "COADREAD"),
    ("nsclc", "GBMLGG"),
    ("nsclc", "ACC"),
    ("rcc", "BLCA"),
    ("rcc", "TGCT"),
]
SHOTS, TEST_COUNT, SOURCE_COUNT = 8, 30, 20
MIN_TILE_COUNT = 16


@cache
def load_slides(cohort, label):
    """Return the features of one slide for each patient of `cohort` with `label`."""
    directory = get_data_directory() / cohort
    table = pd.read_csv(directory / "labels.csv").drop_duplicates("case_id")
    slide_ids = table.loc[table["label"] == label, "slide_id"]
    bags = (dyko.read_bag(directory / "features" / f"{slide_id}.pt").features for slide_id in slide_ids)
    return [bag for bag in bags if len(bag) >= MIN_TILE_COUNT]


def sample_slides(cohort, label, count, rng):
    slides = load_slides(cohort, label)
    return [slides[index] for index in rng.permutation(len(slides))[:count]]


def add_artifact(bags, sources, rng, is_single_source):
    """Append tiles of `sources` to each of `bags`: from all of them, or from one for each bag."""
    pools = sources if is_single_source else [np.concatenate(sources)]
    return [
        np.concatenate([bag, rng.choice(pools[index % len(pools)], len(bag) // 3)])
        for index, bag in enumerate(bags)
    ]


def run_draw(cohort, artifact, seed, method, is_single_source):
    """Return the AUC of each condition, and the fraction of tiles that the filter removes."""
    rng = np.random.default_rng(seed)
    first, second = (sample_slides(cohort, label, SHOTS + TEST_COUNT, rng) for label in COHORTS[cohort])
    sources = sample_slides("other-organs", artifact, 2 * SOURCE_COUNT, rng)
    clean = first[:SHOTS] + second[:SHOTS]
    biased = add_artifact(first[:SHOTS], sources[:SOURCE_COUNT], rng, is_single_source) + second[:SHOTS]
    clean_test = list(map(CachedBag, first[SHOTS:] + second[SHOTS:]))
    contaminated = add_artifact(second[SHOTS:], sources[SOURCE_COUNT:], rng, is_single_source)
    biased_test = clean_test[:TEST_COUNT] + list(map(CachedBag, contaminated))
    marks = [np.arange(len(bag), len(biased_bag)) for bag, biased_bag in zip(clean, biased, strict=True)]

    def fit_model(bags, marked_indices=()):
        annotations = [{"Ignore*": indices} for indices in marked_indices]
        annotations += [None] * (len(bags) - len(annotations))
        return dyko.Classifier(method, device="cpu").fit(
            bags, np.repeat([0, 1], SHOTS), annotations=annotations
        )

    def compute_auc(model, bags):
        return roc_auc_score(np.repeat([0, 1], TEST_COUNT), model.predict_proba(bags)[:, 1])

    corrected = fit_model(biased, marks[:2])
    harmless = fit_model(biased[:2] + clean[2:], marks[:2])
    return {
        "clean": compute_auc(fit_model(clean), clean_test),
        "uncorrected": compute_auc(fit_model(biased), biased_test),
        "two slides": compute_auc(corrected, biased_test),
        "one slide": compute_auc(fit_model(biased, marks[:1]), biased_test),
        "two points": compute_auc(fit_model(biased, [indices[:1] for indices in marks[:2]]), biased_test),
        "no artifact": compute_auc(harmless, clean_test),
        "clean tiles lost": np.mean([result.ignored_fraction for result in harmless.assess_many(clean_test)]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method", default="dyko")
    parser.add_argument("--draws", type=int, default=12)
    parser.add_argument(
        "--single-source", action="store_true", help="Give each slide another patient's tissue."
    )
    arguments = parser.parse_args()
    rows = {
        f"{artifact} in {cohort}": pd.DataFrame(
            run_draw(cohort, artifact, seed, arguments.method, arguments.single_source)
            for seed in range(arguments.draws)
        ).mean()
        for cohort, artifact in PAIRS
    }
    table = pd.DataFrame(rows).T
    table.loc["mean"] = table.mean()
    print(table.round(3).to_string())


if __name__ == "__main__":
    main()
