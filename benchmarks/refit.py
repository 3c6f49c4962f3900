"""How long a refit and new predictions take, once the summaries of the feature files are cached.

    python -m benchmarks.refit [--slides N] [--tiles N] [--width N]

Each step opens the files again, as a command does. The files take 4 bytes a value, 15 GB by default.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

import dyko
from benchmarks.measurement import make_random_bag

TRAINING_COUNT = 32


def write_cohort(directory, slide_count, tile_count, feature_dim):
    """Write files whose odd slides differ in half of their tiles. The first 1% of each are an artifact."""
    class_offset, artifact_offset = np.random.default_rng(0).standard_normal((2, feature_dim), np.float32)
    paths = [directory / f"{index}.h5" for index in range(slide_count)]
    for index, path in enumerate(paths):
        features = make_random_bag(tile_count, feature_dim, index)
        features[tile_count // 2 :] += index % 2 * class_offset / 2
        features[: tile_count // 100] += artifact_offset
        dyko.write_bag(path, dyko.Bag(features))
    return paths


def report_duration(description, function, *args, **kwargs):
    start, cpu_start = time.perf_counter(), time.process_time()
    result = function(*args, **kwargs)
    print(
        f"{description:<50}{time.perf_counter() - start:7.2f} s{time.process_time() - cpu_start:7.2f} CPU s"
    )
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slides", type=int, default=500)
    parser.add_argument("--tiles", type=int, default=10_000)
    parser.add_argument("--width", type=int, default=768)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        paths = write_cohort(Path(directory), arguments.slides, arguments.tiles, arguments.width)
        labels, model = np.arange(TRAINING_COUNT) % 2, dyko.Classifier(device="cpu")
        report_duration("First fit", model.fit, paths[: TRAINING_COUNT - 1], labels[:-1])
        report_duration(f"First predictions for {len(paths)} slides", model.assess_many, paths)
        changes = {
            "label": None,
            "class mark": {"1": [arguments.tiles - 1]},
            "concept mark": {"stroma": [arguments.tiles - 1]},
            "Ignore* mark": {"Ignore*": np.arange(arguments.tiles // 100)},
        }
        for change, marks in changes.items():
            annotations = [None] * (TRAINING_COUNT - 1) + [marks]
            report_duration(
                f"Refit after one more {change}",
                model.fit,
                paths[:TRAINING_COUNT],
                labels,
                annotations=annotations,
            )
            report_duration(f"  predictions for {len(paths)} slides", model.assess_many, paths)


if __name__ == "__main__":
    main()
