"""The gain from choosing which slides to label: `python -m benchmarks.selection [SECTION...]`.

Selection sees only a fold's training patients, and only the labels that it has asked for.
"""

from collections import defaultdict

import numpy as np
import pandas as pd
from scipy.stats import hypergeom
from sklearn.metrics import roc_auc_score

import dyko
from benchmarks.cohorts import FOLD_COUNT, load_cohort, make_patient_draws
from benchmarks.tables import run_sections
from dyko.classifier.selection import compute_similarity, rank_bags

BUDGETS = (4, 8)  # labels per class, on average
POOL_DRAW_COUNT = 3 * FOLD_COUNT
RANDOM_DRAW_COUNT = 2  # per pool
RARE_PATIENT_COUNT = 10
MAX_DISCOVERY_COUNT = 16


def simulate_labeling(pool, count, batch_size, labeled=()):
    """Return `labeled`, followed by the `count` row indices of `pool` that selection asks for in batches."""
    similarity, indices = compute_similarity(pool["bag"]), list(labeled)
    for _ in range(count // batch_size):
        labels = [label if index in indices else None for index, label in enumerate(pool["label"])]
        indices += [item.index for item in rank_bags(similarity, labels, batch_size, list(pool["patient"]))]
    return indices


def shuffle_patients(pool, seed):
    """Return one slide of each patient in `pool`, in random order."""
    return pool.sample(frac=1, random_state=seed).drop_duplicates("patient")


def compute_auc(train, test, pool=None):
    """Return the macro AUC on `test`. A class that `train` lacks scores 0.5."""
    if train["label"].nunique() < 2:
        return 0.5
    unlabeled = None if pool is None else list(pool["bag"][~pool["patient"].isin(train["patient"])])
    model = dyko.Classifier(device="cpu")
    model.fit(train["bag"], train["label"], patients=train["patient"], unlabeled=unlabeled)
    scores = dict(zip(model.classes_, model.predict_proba(test["bag"]).T, strict=True))
    labels = test["label"]
    return np.mean(
        [roc_auc_score(labels == name, scores.get(name, np.zeros(len(test)))) for name in set(labels)]
    )


def score_strategies(name, hold_out):
    class_count, aucs = len(load_cohort(name)[0].classes), defaultdict(list)
    for seed, draw in enumerate(make_patient_draws(name, "all", hold_out)[:POOL_DRAW_COUNT]):
        pool = draw.train
        indices = simulate_labeling(pool, max(BUDGETS) * class_count, class_count)
        for budget in BUDGETS:
            for repeat in range(RANDOM_DRAW_COUNT):
                patients = shuffle_patients(pool, RANDOM_DRAW_COUNT * seed + repeat)
                aucs[f"Random, {budget}"].append(
                    compute_auc(patients.groupby("label").head(budget), draw.test)
                )
            selected = pool.iloc[indices[: budget * class_count]]
            aucs[f"Suggested, {budget}"].append(compute_auc(selected, draw.test))
            aucs[f"With unlabeled, {budget}"].append(compute_auc(selected, draw.test, pool))
    return pd.Series({strategy: np.mean(values) for strategy, values in aucs.items()})


def score_cohorts(hold_out):
    rows = {f"`{name}`": score_strategies(name, hold_out) for name in ("nsclc", "rcc")}
    return (rows | {"Mean": sum(rows.values()) / len(rows)}).items()


def measure_by_patient():
    """AUC per slide, with patients held out. Random draws have equal classes."""
    return score_cohorts(None)


def measure_by_site():
    """AUC per slide, with sites held out."""
    return score_cohorts("site")


def measure_discovery():
    """How often an unseen class of 10 among 310 patients is found, from 4 labels of each other class."""
    kidney, lung, others = (load_cohort(name)[1] for name in ("rcc", "nsclc", "other-organs"))
    for title, common, rare in (
        (
            "Chromophobe among other kidney",
            kidney.query("label != 'CHRCC'"),
            kidney.query("label == 'CHRCC'"),
        ),
        ("Papillary among other kidney", kidney.query("label != 'PRCC'"), kidney.query("label == 'PRCC'")),
        ("Thyroid among lung", lung, others.query("label == 'THCA'")),
        ("Colorectal among lung", lung, others.query("label == 'COADREAD'")),
    ):
        hits = defaultdict(list)
        for seed in range(20):
            pool = pd.concat(
                [shuffle_patients(common, seed)[:300], shuffle_patients(rare, seed)[:RARE_PATIENT_COUNT]],
                ignore_index=True,
            )
            labeled = pool[:300].groupby("label").head(4).index
            suggested = simulate_labeling(pool, MAX_DISCOVERY_COUNT, 4, labeled)[len(labeled) :]
            for count in (8, MAX_DISCOVERY_COUNT):
                candidate_count = len(pool) - len(labeled)
                miss_probability = hypergeom.pmf(0, candidate_count, RARE_PATIENT_COUNT, count)
                hits[f"Random, {count}"].append(1 - miss_probability)
                hits[f"Suggested, {count}"].append(max(suggested[:count]) >= 300)
        yield title, {strategy: np.mean(values) for strategy, values in hits.items()}


if __name__ == "__main__":
    run_sections(measure_by_patient, measure_by_site, measure_discovery)
