"""Build a concept bank from text or from example tissue, and write it to a file."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dyko.core.errors import InputError
from dyko.core.files import StrPath, require_path, validate_output_file
from dyko.core.progress import logger
from dyko.embedding.config import EmbedOptions
from dyko.knowledge import DEFAULT_BANK_SIZE, MAX_BANK_SIZE
from dyko.knowledge.tasks import load_task

# Modules that import PyTorch are loaded only after the arguments are validated.
if TYPE_CHECKING:
    from dyko.cohort.labels import LabelTable
    from dyko.knowledge.bank import ConceptBank


@dataclass(frozen=True)
class BankBuildResult:
    """The result of `concepts`.

    Attributes:
        bank: The bank that was written.
        failures: By slide id, why an example was skipped.
    """

    bank: ConceptBank
    failures: dict[str, str] = field(default_factory=dict)


def concepts(
    output: StrPath,
    *,
    corpus: StrPath | None = None,
    task: StrPath | None = None,
    keywords: Sequence[str] = (),
    column: str | None = None,
    examples: StrPath | None = None,
    labels: LabelTable | StrPath | None = None,
    size: int = DEFAULT_BANK_SIZE,
    overwrite: bool = False,
    **options: Any,
) -> BankBuildResult:
    """Build a concept bank from either `corpus` or `examples`, and write it.

    Args:
        output: The bank file to write.
        corpus: Quilt-1M's lookup table, a list of terms, or a `.pt` file of text embeddings to import.
        task: A task file or a preset's name, whose keywords are added to `keywords`.
        keywords: Word prefixes that select phrases from `corpus`. With none, all phrases are used.
        column: The column of `corpus` that holds the terms.
        examples: Slides or feature files of example tissue.
        labels: A table that names each example. Without it, the names come from the option `regions`, or
            else from GeoJSON files beside the examples.
        size: The maximum number of concepts.
        overwrite: Whether to replace an existing file that is not a bank.
        **options: `encoder`, `mpp`, `tile_px`, `tile_um`, `max_tiles`, `regions`, `scheduler` and `device`,
            as for `embed`. Only `encoder` and `device` apply to a corpus.

    Returns:
        The bank, and the examples that were skipped.
    """
    embed_options = EmbedOptions.parse(options, "dyko concepts")
    if (corpus is None) == (examples is None):
        raise InputError("Set either `corpus` or `examples`.")
    if not 1 <= size <= MAX_BANK_SIZE:
        raise InputError(f"`size` is {size}, but must be between 1 and {MAX_BANK_SIZE:,}.")
    all_keywords = [
        *([keywords] if isinstance(keywords, str) else keywords),
        *(load_task(task).keywords if task else ()),
    ]
    validate_output_file(output, is_replaceable=_is_bank_file, overwrite=overwrite)
    if examples is not None:
        if all_keywords or column:
            logger.warning("`keywords`, `task` and `column` select phrases, and are ignored with `examples`.")
        result = _build_from_examples(require_path(examples), labels, embed_options, size)
    elif labels or embed_options.model_dump(exclude={"encoder", "device"}, exclude_none=True):
        raise InputError("`labels`, `regions` and the tiling options apply to `examples`, not to `corpus`.")
    elif corpus is not None:
        from dyko.knowledge.phrases import build_corpus_bank

        bank = build_corpus_bank(require_path(corpus), all_keywords, column, embed_options, size)
        result = BankBuildResult(bank)
    result.bank.save(output, overwrite=overwrite)
    return result


def _build_from_examples(
    path: Path, labels: LabelTable | StrPath | None, options: EmbedOptions, size: int
) -> BankBuildResult:
    if labels and options.regions:
        raise InputError("Name the examples with either `labels` or `regions`.")
    if not labels and not options.regions:
        default_regions = path if path.is_dir() else path.with_suffix(".geojson")
        if not default_regions.is_file() and not any(default_regions.rglob("*.geojson")):
            raise InputError(
                f"The examples in {path} need names. Set `labels` to a table, or `regions` to GeoJSON files."
            )
        options = options.model_copy(update={"regions": default_regions})
    from dyko.embedding.inputs import find_inputs
    from dyko.knowledge.annotations import build_annotated_bank

    return BankBuildResult(*build_annotated_bank(find_inputs(path), labels, options, size))


def _is_bank_file(path: Path) -> bool:
    from dyko.knowledge.bank import BANK_FORMAT

    return BANK_FORMAT.matches(path)
