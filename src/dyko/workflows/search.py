"""`dyko search`: find the tiles of a cohort that are most like a query."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dyko.classifier.inference import is_generated_table
from dyko.classifier.search_queries import build_concept_query, embed_phrase
from dyko.classifier.tile_index import SearchQuery, TileIndex, TileMatch
from dyko.cohort.features import read_bag
from dyko.cohort.ids import create_id_matcher
from dyko.cohort.input_paths import InputPaths, format_input_paths
from dyko.cohort.tables import write_table
from dyko.core.errors import InputError, format_truncated_list
from dyko.core.files import StrPath
from dyko.core.progress import logger
from dyko.embedding.config import EmbedOptions
from dyko.embedding.inputs import InputFiles, find_inputs, load_inputs
from dyko.knowledge.bank import ConceptBank
from dyko.knowledge.mark_files import read_bounds_offset
from dyko.knowledge.marks import locate_marks
from dyko.reports.prediction import validate_csv_output
from dyko.slides.regions import is_ignored_name, read_annotations

MATCH_COLUMNS = tuple(field.name for field in fields(TileMatch))


@dataclass(frozen=True, eq=False)
class SearchResult:
    """The result of `search`.

    Attributes:
        tiles: A row for each match, best first: slide_id, tile_index, x_px, y_px, side_px and score.
        failures: Why each unusable slide was not searched, by slide id.
    """

    tiles: pd.DataFrame
    failures: Mapping[str, str]


def search(
    source: InputPaths,
    output: StrPath | None = None,
    *,
    slide: str | None = None,
    tiles: int | Sequence[int] | None = None,
    region: StrPath | None = None,
    concept: str | None = None,
    concepts: ConceptBank | StrPath | None = None,
    phrase: str | None = None,
    count: int = 20,
    max_per_slide: int | None = None,
    overwrite: bool = False,
    **options: Any,
) -> SearchResult:
    """Find the tiles with the largest cosine to one query: `tiles`, `region`, `concept` or `phrase`.

    Args:
        source: A slide, a feature file or a directory, a list of these, or a `.txt` file of them.
            Its index is built on first use, and cached.
        output: A CSV file for the matches. Matches from an earlier run are replaced.
        slide: The id of the slide in `source` that `tiles` or `region` refers to.
        tiles: One or more rows of that slide's features, from 0. Their mean is the query.
        region: A GeoJSON file of polygons or points on that slide. The mean of their tiles is the query.
        concept: The name of a concept in `concepts`.
        concepts: A bank or its file.
        phrase: A text, for an encoder whose tiles and text lie in one space.
        count: The number of tiles to return.
        max_per_slide: The largest number of tiles to return from one slide.
        overwrite: Whether to replace an existing `output` that has other content.
        **options: The fields of `EmbedOptions`, such as `encoder`, `mpp` and `device`.

    Returns:
        The matches, and the slides that could not be used.
    """
    embed_options = EmbedOptions.parse(options, "dyko search")
    if sum(query is not None for query in (tiles, region, concept, phrase)) != 1:
        raise InputError("Give exactly one query: `tiles`, `region`, `concept` or `phrase`.")
    if (slide is None) != (tiles is None and region is None):
        raise InputError("`tiles` and `region` need `slide`, and no other query uses it.")
    if (concept is None) != (concepts is None):
        raise InputError("`concept` needs its bank as `concepts`, and no other query uses a bank.")
    is_replaceable = partial(is_generated_table, columns=MATCH_COLUMNS)
    path = None if output is None else validate_csv_output(output, is_replaceable, overwrite)
    inputs = find_inputs(source)
    slide_id = None if slide is None else create_id_matcher(inputs.files)(slide)
    if slide is not None and slide_id is None:
        slide_ids = format_truncated_list(inputs.files, 3)
        raise InputError(f"`slide` is {slide!r}, but {format_input_paths(source)} has {slide_ids}.")

    loaded = load_inputs(inputs, embed_options)
    index = TileIndex(loaded.files, embed_options.encoder)
    failures = {key: failure.reason for key, failure in (loaded.failures | index.failures).items()}
    query: SearchQuery | NDArray[np.float32]
    if phrase is not None:
        query = embed_phrase(phrase, index, embed_options.encoder)
    elif concept is not None and concepts is not None:
        query = build_concept_query(concept, concepts, index, embed_options.encoder)
    elif slide_id is None or slide_id in failures:
        raise InputError(f"`slide` {slide_id} cannot be used. {failures[str(slide_id)]}")
    else:
        query = _read_query_tiles(inputs, slide_id, loaded.files[slide_id], tiles, region)
    matches = index.search(query, count, max_per_slide=max_per_slide)
    for key, reason in failures.items():
        logger.warning("%s was not searched. %s", key, reason)
    frame = pd.DataFrame(map(astuple, matches), columns=list(MATCH_COLUMNS))
    if path:
        write_table(path, frame)
    return SearchResult(frame, failures)


def _read_query_tiles(
    inputs: InputFiles, slide_id: str, file: Path, tiles: int | Sequence[int] | None, region: StrPath | None
) -> NDArray[np.float32]:
    """Return the features (k, d) in `file` of `tiles`, or of the tiles that `region` marks."""
    bag = read_bag(file, slide_id)
    if region is None:
        indices, tile_count = np.ravel(np.asarray(tiles)), len(bag.features)
        if indices.dtype.kind not in "iu" or not ((indices >= 0) & (indices < tile_count)).all():
            raise InputError(
                f"`tiles` must be integers from 0 to {tile_count - 1} for {slide_id}, not {tiles}."
            )
        return bag.features[indices]
    annotations = read_annotations(region, read_bounds_offset(inputs, slide_id))
    shapes = [shape for shape in annotations if not is_ignored_name(shape.name)] or annotations
    marks = locate_marks([replace(shape, name="query") for shape in shapes], bag, source=region)
    if not marks:
        raise InputError(f"{region} marks no tile of {slide_id}.")
    return bag.features[marks["query"]]
