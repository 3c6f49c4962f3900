"""The default method on real cohorts, over 24 draws: `python -m benchmarks.few_shot [SECTION...]`."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd

from benchmarks import cohorts
from benchmarks.cohorts import compute_mean_metrics, make_patient_draws, predict_draws
from benchmarks.lesion_tasks import make_decoy_draws
from benchmarks.tables import run_sections
from dyko.evaluation.metrics import METRICS
from dyko.knowledge.tasks import Task

# Model-written from what the classes are: gland-forming or squamous.
LUNG_TASK = Task(classes={"LUAD": {"like": ("COADREAD", "PAAD", "PRAD")}, "LUSC": {"like": ("HNSC", "CESC")}})
COHORT_SPLITS = [(name, hold_out) for name in ("nsclc", "rcc") for hold_out in (None, "site")]
HELD_OUT_TASKS = [("BLCA", "HNSC"), ("COADREAD", "PAAD", "PRAD")]
ENCODERS = ("dinov2-small", "timm/resnet18.a1_in1k")  # the second was not used in development
CLINICAL_TASKS = [
    ("rcc", "PRCC", "stage"),
    ("other-organs", "THCA", "BRAF"),
    ("rcc", "CCRCC", "stage"),
    ("nsclc", "LUAD", "TP53"),
    ("rcc", "CCRCC", "grade"),
]
ABLATIONS = {
    "`dyko`": ("dyko", {}),
    "`dyko-no-dsca`": ("dyko-no-dsca", {}),
    "`dyko-no-waki`": ("dyko-no-waki", {}),
    "`dyko-no-contrast`": ("dyko-no-contrast", {}),
    "`max_metric_exponent=0`": ("dyko", {"max_metric_exponent": 0}),
}


@cache
def score_cohort_split(name, hold_out, shots, method, bank=False, like=False, **settings):
    concepts = cohorts.build_other_organs_bank() if bank else None
    draws = make_patient_draws(name, shots, hold_out)
    return compute_mean_metrics(
        draws, method, concepts=concepts, task=LUNG_TASK if like else None, **settings
    )


def score_development_cohorts(shots, method, metric="auc", **options):
    row = {}
    for name, hold_out in COHORT_SPLITS:
        if name == "nsclc" or not options.get("like"):
            metrics = score_cohort_split(name, hold_out, shots, method, **options)
            row[f"{name}, by {hold_out or 'patient'}"] = metrics[metric]
    values = list(row.values())
    means = {"Both, by patient": np.mean(values[::2]), "Both, by site": np.mean(values[1::2])}
    return row | (means if len(row) == len(COHORT_SPLITS) else {})


def compare_with_probe(draws):
    return {f"`{method}`": compute_mean_metrics(draws, method)["auc"] for method in ("probe", "dyko")}


def measure_labels():
    """Mean AUC on the development cohorts."""
    for shots in (4, 8, 16):
        yield f"`probe`, {shots} shots", score_development_cohorts(shots, "probe")
        yield f"`dyko`, {shots} shots", score_development_cohorts(shots, "dyko")
    yield "`dyko` with a bank, 4 shots", score_development_cohorts(4, "dyko", bank=True)
    yield "`dyko` with a bank and `like`, 4 shots", score_development_cohorts(4, "dyko", bank=True, like=True)


def measure_calibration():
    """Calibration error and log loss at 4 shots."""
    for metric in ("calibration_error", "log_loss"):
        for method in ("probe", "dyko"):
            row = score_development_cohorts(4, method, metric)
            glas = compute_mean_metrics(make_patient_draws("glas", 4), method)[metric]
            yield f"{METRICS[metric]}, `{method}`", row | {"glas": glas}


def measure_imbalance():
    """One patient in a class against 12 in each other class."""
    for name in ("nsclc", "rcc"):
        draws = cohorts.make_imbalanced_draws(name, 12, 1)
        for method in ("probe", "dyko"):
            recalls, is_wrong = [], []
            for index, (targets, probabilities) in enumerate(predict_draws(draws, method)):
                calls, rare_class = probabilities.argmax(1), index % probabilities.shape[1]
                recalls.append(np.mean(calls[targets == rare_class] == rare_class))
                is_wrong += (calls != targets)[probabilities.max(1) > 0.9].tolist()
            row = {"Recall of the rare class": np.mean(recalls), "Calls at p > 0.9": str(len(is_wrong))}
            yield f"{name}, `{method}`", row | {"Wrong among them": np.mean(is_wrong or np.nan)}


def measure_ablations():
    """Mean AUC at 4 shots."""
    decoys = make_decoy_draws("COADREAD", "THCA", 4)
    for name, (method, settings) in ABLATIONS.items():
        plain, banked = (
            score_development_cohorts(4, method, **settings, **bank) for bank in ({}, {"bank": True})
        )
        row = {key: plain[f"Both, {key}"] for key in ("by patient", "by site")}
        row |= {f"With the bank, {key}": banked[f"Both, {key}"] for key in list(row)}
        yield name, row | {"COADREAD in THCA": compute_mean_metrics(decoys, method, **settings)["auc"]}


def measure_images():
    """Mean AUC of `dyko`, and its lead over `probe`, by training patients per class."""
    for name in cohorts.IMAGE_COHORT_MPP:
        for encoder in ENCODERS:
            row = {}
            for shots in (1, 2, 4, 8) if name == "lung-fields" else (1, 2, 4):  # glas has 16 patients
                probe, ours = compare_with_probe(make_patient_draws(name, shots, encoder=encoder)).values()
                row[str(shots)] = f"{ours:.3f} ({ours - probe:+.3f})"
            yield f"{name}, {encoder}", row


def measure_clinical():
    """Mean AUC of `dyko`, and its lead over `probe`, by shots."""
    for name, cancer_type, column in CLINICAL_TASKS:
        row = {}
        for shots in (8, 32):
            draws = make_patient_draws(name, shots, classes=(cancer_type,), clinical_column=column)
            probe, ours = compare_with_probe(draws).values()
            row[str(shots)] = f"{ours:.3f} ({ours - probe:+.3f})"
        yield f"{cancer_type} {column}", row


def measure_held_out():
    """Mean AUC at 4 shots on tasks that no choice was made on."""
    for classes in HELD_OUT_TASKS:
        for hold_out in (None, "site"):
            draws = make_patient_draws("other-organs", 4, hold_out, classes)
            yield f"{', '.join(classes)}, by {hold_out or 'patient'}", compare_with_probe(draws)


def measure_unlabeled():
    """Mean AUC at 4 shots, by the content of a pool of at most 300 unlabeled slides of other patients."""
    others = cohorts.load_cohort("other-organs")[1]
    for name in ("nsclc", "rcc"):
        slides, draws = cohorts.load_cohort(name)[1], make_patient_draws(name, 4)
        row = {"No pool": score_cohort_split(name, None, 4, "dyko")["auc"]}
        for content in ("The cohort", "95% of one class", "Half other cancers"):
            pooled = []
            for seed, draw in enumerate(draws):
                pool = slides[~slides["patient"].isin([*draw.train["patient"], *draw.test["patient"]])]
                pool = pool.sample(300, random_state=seed)
                if content == "95% of one class":
                    is_common = pool["label"] == np.roll(np.unique(pool["label"]), seed)[0]
                    pool = pd.concat([pool[is_common], pool[~is_common].head(is_common.sum() // 19)])
                elif content == "Half other cancers":
                    pool = pd.concat([pool.head(150), others.sample(150, random_state=seed)])
                pooled.append(replace(draw, fit_options={"unlabeled": pool["bag"].tolist()}))
            row[content] = compute_mean_metrics(pooled, "dyko")["auc"]
        yield name, row


def measure_unfamiliar():
    """The fraction of slides that a 16-shot model flags as unfamiliar. It is the same for every method."""
    _, others = cohorts.load_cohort("other-organs")
    for name, hold_out in COHORT_SPLITS:
        fractions = []
        for draw in make_patient_draws(name, 16, hold_out):
            slides = pd.concat([draw.test.assign(label="Own"), others])
            flags = pd.Series([it.unfamiliar for it in draw.fit("simpleshot").assess_many(slides["bag"])])
            fractions.append(flags.groupby(slides["label"].to_numpy(), sort=False).mean())
        yield f"{name}, by {hold_out or 'patient'}", dict(pd.DataFrame(fractions).mean())


if __name__ == "__main__":
    run_sections(
        measure_labels,
        measure_calibration,
        measure_imbalance,
        measure_ablations,
        measure_images,
        measure_clinical,
        measure_held_out,
        measure_unlabeled,
        measure_unfamiliar,
    )
