"""The output files of `dyko predict`."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path

import pandas as pd

from dyko.classifier.inference import is_generated_table
from dyko.cohort.tables import write_table
from dyko.core.errors import InputError, format_truncated_list
from dyko.core.files import StrPath, validate_output_file
from dyko.core.progress import logger
from dyko.evaluation.external import COHORT_CLASS_COLUMNS, COHORT_SCORE_COLUMNS, PATIENT_COLUMNS, CohortScores
from dyko.reports.charts import is_generated_svg, write_svg
from dyko.reports.evaluation_charts import build_reliability_chart

NON_CSV_SUFFIXES = (".xlsx", ".xls", ".tsv")
# The files beside the slide table, each with a test for such a file from an earlier run.
COMPANION_FILES: Mapping[str, Callable[[Path], bool]] = {
    "patients": partial(is_generated_table, columns=PATIENT_COLUMNS),
    "scores": partial(is_generated_table, columns=COHORT_SCORE_COLUMNS),
    "classes": partial(is_generated_table, columns=COHORT_CLASS_COLUMNS),
    "reliability": is_generated_svg,
}


def validate_csv_output(output: StrPath, is_replaceable: Callable[[Path], bool], overwrite: bool) -> Path:
    """Return `output` if a CSV table may be written there."""
    if Path(output).suffix.lower() in NON_CSV_SUFFIXES:
        raise InputError(f"The output is CSV, which would not open as {output}. End the name in .csv.")
    return validate_output_file(output, is_replaceable=is_replaceable, overwrite=overwrite)


def validate_prediction_paths(output: StrPath, names: Collection[str], overwrite: bool) -> dict[str, Path]:
    """Return the paths of the slide table `output` and of the `COMPANION_FILES` in `names`, by name."""
    slides_path = validate_csv_output(output, is_generated_table, overwrite)
    paths, stale_paths = {"slides": slides_path}, []
    for name, is_generated in COMPANION_FILES.items():
        suffix = ".svg" if name == "reliability" else slides_path.suffix
        path = slides_path.with_name(f"{slides_path.stem}-{name}{suffix}")
        if name in names:
            paths[name] = validate_output_file(path, is_replaceable=is_generated, overwrite=overwrite)
        elif path.is_file() and is_generated(path):
            stale_paths.append(path)
    if stale_paths:
        logger.warning(
            "These files are from an earlier run, and do not describe these predictions: %s.",
            format_truncated_list(stale_paths),
        )
    return paths


def write_prediction_files(
    paths: Mapping[str, Path],
    slides: pd.DataFrame,
    patients: pd.DataFrame | None,
    scores: CohortScores | None,
) -> None:
    """Write `slides`, and `patients` and `scores` if they are given, to `paths`."""
    write_table(paths["slides"], slides)
    if patients is not None:
        write_table(paths["patients"], patients)
    if scores is not None:
        write_table(paths["scores"], scores.scores)
        write_table(paths["classes"], scores.class_scores)
        write_svg(paths["reliability"], build_reliability_chart(scores.reliability))
