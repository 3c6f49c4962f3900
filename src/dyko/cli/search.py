from pathlib import Path
from typing import Annotated

from typer import Option

from dyko.cli import options
from dyko.cli.output import CommandOutput, get_exit_code

HELP_ORDER = 85


def search(
    source: options.Inputs,
    output: Annotated[
        Path | None, Option("--output", "-o", dir_okay=False, help="A CSV file to write. Default: print.")
    ] = None,
    slide: Annotated[str | None, Option(metavar="ID", help="The slide of --tile or --region.")] = None,
    tiles: Annotated[
        list[int] | None, Option("--tile", min=0, help="A row of the slide's features. May be repeated.")
    ] = None,
    region: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="A GeoJSON file of polygons or points.")
    ] = None,
    concept: Annotated[str | None, Option(metavar="NAME", help="A concept of --concepts.")] = None,
    concepts: options.Concepts = None,
    phrase: Annotated[str | None, Option(help="A text, for an encoder such as keep.")] = None,
    count: Annotated[int, Option(min=1, help="The number of tiles to find.")] = 20,
    max_per_slide: Annotated[int | None, Option(min=1, help="The most tiles to take from one slide.")] = None,
    encoder: options.Encoder = None,
    mpp: options.Mpp = None,
    max_tiles: options.MaxTiles = None,
    scheduler: options.Scheduler = None,
    device: options.Device = None,
    overwrite: options.Overwrite = False,
) -> CommandOutput:
    """Find the tiles most like a tile, a region, a concept or a phrase."""
    from dyko.workflows.search import search

    result = search(
        source,
        output,
        slide=slide,
        tiles=tiles or None,
        region=region,
        concept=concept,
        concepts=concepts,
        phrase=phrase,
        count=count,
        max_per_slide=max_per_slide,
        overwrite=overwrite,
        encoder=encoder,
        mpp=mpp,
        max_tiles=max_tiles,
        scheduler=scheduler,
        device=device,
    )
    data = {"tiles": result.tiles, "failures": result.failures, "output": output}
    exit_code = get_exit_code(result.failures)
    if output is None:
        table = result.tiles.dropna(axis="columns", how="all").round(3)
        return CommandOutput(data, report=table.to_string(index=False), exit_code=exit_code)
    return CommandOutput(
        data, summary=f"Tiles found: {len(result.tiles)}. See {output}.", exit_code=exit_code
    )
