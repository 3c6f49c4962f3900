from pathlib import Path
from typing import Annotated

from typer import Option

from dyko.cli import options
from dyko.cli.predict import Patients

HELP_ORDER = 65


def review(
    source: options.Input,
    output: Annotated[
        Path, Option("--output", "-o", metavar="PROJECT", file_okay=False, help="A new or existing project.")
    ],
    labels: options.OptionalLabels = None,
    patients: Patients = None,
    slide_column: options.SlideColumn = None,
    label_column: options.LabelColumn = None,
    patient_column: options.PatientColumn = None,
    model: Annotated[Path | None, Option(exists=True, dir_okay=False, help="A model to start from.")] = None,
    slides: Annotated[
        Path | None, Option(exists=True, help="The slides of the feature files, to show their pixels.")
    ] = None,
    concepts: options.Concepts = None,
    encoder: options.Encoder = None,
    mpp: options.Mpp = None,
    max_tiles: options.MaxTiles = None,
    device: options.Device = None,
    port: Annotated[int, Option(min=0, max=65535, help="The port on 127.0.0.1. 0 picks a free one.")] = 0,
    browser: Annotated[bool, Option(help="Whether to open the app in a browser.")] = True,
) -> None:
    """Label, mark, inspect and retrain in the browser."""
    from dyko.cohort.patients import create_cohort_tables
    from dyko.server.review import review

    label_table, patient_table = create_cohort_tables(
        labels, patients, slide_column, label_column, patient_column
    )
    review(
        source,
        output,
        labels=label_table,
        patients=patient_table,
        model=model,
        slides=slides,
        concepts=concepts,
        port=port,
        browser=browser,
        encoder=encoder,
        mpp=mpp,
        max_tiles=max_tiles,
        device=device,
    )
