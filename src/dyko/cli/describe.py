"""The `describe` command."""

from typing import Annotated

from typer import Argument, Option

from dyko.cli import options
from dyko.cli.output import CommandOutput

HELP_ORDER = 50


def describe(
    classes: Annotated[
        list[str], Argument(metavar="CLASS...", help="The classes, as the labels spell them.")
    ],
    output: options.OutputFile,
    endpoint: Annotated[
        str, Option(metavar="URL", help="An OpenAI-compatible server. Its key, if any, is in DYKO_API_KEY.")
    ],
    model: Annotated[
        str, Option("--model", metavar="NAME", help="The language model, as the server names it.")
    ],
    organ: Annotated[str | None, Option(help="The organ that the tissue is from.")] = None,
    max_tokens: Annotated[
        int | None, Option(min=1, help="The limit on a reply's length. Default: the server's.")
    ] = None,
    overwrite: options.Overwrite = False,
) -> CommandOutput:
    """Ask a language model for class descriptions and keywords. Only the classes and the organ are sent."""
    from dyko.workflows.describe import describe

    task = describe(
        classes,
        output,
        endpoint=endpoint,
        model=model,
        organ=organ,
        max_tokens=max_tokens,
        overwrite=overwrite,
    )
    descriptions = {name: entry.description for name, entry in task.classes.items()}
    return CommandOutput(
        {"descriptions": descriptions, "keywords": task.keywords, "output": output},
        summary=f"Wrote {output}. Read and correct it, then train with --task {output}",
    )
