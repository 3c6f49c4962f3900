from typing import Annotated

from typer import Option

from dyko.cli import options
from dyko.cli.output import CommandOutput, get_exit_code
from dyko.cli.predict import Patients

HELP_ORDER = 35


def suggest(
    source: options.Inputs,
    output: options.OutputFile,
    labels: options.OptionalLabels = None,
    count: Annotated[int, Option(min=1, help="The number of slides to suggest.")] = 8,
    patients: Patients = None,
    slide_column: options.SlideColumn = None,
    label_column: options.LabelColumn = None,
    patient_column: options.PatientColumn = None,
    encoder: options.Encoder = None,
    mpp: options.Mpp = None,
    max_tiles: options.MaxTiles = None,
    scheduler: options.Scheduler = None,
    device: options.Device = None,
    overwrite: options.Overwrite = False,
) -> CommandOutput:
    """Rank the slides to label next, one per patient. No label is needed to start."""
    from dyko.cohort.patients import create_cohort_tables
    from dyko.workflows.suggest import suggest

    label_table, patient_table = create_cohort_tables(
        labels, patients, slide_column, label_column, patient_column
    )
    result = suggest(
        source,
        output,
        labels=label_table,
        patients=patient_table,
        count=count,
        overwrite=overwrite,
        encoder=encoder,
        mpp=mpp,
        max_tiles=max_tiles,
        scheduler=scheduler,
        device=device,
    )
    rows = zip(result.slides["slide_id"], result.slides["reason"], strict=True)
    return CommandOutput(
        {"slides": result.slides, "failures": result.failures, "output": output},
        report="\n".join(f"{slide_id}: {reason}" for slide_id, reason in rows),
        summary=f"Suggested slides: {len(result.slides)}. See {output}.",
        exit_code=get_exit_code(result.failures),
    )
