"""Keep the map of the cohort and the suggested slides in step with the project."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor

from dyko.classifier.selection import compute_map_coordinates, compute_similarity, rank_bags
from dyko.server.cohort import Cohort
from dyko.server.entries import Snapshot
from dyko.server.project import Project
from dyko.server.worker import describe_error

SUGGESTION_COUNT = 8
IDLE_FACTOR = 10  # while slides arrive, the map pauses this many times as long as its last update took


@dataclass(frozen=True, eq=False)
class SuggesterState:
    map_positions: Mapping[str, list[float]] = field(default_factory=dict)
    reasons: Mapping[str, str] = field(default_factory=dict)  # by suggested slide, the best first
    error: str = ""


class Suggester:
    def __init__(self, project: Project, cohort: Cohort) -> None:
        self.state = SuggesterState()
        self._project, self._cohort = project, cohort
        self._mapped_slides: object = None
        self._ranked_inputs: object = None
        self._slide_ids: list[str] = []
        self._similarity: Tensor | None = None
        self._next_map_time = 0.0

    def run_step(self) -> bool:
        """Update the map if slides have arrived, or else the suggestions if the project has changed."""
        is_loading, slides, snapshot = self._cohort.queued_ids, self._cohort.slides, self._project.snapshot
        try:
            if (
                slides is not self._mapped_slides
                and not is_loading
                and time.monotonic() > self._next_map_time
            ):
                self._mapped_slides, self._ranked_inputs = slides, None
                self._update_map()
            elif self._similarity is not None and snapshot is not self._ranked_inputs:
                self._ranked_inputs = snapshot
                self._update_suggestions(self._similarity, snapshot)
            else:
                return False
        except Exception as error:  # the page shows it, and the next change tries again
            self.state = replace(self.state, error=describe_error(error))
        return True

    def _update_map(self) -> None:
        start_time = time.monotonic()
        bags = {slide.id: slide.bag for slide in self._cohort.slides.values() if slide.bag}
        if not bags:
            return
        self._slide_ids, self._similarity = list(bags), compute_similarity(bags.values())
        positions = compute_map_coordinates(self._similarity).round(4).tolist()
        self.state = replace(self.state, map_positions=dict(zip(bags, positions, strict=True)), error="")
        if any(slide.is_pending for slide in self._cohort.slides.values()):
            self._next_map_time = time.monotonic() + IDLE_FACTOR * (time.monotonic() - start_time)

    def _update_suggestions(self, similarity: Tensor, snapshot: Snapshot) -> None:
        indices = [index for index, key in enumerate(self._slide_ids) if not snapshot.is_held_out(key)]
        slide_ids = [self._slide_ids[index] for index in indices]
        if len(indices) < len(similarity):
            similarity = similarity[indices][:, indices]
        labels = [label.name if (label := snapshot.labels.get(key)) else None for key in slide_ids]
        patient_ids = list(map(snapshot.get_patient_id, slide_ids))
        suggestions = rank_bags(similarity, labels, SUGGESTION_COUNT, patient_ids) if slide_ids else []
        reasons = {slide_ids[suggestion.index]: suggestion.reason for suggestion in suggestions}
        self.state = replace(self.state, reasons=reasons, error="")
