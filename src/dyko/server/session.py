"""One open project with its cohort, and the background work that follows its changes."""

from contextlib import ExitStack, closing
from threading import Lock

from dyko.classifier.tile_index import TileIndex
from dyko.cohort.metadata import Origin
from dyko.core.errors import InputError
from dyko.embedding.provenance import find_origin_encoder, load_encoder_path, resolve_space
from dyko.encoders.registry import resolve_encoder
from dyko.server.cohort import Cohort, CohortSlide
from dyko.server.entries import LabelSource
from dyko.server.marks import MarkLocator
from dyko.server.pixels import SlidePixels
from dyko.server.project import Project
from dyko.server.suggester import Suggester
from dyko.server.trainer import NamedModel, Trainer
from dyko.server.worker import Worker


class Session:
    """Everything that the routes use. Its threads run until `close`."""

    def __init__(self, project: Project, cohort: Cohort, imported_model: NamedModel | None) -> None:
        self.project, self.cohort, self.pixels = project, cohort, SlidePixels()
        self.locator = MarkLocator(cohort, self.pixels)
        self.trainer = Trainer(project, cohort, self.locator, imported_model)
        self.suggester = Suggester(project, cohort)
        self.is_closing = False
        self._index: tuple[object, TileIndex] | None = None
        self._index_lock, self._workers = Lock(), ExitStack()
        self._supports_text: bool | None = None
        for run_step in (self._load_slides, self.trainer.run_step, self.suggester.run_step):
            self._workers.enter_context(closing(Worker(run_step)))

    def close(self) -> None:
        self._workers.close()

    @property
    def supports_text(self) -> bool:
        """Whether the features' encoder has a text tower, so that descriptions and phrases have a use."""
        return bool(self._supports_text)

    def get_ready_slide(self, slide_id: str) -> CohortSlide:
        slide = self.cohort.get_slide(slide_id)
        if slide.bag is None:
            raise InputError(slide.failure or f"{slide_id} has no features yet.")
        return slide

    def get_model(self) -> NamedModel:
        if (model := self.trainer.state.model) is None:
            raise InputError("There is no model yet. Label a slide of each of two classes.")
        return model

    def get_label_source(self, slide_id: str) -> LabelSource:
        """Return what has influenced a label that the user gives to `slide_id` now."""
        if self.project.snapshot.is_held_out(slide_id):
            return "blinded"
        if slide_id in self.suggester.state.reasons:
            return "suggested"
        return "assisted" if self.trainer.state.model else "blinded"

    def list_test_candidates(self) -> list[list[str]]:
        """Return the slides of each patient who can be drawn into the test set."""
        imported, slides = self.trainer.imported_model, self.cohort.slides.values()
        fingerprints = set(imported.classifier.state_.header.fingerprints if imported else ())
        trained_ids = [slide.id for slide in slides if slide.bag and fingerprints & slide.bag.fingerprints]
        return self.project.list_test_candidates((s.id for s in slides if not s.failure), trained_ids)

    def get_tile_index(self) -> TileIndex:
        """Return the index of the slides that have features. The first call builds it."""
        with self._index_lock:
            slides = self.cohort.slides
            if self._index is None or self._index[0] is not slides:
                files = {slide.id: slide.feature_path for slide in slides.values() if slide.bag}
                self._index = slides, TileIndex(files, self.cohort.encoder)
            return self._index[1]

    def _load_slides(self) -> bool:
        has_loaded = self.cohort.load_batch(self.project.snapshot.used_slide_ids)
        if self._supports_text is None and self.cohort.first_bag:
            self._supports_text = _has_text_tower(self.cohort.first_bag.origin, self.cohort.encoder)
        return has_loaded


def _has_text_tower(origin: Origin, declared_encoder: str | None) -> bool:
    try:
        encoder = declared_encoder or load_encoder_path(origin)
        spec = resolve_encoder(encoder) if encoder else find_origin_encoder(resolve_space(origin))
    except InputError:
        return False
    return bool(spec and spec.text_alignment)
