from pathlib import Path
from typing import Annotated, Any

from typer import Option

from dyko.cli import options
from dyko.cli.messages import format_status_counts, render_flags
from dyko.cli.output import CommandOutput, get_exit_code
from dyko.core.errors import InputError

HELP_ORDER = 70

Patients = Annotated[
    Path | None,
    Option(metavar="TABLE", exists=True, dir_okay=False, help="A table of slides and their patients."),
]
Prevalence = Annotated[
    list[str] | None,
    Option(
        metavar="CLASS=FRACTION",
        help="A class's fraction of the cohort; repeat it for other classes. Or 'equal'. Default: estimated.",
    ),
]
ErrorRate = Annotated[float, Option(help="The largest probability of error of a confident prediction.")]
Fast = Annotated[
    bool,
    Option("--fast", help="Embed about a sixth of each slide. It can miss a lesion under 3 tiles a side."),
]
NewPatients = Annotated[
    bool, Option("--new-patients", help="Declare that no patient in --labels was in training.")
]


def predict(
    model: options.Model,
    source: options.Inputs,
    output: options.OutputFile,
    labels: options.OptionalLabels = None,
    patients: Patients = None,
    slide_column: options.SlideColumn = None,
    label_column: options.LabelColumn = None,
    patient_column: options.PatientColumn = None,
    prevalence: Prevalence = None,
    error_rate: ErrorRate = 0.1,
    new_patients: NewPatients = False,
    encoder: options.Encoder = None,
    mpp: options.Mpp = None,
    max_tiles: options.MaxTiles = None,
    fast: Fast = False,
    regions: options.Regions = None,
    scheduler: options.Scheduler = None,
    device: options.Device = None,
    overwrite: options.Overwrite = False,
) -> CommandOutput:
    """Predict every slide. With --labels, also score the model on those that it was not trained on."""
    from dyko.cohort.patients import create_cohort_tables
    from dyko.evaluation.class_scores import format_class_scores
    from dyko.workflows.predict import predict

    label_table, patient_table = create_cohort_tables(
        labels, patients, slide_column, label_column, patient_column
    )
    result = predict(
        model,
        source,
        output,
        labels=label_table,
        patients=patient_table,
        prevalence=_parse_prevalence(prevalence),
        error_rate=error_rate,
        new_patients=new_patients,
        fast=fast,
        overwrite=overwrite,
        encoder=encoder,
        mpp=mpp,
        max_tiles=max_tiles,
        regions=regions,
        scheduler=scheduler,
        device=device,
    )
    scores = result.scores
    notes = [render_flags(note) for note in (*result.notes, *(scores.notes if scores else ()))]
    tables = []
    if scores and not scores.table.empty:
        class_table = format_class_scores(scores.class_scores.query("level == 'patient'"))
        tables = [scores.table, class_table.rename_axis(columns=scores.table.columns[-1])]
    status_counts = format_status_counts(result.slides["status"])
    return CommandOutput(
        {
            "slides": result.slides,
            "patients": result.patients,
            "scores": scores and scores.scores,
            "class_scores": scores and scores.class_scores,
            "prevalence": result.prevalence,
            "notes": notes,
            "files": result.files,
        },
        report="\n".join([*notes, *(table.to_string() for table in tables)]),
        summary=f"Slides: {status_counts}. See {', '.join(map(str, result.files))}.",
        exit_code=get_exit_code(result.slides["prediction"].isna().any()),
    )


def _parse_prevalence(assignments: list[str] | None) -> Any:
    """Split `assignments` of the form CLASS=FRACTION. The workflow converts and validates the values."""
    if not assignments or assignments == ["equal"]:
        return assignments[0] if assignments else None
    fractions = {}
    for assignment in assignments:
        label, separator, value = assignment.rpartition("=")
        if not separator or label in fractions:
            raise InputError(f"--prevalence {assignment}: expected CLASS=FRACTION, once for each class.")
        fractions[label] = value
    return fractions
