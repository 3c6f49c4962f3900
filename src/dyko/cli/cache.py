from dataclasses import asdict
from typing import Annotated

from rich.filesize import decimal as format_size
from typer import Option

from dyko.cli.output import CommandOutput

HELP_ORDER = 200


def cache(
    prune: Annotated[bool, Option("--prune", help="Remove the files that were not used recently.")] = False,
    older_than: Annotated[
        float | None,
        Option(min=0, metavar="DAYS", help="Prune after this many days without use; 0 for all. Default: 30."),
    ] = None,
) -> CommandOutput:
    """Show the path and size of the cache, which holds the features of embedded slides, or prune it."""
    from dyko.workflows.cache import cache

    report = cache(prune=prune, older_than=older_than)
    lines = [str(report.path)]
    if prune:
        lines.append(f"Removed files: {report.removed_count:,} ({format_size(report.removed_bytes)}).")
    lines.append(f"Cached files: {report.file_count:,} ({format_size(report.size_bytes)}).")
    if prune and older_than is None and report.file_count:
        lines.append("These were used in the last 30 days. To remove them too, add --older-than 0.")
    return CommandOutput(asdict(report), report="\n".join(lines))
