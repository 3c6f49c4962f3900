"""A small cohort of slide files with features. In a tumor slide, the top left tiles are the lesion."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

import dyko
from tests.bags import make_planted_bags
from tests.slides.slide_files import make_tissue, save_svs

TILE_PX, COLUMN_COUNT, ROW_COUNT = 128, 10, 6
SLIDES_PER_CLASS = 8
TRAINING_IDS = ("normal-0", "normal-1", "tumor-0", "tumor-1")


@dataclass(frozen=True)
class Cohort:
    slides: Path
    features: Path
    labels: Path
    training_labels: Path


def write_cohort(directory):
    """Write slides named `<class>-<number>`. Slides 6 and 7 of a class are of one patient."""
    cohort = Cohort(*(directory / name for name in ("slides", "features", "labels.csv", "training.csv")))
    coords = TILE_PX * np.array(list(np.ndindex(ROW_COUNT, COLUMN_COUNT)))[:, ::-1]
    rows = []
    for index, (features, target) in enumerate(zip(*make_planted_bags(shots=SLIDES_PER_CLASS), strict=True)):
        label, number = ("normal", "tumor")[target], index % SLIDES_PER_CLASS
        slide_id = f"{label}-{number}"
        dyko.write_bag(cohort.features / f"{slide_id}.h5", dyko.Bag(features, coords, tile_side=TILE_PX))
        pixels = make_tissue(ROW_COUNT * TILE_PX, COLUMN_COUNT * TILE_PX, seed=index)
        save_svs(cohort.slides / f"{slide_id}.svs", pixels)
        rows.append((slide_id, label, f"patient-{target}{min(number, 6)}"))
    table = pd.DataFrame(rows, columns=["slide_id", "label", "patient_id"])
    table.to_csv(cohort.labels, index=False)
    table[table["slide_id"].isin(TRAINING_IDS)].to_csv(cohort.training_labels, index=False)
    return cohort


def make_point(column, row):
    """Return a mark's geometry at the center of a tile."""
    return {"type": "MultiPoint", "coordinates": [[(column + 0.5) * TILE_PX, (row + 0.5) * TILE_PX]]}


def make_rectangle(left, top, right, bottom):
    """Return a mark's geometry. The edges are in tiles."""
    ring = [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]
    return {"type": "Polygon", "coordinates": [(TILE_PX * np.array(ring)).tolist()]}
