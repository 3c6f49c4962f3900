"""The slides under review. Their features are loaded, or embedded, while the app is in use."""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from threading import Lock

import torch

from dyko.classifier.inputs import CachedBag, merge_bag_origins
from dyko.cohort.ids import create_id_matcher
from dyko.cohort.metadata import Origin
from dyko.core.errors import InputError, format_truncated_list
from dyko.core.files import StrPath
from dyko.embedding.config import EmbedOptions, ExtractionConfig, inherit_options
from dyko.embedding.feature_directory import FeatureDirectory
from dyko.embedding.inputs import InputFiles, load_inputs
from dyko.embedding.outdated import find_outdated_features
from dyko.embedding.status import read_failures, round_trip_id
from dyko.server.embedding import EmbeddingProcess
from dyko.server.worker import describe_error
from dyko.slides.discovery import find_slides

FEATURE_DIRECTORY_NAME = "features"
BATCH_SECONDS = 0.3  # loaded slides are published this often
SCAN_INTERVAL_SECONDS = 1.0
MAX_RESIDENT_BYTES = 2**30  # shared equally between the slides


@dataclass(frozen=True, eq=False)
class CohortSlide:
    """A slide is pending until it has either a `bag` or a `failure`."""

    id: str  # as a table spells it, which escapes the bytes of a file name that are not UTF-8
    slide_path: Path | None
    feature_path: Path  # it may not exist yet
    bag: CachedBag | None = None
    failure: str = ""

    @property
    def is_pending(self) -> bool:
        return self.bag is None and not self.failure


class Cohort:
    """The slides by id. `slides` is replaced, never mutated, so any thread may read it."""

    def __init__(
        self, slides: Collection[CohortSlide], feature_source: Path, encoder: str | None, device: torch.device
    ) -> None:
        self.slides: Mapping[str, CohortSlide] = {slide.id: slide for slide in slides}
        self.feature_source, self.encoder, self.device = feature_source, encoder, device
        self.embedding: EmbeddingProcess | None = None
        self.first_bag: CachedBag | None = None  # all others must match its encoder and dimension
        self._open_lock = Lock()
        self._open_bag = lru_cache(maxsize=2)(partial(CachedBag, device=device))
        self.queued_ids: frozenset[str] = frozenset()  # pending slides whose feature file exists
        self._is_complete, self._next_scan_time = False, 0.0

    def get_slide(self, slide_id: str) -> CohortSlide:
        if slide_id not in self.slides:
            raise UnknownSlideError(f"The project has no slide {slide_id!r}.")
        return self.slides[slide_id]

    def open_bag(self, slide: CohortSlide) -> CachedBag:
        """Return a handle that keeps the tiles of `slide` in memory, apart from the one that fits use."""
        with self._open_lock:  # the viewer's requests arrive together, and one read serves them all
            return self._open_bag(slide.feature_path)

    def load_batch(self, urgent_ids: Collection[str]) -> bool:
        """Load some pending slides, `urgent_ids` first. Return False if none can be loaded now."""
        if not self.queued_ids and not self._is_complete and time.monotonic() > self._next_scan_time:
            self._scan_feature_files()
        deadline, loaded = time.monotonic() + BATCH_SECONDS, {}
        for slide_id in sorted(self.queued_ids, key=lambda key: (key not in urgent_ids, key)):
            loaded[slide_id] = self._load_slide(self.slides[slide_id])
            if time.monotonic() > deadline:
                break
        if loaded:
            self.slides = {**self.slides, **loaded}
            self.queued_ids = self.queued_ids.difference(loaded)
        return bool(loaded)

    def _scan_feature_files(self) -> None:
        """Queue new feature files. Once embedding has ended, fail the slides that have no current one."""
        self._is_complete = self.embedding is None or not self.embedding.is_running
        self._next_scan_time = time.monotonic() + SCAN_INTERVAL_SECONDS
        pending = [slide for slide in self.slides.values() if slide.is_pending]
        missing = [slide for slide in pending if self.embedding and not has_current_features(slide)]
        self.queued_ids = frozenset(slide.id for slide in pending) - {slide.id for slide in missing}
        if self._is_complete and missing:
            reasons = {key: failure.reason for key, failure in read_failures(self.feature_source).items()}
            failed = (
                replace(slide, failure=reasons.get(slide.id, "It was not embedded.")) for slide in missing
            )
            self.slides = {**self.slides, **{slide.id: slide for slide in failed}}

    def _load_slide(self, slide: CohortSlide) -> CohortSlide:
        try:
            bag = CachedBag(slide.feature_path, self.device, MAX_RESIDENT_BYTES / len(self.slides))
            first = self.first_bag = self.first_bag or bag
            if (bag.origin, bag.feature_dim) != (first.origin, first.feature_dim):
                merge_bag_origins([first, bag], self.encoder)
        except Exception as error:  # one file must not stop the others
            return replace(slide, failure=describe_error(error))
        return replace(slide, bag=bag)


class UnknownSlideError(InputError):
    """A request names a slide that is not in the cohort."""


def has_current_features(slide: CohortSlide) -> bool:
    """Return whether the feature file of `slide` exists, and was made from the slide's present content."""
    slide_paths = {slide.id: slide.slide_path} if slide.slide_path else {}
    return slide.feature_path.exists() and not find_outdated_features(
        {slide.id: slide.feature_path}, slide_paths
    )


def list_feature_slides(
    inputs: InputFiles, slides: StrPath | None, options: EmbedOptions
) -> list[CohortSlide]:
    """Pair each feature file of `inputs` with its slide in `slides`, if there is one."""
    failures = load_inputs(inputs, options).failures
    slide_paths = {} if slides is None else find_slides(slides)
    match_id = create_id_matcher(slide_paths)
    cohort = [
        CohortSlide(
            round_trip_id(slide_id),
            slide_paths.get(match_id(slide_id) or ""),
            path,
            failure=failures[slide_id].reason if slide_id in failures else "",
        )
        for slide_id, path in sorted(inputs.files.items())
    ]
    if slides is not None and not any(slide.slide_path for slide in cohort):
        raise InputError(
            f"{slides} has no slide named {format_truncated_list(inputs.files)}. Check `slides`."
        )
    return cohort


def list_embedded_slides(inputs: InputFiles, directory: FeatureDirectory) -> list[CohortSlide]:
    """Pair each slide of `inputs` with the feature file that it has, or will have, in `directory`."""
    return [
        CohortSlide(
            round_trip_id(slide_id),
            path,
            directory.get_feature_path(slide_id),
            failure=inputs.failures[slide_id].reason if slide_id in inputs.failures else "",
        )
        for slide_id, path in sorted(inputs.files.items())
    ]


def resolve_embed_options(
    directory: FeatureDirectory, options: EmbedOptions, model_origin: Origin | None
) -> EmbedOptions:
    """Complete `options` from the model and from `directory`. Refuse a conflict with its features."""
    if model_origin is not None and model_origin.repeatable:
        options = inherit_options(options, model_origin.model_copy(update={"max_tiles": options.max_tiles}))
    directory.create_jobs({}, ExtractionConfig.from_options(directory.complete_options(options)))
    return options
