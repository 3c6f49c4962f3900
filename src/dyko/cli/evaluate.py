from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from dyko.cli import options
from dyko.cli.messages import render_flags
from dyko.cli.output import CommandOutput, get_exit_code
from dyko.cli.train import Annotations, Unlabeled

HELP_ORDER = 90


def _split_items(*texts: str) -> list[str]:
    return [item.strip() for text in texts for item in text.split(",") if item.strip()]


def _parse_count(text: str, minimum: int, flag: str) -> int | str:
    if text != "all" and not (text.isdecimal() and int(text) >= minimum):
        raise BadParameter(
            f"{text!r} is neither 'all' nor an integer of at least {minimum}.", param_hint=flag
        )
    return text if text == "all" else int(text)


def evaluate(
    source: options.Inputs,
    labels: options.Labels,
    output: options.OutputDirectory,
    methods: Annotated[
        list[str] | None,
        Option("--methods", "--method", metavar="A,B", help="Or all. Default: dyko,probe,simpleshot."),
    ] = None,
    shots: Annotated[
        list[str] | None,
        Option(
            metavar="4,8,all", help="Training patients per class. Default: 4,8,16, or all for a small cohort."
        ),
    ] = None,
    folds: Annotated[
        int | None, Option(min=2, help="Default: up to 4, or leave-pair-out for a small cohort.")
    ] = None,
    repeats: Annotated[int | None, Option(min=1, help="Default: 3, or 1 with --splits.")] = None,
    hold_out: Annotated[
        str | None, Option(metavar="COLUMN", help="Keep whole groups, such as sites, out of training.")
    ] = None,
    splits: Annotated[
        Path | None, Option(exists=True, help="Use these split files instead of folds.")
    ] = None,
    validation: Annotated[
        str,
        Option(
            metavar="N|all", help="Stop training by N more patients per class, or all that --splits lists."
        ),
    ] = "0",
    sweep: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=A,B", help="Try several values of a setting, task or concepts. May be repeated."
        ),
    ] = None,
    tag: Annotated[
        str, Option(help="A name that separates these results from others in the directory.")
    ] = "",
    reference: Annotated[
        str | None,
        Option(metavar="METHOD", help="What the others are compared with. Default: dyko, or the first."),
    ] = None,
    max_draws: Annotated[
        int | None, Option(min=1, help="Run only the first draws of each shot count.")
    ] = None,
    suggest: Annotated[
        bool, Option("--suggest", help="Also run each method on labels that `dyko suggest` would ask for.")
    ] = False,
    annotations: Annotations = None,
    unlabeled: Unlabeled = None,
    task: options.Task = None,
    concepts: options.Concepts = None,
    text: options.Text = True,
    settings: options.Settings = None,
    seed: options.Seed = 0,
    patients: options.Patients = None,
    slide_column: options.SlideColumn = None,
    label_column: options.LabelColumn = None,
    patient_column: options.PatientColumn = None,
    encoder: options.Encoder = None,
    mpp: options.Mpp = None,
    tile_px: options.TilePx = None,
    tile_um: options.TileUm = None,
    max_tiles: options.MaxTiles = None,
    jobs: Annotated[
        int | None,
        Option(min=1, help="The number of processes. Default: chosen from the duration of the fits."),
    ] = None,
    scheduler: options.Scheduler = None,
    device: options.Device = None,
    overwrite: options.Overwrite = False,
) -> CommandOutput:
    """Compare methods by few-shot cross-validation. A rerun resumes, or adds methods on the same draws."""
    assignments = (assignment.partition("=") for assignment in sweep or ())
    parsed_options = {
        "shots": None
        if shots is None
        else [_parse_count(count, 1, "--shots") for count in _split_items(*shots)],
        "validation": _parse_count(validation, 0, "--validation"),
        "sweep": {name.strip().replace("-", "_"): _split_items(values) for name, _, values in assignments},
        **({} if methods is None else {"methods": _split_items(*methods)}),
    }
    from dyko.cohort.labels import LabelTable
    from dyko.workflows.evaluate import evaluate

    result = evaluate(
        source,
        LabelTable(labels, patients, slide_column, label_column, patient_column),
        output,
        overwrite=overwrite,
        folds=folds,
        repeats=repeats,
        hold_out=hold_out,
        splits=splits,
        tag=tag,
        reference=reference,
        max_draws=max_draws,
        suggest=suggest,
        annotations=annotations,
        unlabeled=unlabeled,
        task=task,
        concepts=concepts,
        text=text,
        settings=options.parse_settings(settings),
        seed=seed,
        encoder=encoder,
        mpp=mpp,
        tile_px=tile_px,
        tile_um=tile_um,
        max_tiles=max_tiles,
        jobs=jobs,
        scheduler=scheduler,
        device=device,
        **parsed_options,
    )
    results = result.results
    return CommandOutput(
        {
            "summary": results.summary,
            "differences": results.differences,
            "class_scores": results.class_scores,
            "warnings": [render_flags(warning) for warning in result.warnings],
            "notes": [render_flags(note) for note in result.notes],
            "failures": {slide_id: failure.reason for slide_id, failure in result.failures.items()},
            "methods_paragraph": result.methods_paragraph,
            "output": output,
        },
        report=f"Per slide, with 95% intervals:\n{results.format_overview().to_string()}",
        summary=f"See {result.report}.",
        exit_code=get_exit_code(result.failures),
    )
