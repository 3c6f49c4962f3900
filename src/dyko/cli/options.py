"""Arguments and options that several commands share. No heavy library is imported here.

The aliases are assignments, not `type` statements, because Typer reads their metadata at run time.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dyko.core.errors import InputError

Input = Annotated[
    Path,
    Argument(
        metavar="INPUT", exists=True, help="A slide or feature file, a directory, or a .txt file of paths."
    ),
]
Inputs = Annotated[
    list[Path],
    Argument(
        metavar="INPUT...", exists=True, help="Slides, feature files or directories, or a .txt file of paths."
    ),
]
Model = Annotated[Path, Argument(exists=True, dir_okay=False, help="A model from `dyko train`.")]
OutputFile = Annotated[Path, Option("--output", "-o", dir_okay=False, help="The file to write.")]
OutputDirectory = Annotated[Path, Option("--output", "-o", file_okay=False, help="The output directory.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace conflicting output.")]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:N or mps. Default: the best one available.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="The random seed. Equal seeds give equal results.")]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask scheduler.")]

_labels_option = Option(
    metavar="TABLE", exists=True, dir_okay=False, help="A CSV, TSV or Excel table of slides and labels."
)
Labels = Annotated[Path, _labels_option]
OptionalLabels = Annotated[Path | None, _labels_option]
Patients = Annotated[
    Path | None,
    Option(
        metavar="TABLE",
        exists=True,
        dir_okay=False,
        help="A table of slides and patients, if --labels lists patients.",
    ),
]
SlideColumn = Annotated[str | None, Option(metavar="NAME", help="The table's column of slide ids.")]
LabelColumn = Annotated[str | None, Option(metavar="NAME", help="The table's column of labels.")]
PatientColumn = Annotated[str | None, Option(metavar="NAME", help="The table's column of patient ids.")]

Encoder = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="A short name, hub id or directory: it embeds slides, or names the features' encoder.",
    ),
]
Mpp = Annotated[
    str | None,
    Option(
        metavar="X|TABLE",
        help="µm per pixel: a number for slides that store none, or a table, which overrides theirs.",
    ),
]
TilePx = Annotated[int | None, Option(min=16, help="A tile's side in pixels. Default: the encoder's.")]
TileUm = Annotated[float | None, Option(min=1, help="A tile's side in µm. Default: the encoder's.")]
MaxTiles = Annotated[
    int | None, Option(min=1, help="Embed an even sample of at most this many tiles per slide.")
]
Regions = Annotated[
    Path | None,
    Option(exists=True, help="Tile these areas: a GeoJSON file, or a directory of <slide_id>.geojson."),
]

Task = Annotated[str | None, Option("--task", metavar="TASK", help="A task file, or a preset's name.")]
Concepts = Annotated[Path | None, Option(metavar="BANK", exists=True, dir_okay=False, help="A concept bank.")]
Text = Annotated[bool, Option("--text/--no-text", help="Whether to use the encoder's text tower.")]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE", help="Change one of the method's settings. May be repeated."),
]


def parse_settings(assignments: Iterable[str] | None) -> dict[str, str]:
    """Parse `assignments` of the form NAME=VALUE. The method's settings convert and validate the values."""
    settings = {}
    for assignment in assignments or ():
        name, separator, value = assignment.partition("=")
        if not separator:
            raise InputError(f"--set {assignment}: expected NAME=VALUE, such as prototypes=16.")
        settings[name.strip().replace("-", "_")] = value.strip()
    return settings
