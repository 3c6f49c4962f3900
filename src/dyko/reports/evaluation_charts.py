"""The charts of an evaluation: learning curves, ROC curves and reliability diagrams."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from dyko.core.errors import InputError, format_truncated_list
from dyko.evaluation.folds import Shots
from dyko.evaluation.metrics import LEVELS, METRICS, Level
from dyko.evaluation.results import Results
from dyko.evaluation.roc import FALSE_POSITIVE_RATES, compute_roc_curve
from dyko.reports.charts import MAX_DETAILED_SERIES_COUNT, Chart, Series

SERIES_SPACING = 0.03  # in x, so that error bars do not overlap


def build_chart(
    results: Results, kind: str, level: Level, shots: Shots | None, positive_class: str | None
) -> Chart:
    """Return the chart `kind`, after checking a user's arguments. None selects the last value."""
    classes, shot_counts = results.design.classes, list(results.design.draws)
    shots = shot_counts[-1] if shots is None else shots
    positive_class = classes[-1] if positive_class is None else str(positive_class)
    arguments: dict[str, tuple[object, Sequence[object]]] = {
        "kind": (kind, [*METRICS, "roc", "reliability"]),
        "level": (level, LEVELS),
        "shots": (shots, shot_counts),
        "positive_class": (positive_class, classes),
    }
    for name, (value, choices) in arguments.items():
        if value not in choices:
            raise InputError(f"`{name}` must be one of {format_truncated_list(choices, 30)}, not {value!r}.")
    if kind == "roc":
        return build_roc_chart(results, shots, level, classes.index(positive_class))
    if kind == "reliability":
        return build_results_reliability_chart(results, shots, level)
    return build_score_chart(results, kind, level)


def build_score_chart(results: Results, metric: str, level: Level) -> Chart:
    """Plot `metric` against the shot counts, or against the entries if there is only one shot count."""
    scores, shot_counts = results.select_scores(metric, level).dropna(), list(results.design.draws)
    names, has_curves = list(results.fits), len(shot_counts) > 1
    spacing = SERIES_SPACING * (len(names) <= MAX_DETAILED_SERIES_COUNT)
    series = []
    for index, name in enumerate(names):
        rows = scores[scores["method"] == name]
        offset = spacing * (index - (len(names) - 1) / 2) if has_curves else index
        x = [shot_counts.index(shots) + offset for shots in rows["shots"]]
        value, low, high = rows[["value", "low", "high"]].to_numpy(float).T
        series.append(Series(name, x, value, (low, high)))
    score_title = f"{METRICS[metric]} per {level}"
    if has_curves:
        return Chart(series, "Shots: training patients per class", score_title, list(map(str, shot_counts)))
    return Chart(series, "", score_title, names, is_transposed=True)


def build_roc_chart(results: Results, shots: Shots, level: Level, positive_class: int) -> Chart:
    """Plot the one-vs-rest ROC curves of `positive_class`, averaged vertically over the draws."""
    series = []
    for name in results.fits:
        predictions = results.get_test_predictions(name, shots, level)
        is_pooled = results.design.kind == "pairs" and predictions
        curves = [
            curve
            for group in ([predictions] if is_pooled else [[one_fit] for one_fit in predictions])
            if (curve := compute_roc_curve(results.units[level], group, positive_class)) is not None
        ]
        x, y = ([0, *FALSE_POSITIVE_RATES], [0, *np.mean(curves, axis=0)]) if curves else ([], [])
        series.append(Series(name, x, y))
    title = f"{results.design.classes[positive_class]} against the rest, per {level}, {shots} shots"
    return Chart(
        series, "1 − specificity", "Sensitivity", title=title, has_markers=False, is_unit_square=True
    )


def build_results_reliability_chart(results: Results, shots: Shots, level: Level) -> Chart:
    """Plot the reliability of every entry of `results`."""
    tables = {name: results.compute_reliability(name, shots, level) for name in results.fits}
    return build_reliability_chart(tables, f"Reliability per {level}, {shots} shots")


def build_reliability_chart(tables: Mapping[str, pd.DataFrame], title: str = "") -> Chart:
    """Plot accuracy against confidence, from the result of `compute_reliability` for each name."""
    series = []
    for name, table in tables.items():
        columns = table.reindex(columns=["confidence", "accuracy", "low", "high"])
        confidence, accuracy, low, high = columns.to_numpy(float).T
        series.append(Series(name, confidence, accuracy, (low, high)))
    return Chart(
        series, "Probability of the predicted class", "Fraction correct", title=title, is_unit_square=True
    )
