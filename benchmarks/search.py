"""Search among 1,000,000 tiles: `python -m benchmarks.search`. It needs 2.4 GB of temporary disk space."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import dyko
from benchmarks.measurement import make_random_bag, measure_median_seconds, time_call
from benchmarks.tables import run_sections

SLIDE_COUNT, TILE_COUNT, MATCH_COUNT = 100, 10_000, 20


def write_cohort(directory):
    """Write slides whose columns are rotations of one bag's. Return the true matches of the first tile."""
    base = make_random_bag(TILE_COUNT).astype(np.float16)
    unit_rows = base.astype(np.float32)
    unit_rows /= np.linalg.norm(unit_rows, axis=1, keepdims=True)
    for index in range(SLIDE_COUNT):
        np.save(directory / f"{index}.npy", np.roll(base, index, axis=1))
    cosines = np.stack([unit_rows @ np.roll(unit_rows[0], -index) for index in range(SLIDE_COUNT)])
    return {divmod(int(index), TILE_COUNT) for index in np.argsort(-cosines, axis=None)[:MATCH_COUNT]}


def measure_search():
    """`dyko.search` on 100 slides of 10,000 random tiles of dimension 768."""
    with TemporaryDirectory() as name:
        os.environ["DYKO_CACHE"] = f"{name}/cache"
        directory = Path(name, "features")
        directory.mkdir()
        expected = write_cohort(directory)

        def search_first_tile():
            return dyko.search(directory, slide="0", tiles=0, count=MATCH_COUNT).tiles

        tiles, first_seconds = time_call(search_first_tile)
        found = set(zip(tiles["slide_id"].astype(int), tiles["tile_index"], strict=True))
        yield "First call, with indexing, s", {"Value": first_seconds}
        yield "Later calls, s", {"Value": measure_median_seconds(search_first_tile)}
        yield "Recall of the exact top 20", {"Value": len(found & expected) / MATCH_COUNT}


if __name__ == "__main__":
    run_sections(measure_search)
