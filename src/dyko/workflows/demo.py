"""Run the whole pipeline on small synthetic slides."""

from pathlib import Path
from typing import TYPE_CHECKING

from dyko.core.errors import InputError
from dyko.core.files import StrPath, atomic_write, validate_output_file
from dyko.core.progress import logger

if TYPE_CHECKING:
    from dyko.workflows.explain import ExplainResult

DEFAULT_OUTPUT_DIRECTORY = Path("dyko-demo")
DEMO_ENCODER = "dinov2-small"
DISCLAIMER = (
    "These slides are drawn by a program. They are no real tissue, and say nothing about accuracy on any."
)
# Its first line identifies a directory that the demo wrote, so it must not change.
README_TEXT = f"""Written by `dyko demo`.

{DISCLAIMER}

slides/          the drawn slides; lesions/ holds the true outlines of what was planted in them
labels.csv       every slide's label; the model learns from those in training.csv
features/        from `dyko embed`
examples/        drawn examples of each kind of tissue, named in examples.csv
bank.dyko        from `dyko concepts`
model.dyko       from `dyko train`
index.html       from `dyko explain`, with predictions.csv and explanations/
"""


def demo(
    output: StrPath = DEFAULT_OUTPUT_DIRECTORY, *, device: str | None = None, overwrite: bool = False
) -> ExplainResult:
    """Generate a synthetic cohort, then embed it, build a concept bank, train a model and explain it.

    Args:
        output: The output directory. A rerun reuses its slides, tables and features.
        device: A PyTorch device such as "cpu" or "cuda". By default, the best available one.
        overwrite: Whether to regenerate all files, and to accept a directory that contains other files.

    Returns:
        The result of `explain`: a table with one row per slide, and the path of the index page.
    """
    directory = Path(output).expanduser()
    _initialize_directory(directory, overwrite)
    # Imported here because `dyko --help` imports this module.
    from dyko.synthetic.cohort import write_cohort
    from dyko.workflows.concepts import concepts
    from dyko.workflows.embed import embed
    from dyko.workflows.explain import explain
    from dyko.workflows.train import train

    slides, features, bank = directory / "slides", directory / "features", directory / "bank.dyko"
    logger.info("1/5 Drawing slides. %s", DISCLAIMER)
    write_cohort(directory, overwrite=overwrite)
    logger.info("2/5 Embedding them with %s, which is downloaded the first time.", DEMO_ENCODER)
    embed(slides, features, encoder=DEMO_ENCODER, device=device, overwrite=overwrite)
    logger.info("3/5 Making a concept bank from drawn examples of each tissue.")
    concepts(
        bank,
        examples=directory / "examples",
        labels=directory / "examples.csv",
        encoder=DEMO_ENCODER,
        device=device,
        overwrite=overwrite,
    )
    logger.info("4/5 Training.")
    model = train(
        features,
        directory / "training.csv",
        directory / "model.dyko",
        concepts=bank,
        device=device,
        overwrite=overwrite,
    )
    logger.info("5/5 Predicting and explaining.")
    return explain(
        model, features, directory, slides=slides, training=features, note=DISCLAIMER, overwrite=overwrite
    )


def _initialize_directory(directory: Path, overwrite: bool) -> None:
    """Write the README to `directory`, refusing one with other files: the demo's file names are generic."""
    readme = validate_output_file(
        directory / "README.txt", is_replaceable=_is_demo_readme, overwrite=overwrite
    )
    if not overwrite and not readme.exists() and any(directory.glob("[!.]*")):
        raise InputError(
            f"{directory} already contains other files. Choose another directory, or set `overwrite`."
        )
    with atomic_write(readme) as temporary_path:
        temporary_path.write_text(README_TEXT, "utf-8")


def _is_demo_readme(path: Path) -> bool:
    return path.read_bytes().startswith(README_TEXT.encode().splitlines()[0])
