"""Small cohorts: labels alone, or feature files to evaluate."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

import dyko
from dyko.cohort.labels import SlideLabels
from dyko.cohort.slide_table import SlideTable
from dyko.cohort.tables import write_table
from tests.bags import make_planted_bags


def make_labels(labels, patients=None, **columns):
    """Return `labels` for slides s000, s001 and so on. Without `patients`, each slide is a patient."""
    slide_ids = tuple(f"s{row:03}" for row in range(len(labels)))
    table = SlideTable("labels.csv", pd.DataFrame(columns, index=slide_ids, dtype=object), str, True)
    return SlideLabels(
        slide_ids, tuple(labels), tuple(map(str, patients or slide_ids)), "column", (), (), table
    )


@dataclass
class Cohort:
    directory: Path
    table: pd.DataFrame

    def __post_init__(self):
        self.features, self.labels, self.output = (
            self.directory / name for name in ("features", "labels.csv", "out")
        )
        self.features.mkdir(parents=True)
        self.write_labels()

    def write_labels(self, **columns):
        self.table = self.table.assign(**columns)
        write_table(self.labels, self.table)

    def write_features(self, slide_id, features):
        np.save(self.features / f"{slide_id}.npy", features)

    def evaluate(self, **options):
        options = {"methods": ["simpleshot"], "jobs": 1, **options}
        return dyko.evaluate(self.features, self.labels, options.pop("output", self.output), **options)

    @property
    def arguments(self):
        return "evaluate", self.features, "--labels", self.labels, "-o", self.output

    def read_output(self, name):
        return pd.read_csv(self.output / name, dtype={"shots": str}, keep_default_na=False)


def create_cohort(directory, patient_counts, classes="abcde", lesion_fraction=0.3, feature_dim=16):
    """Write `patient_counts` patients of each class to `directory`, with one slide each."""
    shots = max(patient_counts)
    bags, targets = make_planted_bags(len(patient_counts), shots, 20, feature_dim, lesion_fraction)
    indices = [index for index, target in enumerate(targets) if index % shots < patient_counts[target]]
    slide_ids = [f"s{row:03}" for row in range(len(indices))]
    table = {
        "slide_id": slide_ids,
        "label": [classes[targets[index]] for index in indices],
        "case_id": [f"p{slide_id}" for slide_id in slide_ids],
    }
    cohort = Cohort(directory, pd.DataFrame(table))
    for slide_id, index in zip(slide_ids, indices, strict=True):
        cohort.write_features(slide_id, bags[index])
    return cohort
