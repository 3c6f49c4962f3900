from pathlib import Path
from typing import Annotated

from typer import Argument

from dyko.cli import options
from dyko.cli.messages import format_status_counts
from dyko.cli.output import CommandOutput, get_exit_code

HELP_ORDER = 30


def embed(
    slides: Annotated[
        list[Path],
        Argument(metavar="SLIDES...", exists=True, help="Slides or directories, or a .txt file of paths."),
    ],
    output: options.OutputDirectory,
    encoder: options.Encoder = None,
    mpp: options.Mpp = None,
    tile_px: options.TilePx = None,
    tile_um: options.TileUm = None,
    max_tiles: options.MaxTiles = None,
    regions: options.Regions = None,
    scheduler: options.Scheduler = None,
    device: options.Device = None,
    overwrite: options.Overwrite = False,
) -> CommandOutput:
    """Detect tissue, encode tiles and store their features. A rerun skips finished slides."""
    from dyko.workflows.embed import embed

    status_table = embed(
        slides,
        output,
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
    counts = format_status_counts(status_table["status"])
    return CommandOutput(
        {"slides": status_table, "output": output},
        summary=f"Slides: {counts}. Tiles: {status_table['tiles'].sum():,}. See {output / 'status.csv'}.",
        exit_code=get_exit_code((status_table["status"] != "done").any()),
    )
