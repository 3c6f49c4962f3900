"""The `explain` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from dyko.cli import options
from dyko.cli.messages import format_status_counts
from dyko.cli.output import CommandOutput, get_exit_code

HELP_ORDER = 80


def explain(
    model: options.Model,
    source: options.Inputs,
    output: options.OutputDirectory,
    slides: Annotated[
        Path | None, Option(metavar="DIR", exists=True, help="The slides of these feature files, to show.")
    ] = None,
    training: Annotated[
        Path | None,
        Option(metavar="DIR", exists=True, help="The training slides or features, to show the most similar."),
    ] = None,
    labels: options.OptionalLabels = None,
    patients: options.Patients = None,
    slide_column: options.SlideColumn = None,
    label_column: options.LabelColumn = None,
    patient_column: options.PatientColumn = None,
    encoder: options.Encoder = None,
    mpp: options.Mpp = None,
    max_tiles: options.MaxTiles = None,
    regions: options.Regions = None,
    scheduler: options.Scheduler = None,
    device: options.Device = None,
    overwrite: options.Overwrite = False,
) -> CommandOutput:
    """Show the tiles and concepts behind each prediction. With --labels, flag the wrong ones."""
    from dyko.cohort.labels import create_label_table
    from dyko.workflows.explain import explain

    result = explain(
        model,
        source,
        output,
        slides=slides,
        training=training,
        labels=create_label_table(labels, patients, slide_column, label_column, patient_column),
        overwrite=overwrite,
        encoder=encoder,
        mpp=mpp,
        max_tiles=max_tiles,
        regions=regions,
        scheduler=scheduler,
        device=device,
    )
    return CommandOutput(
        {"slides": result.slides, "pixel_errors": result.pixel_errors, "page": result.page},
        summary=f"Slides: {format_status_counts(result.slides['status'])}. Open {result.page} in a browser.",
        exit_code=get_exit_code(result.pixel_errors or result.slides["prediction"].isna().any()),
    )
