"""`dyko suggest`: rank the slides to label next."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
import torch

from dyko.classifier.inference import is_generated_table, iter_loaded_bags
from dyko.classifier.inputs import CachedBag, merge_bag_origins
from dyko.classifier.selection import compute_similarity, rank_bags
from dyko.cohort.duplicates import group_near_duplicates
from dyko.cohort.input_paths import InputPaths, format_input_paths
from dyko.cohort.labels import LabelSource, LabelTable, inspect_labels
from dyko.cohort.patients import merge_cohort_tables, read_patients
from dyko.cohort.tables import write_table
from dyko.core.errors import InputError
from dyko.core.files import StrPath
from dyko.core.progress import logger
from dyko.embedding.config import EmbedOptions
from dyko.embedding.inputs import find_inputs, load_inputs
from dyko.embedding.status import ExtractionResult
from dyko.reports.prediction import validate_csv_output

SUGGESTION_COLUMNS = ("rank", "slide_id", "patient_id", "reason")


@dataclass(frozen=True, eq=False)
class SuggestResult:
    """The result of `suggest`.

    Attributes:
        slides: The content of the output CSV: a row for each suggested slide, best first.
        failures: Why each unusable slide was not considered, by slide id.
    """

    slides: pd.DataFrame
    failures: Mapping[str, str]


def suggest(
    source: InputPaths,
    output: StrPath,
    *,
    labels: LabelSource | None = None,
    patients: LabelSource | None = None,
    count: int = 8,
    overwrite: bool = False,
    **options: Any,
) -> SuggestResult:
    """Write a CSV of the slides whose labels would help most, one per patient, each with a reason.

    Args:
        source: A slide, a feature file or a directory, a list of these, or a `.txt` file of them.
            It includes the labeled slides.
        output: The CSV file. Suggestions from an earlier run are replaced.
        labels: A table of the labels so far. Their patients are not suggested again.
        patients: A table of slides and patients, if neither `labels` nor TCGA barcodes give them all.
        count: The number of slides to suggest. There are fewer if the unlabeled patients run out.
        overwrite: Whether to replace an existing `output` that has other content.
        **options: The fields of `EmbedOptions`, such as `encoder`, `mpp` and `device`.

    Returns:
        The suggestions, and the slides that could not be used.
    """
    embed_options = EmbedOptions.parse(options, "dyko suggest")
    if not isinstance(count, int) or count < 1:
        raise InputError(f"`count` must be a positive integer, not {count!r}.")
    path = validate_csv_output(output, partial(is_generated_table, columns=SUGGESTION_COLUMNS), overwrite)
    inputs = find_inputs(source)
    label_table, patient_table = merge_cohort_tables(labels, patients)
    slide_labels = _read_slide_labels(label_table, inputs.files)
    patient_ids = read_patients(patient_table, inputs.files)
    if slide_labels.keys() >= inputs.files.keys():
        raise InputError(f"Every slide in {format_input_paths(source)} has a label. Add unlabeled slides.")

    loaded, cpu = load_inputs(inputs, embed_options), torch.device("cpu")
    results = dict(iter_loaded_bags(loaded, lambda file, _: CachedBag(file, cpu, max_resident_bytes=0)))
    bags = {slide_id: bag for slide_id, bag in results.items() if isinstance(bag, CachedBag)}
    merge_bag_origins(bags.values(), None if inputs.are_slides else embed_options.encoder)
    slide_ids = list(bags)
    groups = group_near_duplicates(
        [bag.signature for bag in bags.values()],
        [patient_ids.get(slide_id, index) for index, slide_id in enumerate(slide_ids)],
    )
    suggestions = rank_bags(
        compute_similarity(bags.values()), list(map(slide_labels.get, slide_ids)), count, groups.tolist()
    )
    if len(suggestions) < count:
        logger.warning("`count` is %d, but only %d patients have no label.", count, len(suggestions))
    rows = [
        (rank, slide_ids[item.index], patient_ids.get(slide_ids[item.index], ""), item.reason)
        for rank, item in enumerate(suggestions, 1)
    ]
    frame = pd.DataFrame(rows, columns=list(SUGGESTION_COLUMNS))
    write_table(path, frame)
    failures = {key: result.reason for key, result in results.items() if isinstance(result, ExtractionResult)}
    return SuggestResult(frame, failures)


def _read_slide_labels(table: LabelTable | None, slide_ids: Collection[str]) -> dict[str, str]:
    if table is None:
        return {}
    labels, problems = inspect_labels(table, slide_ids)
    if problems and (labels.slide_ids or labels.missing_ids):  # a table may have no label yet
        raise InputError("\n".join(problems))
    return dict(zip(labels.slide_ids, labels.labels, strict=True))
