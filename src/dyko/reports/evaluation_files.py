"""The files of an evaluation directory that people read: the report, the methods paragraph and figures."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from dyko.core.files import atomic_write
from dyko.evaluation.metrics import get_positive_classes
from dyko.evaluation.results import Results
from dyko.evaluation.schema import FIGURES_DIRECTORY, METHODS_FILE, REPORT_FILE
from dyko.evaluation.study import Study
from dyko.reports.charts import is_generated_svg, write_svg
from dyko.reports.evaluation import write_evaluation_report
from dyko.reports.evaluation_charts import build_results_reliability_chart, build_roc_chart, build_score_chart
from dyko.reports.page import has_signature, is_generated_page

METHODS_SIGNATURE = "<!-- Written by dyko evaluate. A rerun replaces this file. -->"
AUC_FILE, RELIABILITY_FILE, ROC_FILE = "auc.svg", "reliability.svg", "roc-{number}.svg"


def get_report_checks(directory: Path) -> dict[Path, Callable[[Path], bool]]:
    """Map each file in `directory` that `write_report_files` may replace to a test of its origin."""
    return {
        directory / REPORT_FILE: is_generated_page,
        directory / METHODS_FILE: partial(has_signature, signature=METHODS_SIGNATURE),
        **dict.fromkeys(_find_figures(directory), is_generated_svg),
    }


def write_report_files(
    directory: Path,
    study: Study,
    results: Results,
    warnings: Sequence[str],
    notes: Sequence[str],
    methods_paragraph: str,
) -> None:
    """Write the report, `methods_paragraph`, and the figures per slide at the largest shot count."""
    write_evaluation_report(directory / REPORT_FILE, study, results, warnings, notes, methods_paragraph)
    with atomic_write(directory / METHODS_FILE) as temporary_path:
        temporary_path.write_text(f"{METHODS_SIGNATURE}\n\n{methods_paragraph}\n", encoding="utf-8")
    shots = list(results.design.draws)[-1]
    charts = {
        AUC_FILE: build_score_chart(results, "auc", "slide"),
        RELIABILITY_FILE: build_results_reliability_chart(results, shots, "slide"),
    }
    for index in get_positive_classes(len(results.design.classes)):
        charts[ROC_FILE.format(number=index + 1)] = build_roc_chart(results, shots, "slide", index)
    for name, chart in charts.items():
        write_svg(directory / FIGURES_DIRECTORY / name, chart)
    for path in _find_figures(directory):
        if path.name not in charts and is_generated_svg(path):
            path.unlink()


def _find_figures(directory: Path) -> list[Path]:
    patterns = AUC_FILE, RELIABILITY_FILE, ROC_FILE.format(number="[0-9]*")
    return [path for pattern in patterns for path in (directory / FIGURES_DIRECTORY).glob(pattern)]
