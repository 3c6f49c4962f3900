import numpy as np
import pandas as pd
import pytest

from tests.bags import make_planted_bags

CLASSES = ("normal", "tumor")


@pytest.fixture
def write_cohort(tmp_path, monkeypatch):
    """A function that writes `<name>/*.npy` and `<name>.csv`, and returns the table."""
    monkeypatch.chdir(tmp_path)

    def write_cohort(name, seed, shots=4, **options):
        (tmp_path / name).mkdir()
        bags, targets = make_planted_bags(shots=shots, seed=seed, **options)
        slide_ids = [f"{name}{index:02}" for index in range(len(bags))]
        for slide_id, bag in zip(slide_ids, bags, strict=True):
            np.save(f"{name}/{slide_id}.npy", bag)
        table = pd.DataFrame({"slide_id": slide_ids, "label": np.take(CLASSES, targets)})
        table["case_id"] = "case-" + table["slide_id"]
        table.to_csv(f"{name}.csv", index=False)
        return table

    return write_cohort
