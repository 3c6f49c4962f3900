"""What one fit is made from. The app's fits and the exported training inputs both come from here."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from dyko.classifier.inputs import CachedBag
from dyko.knowledge.tasks import Task, TaskClass
from dyko.server.cohort import CohortSlide
from dyko.server.entries import LabelEntry, MarkEntry, Snapshot
from dyko.server.marks import MarkLocator, TileMarks


@dataclass(frozen=True)
class TrainingSlide:
    """A slide with a label, marks or both."""

    slide: CohortSlide
    bag: CachedBag
    patient_id: str | None  # `dyko train` knows it only for a labeled slide
    label: LabelEntry | None
    marks: list[MarkEntry]
    tile_marks: TileMarks

    @property
    def class_name(self) -> str | None:
        return self.label.name if self.label else None


@dataclass(frozen=True)
class TrainingSet:
    slides: list[TrainingSlide]
    task: Task | None

    @classmethod
    def collect(cls, snapshot: Snapshot, slides: Mapping[str, CohortSlide], locator: MarkLocator) -> Self:
        """Collect the labeled and the marked `slides` that have features, except those of test patients."""
        used_slides = [
            (slide, slide.bag)
            for slide in map(slides.get, sorted(snapshot.used_slide_ids))
            if slide and slide.bag and not snapshot.is_held_out(slide.id)
        ]
        # A fit would take the marks of a class without labels for a concept, or for a misspelling.
        unlabeled_classes = snapshot.classes.keys() - {
            snapshot.labels[slide.id].name for slide, _ in used_slides if slide.id in snapshot.labels
        }
        selected = []
        for slide, bag in used_slides:
            marks = snapshot.marks_by_slide.get(slide.id, {}).values()
            located = locator.locate_marks(
                slide, [mark for mark in marks if mark.name not in unlabeled_classes]
            )
            if (label := snapshot.labels.get(slide.id)) or located.tiles:
                patient_id = snapshot.get_patient_id(slide.id) if label else None
                selected.append(
                    TrainingSlide(slide, bag, patient_id, label, located.usable_marks, located.tiles)
                )
        entries = {
            name: TaskClass(description=entry.description or None)
            for name, entry in sorted(snapshot.classes.items())
        }
        has_descriptions = any(entry.description for entry in entries.values())
        return cls(selected, Task(classes=entries) if has_descriptions else None)

    @cached_property
    def labeled_slides(self) -> list[TrainingSlide]:
        return [slide for slide in self.slides if slide.label]

    @cached_property
    def classes(self) -> list[str]:
        return sorted({slide.label.name for slide in self.slides if slide.label})

    def compute_digest(self, context: str) -> str:
        """Return a digest of all that decides the fit. `context` identifies the inputs outside this set."""
        rows = [
            (slide.bag.profile.feature_fingerprint, slide.patient_id, slide.class_name, slide.tile_marks)
            for slide in self.slides
        ]
        content = json.dumps([context, rows, self.task and self.task.model_dump()], sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()
