"""The `train` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from dyko.cli import options
from dyko.cli.output import CommandOutput

HELP_ORDER = 60

Annotations = Annotated[
    Path | None,
    Option(metavar="DIR", exists=True, help="QuPath points and polygons, as files named <slide_id>.geojson."),
]
Unlabeled = Annotated[
    Path | None, Option(metavar="INPUT", exists=True, help="Slides or features to learn from without labels.")
]


def train(
    source: options.Inputs,
    output: options.OutputFile,
    labels: options.OptionalLabels = None,
    annotations: Annotations = None,
    unlabeled: Unlabeled = None,
    method: Annotated[str, Option(help="dyko, dyko-paper, an ablation, a baseline or a plug-in.")] = "dyko",
    task: options.Task = None,
    concepts: options.Concepts = None,
    text: options.Text = True,
    settings: options.Settings = None,
    seed: options.Seed = 0,
    patients: options.Patients = None,
    slide_column: options.SlideColumn = None,
    label_column: options.LabelColumn = None,
    patient_column: options.PatientColumn = None,
    encoder: options.Encoder = None,
    mpp: options.Mpp = None,
    tile_px: options.TilePx = None,
    tile_um: options.TileUm = None,
    max_tiles: options.MaxTiles = None,
    scheduler: options.Scheduler = None,
    device: options.Device = None,
    overwrite: options.Overwrite = False,
) -> CommandOutput:
    """Fit a classifier on the slides that the table labels, or on a task alone."""
    from dyko.cohort.labels import create_label_table
    from dyko.workflows.train import train

    model = train(
        source,
        create_label_table(labels, patients, slide_column, label_column, patient_column),
        output,
        annotations=annotations,
        unlabeled=unlabeled,
        method=method,
        task=task,
        concepts=concepts,
        text=text,
        seed=seed,
        settings=options.parse_settings(settings),
        overwrite=overwrite,
        encoder=encoder,
        mpp=mpp,
        tile_px=tile_px,
        tile_um=tile_um,
        max_tiles=max_tiles,
        scheduler=scheduler,
        device=device,
    )
    header = model.state_.header
    return CommandOutput(
        {
            "method": header.method,
            "classes": header.classes,
            "calibrated": header.calibrated,
            "output": output,
        },
        summary=f"Wrote {output}.",
    )
