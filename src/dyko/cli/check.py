"""The `dyko check` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from dyko.cli import options
from dyko.cli.messages import render_flags
from dyko.cli.output import EXIT_INVALID_INPUT, CommandOutput

HELP_ORDER = 20


def check(
    source: options.Inputs,
    labels: options.OptionalLabels = None,
    patients: options.Patients = None,
    slide_column: options.SlideColumn = None,
    label_column: options.LabelColumn = None,
    patient_column: options.PatientColumn = None,
    splits: Annotated[
        Path | None, Option(metavar="PATH", exists=True, help="A split file, or a directory of them.")
    ] = None,
    encoder: options.Encoder = None,
    mpp: options.Mpp = None,
    thorough: Annotated[bool, Option("--thorough", help="Read the values of every bag.")] = False,
) -> CommandOutput:
    """List every problem in the slides, features and labels, each with its fix."""
    from dyko.cohort.labels import create_label_table
    from dyko.workflows.check import check

    table = create_label_table(labels, patients, slide_column, label_column, patient_column)
    report = check(source, table, splits=splits, thorough=thorough, encoder=encoder, mpp=mpp)
    facts, problems = list(map(render_flags, report.facts)), list(map(render_flags, report.problems))
    lines = [*facts, f"Problems: {len(problems) or 'none'}."]
    lines += [f"{number}. {problem}" for number, problem in enumerate(problems, 1)]
    return CommandOutput(
        {"facts": facts, "problems": problems},
        report="\n".join(lines),
        exit_code=EXIT_INVALID_INPUT if problems else 0,
    )
