"""The descriptions and caveats that accompany an evaluation's scores."""

from collections import Counter
from collections.abc import Iterator, Sequence

import pandas as pd

from dyko.cohort.labels import SlideLabels
from dyko.core.errors import format_truncated_list
from dyko.evaluation.design import Design, DesignConfig
from dyko.evaluation.folds import count_patients_by_class
from dyko.evaluation.results import Results
from dyko.evaluation.schema import HEAD_DIVERGENCE_KEY, HEAD_INFORMATION_KEY

COLLAPSE_THRESHOLD_NATS = 0.01


def describe_design(design: Design, config: DesignConfig) -> list[str]:
    """Describe the cohort, the cross-validation scheme, and the number of labels in each fit."""
    slides = design.slides.values()
    patient_counts = count_patients_by_class(slides)
    classes = format_truncated_list((f"{patient_counts[label]} {label}" for label in design.classes), 30)
    cohort = f"{len(slides)} slides of {len({slide.patient for slide in slides})} patients: {classes}."
    first_draws = next(iter(design.draws.values()))
    folds, repeats = len({draw.fold for draw in first_draws}), len({draw.repeat for draw in first_draws})
    scheme = {
        "pairs": f"Leave-pair-out by patient: {folds} pairs were each tested on a fit to the other patients.",
        "folds": f"Stratified folds by {config.hold_out or 'patient'}: {folds} folds × {repeats} repeats.",
        "splits": f"Given splits: {folds} splits × {repeats} repeats.",
    }[design.kind]
    training = "; ".join(
        f"{_format_range([len(draw.train) for draw in draws])} slides"
        + ("" if shots == "all" else f" at {shots} shots")
        for shots, draws in design.draws.items()
    )
    validation = "It used no other label of the cohort."
    if config.validation:
        slide_counts = _format_range([len(draw.validation) for draw in first_draws])
        validation = f"It also had {slide_counts} labeled validation slides."
    return [f"{cohort} {scheme}", f"A fit trained on {training}. {validation}"]


def generate_patient_notes(labels: SlideLabels) -> Iterator[str]:
    if labels.patient_source == "barcode":
        yield "The table has no patient column, so patients were read from the TCGA barcodes."
    if labels.patient_source == "slide":
        yield (
            "The table has no patient column and nothing else groups its slides, so slides were taken as "
            "patients. If a patient has several slides, add a case_id column, or set `patient_column`."
        )
    class_counts = Counter(patient for patient, _ in set(zip(labels.patient_ids, labels.labels, strict=True)))
    if multi_class_count := sum(count > 1 for count in class_counts.values()):
        yield (
            f"Patients with slides of more than one class: {multi_class_count} of {len(class_counts)}. "
            "Per patient, each of them counts once for each of its classes."
        )


def generate_design_notes(design: Design) -> Iterator[str]:
    yield from design.notes
    draws = next(iter(design.draws.values()))
    incomplete_count = sum(
        len({design.slides[slide_id].label for slide_id in draw.test}) < len(design.classes) for draw in draws
    )
    if incomplete_count and design.kind != "pairs":
        advice = " Try a lower value of `folds`." if design.kind == "folds" else ""
        yield (
            f"{incomplete_count} of {len(draws)} test folds lack a class. They have no AUC, F1 or balanced "
            f"accuracy, and those means exclude them.{advice}"
        )


def generate_result_notes(results: Results) -> Iterator[str]:
    for name, rows in results.predictions.groupby("method", sort=False):
        if unpredicted := sorted(set(rows["label"]) - set(rows["prediction"])):
            yield (
                f"{name} never predicted {format_truncated_list(unpredicted)}. Errors on such slides say "
                "little about their labels, and accuracy overstates the method's performance."
            )
    if (results.select_scores("auc", "slide")["low"] <= 0.5).all():
        yield "No AUC's interval lies above 0.5: these slides do not show that any method exceeds chance."
    yield from _generate_fit_notes(results)
    totals = summarize_consistency_heads(results).groupby("method", sort=False)[["collapsed", "fits"]].sum()
    for name, collapsed_count, fit_count in totals[totals["collapsed"] > 0].itertuples():
        yield f"The consistency heads of {name} collapsed in {collapsed_count} of {fit_count} fits."


def _generate_fit_notes(results: Results) -> Iterator[str]:
    slides, class_count = results.design.slides, len(results.design.classes)
    for name, fits in results.fits.items():
        focal_count = sum(bool(fit.focal_classes) for fit in fits.values())
        if focal_count and results.units["patient"].slide_counts.max() > 1:
            yield (
                f"{name} found focal disease in {focal_count} of {len(fits)} fits. In those, one positive "
                "slide makes a positive patient."
            )
        excess_counts = [
            len({slides[slide_id].patient for slide_id in fit.suggested_ids}) - draw.shots * class_count
            for draw, fit in fits.items()
            if fit.suggested_ids and draw.shots != "all"
        ]
        if exceeded_count := sum(count > 0 for count in excess_counts):
            yield (
                f"In {exceeded_count} of {len(excess_counts)} fits, {name} labeled up to "
                f"{max(excess_counts)} more patients than the random draw, until it had found every class."
            )


def summarize_consistency_heads(results: Results) -> pd.DataFrame:
    """Return a row for each shot count of each entry of `results` that has consistency heads."""
    columns = ["method", "shots", HEAD_INFORMATION_KEY, HEAD_DIVERGENCE_KEY]
    rows = results.by_draw.reindex(columns=columns).dropna()
    return rows.groupby(["method", "shots"], sort=False, as_index=False).agg(
        information=(HEAD_INFORMATION_KEY, "mean"),
        divergence=(HEAD_DIVERGENCE_KEY, "mean"),
        collapsed=(HEAD_INFORMATION_KEY, lambda values: int((values < COLLAPSE_THRESHOLD_NATS).sum())),
        fits=(HEAD_INFORMATION_KEY, "size"),
    )


def _format_range(counts: Sequence[int]) -> str:
    return str(counts[0]) if min(counts) == max(counts) else f"{min(counts)} to {max(counts)}"
