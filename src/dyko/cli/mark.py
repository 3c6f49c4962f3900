"""The `mark` command."""

from typing import Annotated

from typer import Option

from dyko.cli import options
from dyko.cli.output import CommandOutput

HELP_ORDER = 85


def mark(
    model: options.Model,
    source: options.Inputs,
    output: options.OutputDirectory,
    pattern: Annotated[int, Option(metavar="N", min=1, help="The pattern's number in an explanation.")],
    name: Annotated[str | None, Option("--name", metavar="NAME", help="The pattern's name.")] = None,
    ignore: Annotated[bool, Option("--ignore", help="Mark the pattern as an artifact.")] = False,
    encoder: options.Encoder = None,
    mpp: options.Mpp = None,
    regions: options.Regions = None,
    scheduler: options.Scheduler = None,
    device: options.Device = None,
) -> CommandOutput:
    """Name or ignore a discovered pattern, by adding it to a directory of annotations."""
    from dyko.workflows.mark import mark

    files = mark(
        model,
        source,
        output,
        pattern=pattern,
        name=name,
        ignore=ignore,
        encoder=encoder,
        mpp=mpp,
        regions=regions,
        scheduler=scheduler,
        device=device,
    )
    return CommandOutput(
        {"files": files, "output": output},
        summary=f"Marked slides: {len(files)}. Train again with --annotations {output}.",
    )
