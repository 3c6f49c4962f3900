"""The `concepts` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from dyko.cli import options
from dyko.cli.output import CommandOutput, get_exit_code
from dyko.knowledge import DEFAULT_BANK_SIZE

HELP_ORDER = 40


def concepts(
    output: options.OutputFile,
    corpus: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            exists=True,
            dir_okay=False,
            help="Quilt-1M's lookup table, a list of terms, or a .pt bank to import.",
        ),
    ] = None,
    task: options.Task = None,
    keywords: Annotated[
        list[str] | None,
        Option("--keyword", metavar="WORD", help="Select phrases that contain it. May be repeated."),
    ] = None,
    column: Annotated[str | None, Option(metavar="NAME", help="The corpus's column of terms.")] = None,
    examples: Annotated[
        Path | None, Option(metavar="INPUT", exists=True, help="Slides or features of example tissue.")
    ] = None,
    labels: options.OptionalLabels = None,
    patients: options.Patients = None,
    slide_column: options.SlideColumn = None,
    label_column: options.LabelColumn = None,
    regions: Annotated[
        Path | None,
        Option(exists=True, help="Named regions: a GeoJSON file, or a directory of <slide_id>.geojson."),
    ] = None,
    size: Annotated[int, Option(help="The maximum number of concepts.")] = DEFAULT_BANK_SIZE,
    encoder: options.Encoder = None,
    mpp: options.Mpp = None,
    tile_px: options.TilePx = None,
    tile_um: options.TileUm = None,
    max_tiles: options.MaxTiles = None,
    scheduler: options.Scheduler = None,
    device: options.Device = None,
    overwrite: options.Overwrite = False,
) -> CommandOutput:
    """Build a concept bank from text, or from named example tissue."""
    from dyko.cohort.labels import create_label_table
    from dyko.workflows.concepts import concepts

    result = concepts(
        output,
        corpus=corpus,
        task=task,
        keywords=keywords or (),
        column=column,
        examples=examples,
        labels=create_label_table(labels, patients, slide_column, label_column),
        size=size,
        overwrite=overwrite,
        encoder=encoder,
        mpp=mpp,
        tile_px=tile_px,
        tile_um=tile_um,
        max_tiles=max_tiles,
        regions=regions,
        scheduler=scheduler,
        device=device,
    )
    concept_count, names = len(result.bank.vectors), sorted(set(result.bank.names or ()))
    return CommandOutput(
        {"concept_count": concept_count, "names": names, "failures": result.failures, "output": output},
        summary=f"Concepts: {concept_count:,}. Names: {len(names):,}. See {output}.",
        exit_code=get_exit_code(result.failures),
    )
