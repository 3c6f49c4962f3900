"""The review app on a slide of 100,000 × 100,000 px and on 5,000 slides: `python -m benchmarks.review`.

The server is a separate process, which the benchmark uses over HTTP and through Chromium. Linux only.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from itertools import chain, cycle, islice, repeat
from pathlib import Path

import numpy as np
import simplejpeg
import tifffile

import dyko
from benchmarks.measurement import make_random_bag, time_call
from dyko.synthetic.tissues import draw_section
from tests.browser import launch_chromium
from tests.review.client import AppClient, wait_until

SIDE_PX, BLOCK_PX, DOWNSAMPLES = 100_000, 256, (1, 4, 16, 64)
TILE_PX, FEATURE_DIM = 448, 384
REQUEST_COUNT, LABEL_COUNT = 1000, 16
TIME_FIRST_TILE = """() => Math.max(...performance.getEntriesByType("resource")
    .filter((entry) => entry.name.includes("/tiles/")).map((entry) => entry.responseEnd))"""
TIME_SCROLL_FRAMES = """async () => {
    const grid = document.querySelector(".virtual-grid"), durations = [];
    for (let frame = 0; frame < 120; frame++) {
        const start = performance.now();
        grid.scrollTop += 60;
        await new Promise(requestAnimationFrame);
        durations.push(performance.now() - start);
    }
    return durations;
}"""


def write_large_slide(path):
    """Write a pyramid whose blocks all point to a few JPEG streams, so that it takes megabytes to store."""
    pixels, _ = draw_section(np.random.default_rng(0), 6 * BLOCK_PX, 4 * BLOCK_PX, has_lesion=True)
    crops = (
        pixels[BLOCK_PX : 2 * BLOCK_PX, x : x + BLOCK_PX].copy() for x in range(BLOCK_PX, 1280, BLOCK_PX)
    )
    streams = [simplejpeg.encode_jpeg(crop, 85, colorsubsampling="420") for crop in crops]
    with tifffile.TiffWriter(path, bigtiff=True) as writer:
        for downsample in DOWNSAMPLES:
            side = SIDE_PX // downsample
            writer.write(
                islice(chain(streams, repeat(b"\0")), (-(-side // BLOCK_PX)) ** 2),
                shape=(side, side, 3),
                dtype=np.uint8,
                tile=(BLOCK_PX, BLOCK_PX),
                compression="jpeg",
                subfiletype=int(downsample > 1),
                resolution=(4e4 / downsample,) * 2,
                resolutionunit="centimeter",
                metadata=None,
            )
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for tag in [page.tags[name] for page in tiff.pages for name in ("TileOffsets", "TileByteCounts")]:
            tag.overwrite(list(islice(cycle(tag.value[: len(streams)]), tag.count)))


def write_features(directory, slide_count, tile_count):
    """Write `slide_count` bags, and a table that labels the first `LABEL_COUNT`."""
    columns = int(np.ceil(tile_count**0.5))
    coords = TILE_PX * np.transpose(np.divmod(np.arange(tile_count), columns))
    for index in range(slide_count):
        features = make_random_bag(tile_count, FEATURE_DIM, seed=index) + index % 2 / 10
        dyko.write_bag(directory / "features" / f"{index}.h5", dyko.Bag(features, coords, tile_side=TILE_PX))
    rows = "".join(f"{index},{'ab'[index % 2]}\n" for index in range(min(LABEL_COUNT, slide_count)))
    (directory / "labels.csv").write_text(f"slide_id,label\n{rows}")


@contextmanager
def start_server(directory, *arguments):
    """Yield a client of an idle server on `directory`, and a function that returns its memory in MB."""
    command = [sys.executable, "-c", "from dyko.cli.main import main; main()", "review", "features"]
    command += ["--labels", "labels.csv", "-o", "project", "--no-browser", *arguments]
    environment = os.environ | {"DYKO_CACHE": str(directory / "cache")}
    with subprocess.Popen(
        command, cwd=directory, env=environment, stdout=subprocess.PIPE, text=True
    ) as process:

        def read_memory_mb():
            return (
                int(Path(f"/proc/{process.pid}/status").read_text().partition("VmRSS:")[2].split()[0]) >> 10
            )

        try:
            app = AppClient(process.stdout.readline().split()[-1])
            while (
                not any(row["suggestion"] for row in app.read_state().slides.values())
                and len(app.slides) > LABEL_COUNT
            ):
                time.sleep(2)
            yield app.wait_until_idle(), read_memory_mb
        finally:
            process.terminate()


def measure_viewer(directory, chromium):
    (directory / "slides").mkdir(parents=True)
    write_large_slide(directory / "slides" / "0.tif")
    write_features(directory, 2, (SIDE_PX // TILE_PX) ** 2)
    with start_server(directory, "--slides", "slides") as (app, read_memory_mb):
        page = chromium.new_page(viewport={"width": 1440, "height": 900})
        page.goto(f"{app.url}#view=search")
        page.get_by_text("Find similar tissue").wait_for()
        start_ms = page.evaluate("() => { location.hash = 'slide=0'; return performance.now(); }")
        page.locator(".overlay-control").wait_for(timeout=120_000)
        overlay_ms = page.evaluate("performance.now()") - start_ms
        page.wait_for_timeout(3000)
        print(f"First view, until its last viewer tile: {page.evaluate(TIME_FIRST_TILE) - start_ms:.0f} ms")
        print(f"Evidence overlay of {(SIDE_PX // TILE_PX) ** 2:,} tiles: {overlay_ms:.0f} ms")
        page.close()

        rng, durations, memory = np.random.default_rng(0), [], [read_memory_mb()]
        for index in range(1, REQUEST_COUNT + 1):
            level = index % 8
            column, row = rng.integers(SIDE_PX // (512 << level), size=2)
            response, seconds = time_call(app.http.get, f"slides/0/tiles/{level}/{column}/{row}")
            response.raise_for_status()
            durations.append(1000 * seconds)
            if index % (REQUEST_COUNT // 2) == 0:
                memory.append(read_memory_mb())
        print(
            "Viewer tile: median {:.0f} ms, 95th percentile {:.0f} ms".format(
                *np.percentile(durations, (50, 95))
            )
        )
        print(f"Server memory before, halfway through and after {REQUEST_COUNT} tiles: {memory} MB")


def measure_cohort(directory, chromium, slide_count):
    write_features(directory, slide_count, 64)
    with start_server(directory) as (app, read_memory_mb):
        page = chromium.new_page(viewport={"width": 1440, "height": 900})
        _, seconds = time_call(lambda: (page.goto(app.url), page.locator(".slide-card").first.wait_for()))
        print(f"Page load with {slide_count:,} slides: {1000 * seconds:.0f} ms")
        print(f"Frame while scrolling: median {statistics.median(page.evaluate(TIME_SCROLL_FRAMES)):.0f} ms")
        status, model_seconds, cohort_seconds = page.locator(".model-status"), [], []
        for number, index in enumerate(range(LABEL_COUNT, LABEL_COUNT + 3), 2):
            start = time.perf_counter()
            app.save(f"slides/{index}/label", name="ab"[index % 2])
            wait_until(lambda number=number: f"Model {number}" in status.text_content())
            model_seconds.append(time.perf_counter() - start)
            wait_until(lambda: status.get_attribute("aria-busy") == "false")
            cohort_seconds.append(time.perf_counter() - start)
        print(f"From a label to the new model in the page: {statistics.median(model_seconds):.2f} s")
        print(f"From a label to all predictions: {statistics.median(cohort_seconds):.2f} s")
        print(f"Server memory: {read_memory_mb()} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slides", type=int, default=5000, help="the size of the cohort; 0 skips that part")
    slide_count = parser.parse_args().slides
    with tempfile.TemporaryDirectory() as directory, launch_chromium() as chromium:
        measure_viewer(Path(directory, "viewer"), chromium)
        if slide_count:
            measure_cohort(Path(directory, "cohort"), chromium, slide_count)


if __name__ == "__main__":
    main()
