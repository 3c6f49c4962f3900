"""Very large and very small inputs, and command latency: `python -m benchmarks.scale [SECTION...]`."""

import resource
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import dyko
from benchmarks.measurement import (
    get_peak_memory_mb,
    make_random_bag,
    measure_median_seconds,
    run_in_subprocess,
    time_call,
)
from benchmarks.tables import run_sections

EXECUTABLE = Path(sys.executable).with_name("dyko")
MEMORY_LIMIT_BYTES = 6 * 10**9


def time_fit(tile_count, feature_dim=768, class_count=2):
    bags = [make_random_bag(tile_count, feature_dim, seed) for seed in range(4 * class_count)]
    return time_call(dyko.Classifier(device="cpu").fit, bags, list(range(class_count)) * 4)


def run_command(*args, exit_code=0):
    process = subprocess.run([EXECUTABLE, *args], capture_output=True, text=True)
    assert process.returncode == exit_code, process.stderr


def _time_prediction(model, file):
    model = dyko.load(model, device="cpu")
    model.predict([make_random_bag(40)])
    baseline_mb, elapsed = get_peak_memory_mb(), time_call(model.predict, [file])[1]
    peak_in_bags = (get_peak_memory_mb() - baseline_mb) * 2**20 / file.stat().st_size
    return {"Seconds": f"{elapsed:.2f}", "Peak memory above start-up, in bags": f"{peak_in_bags:.2f}"}


def measure_large_bag():
    """Predicting one bag of width 768 from its file."""
    with TemporaryDirectory() as directory:
        model, file = Path(directory, "model.dyko"), Path(directory, "bag.npy")
        time_fit(1000)[0].save(model)
        for tile_count in (100_000, 1_000_000):
            np.save(file, make_random_bag(tile_count, seed=50))
            yield f"{tile_count:,} tiles", run_in_subprocess(_time_prediction, model, file)


def _time_training(files):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    elapsed = time_call(dyko.Classifier(device="cpu").fit, files, [0, 1] * (len(files) // 2))[1]
    return {"Seconds": f"{elapsed:.0f}", "Peak memory": f"{get_peak_memory_mb() / 1024:.1f} GiB"}


def measure_large_cohort():
    """Training under a memory limit of 6 GB. The files take 15 GB of disk."""
    with TemporaryDirectory() as directory:
        files, rows = [Path(directory, f"{index}.npy") for index in range(100)], make_random_bag(50_000)
        for seed, file in enumerate(files):
            np.save(file, rows + make_random_bag(1, seed=seed) / 8)
        yield "100 bags of 50,000 tiles", run_in_subprocess(_time_training, files)


def measure_shapes():
    """A fit at 4 shots, and a prediction."""
    time_fit(40)
    for tile_count, feature_dim, class_count in (
        (40, 768, 2),
        (40, 768, 25),
        (10_000, 768, 2),
        (10_000, 768, 12),
        (10_000, 768, 25),
        (10_000, 192, 2),
        (10_000, 2560, 2),
    ):
        model, elapsed = time_fit(tile_count, feature_dim, class_count)
        prediction_time = measure_median_seconds(
            model.predict_proba, [make_random_bag(tile_count, feature_dim, 500)], repeat_count=11
        )
        row = {"Fit, seconds": f"{elapsed:.2f}", "Prediction, ms": f"{1000 * prediction_time:.1f}"}
        yield f"{tile_count:,} tiles, width {feature_dim:,}, {class_count} classes", row


def measure_commands():
    """Whole commands, from start to exit."""
    rows = {
        "`import torch`, to compare": measure_median_seconds(
            subprocess.check_call, [sys.executable, "-c", "import torch"]
        ),
        "`dyko --help`": measure_median_seconds(run_command, "--help"),
        "A wrong path": measure_median_seconds(
            lambda: run_command("predict", "no-model", "no-slides", "-o", "x.csv", exit_code=2)
        ),
        "A wrong flag": measure_median_seconds(lambda: run_command("train", "--lables", exit_code=2)),
    }
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        features, model, labels = directory / "features", directory / "model.dyko", directory / "labels.csv"
        features.mkdir()
        for index in range(10_000):
            np.save(features / f"{index}.npy", make_random_bag(40, seed=index))
        labels.write_text("slide_id,label\n" + "".join(f"{index},{index % 2}\n" for index in range(8)))
        train_args = "train", features, "--labels", labels, "-o", model
        for title, args in {
            "`dyko train` on 8 of 10,000 files of 40 tiles": train_args,
            "`dyko predict` on one": ("predict", model, features / "0.npy", "-o", directory / "one.csv"),
            "`dyko predict` on all": ("predict", model, features, "-o", directory / "all.csv"),
            "`dyko check` on all": ("check", features),
        }.items():
            rows[title] = time_call(run_command, *args)[1]
    return ((title, {"Seconds": f"{elapsed:.2f}"}) for title, elapsed in rows.items())


if __name__ == "__main__":
    run_sections(measure_large_bag, measure_large_cohort, measure_shapes, measure_commands)
