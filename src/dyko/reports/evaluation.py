"""The HTML report of an evaluation, with its tables and Plotly figures."""

import json
import platform
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dyko.core.errors import render_parameters
from dyko.embedding.config import EmbedOptions
from dyko.evaluation.class_scores import CLASS_METRICS, format_class_scores
from dyko.evaluation.diagnostics import COLLAPSE_THRESHOLD_NATS, describe_design, summarize_consistency_heads
from dyko.evaluation.folds import Shots
from dyko.evaluation.intervals import Score
from dyko.evaluation.metrics import (
    LEVELS,
    LOWER_IS_BETTER,
    METRICS,
    FloatArray,
    Level,
    get_positive_classes,
    pool_predictions,
)
from dyko.evaluation.results import Results
from dyko.evaluation.schema import TABLE_COLUMNS
from dyko.evaluation.study import EvaluationConfig, Study
from dyko.reports.charts import MAX_DETAILED_SERIES_COUNT, convert_to_plotly
from dyko.reports.evaluation_charts import build_results_reliability_chart, build_roc_chart, build_score_chart
from dyko.reports.page import write_page

REPORTED_PACKAGES = ("dyko", "torch", "numpy", "scikit-learn")
VISIBLE_SLIDE_COUNT = 15  # of the misclassified slides; the others are in a collapsed table
# Messages name parameters in backticks, and a report is read by users of both the command and the function.
PARAMETER_WORDS = {
    name: f"the {name.replace('_', '-')} option"
    for record in (EvaluationConfig, EmbedOptions)
    for name in (*record.model_fields, "patient_column", "annotations", "unlabeled", "overwrite")
}


class ScoreCell(NamedTuple):
    score: Score
    draw_count: int
    is_highlighted: bool  # the best of its column, or a difference whose interval excludes zero


def write_evaluation_report(
    path: Path,
    study: Study,
    results: Results,
    warnings: Sequence[str],
    notes: Sequence[str],
    methods_paragraph: str,
) -> None:
    identities = {name: study.entries[name].identity for name in results.fits}
    write_page(
        path,
        "evaluation.html",
        results=results,
        design=results.design,
        seed=study.config.seed,
        description=describe_design(results.design, study.config),
        messages={
            kind: [render_parameters(message, PARAMETER_WORDS) for message in messages]
            for kind, messages in {"warning": warnings, "note": notes}.items()
        },
        methods_paragraph=methods_paragraph,
        table_files=TABLE_COLUMNS,
        visible_slide_count=VISIBLE_SLIDE_COUNT,
        class_metrics=CLASS_METRICS,
        format_class_tables=format_class_tables,
        build_reliability_chart=build_results_reliability_chart,
        metrics=METRICS,
        lower_is_better=LOWER_IS_BETTER,
        levels=LEVELS,
        positive_classes=get_positive_classes(len(results.design.classes)),
        has_many_traces=len(results.fits) > MAX_DETAILED_SERIES_COUNT,
        build_score_cells=build_score_cells,
        compute_confusion_matrices=compute_confusion_matrices,
        find_misclassified_slides=find_misclassified_slides,
        build_score_chart=build_score_chart,
        build_roc_chart=build_roc_chart,
        convert_to_plotly=convert_to_plotly,
        heads=summarize_consistency_heads(results).to_dict("records"),
        collapse_threshold=COLLAPSE_THRESHOLD_NATS,
        seconds=results.by_draw.groupby("method")["seconds"].mean().to_dict(),
        identities=identities,
        settings={name: json.loads(identity.settings_json) for name, identity in identities.items()},
        versions={"Python": platform.python_version(), **{name: version(name) for name in REPORTED_PACKAGES}},
    )


def build_score_cells(
    results: Results, metric: str, level: Level, paired: bool
) -> dict[str, dict[Shots, ScoreCell]]:
    rows = results.select_scores(metric, level, paired=paired)
    best = rows.groupby("shots", sort=False)["value"].transform("min" if metric in LOWER_IS_BETTER else "max")
    is_highlighted = (rows["low"] > 0) | (rows["high"] < 0) if paired else rows["value"] == best
    cells: dict[str, dict[Shots, ScoreCell]] = {}
    for row in rows.assign(is_highlighted=is_highlighted).to_dict("records"):
        cell = ScoreCell(Score(row["value"], row["low"], row["high"]), row["draws"], row["is_highlighted"])
        cells.setdefault(row["method"], {})[row["shots"]] = cell
    return cells


def format_class_tables(results: Results, shots: Shots, level: Level) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield each entry's name and its scores by class, as text."""
    scores = results.class_scores
    rows = scores[(scores["shots"].astype(str) == str(shots)) & (scores["level"] == level)]
    for name, entry_rows in rows.groupby("method", sort=False):
        yield str(name), format_class_scores(entry_rows)


def compute_confusion_matrices(
    results: Results, shots: Shots, level: Level
) -> Iterator[tuple[str, FloatArray]]:
    """Yield each entry's counts (true, predicted). A unit's count is divided among its predictions."""
    targets, class_count = results.units[level].targets, len(results.design.classes)
    for name in results.fits:
        if predictions := results.get_test_predictions(name, shots, level):
            unit_indices, probabilities, weights = pool_predictions(predictions)
            counts = np.zeros((class_count, class_count))
            np.add.at(counts, (targets[unit_indices], probabilities.argmax(1)), weights)
            yield name, counts


def find_misclassified_slides(results: Results, shots: Shots) -> list[dict[Any, Any]]:
    """Rank the misclassified slides by their error rate over all entries at `shots`."""
    rows, classes = results.predictions[results.predictions["shots"] == shots], results.design.classes
    probabilities = rows.iloc[:, -len(classes) :].to_numpy()
    targets = pd.Index(classes).get_indexer(pd.Index(rows["label"]))
    rows = rows.assign(
        is_error=rows["prediction"] != rows["label"],
        label_probability=probabilities[np.arange(len(rows)), targets],
    )
    slides = rows.groupby(["slide_id", "patient_id", "label"], as_index=False).agg(
        error_count=("is_error", "sum"),
        test_count=("is_error", "size"),
        error_rate=("is_error", "mean"),
        label_probability=("label_probability", "mean"),
    )
    slides = slides[slides["error_count"] > 0].sort_values(
        ["error_rate", "label_probability"], ascending=[False, True]
    )
    error_counts = rows[rows["is_error"]].groupby(["slide_id", "prediction"]).size()
    modal_errors = slides["slide_id"].map(dict(error_counts.sort_values(kind="stable").index))
    return slides.assign(modal_error=modal_errors).to_dict("records")
