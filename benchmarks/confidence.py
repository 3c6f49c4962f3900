"""The error rate of confident predictions, and estimated prevalence: `python -m benchmarks.confidence`."""

import numpy as np
import pandas as pd

from benchmarks.cohorts import BenchmarkDraw, make_patient_draws
from benchmarks.few_shot import CLINICAL_TASKS
from benchmarks.tables import run_sections
from dyko.classifier.inference import build_prediction_table

FIRST_SEED = 100  # the rule was developed on other training sets
DRAW_COUNT = 12
CLINICAL_DRAW_COUNT = 2
HOLD_OUTS = {"patient": None, "site": "site"}


def sample_draws(name, shots, hold_out, count, **cohort_options):
    """Yield `count` draws of cohort `name`, with up to `shots` training patients per class."""
    for seed, draw in enumerate(
        make_patient_draws(name, "all", hold_out, **cohort_options)[:count], FIRST_SEED
    ):
        shuffled = draw.train.drop_duplicates("patient").sample(frac=1, random_state=seed)
        patients = shuffled.groupby("label").head(shots)["patient"]
        yield BenchmarkDraw(draw.train[draw.train["patient"].isin(patients)], draw.test)


def predict_draw(draw):
    """Return the prediction table of `draw`, with the test labels and the prevalence error."""
    model = draw.fit("dyko")
    predictions = dict(zip(draw.test.index, model.assess_many(draw.test["bag"]), strict=True))
    table = build_prediction_table(model, predictions)
    true_prevalence = draw.test["label"].value_counts(normalize=True)
    prevalence_error = (pd.Series(table.attrs["prevalence"]) - true_prevalence).abs().mean()
    return table.join(draw.test["label"], on="slide_id").assign(
        is_wrong=lambda rows: rows["prediction"] != rows["label"],
        prevalence_error=prevalence_error,
        equal_error=(true_prevalence - 1 / len(true_prevalence)).abs().mean(),
    )


def summarize_draws(draws):
    tables = [predict_draw(draw) for draw in draws]
    table = pd.concat(tables, ignore_index=True)
    confident = table[table["confident"]]
    by_class = [rows for _, rows in confident.groupby("prediction")]
    worst = max(by_class, key=lambda rows: rows["is_wrong"].mean(), default=confident)
    rarest_class = table["label"].value_counts().idxmin()
    return {
        "Error, all": table["is_wrong"].mean(),
        "Confident": table["confident"].mean(),
        "Draws": f"{sum(rows['confident'].any() for rows in tables)} of {len(tables)}",
        "Errors": format_errors(confident),
        "Rarest class": format_errors(confident[confident["prediction"] == rarest_class]),
        "Worst class": format_errors(worst),
        "Error, adjusted": np.mean(table["adjusted_prediction"] != table["label"]),
        "Prevalence error": table["prevalence_error"].mean(),
        "If equal": table["equal_error"].mean(),
    }


def format_errors(table):
    return f"{table['is_wrong'].sum()} of {len(table)}" if len(table) else ""


def measure_subtypes():
    """Test slides pooled over the draws, at the default error rate of 0.1."""
    for name in ("nsclc", "rcc"):
        for unit, hold_out in HOLD_OUTS.items():
            for shots in (10, 16, 32):
                draws = sample_draws(name, shots, hold_out, DRAW_COUNT)
                yield f"`{name}` by {unit}, {shots} shots", summarize_draws(draws)


def measure_clinical():
    """The clinical labels at 16 and 32 shots, pooled over tasks and draws."""
    for unit, hold_out in HOLD_OUTS.items():
        draws = [
            draw
            for name, cancer_type, column in CLINICAL_TASKS
            for shots in (16, 32)
            for draw in sample_draws(
                name, shots, hold_out, CLINICAL_DRAW_COUNT, classes=(cancer_type,), clinical_column=column
            )
        ]
        yield f"By {unit}", summarize_draws(draws)


if __name__ == "__main__":
    run_sections(measure_subtypes, measure_clinical)
