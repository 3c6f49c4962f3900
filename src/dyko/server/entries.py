"""What a project stores: the schema of each kind of entry, and a snapshot of all of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from dyko.cohort.ids import parse_tcga_patient
from dyko.core.records import StoredRecord, stored_as
from dyko.server.database import Edits

# "blinded": no prediction was displayed. "assisted": one was. "suggested": the app also chose the slide.
type LabelSource = Literal["imported", "blinded", "assisted", "suggested"]
type Position = tuple[float, float]
type Rings = Annotated[list[Annotated[list[Position], Field(min_length=4)]], Field(min_length=1)]


class Points(StoredRecord):
    type: Annotated[Literal["MultiPoint"], stored_as("type")] = "MultiPoint"
    coordinates: Annotated[list[Position], stored_as("coordinates"), Field(min_length=1)]


class Area(StoredRecord):
    """Closed rings, filled by the even-odd rule: an outline and its holes."""

    type: Annotated[Literal["Polygon"], stored_as("type")] = "Polygon"
    coordinates: Annotated[Rings, stored_as("coordinates")]


type Geometry = Annotated[Points | Area, Field(discriminator="type")]


class ClassEntry(StoredRecord):
    """A class, keyed by its name. `index` decides its order and its color."""

    index: Annotated[int, stored_as("index")]
    description: Annotated[str, stored_as("description")] = ""


class LabelEntry(StoredRecord):
    """A label, keyed by slide id."""

    name: Annotated[str, stored_as("name")]
    source: Annotated[LabelSource, stored_as("source")]


class MarkEntry(StoredRecord):
    """A named GeoJSON geometry in QuPath's coordinates, keyed by a random id."""

    slide_id: Annotated[str, stored_as("slide_id")]
    name: Annotated[str, stored_as("name")]
    geometry: Annotated[Geometry, stored_as("geometry")]
    is_pattern: Annotated[bool, stored_as("is_pattern")] = False  # the tile centers of a discovered pattern


class PatientEntry(StoredRecord):
    """A slide's patient, keyed by slide id."""

    patient_id: Annotated[str, stored_as("patient_id")]


class BlindedEntry(StoredRecord):
    """Membership of the test set, keyed by slide id."""


# By stored kind, the field of `Snapshot` and the type of its values.
ENTRY_KINDS: dict[str, tuple[str, type[StoredRecord]]] = {
    "class": ("classes", ClassEntry),
    "label": ("labels", LabelEntry),
    "mark": ("marks", MarkEntry),
    "patient": ("patients", PatientEntry),
    "test": ("test_slides", BlindedEntry),
}


@dataclass(frozen=True, eq=False)
class Snapshot:
    """All entries at one revision. It is immutable, so any thread may read it."""

    revision: int = 0
    classes: Mapping[str, ClassEntry] = field(default_factory=dict)
    labels: Mapping[str, LabelEntry] = field(default_factory=dict)
    marks: Mapping[str, MarkEntry] = field(default_factory=dict)
    patients: Mapping[str, PatientEntry] = field(default_factory=dict)
    test_slides: Mapping[str, BlindedEntry] = field(default_factory=dict)

    def apply_edits(self, edits: Edits) -> Self:
        """Return a copy with `edits` applied."""
        fields: dict[str, Any] = {name: dict(getattr(self, name)) for name, _ in ENTRY_KINDS.values()}
        for (kind, key), value in edits.items():
            name, entry_type = ENTRY_KINDS[kind]
            if value is None:
                fields[name].pop(key, None)
            else:
                fields[name][key] = entry_type.model_validate_json(value)
        return replace(self, **fields)

    def get_patient_id(self, slide_id: str) -> str:
        """Return the patient of `slide_id`: the imported one, else its TCGA barcode, else the slide id."""
        entry = self.patients.get(slide_id)
        return entry.patient_id if entry else parse_tcga_patient(slide_id) or slide_id

    def is_held_out(self, slide_id: str) -> bool:
        """Return whether `slide_id` is of a test patient, and so is neither trained on nor explained."""
        return self.get_patient_id(slide_id) in self._test_patient_ids

    @cached_property
    def marks_by_slide(self) -> dict[str, dict[str, MarkEntry]]:
        """The marks by slide id, and then by mark id."""
        grouped: dict[str, dict[str, MarkEntry]] = {}
        for mark_id, mark in sorted(self.marks.items()):
            grouped.setdefault(mark.slide_id, {})[mark_id] = mark
        return grouped

    @cached_property
    def used_slide_ids(self) -> frozenset[str]:
        """The slides that have a label or a mark."""
        return frozenset([*self.labels, *self.marks_by_slide])

    @cached_property
    def _test_patient_ids(self) -> set[str]:
        return set(map(self.get_patient_id, self.test_slides))
