"""Explaining a large generated slide, beside predicting it: `python -m benchmarks.explaining`.

Both commands start from the feature file, with the model loaded. Each figure is the median of three runs.
With `--size FEATURES SLIDES LABELS`, it measures the size of a report on real slides instead.
"""

import argparse
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

import dyko
from benchmarks import embedding_slides
from dyko.cohort.features import write_bag
from dyko.reports.explanation.slide_view import SlideView
from tests.browser import open_browser

FEATURE_DIM, TILE_PX, MPP, TISSUE_FRACTION = 768, 224, 0.5, 0.7
TISSUE_TYPE_COUNT = 12  # the last is the lesion
REPORT_SLIDE_COUNT, SHOT_COUNT = 56, 4
WAIT_FOR_FRAME = "new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)))"


def make_bag(tile_count: int, seed: int, has_lesion: bool) -> tuple[dyko.Bag, int]:
    """Return a disk of `tile_count` tiles in noisy patches of tissue types, and its slide's side in px."""
    rng, grid_size = np.random.default_rng(seed), int(np.ceil((tile_count / TISSUE_FRACTION) ** 0.5))
    cells = np.indices((grid_size, grid_size)).reshape(2, -1).T
    tissue_indices = np.sort(np.hypot(*(cells + 0.5 - grid_size / 2).T).argsort(kind="stable")[:tile_count])
    fields = cv2.resize(rng.normal(size=(24, 24, TISSUE_TYPE_COUNT - 1 + has_lesion)), (grid_size, grid_size))
    tissue_types = (fields + rng.normal(0, 0.2, fields.shape)).argmax(2).ravel()[tissue_indices]
    type_means = np.random.default_rng(0).standard_normal((TISSUE_TYPE_COUNT, FEATURE_DIM), np.float32)
    features = type_means[tissue_types] + rng.standard_normal((tile_count, FEATURE_DIM), np.float32)
    coords = cells[tissue_indices, ::-1] * TILE_PX
    return dyko.Bag(features, coords, tile_side=TILE_PX, mpp=MPP), grid_size * TILE_PX


def measure_seconds(function: Callable) -> np.ndarray:
    """Return the median wall-clock and CPU seconds of `function`."""
    runs = []
    for _ in range(3):
        start = np.array([time.perf_counter(), time.process_time()])
        function()
        runs.append([time.perf_counter(), time.process_time()] - start)
    return np.median(runs, 0)


def time_page(path: Path) -> None:
    print(f"\nThe page has {path.stat().st_size / 1e6:.1f} MB.\n\n| In Chromium | Seconds |\n|---|---|")
    with open_browser(path) as session:
        page = session.page
        steps = {
            "Open": page.reload,
            "Change the overlay": lambda: [page.select_option("#overlay", index=i) for i in (1, 0)],
            "Zoom": lambda: page.dispatch_event("#zoom-in", "click"),
            "Show one prototype": lambda: page.locator("[data-prototype]").first.dispatch_event("click"),
        }
        for name, step in steps.items():
            wall_seconds, _ = measure_seconds(lambda step=step: (step(), page.evaluate(WAIT_FOR_FRAME)))
            print(f"| {name} | {wall_seconds:.2f} |")
    assert session.errors == []


def write_cohort_report(features: Path, slides: Path, labels: Path, directory: Path) -> Path:
    """Train on the first slides of each class in `labels`, and explain the first slides of `features`."""
    table = pd.read_csv(labels)
    training = table.groupby("label").head(SHOT_COUNT)
    for name, slide_ids in (
        ("training", training["slide_id"]),
        ("input", table["slide_id"][:REPORT_SLIDE_COUNT]),
    ):
        (directory / name).mkdir(parents=True)
        for slide_id in slide_ids:
            shutil.copy(features / f"{slide_id}.h5", directory / name)
    model = dyko.train(directory / "training", training, directory / "model.dyko")
    options = {"slides": slides, "training": directory / "training", "labels": table[:REPORT_SLIDE_COUNT]}
    result = dyko.explain(model, directory / "input", directory / "report", **options)
    assert not result.pixel_errors
    return result.page.parent


def print_report_size(report_directory: Path) -> None:
    byte_counts = Counter()
    for file in report_directory.rglob("*.*"):
        byte_counts[file.suffix] += file.stat().st_size
    print(f"| Files for {REPORT_SLIDE_COUNT} slides | MB |\n|---|---|")
    for name, byte_count in (
        *byte_counts.most_common(),
        ("All (the target is under 20)", byte_counts.total()),
    ):
        print(f"| {name} | {byte_count / 1e6:.1f} |")


def time_large_slide(tile_count: int) -> None:
    model = dyko.Classifier(device="cpu").fit(
        [make_bag(1000, seed, bool(seed % 2))[0] for seed in range(2, 10)], ["normal", "tumor"] * 4
    )
    bag, side = make_bag(tile_count, 1, has_lesion=True)
    slide = embedding_slides.generate_svs(side, MPP, TISSUE_FRACTION)
    view = SlideView.from_bag(bag, model.classes_, model.explain(bag))
    with tempfile.TemporaryDirectory() as name:
        file, output = Path(name, f"{slide.stem}.h5"), Path(name, "output")
        write_bag(file, bag)
        predict_seconds = measure_seconds(lambda: dyko.predict(model, file, output / "predict.csv"))
        read_seconds = measure_seconds(lambda: view.load_pixels(bag, slide))
        explain_seconds = measure_seconds(lambda: dyko.explain(model, file, output, slides=slide))
        relative_cost = (explain_seconds - read_seconds) / predict_seconds
        rows = {
            "`dyko predict`": predict_seconds,
            "`dyko explain --slides`": explain_seconds,
            "Of that, reading the overview and the tiles shown": read_seconds,
            "The rest, in predictions (the target is under 20)": relative_cost,
        }
        print(f"| {tile_count:,} tiles of width {FEATURE_DIM} | Seconds | CPU seconds |\n|---|---|---|")
        for title, (wall_seconds, cpu_seconds) in rows.items():
            print(f"| {title} | {wall_seconds:.2f} | {cpu_seconds:.2f} |")
        time_page(output / "explanations" / f"{slide.stem}.html")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiles", type=int, default=100_000)
    parser.add_argument("--size", type=Path, nargs=3, metavar=("FEATURES", "SLIDES", "LABELS"))
    arguments = parser.parse_args()
    if arguments.size is None:
        time_large_slide(arguments.tiles)
    else:
        with tempfile.TemporaryDirectory() as name:
            print_report_size(write_cohort_report(*arguments.size, Path(name)))


if __name__ == "__main__":
    main()
