"""Compare embedding with a baseline pipeline, on generated slides: `python -m benchmarks.embedding`.

Both embed the same tiles with DINOv2-small. dyko's time includes tissue detection and writing the file,
whereas the baseline is given the coordinates. Neither time includes loading the encoder.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.embedding_slides import generate_png, generate_svs
from benchmarks.measurement import get_peak_memory_mb, run_in_subprocess, time_call
from dyko.cohort.bag import Bag
from dyko.cohort.features import read_bag
from dyko.embedding.config import EmbedOptions, ExtractionConfig
from dyko.embedding.extraction import EncoderWorker
from dyko.embedding.inspection import inspect_slides
from dyko.embedding.job import ExtractionJob
from dyko.embedding.runner import JobRunner, LocalRunner, create_local_runner, run_jobs
from dyko.encoders.image import ImageEncoder, select_inference_dtype
from dyko.slides.opening import open_slide
from dyko.slides.tile_batches import read_batches
from dyko.slides.tiling import plan_tiles

MPP_BY_MAGNIFICATION = {"20×": 0.504, "40×": 0.252}
REAL_SLIDE_NAME = "CMU-1-Small-Region"
OPTIONS = EmbedOptions(encoder="dinov2-small")
CONFIG = ExtractionConfig.from_options(OPTIONS)
CPU = torch.device("cpu")


def generate_slide(tile_count: int, side_px: int, mpp: float) -> Path:
    """Return a slide of `side_px` and `mpp` with about `tile_count` tissue tiles."""
    return generate_svs(side_px, mpp, min(0.75, tile_count * (CONFIG.tiling.tile_um / mpp / side_px) ** 2))


def embed_slides(runner: JobRunner, paths: Sequence[Path], options: EmbedOptions = OPTIONS) -> list[Bag]:
    slides, _ = inspect_slides({str(index): path for index, path in enumerate(paths)}, options)
    config = replace(ExtractionConfig.from_options(options), revision=runner.revision)
    with tempfile.TemporaryDirectory() as directory:
        jobs = [
            ExtractionJob(name, slide, config, Path(directory, f"{name}.h5"), Path(directory, f"{name}.jpg"))
            for name, slide in slides.items()
        ]
        for _, result in run_jobs(runner, jobs):
            assert result.status == "done", result
        return [read_bag(job.feature_path) for job in jobs]


def find_real_slides() -> dict[str, Path]:
    """Return the real slide of `DYKO_DATA` by name, if that is set."""
    directory = os.environ.get("DYKO_DATA")
    return {REAL_SLIDE_NAME: Path(directory, "slides", f"{REAL_SLIDE_NAME}.svs")} if directory else {}


def compare_with_baseline(path: Path, bag: Bag) -> tuple[str, float]:
    """Embed the tiles of `bag` with the CPU baseline. Return a summary of the cosines, and its seconds."""
    # Imported here to keep them out of the memory measurement's subprocess.
    from transformers import AutoModel

    from benchmarks.embedding_baseline import TileDataset, extract_features

    model = AutoModel.from_pretrained(CONFIG.spec.source, dtype=torch.float32).eval()
    dataset = TileDataset(path, bag.coords, round(bag.tile_side), CONFIG.tiling.tile_px)
    expected, seconds = time_call(extract_features, lambda batch: model(batch).pooler_output, dataset)
    cosines = torch.cosine_similarity(torch.from_numpy(bag.features), torch.from_numpy(expected))
    return f"Cosine: minimum {cosines.min():.4f}, mean {cosines.mean():.5f}", seconds


def measure_embedding(side_px: int, tile_count: int) -> None:
    slides = {name: generate_slide(tile_count, side_px, mpp) for name, mpp in MPP_BY_MAGNIFICATION.items()}
    slides |= find_real_slides()
    print(f"Slide to features, {torch.get_num_threads()} cores, {select_inference_dtype(CPU)}")
    with create_local_runner(CONFIG.spec, "cpu") as runner:
        results = {name: time_call(embed_slides, runner, [path]) for name, path in slides.items()}
    for name, ([bag], seconds) in results.items():
        summary, baseline_seconds = compare_with_baseline(slides[name], bag)
        count = len(bag.features)
        print(
            f"  {name}: {count} tiles, {count / seconds:.1f} per second against "
            f"{count / baseline_seconds:.1f}: {baseline_seconds / seconds:.2f} times. {summary}"
        )


def report_fidelity(device: str) -> None:
    """Compare features of real tissue with the baseline's, at the resize factors of 20× and 40× scans."""
    for name, path in find_real_slides().items():
        for tile_um in (112, 128, 224, 256):
            with create_local_runner(CONFIG.spec, device) as runner:
                [bag] = embed_slides(runner, [path], OPTIONS.model_copy(update={"tile_um": tile_um}))
            summary, _ = compare_with_baseline(path, bag)
            print(f"  {name}, {len(bag.features)} tiles of {bag.tile_side:.0f} px. {summary}")


def measure_reading(side_px: int, tile_count: int) -> None:
    from benchmarks.embedding_baseline import TileDataset

    print("Reading only, tiles per second on one core")
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    for name, mpp in MPP_BY_MAGNIFICATION.items():
        path = generate_slide(4 * tile_count, side_px, mpp)
        with open_slide(path) as slide:
            grid = plan_tiles(slide, CONFIG.tiling)
        count = len(grid.coords)
        with open_slide(path) as slide:  # reopen, to start with an empty block cache
            batch_sizes = (len(batch.tiles) for batch in read_batches(slide, grid, 64))
            _, seconds = time_call(sum, batch_sizes, clock=time.process_time)
        images = map(TileDataset(path, grid.coords, grid.side_px, grid.tile_px).read_tile, range(count))
        _, baseline_seconds = time_call(all, images, clock=time.process_time)
        print(
            f"  {name}: {count} tiles, {count / seconds:.0f} against {count / baseline_seconds:.0f}: "
            f"{baseline_seconds / seconds:.1f} times"
        )
    torch.set_num_threads(thread_count)


class FirstPixelEncoder(ImageEncoder):
    """An encoder of negligible cost, which isolates the memory that depends on the slide's size."""

    feature_dim, revision = 3, "none"

    def __call__(self, tiles: torch.Tensor) -> torch.Tensor:
        return tiles[:, 0, 0].float()


def measure_slide_memory(path: Path) -> str:
    startup_mb = get_peak_memory_mb()
    worker = EncoderWorker(FirstPixelEncoder(), CPU, torch.get_num_threads())
    torch.set_num_threads(1)
    [bag] = embed_slides(LocalRunner([worker]), [path])
    return f"{len(bag.features):,} tiles, {get_peak_memory_mb():.0f} MB ({startup_mb:.0f} MB at startup)"


def measure_memory(side_px: int) -> None:
    print("Peak memory without the encoder, at one and at ten times the area")
    for name, generate, base_px in (("SVS", generate_svs, side_px), ("PNG", generate_png, side_px * 3 // 10)):
        for scaled_px in (base_px, round(base_px * 10**0.5)):
            path = generate(scaled_px, MPP_BY_MAGNIFICATION["40×"], 0.3)
            print(f"  {name}, {scaled_px:,} px: {run_in_subprocess(measure_slide_memory, path)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=20_000, help="the side of the slides, in pixels")
    parser.add_argument("--tiles", type=int, default=250, help="the approximate number of tiles to embed")
    parser.add_argument("--only", choices=["features", "fidelity", "reading", "memory"])
    args = parser.parse_args()
    if args.only in (None, "features"):
        measure_embedding(args.side, args.tiles)
    if args.only in (None, "fidelity"):
        report_fidelity("cpu")
    if args.only in (None, "reading"):
        measure_reading(args.side, args.tiles)
    if args.only in (None, "memory"):
        measure_memory(args.side)


if __name__ == "__main__":
    main()
