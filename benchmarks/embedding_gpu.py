"""Compare embedding on a GPU with a baseline of TRIDENT's shape: `python -m benchmarks.embedding_gpu`.

dyko's time covers a cohort, from slides to feature files: tissue detection, checksums and previews included.
The baseline is given one slide's coordinates. Neither time includes loading the encoder. The ViT-L/16 has
random weights. To limit the cores, run under `taskset -c 0-3`.
"""

import argparse
import os
from pathlib import Path

import timm
import torch
from safetensors.torch import save_file

from benchmarks.embedding import MPP_BY_MAGNIFICATION, embed_slides, report_fidelity
from benchmarks.embedding_baseline import TileDataset, extract_features
from benchmarks.embedding_slides import generate_svs
from benchmarks.measurement import measure_median_seconds, time_call
from dyko.core.files import atomic_write, get_cache_directory
from dyko.core.streams import CUDA_PIPELINE_VARIABLE
from dyko.embedding.config import EmbedOptions, ExtractionConfig
from dyko.embedding.runner import create_local_runner

TISSUE_FRACTION = 0.6
# timm's architecture, and the operations of its unoptimized forward pass for one tile.
ENCODERS = {
    "ViT-L/16": ("vit_large_patch16_224", 123e9),
    "dinov2-small": ("vit_small_patch14_dinov2", 12.3e9),
}


def create_baseline_model(name: str, device: str) -> torch.nn.Module:
    with torch.device(device):
        return timm.create_model(ENCODERS[name][0], img_size=224, init_values=0.2, num_classes=0).eval()


def create_options(name: str, model: torch.nn.Module) -> EmbedOptions:
    """Return options for the encoder `name`. For the ViT-L, store the weights of `model` in UNI's layout."""
    if name == "dinov2-small":
        return EmbedOptions(encoder=name)
    path = get_cache_directory() / "benchmarks" / "vit-large" / "model.safetensors"
    if not path.exists():
        with atomic_write(path) as temporary_path:
            save_file(model.state_dict(), temporary_path)
    return EmbedOptions(encoder=f"uni={path.parent}")


def generate_slide(tile_count: int, tile_um: float, mpp: float) -> Path:
    return generate_svs(round((tile_count / TISSUE_FRACTION) ** 0.5 * tile_um / mpp), mpp, TISSUE_FRACTION)


def measure_peak_flops() -> float:
    matrix = torch.randn(8192, 8192, dtype=torch.float16, device="cuda")
    seconds = measure_median_seconds(lambda: ([matrix @ matrix for _ in range(4)], torch.cuda.synchronize()))
    return 4 * 2 * len(matrix) ** 3 / seconds


def measure_encoder(name: str, tile_count: int, slide_count: int, peak_flops: float, device: str) -> None:
    model = create_baseline_model(name, device)
    options = create_options(name, model)
    config = ExtractionConfig.from_options(options)
    for magnification, mpp in MPP_BY_MAGNIFICATION.items():
        path = generate_slide(tile_count, config.tiling.tile_um, mpp)
        with create_local_runner(config.spec, device) as runner:
            [bag], single_seconds = time_call(embed_slides, runner, [path], options)
            _, cohort_seconds = time_call(embed_slides, runner, [path] * slide_count, options)
        dataset = TileDataset(path, bag.coords, round(bag.tile_side), config.tiling.tile_px)
        _, baseline_seconds = time_call(extract_features, model, dataset, device)
        count = len(dataset)
        rate, baseline_rate = slide_count * count / cohort_seconds, count / baseline_seconds
        print(
            f"  {name}, {magnification}, {count:,} tiles a slide: {rate:.0f} per second "
            f"({count / single_seconds:.0f} for a lone slide) against {baseline_rate:.0f}: "
            f"{rate / baseline_rate:.1f} times, {rate * ENCODERS[name][1] / peak_flops:.0%} of the limit"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiles", type=int, default=10_000, help="the approximate tile count of a slide")
    parser.add_argument("--slides", type=int, default=6, help="the number of slides in the cohort")
    args = parser.parse_args()
    peak_flops = measure_peak_flops()
    print(f"{torch.cuda.get_device_name()}, {peak_flops / 1e12:.0f} TFLOP/s, {os.process_cpu_count()} cores")
    for value in ("0", "1"):
        os.environ[CUDA_PIPELINE_VARIABLE] = value
        print(f"{CUDA_PIPELINE_VARIABLE}={value}")
        for name in ENCODERS:
            measure_encoder(name, args.tiles, args.slides, peak_flops, "cuda:0")
        report_fidelity("cuda:0")


if __name__ == "__main__":
    main()
