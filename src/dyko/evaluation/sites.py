"""Site confounding: stain and scanner differ between sites, and can predict the label."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from dyko.cohort.ids import parse_tcga_patient
from dyko.cohort.labels import SlideLabels
from dyko.cohort.slide_table import is_site_column
from dyko.cohort.tables import normalize_column_name
from dyko.core.errors import InputError, format_truncated_list

MIN_ADJUSTED_ACCURACY = 0.15  # balanced accuracy, rescaled so that chance is 0
MAX_P_VALUE = 0.01


def get_holdout_groups(labels: SlideLabels, column: str) -> tuple[str, ...]:
    """Return each slide's value of `column`. TCGA barcodes supply a missing `site` column."""
    groups = (column == "site" and _parse_barcode_sites(labels)) or labels.get_column(column)
    if blank_ids := [slide_id for slide_id, group in zip(labels.slide_ids, groups, strict=True) if not group]:
        raise InputError(
            f"The column {column} is empty for {format_truncated_list(blank_ids)}. "
            "`hold_out` needs a value for every slide."
        )
    if len(set(groups)) < 2:
        raise InputError(f"Every slide has the {column} {groups[0]}. `hold_out` needs at least two values.")
    return groups


def generate_site_warnings(labels: SlideLabels, holdout_column: str | None) -> Iterator[str]:
    """Yield a warning for each site-like column of `labels` that predicts the label."""
    columns = {name: labels.get_column(name) for name in labels.columns if is_site_column(name)}
    if sites := _parse_barcode_sites(labels):
        columns["site"] = sites
    chance = 1 / len(labels.classes)
    for name, groups in columns.items():
        accuracy, p_value = _measure_association(labels, groups)
        if accuracy - chance < MIN_ADJUSTED_ACCURACY * (1 - chance) or p_value > MAX_P_VALUE:
            continue
        finding = (
            f"The {name} alone predicts the label (balanced accuracy {accuracy:.2f}; chance is {chance:.2f})"
        )
        if holdout_column and normalize_column_name(holdout_column) == normalize_column_name(name):
            yield f"{finding}. It is held out here, so a method gains nothing by recognizing it."
        else:
            yield (
                f"{finding}, so these scores may reflect stain or scanner, and hold only where each {name} "
                f"is also in training. For a new one, run again with `hold_out` set to {name}."
            )


def parse_barcode_site(slide_id: str) -> str:
    """Return the tissue source site in the TCGA barcode of `slide_id`, or "" if it has none."""
    return patient.split("-")[1] if (patient := parse_tcga_patient(slide_id)) else ""


def uses_barcode_sites(labels: SlideLabels) -> bool:
    """Return whether all slides have barcodes and `labels` has no site column."""
    has_column = "site" in map(normalize_column_name, labels.columns)
    return not has_column and all(map(parse_barcode_site, labels.slide_ids))


def _parse_barcode_sites(labels: SlideLabels) -> tuple[str, ...]:
    return tuple(map(parse_barcode_site, labels.slide_ids)) if uses_barcode_sites(labels) else ()


def _measure_association(labels: SlideLabels, groups: Sequence[str]) -> tuple[float, float]:
    """Return the leave-one-patient-out balanced accuracy of `groups`, and Pearson's chi-squared p-value."""
    rows = pd.DataFrame({"group": groups, "label": labels.labels, "patient": labels.patient_ids})
    counts = rows.drop_duplicates().groupby(["group", "label"]).size().unstack(fill_value=0).to_numpy()
    class_sizes, recalls = counts.sum(0), []
    for index, one_hot in enumerate(np.eye(len(class_sizes))):
        votes = (counts - one_hot) / (class_sizes - one_hot)
        is_top = np.isclose(votes, votes.max(1, keepdims=True))
        recalls.append(counts[:, index] @ (is_top[:, index] / is_top.sum(1)) / class_sizes[index])
    expected = np.outer(counts.sum(1), class_sizes) / class_sizes.sum()
    degrees_of_freedom = max((len(counts) - 1) * (len(class_sizes) - 1), 1)
    chi_squared = ((counts - expected) ** 2 / expected).sum()
    return float(np.mean(recalls)), float(chdtrc(degrees_of_freedom, chi_squared))
