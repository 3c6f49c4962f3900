from typing import Annotated

from typer import Option

from dyko.cli import options
from dyko.cli.output import CommandOutput

HELP_ORDER = 190


def encoders(
    download: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Download and verify this encoder, for offline use. May be repeated."),
    ] = None,
    text: options.Text = True,
) -> CommandOutput:
    """List the named encoders with their terms and cache state, or download some."""
    if not download:
        from dyko.workflows.list_encoders import list_encoders

        table = list_encoders()
        return CommandOutput({"encoders": table}, report=table.drop(columns="hub_id").to_string(index=False))
    from dyko.workflows.download_encoder import download_encoder

    revisions = {name: download_encoder(name, text=text) for name in download}
    lines = [f"{name} is ready for offline use, with revision {value}." for name, value in revisions.items()]
    return CommandOutput({"revisions": revisions}, summary="\n".join(lines))
