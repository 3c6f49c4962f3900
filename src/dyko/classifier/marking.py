"""Turn the marks of a fit into an artifact filter, named concepts and evidence for classes."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from dyko.classifier.inputs import DEFAULT_PROTOTYPE_COUNT
from dyko.classifier.supervision import Sample
from dyko.core.kmeans import sample_row_indices
from dyko.core.progress import logger
from dyko.encoders.text import project_to_text_space
from dyko.knowledge.detectors import TileDetectors, fit_detectors
from dyko.knowledge.grounding import Knowledge
from dyko.knowledge.marked_concepts import add_marked_concepts
from dyko.knowledge.marks import MarkRole, TileIndices, resolve_roles
from dyko.methods.tile_features import TileFeatures

MAX_MARKED_TILE_COUNT = 256  # of one name in one bag
MAX_UNMARKED_TILE_COUNT = 4096  # of all bags


@dataclass(frozen=True, eq=False)
class MarkedTraining:
    """The samples of a fit after their marks were applied. Each list has an item for each sample."""

    tiles: list[TileFeatures]  # without artifacts
    class_marks: list[dict[int, Tensor]]  # indices into `tiles`, by class index
    knowledge: Knowledge
    artifacts: TileDetectors | None
    concepts: TileDetectors | None
    mark_counts: dict[str, int]


def apply_marks(
    samples: Sequence[Sample], knowledge: Knowledge, projection: Tensor | None, *, use_bank: bool
) -> MarkedTraining:
    """Fit detectors to the marks of `samples`, filter the bags, and if `use_bank`, extend the bank."""
    roles = resolve_roles((name for sample in samples for name in sample.marks), knowledge.spellings)
    marks = [_group_by_role(sample, roles) for sample in samples]
    marked_tiles = _collect_marked_tiles(samples, marks)
    unmarked, outliers = _sample_unmarked_tiles(samples) if marked_tiles else ([], [])
    artifact_tiles, concept_tiles = (
        {role.name: tiles for role, tiles in marked_tiles.items() if role.is_ignored == is_ignored}
        for is_ignored in (True, False)
    )
    artifacts = fit_detectors(artifact_tiles, unmarked, outliers)
    tiles, class_marks = [], []
    for sample, sample_marks in zip(samples, marks, strict=True):
        with sample.bag.retain_tiles():
            ignored = _find_ignored_tiles(sample, sample_marks, artifacts)
            tiles.append(sample.bag.get_tiles(projection, ignored))
        class_marks.append(_renumber_class_marks(sample_marks, ignored))
    if use_bank:
        class_names = {role.class_index: role.name for role in marked_tiles if role.class_index is not None}
        like = tuple(
            (*names, class_names[index]) if index in class_names else names
            for index, names in enumerate(knowledge.like)
        )
        knowledge = add_marked_concepts(
            replace(knowledge, like=like),
            {name: _project_tiles(rows, projection) for name, rows in concept_tiles.items()},
            [_project_tiles(_remove_artifacts(rows, artifacts), projection) for rows in unmarked],
        )
    counts: Counter[str] = Counter()
    for sample_marks in marks:
        counts.update({role.name: len(indices) for role, indices in sample_marks.items()})
    concepts = fit_detectors(concept_tiles, unmarked, outliers)
    return MarkedTraining(tiles, class_marks, knowledge, artifacts, concepts, dict(sorted(counts.items())))


def _group_by_role(sample: Sample, roles: dict[str, MarkRole]) -> dict[MarkRole, TileIndices]:
    """Merge the marks of `sample` whose names are spellings of one role."""
    grouped: dict[MarkRole, TileIndices] = {}
    for name, indices in sorted(sample.marks.items()):
        grouped[roles[name]] = np.union1d(grouped.get(roles[name], indices), indices)
    return grouped


def _collect_marked_tiles(
    samples: Sequence[Sample], marks: Sequence[dict[MarkRole, TileIndices]]
) -> dict[MarkRole, Tensor]:
    """Return the stored features of each role, except the class marks of labeled bags."""
    parts = defaultdict(list)
    for sample, sample_marks in zip(samples, marks, strict=True):
        with sample.bag.retain_tiles():
            for role, indices in sample_marks.items():
                if role.class_index is None or sample.label is None:
                    rows = torch.from_numpy(sample.bag.read_bag().features[indices])
                    parts[role].append(rows[sample_row_indices(rows, MAX_MARKED_TILE_COUNT)])
    return {role: torch.cat(parts[role]) for role in sorted(parts, key=lambda role: role.name)}


def _sample_unmarked_tiles(samples: Sequence[Sample]) -> tuple[list[Tensor], list[Tensor]]:
    """Return random tiles and outliers of each of `samples`. They may be of any marked kind."""
    count = max(MAX_UNMARKED_TILE_COUNT // len(samples), 16)
    summaries = [sample.bag.get_tiles(None).get_summary(DEFAULT_PROTOTYPE_COUNT) for sample in samples]
    return [summary.sample[:count].cpu() for summary in summaries], [
        summary.outliers[:count].cpu() for summary in summaries
    ]


def _find_ignored_tiles(
    sample: Sample, marks: dict[MarkRole, TileIndices], artifacts: TileDetectors | None
) -> Tensor | None:
    """Return the mask (N,) of the artifacts of `sample`. Its `marks` override the detectors."""
    if artifacts is None:
        return None
    ignored = sample.bag.detect_tiles(artifacts).clone()
    for role in sorted(marks, key=lambda role: role.is_ignored):
        if not role.is_concept:
            ignored[torch.from_numpy(marks[role])] = role.is_ignored
    if not ignored.all():
        return ignored
    if sample.label is not None:
        logger.warning("All tiles of %s resemble a marked artifact, so none is ignored.", sample.bag.name)
    return None


def _renumber_class_marks(marks: dict[MarkRole, TileIndices], ignored: Tensor | None) -> dict[int, Tensor]:
    """Return the class `marks` as indices into the tiles that are not `ignored`."""
    class_marks = {
        role.class_index: torch.from_numpy(indices)
        for role, indices in marks.items()
        if role.class_index is not None
    }
    if ignored is not None:
        new_indices = (~ignored).cumsum(0) - 1
        class_marks = {key: new_indices[indices[~ignored[indices]]] for key, indices in class_marks.items()}
    return {key: indices for key, indices in sorted(class_marks.items()) if len(indices)}


def _remove_artifacts(features: Tensor, artifacts: TileDetectors | None) -> Tensor:
    return features if artifacts is None else features[(artifacts.compute_logits(features) <= 0).all(1)]


def _project_tiles(features: Tensor, projection: Tensor | None) -> Tensor:
    return features if projection is None else project_to_text_space(features, projection)
