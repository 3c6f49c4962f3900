"""The `info` command."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from dyko.cli.output import CommandOutput

HELP_ORDER = 180
MAX_LISTED_KEY_COUNT = 50  # a bank can have thousands of names


def info(
    path: Annotated[
        Path,
        Argument(
            metavar="FILE",
            exists=True,
            help="A model, a bank, a feature file or directory, or an evaluation.",
        ),
    ],
) -> CommandOutput:
    """Show how a model, a bank, features or an evaluation were made."""
    from dyko.workflows.info import info

    facts = info(path)
    return CommandOutput(facts, report="\n".join(_format_facts(facts)))


def _format_facts(facts: Mapping[str, Any], indent: str = "") -> Iterator[str]:
    """Yield a line for each key of `facts`, and indent nested mappings below their key."""
    for key, value in list(facts.items())[:MAX_LISTED_KEY_COUNT]:
        if isinstance(value, list) and value and isinstance(value[0], dict):
            value = {str(number): item for number, item in enumerate(value, 1)}
        if isinstance(value, dict) and value and key != "settings":
            yield f"{indent}{_format_value(key)}:"
            yield from _format_facts(value, indent + "  ")
        else:
            yield f"{indent}{_format_value(key)}: {_format_value(value)}"
    if len(facts) > MAX_LISTED_KEY_COUNT:
        yield f"{indent}and {len(facts) - MAX_LISTED_KEY_COUNT:,} more, which --json lists"


def _format_value(value: object) -> str:
    match value:
        case None:
            return "not recorded"
        case dict():  # settings, in which None is a value
            return ", ".join(f"{key}={json.dumps(item)}" for key, item in value.items()) or "none"
        case list():
            return ", ".join(map(_format_value, value)) or "none"
        case str() if value.isprintable():  # a shared file must not control the terminal
            return value
    return json.dumps(value)
