"""The inputs of an evaluation, as files or in memory, behind one interface."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dyko.classifier.inputs import BagLike, CachedBag, cache_bags, validate_bags
from dyko.classifier.labels import validate_labels, validate_length
from dyko.cohort.bag import Bag
from dyko.cohort.features import as_bag
from dyko.cohort.labels import LabelSource, LabelTable
from dyko.core.devices import select_device
from dyko.core.errors import InputError, format_truncated_list
from dyko.core.files import StrPath, require_path
from dyko.embedding.config import EmbedOptions
from dyko.embedding.inputs import InputFiles, find_inputs, load_inputs
from dyko.embedding.status import ExtractionResult
from dyko.knowledge.mark_files import load_marks

type BagCollection = StrPath | Mapping[str, BagLike] | Iterable[BagLike]
type BagSource = Path | Bag
type Marks = Mapping[str, Sequence[int]]  # tile indices by name
type AnnotationSource = StrPath | Mapping[str, Marks | None] | Iterable[Marks | None]


@dataclass(frozen=True)
class LoadedBags:
    sources: dict[str, BagSource] = field(default_factory=dict)  # what a worker process reads
    bags: dict[str, CachedBag] = field(default_factory=dict)
    failures: dict[str, ExtractionResult] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


class BagInputs:
    """Paths of slides or feature files, or bags in memory: a mapping by slide id, or a list.

    A listed bag's id is its own `slide_id` or its file's stem, or else `id_prefix` and its index.

    Attributes:
        files: What was found at the paths, or None.
        slide_ids: The ids, in the order of the input.
    """

    def __init__(self, source: BagCollection, id_prefix: str = "bag") -> None:
        self.files: InputFiles | None = None
        self._bags: dict[str, BagSource] = {}
        self._is_ordered = not isinstance(source, str | os.PathLike)
        if isinstance(source, str | os.PathLike):
            self.files = find_inputs(source)
        elif paths := _get_paths(source):
            self.files = find_inputs(paths)
            ids_by_path = {file: slide_id for slide_id, file in self.files.files.items()}
            self._is_ordered = sorted(paths) == sorted(ids_by_path)
            if self._is_ordered:
                self.files = replace(self.files, files={ids_by_path[path]: path for path in paths})
        else:
            for slide_id, bag in _assign_ids(source, id_prefix).items():
                is_file = isinstance(bag, str | os.PathLike)
                self._bags[slide_id] = (
                    require_path(str(bag)).absolute() if is_file else replace(as_bag(bag), slide_id=slide_id)
                )
        self.slide_ids = list(self.files.files if self.files else self._bags)

    def load_sources(
        self, slide_ids: Iterable[str], options: EmbedOptions
    ) -> tuple[dict[str, BagSource], dict[str, ExtractionResult]]:
        """Return a feature file or a bag for each of `slide_ids`, and the failures. Slides are embedded."""
        if self.files is None:
            load_inputs(InputFiles({}, are_slides=False), options)  # refuses options that need pixels
            return {slide_id: self._bags[slide_id] for slide_id in slide_ids}, {}
        loaded = load_inputs(self.files.select(slide_ids), options)
        return {slide_id: path.absolute() for slide_id, path in loaded.files.items()}, loaded.failures

    def create_label_table(self, labels: LabelSource | Iterable[Any]) -> LabelTable:
        """Return `labels` as a table. In memory, they are a mapping by slide id or follow the bags."""
        if isinstance(labels, LabelTable):
            return labels
        if isinstance(labels, str | os.PathLike | pd.DataFrame):
            return LabelTable(labels)
        if isinstance(labels, pd.Series) and labels.index.isin(self.slide_ids).any():
            labels = labels.to_dict()
        if not isinstance(labels, Mapping):
            values = validate_labels(self._list_parallel(labels, "labels"), len(self.slide_ids), "labels")
            labels = dict(zip(self.slide_ids, values, strict=True))
        return LabelTable(pd.DataFrame(labels.items(), columns=["slide_id", "label"]))

    def load_marks(self, annotations: AnnotationSource, sources: Mapping[str, BagSource]) -> dict[str, Marks]:
        """Return the marks of the slides in `sources` that have any."""
        marks: Mapping[str, Any]
        if isinstance(annotations, str | os.PathLike):
            files = {slide_id: path for slide_id, path in sources.items() if isinstance(path, Path)}
            if len(files) < len(sources):
                raise InputError("For bags in memory, `annotations` must give tile indices, as in `fit`.")
            marks = load_marks(annotations, self.files or InputFiles(files, are_slides=False), files)
        elif isinstance(annotations, Mapping):
            if unknown_ids := annotations.keys() - set(self.slide_ids):
                raise InputError(
                    f"`annotations` names no slide: {format_truncated_list(sorted(unknown_ids))}."
                )
            marks = annotations
        else:
            marks = dict(zip(self.slide_ids, self._list_parallel(annotations, "annotations"), strict=True))
        return {
            slide_id: {name: np.asarray(indices).tolist() for name, indices in slide_marks.items()}
            for slide_id in sources
            if (slide_marks := marks.get(slide_id))
        }

    def _list_parallel[T](self, values: Iterable[T], parameter: str) -> list[T]:
        if not self._is_ordered:
            raise InputError(f"A directory has no order, so `{parameter}` cannot be a list. Use slide ids.")
        return validate_length(values, len(self.slide_ids), parameter)


def read_bags(
    sources: Mapping[str, BagSource], device: str | None, shared: LoadedBags | None = None
) -> dict[str, CachedBag]:
    """Return a handle for each of `sources`. A file that `shared` holds is not read again."""
    handles = {source: shared.bags[slide_id] for slide_id, source in shared.sources.items()} if shared else {}
    bags = cache_bags([handles.get(source, source) for source in sources.values()], select_device(device))
    return dict(zip(sources, bags, strict=True))


def _get_paths(source: BagCollection) -> list[Path]:
    """Return the items of `source` if it is a list or tuple of only paths, or else an empty list."""
    if isinstance(source, list | tuple) and all(isinstance(item, str | os.PathLike) for item in source):
        return [require_path(item) for item in source]
    return []


def _assign_ids(source: Mapping[str, BagLike] | Iterable[BagLike], id_prefix: str) -> dict[str, Any]:
    """Return the bags of `source` by slide id."""
    if isinstance(source, Mapping):
        slide_ids, bags = list(map(str, source)), list(source.values())
    else:
        bags = list[Any](validate_bags(source))
        slide_ids = [
            Path(bag).stem if isinstance(bag, str | os.PathLike) else getattr(bag, "slide_id", "bag")
            for bag in bags
        ]
        if set(slide_ids) == {"bag"}:
            slide_ids = [f"{id_prefix}{index:0{len(str(len(bags)))}}" for index in range(len(bags))]
    if not bags or len(set(slide_ids)) < len(bags):
        raise InputError("The bags must be at least one, with distinct ids. Pass a mapping from id to bag.")
    return dict(zip(slide_ids, bags, strict=True))
