"""The result tables of an evaluation, computed from its fits."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import product

import numpy as np
import pandas as pd

from dyko.evaluation.bootstrap import Estimate, compute_train_fraction, estimate_metrics
from dyko.evaluation.class_scores import compute_class_scores
from dyko.evaluation.design import Design
from dyko.evaluation.folds import Draw, Shots
from dyko.evaluation.intervals import Score, compute_differences, compute_intervals
from dyko.evaluation.metrics import LEVELS, METRICS, Level, ScoringUnits, TestPredictions, compute_metrics
from dyko.evaluation.reliability import compute_reliability
from dyko.evaluation.schema import FIT_COLUMNS, SCORE_COLUMNS, TABLE_COLUMNS, FitResult


class Results:
    """The scores and predictions of an evaluation, as data frames.

    Args:
        design: The draws.
        fits: The finished fits of each entry, by its name and draw.
        reference: The name of the entry that the others are compared with.
    """

    def __init__(self, design: Design, fits: Mapping[str, Mapping[Draw, FitResult]], reference: str) -> None:
        self.design, self.fits, self.reference = design, fits, reference
        self.units = {level: ScoringUnits(level, design.slides.values(), design.classes) for level in LEVELS}
        self._estimate_cache: dict[object, Estimate] = {}
        self._prediction_cache: dict[object, TestPredictions] = {}

    @cached_property
    def summary(self) -> pd.DataFrame:
        """The rows of `summary.csv`: each metric over all draws of an entry, with its 95% interval."""
        rows = [
            (name, shots, level, metric, *score, len(draws))
            for name, shots, level in product(self.fits, self.design.draws, LEVELS)
            if (draws := self._get_finished_draws(name, shots))
            for metric, score in compute_intervals(self._get_estimate(name, draws, level)).items()
        ]
        return pd.DataFrame(rows, columns=list(SCORE_COLUMNS))

    @cached_property
    def differences(self) -> pd.DataFrame:
        """The rows of `differences.csv`: each entry minus the reference, on the draws that both finished."""
        rows = []
        for name, shots, level in product(self.fits, self.design.draws, LEVELS):
            draws = [
                draw for draw in self._get_finished_draws(name, shots) if draw in self.fits[self.reference]
            ]
            if draws and name != self.reference:
                scores = compute_differences(
                    self._get_estimate(name, draws, level), self._get_estimate(self.reference, draws, level)
                )
                rows += [(name, shots, level, metric, *score, len(draws)) for metric, score in scores.items()]
        return pd.DataFrame(rows, columns=list(SCORE_COLUMNS)).assign(minus=self.reference)

    @cached_property
    def class_scores(self) -> pd.DataFrame:
        """The rows of `class_scores.csv`: each class's sensitivity, specificity and predictive values."""
        frames = [
            compute_class_scores(*arguments).assign(method=name, shots=shots, level=level)
            for name, shots, level in product(self.fits, self.design.draws, LEVELS)
            if (arguments := self._get_pooling_arguments(name, shots, level))
        ]
        return pd.concat(frames, ignore_index=True)[list(TABLE_COLUMNS["class_scores.csv"])]

    @cached_property
    def by_draw(self) -> pd.DataFrame:
        """The rows of `results.csv`: one for each entry and draw."""
        return pd.DataFrame([self._build_draw_row(name, draw) for name, draw in self._iter_fits()])

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """The rows of `predictions.csv`: one for each entry, draw and test slide."""
        classes = np.array(self.design.classes, object)
        rows = [
            (name, draw.shots, draw.fold, draw.repeat, slide.id, slide.patient, slide.label)
            for name, draw in self._iter_fits()
            for slide in (self.design.slides[slide_id] for slide_id in draw.test)
        ]
        probabilities = np.concatenate(
            [self.fits[name][draw].probabilities for name, draw in self._iter_fits()]
        )
        frame = pd.DataFrame(rows, columns=[*FIT_COLUMNS, "slide_id", "patient_id", "label"])
        frame["prediction"] = classes[probabilities.argmax(1)]
        return frame.join(pd.DataFrame(probabilities, columns="p_" + classes))

    def select_scores(self, metric: str, level: Level, *, paired: bool = False) -> pd.DataFrame:
        """Select one metric's scores.

        Args:
            metric: A metric's column name, such as "auc" or "balanced_accuracy".
            level: "slide" or "patient".
            paired: Whether to select from `differences` instead of `summary`.

        Returns:
            A row for each entry and shot count.
        """
        rows = self.differences if paired else self.summary
        return rows[(rows["metric"] == metric) & (rows["level"] == level)]

    def table(self, metric: str = "auc", level: Level = "slide", *, paired: bool = False) -> pd.DataFrame:
        """Format one metric's scores and intervals as text.

        Args:
            metric: A metric's column name, such as "auc" or "balanced_accuracy".
            level: "slide" or "patient".
            paired: Whether to show differences from the reference instead of scores.

        Returns:
            Strings (entries, shot counts). A cell with unfinished draws states their number.
        """
        rows = self.select_scores(metric, level, paired=paired)
        cells: dict[str, dict[str, str]] = {}
        for name, shots, _, _, value, low, high, draw_count in rows[list(SCORE_COLUMNS)].to_numpy(object):
            text = Score(value, low, high).format_text(signed=paired)
            if draw_count < (planned_count := len(self.design.draws[shots])):
                text += f" [{draw_count} of {planned_count} draws]"
            cells.setdefault(name, {})[f"{shots} shots"] = text
        columns = [f"{shots} shots" for shots in self.design.draws]
        return pd.DataFrame.from_dict(cells, orient="index", columns=columns).fillna("not run")

    def format_overview(self) -> pd.DataFrame:
        """Return the main scores per slide as text, with a row for each entry and shot count."""
        tables = {METRICS[metric]: self.table(metric) for metric in ("auc", "f1")}
        if len(self.fits) > 1:
            tables[f"AUC minus {self.reference}"] = self.table(paired=True)
        columns = {title: table.stack() for title, table in tables.items()}
        return pd.DataFrame(columns, index=columns[METRICS["auc"]].index).fillna("")

    def _repr_html_(self) -> str:
        """Display the overview in a notebook."""
        return f"<p>Per slide, with 95% intervals:</p>{self.format_overview().to_html(escape=True)}"

    def compute_reliability(self, name: str, shots: Shots, level: Level) -> pd.DataFrame:
        """Return the reliability table of the entry `name`, which is empty if no draw at `shots` finished."""
        arguments = self._get_pooling_arguments(name, shots, level)
        return compute_reliability(*arguments) if arguments else pd.DataFrame()

    def get_test_predictions(self, name: str, shots: Shots, level: Level) -> list[TestPredictions]:
        """Return the predictions per `level` of each finished fit of the entry `name` at `shots`."""
        draws = self._get_finished_draws(name, shots)
        return [self._aggregate_predictions(name, draw, level) for draw in draws]

    def _get_finished_draws(self, name: str, shots: Shots) -> list[Draw]:
        return [draw for draw in self.design.draws[shots] if draw in self.fits[name]]

    def _iter_fits(self) -> Iterator[tuple[str, Draw]]:
        return ((name, draw) for name, fits in self.fits.items() for draw in fits)

    def _get_pooling_arguments(
        self, name: str, shots: Shots, level: Level
    ) -> tuple[ScoringUnits, list[TestPredictions], float] | None:
        if not (draws := self._get_finished_draws(name, shots)):
            return None
        predictions = self.get_test_predictions(name, shots, level)
        return self.units[level], predictions, compute_train_fraction(self.design, draws)

    def _aggregate_predictions(self, name: str, draw: Draw, level: Level) -> TestPredictions:
        if (key := (name, draw, level)) not in self._prediction_cache:
            fit = self.fits[name][draw]
            self._prediction_cache[key] = self.units[level].aggregate_predictions(
                draw.test, np.array(fit.probabilities), fit.focal_classes
            )
        return self._prediction_cache[key]

    def _get_estimate(self, name: str, draws: Sequence[Draw], level: Level) -> Estimate:
        key = (name, level, *draws)
        if key not in self._estimate_cache:
            predictions = [self._aggregate_predictions(name, draw, level) for draw in draws]
            self._estimate_cache[key] = estimate_metrics(self.units[level], self.design, draws, predictions)
        return self._estimate_cache[key]

    def _build_draw_row(self, name: str, draw: Draw) -> dict[str, object]:
        row: dict[str, object] = dict(
            zip(FIT_COLUMNS, (name, draw.shots, draw.fold, draw.repeat), strict=True)
        )
        for level, prefix in zip(LEVELS, ("", "patient_"), strict=True):
            unit_indices, probabilities = self._aggregate_predictions(name, draw, level)
            targets = self.units[level].targets[unit_indices]
            (values,) = compute_metrics(targets, probabilities, np.ones((1, len(targets))))
            row |= {prefix + metric: value for metric, value in zip(METRICS, values, strict=True)}
        slides, result = self.design.slides, self.fits[name][draw]
        training_ids = result.suggested_ids or draw.train
        for subset, ids in {"train": training_ids, "validation": draw.validation, "test": draw.test}.items():
            row[f"{subset}_slides"] = len(ids)
            row[f"{subset}_patients"] = len({slides[slide_id].patient for slide_id in ids})
        absent_classes = set(self.design.classes) - {slides[slide_id].label for slide_id in draw.test}
        row["absent_classes"] = "; ".join(sorted(absent_classes))
        row["seconds"] = round(result.seconds, 3)
        row["unlabeled_slides"] = result.unlabeled_count
        row["focal_classes"] = "; ".join(self.design.classes[index] for index in result.focal_classes)
        return row | result.diagnostics
