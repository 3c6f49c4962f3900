"""Count the tissue, ink and glass tiles that each version of tissue detection keeps.

Run it as `DYKO_DATA=... python -m benchmarks.tissue`. Ink and the coverslip's edge come from HistoQC's masks.
They do not mark tissue, so the thumbnails' tissue and glass are model-labeled polygons. In the other images,
a tile's tissue fraction is measured at full resolution, which the detector never sees.
"""

import os
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from dyko.slides.opening import open_slide
from dyko.slides.tiling import TISSUE_DETECTORS, TilingConfig, compute_tile_offsets, plan_tiles

TILE_UM = 128
THUMBNAIL_MPP = 14
# Polygons, as x, y, x, y, ..., that lie inside the tissue, and ones that enclose all of it.
THUMBNAILS = {
    "black-ink": {
        "inner": [],
        "outer": [],
    },
    "red-ink": {
        "inner": [
            [185, 150, 350, 135, 400, 155, 730, 200, 715, 400, 730, 650, 540, 790, 560, 815, 450, 860,
             300, 835, 270, 740, 150, 640, 160, 480, 330, 380, 320, 270, 180, 300],
        ],
        "outer": [
            [145, 55, 220, 55, 240, 90, 330, 90, 400, 130, 790, 165, 760, 280, 740, 400, 760, 770, 640,
             800, 550, 860, 530, 925, 430, 925, 280, 860, 100, 860, 70, 660, 135, 480, 165, 390],
        ],
    },
    "coverslip-ihc": {
        "inner": [
            [655, 320, 700, 295, 780, 292, 790, 302, 850, 290, 858, 255, 885, 290, 870, 335, 810, 380,
             770, 395, 740, 355, 680, 355, 655, 350],
            [1005, 195, 1125, 192, 1148, 220, 1160, 290, 1130, 298, 1060, 268, 1045, 320, 1015, 335,
             1003, 280, 1020, 250, 995, 230],
        ],
        "outer": [
            [550, 452, 555, 385, 640, 345, 645, 295, 690, 270, 810, 275, 810, 232, 900, 240, 900, 350,
             800, 420, 770, 452],
            [940, 150, 990, 115, 1070, 125, 1180, 200, 1185, 320, 1020, 362, 985, 300],
            [1190, 165, 1260, 165, 1260, 195, 1190, 195],
        ],
    },
}  # fmt: skip


def rasterize_polygons(polygons, shape):
    mask = np.zeros(shape, np.uint8)
    for polygon in polygons:
        cv2.fillPoly(mask, [np.int32(polygon).reshape(-1, 2)], 1)
    return mask > 0


def count_kept_tiles(path, mpp, tile_um, classify_tile):
    """Return, by the class that `classify_tile` gives a tile's slices, the total and each version's count."""
    counts = defaultdict(lambda: np.zeros(1 + len(TISSUE_DETECTORS), int))
    with open_slide(path, mpp, override_mpp=True) as slide:
        grids = [
            plan_tiles(slide, TilingConfig(tile_um, 16, version=version)) for version in TISSUE_DETECTORS
        ]
        (width, height), side = slide.size, grids[0].side_px
    selections = [set(map(tuple, grid.coords.tolist())) for grid in grids]
    for y in compute_tile_offsets(height, side).tolist():
        for x in compute_tile_offsets(width, side).tolist():
            if name := classify_tile(np.s_[y : y + side, x : x + side]):
                counts[name] += [True, *((x, y) in selection for selection in selections)]
    return counts


def measure_thumbnail(directory, name, tile_um=TILE_UM):
    artifact = np.asarray(Image.open(directory / f"{name}-mask.png").convert("L")) > 127
    inner, outer = (rasterize_polygons(THUMBNAILS[name][key], artifact.shape) for key in ("inner", "outer"))

    def classify_tile(area):
        if inner[area].all() and not artifact[area].any():
            return "tissue"
        if not outer[area].any():
            return "ink or edge only" if artifact[area].mean() >= 0.25 else "glass only"
        return "ink on tissue" if artifact[area].mean() >= 0.5 else None

    return count_kept_tiles(directory / f"{name}.png", THUMBNAIL_MPP, tile_um, classify_tile)


def measure_image(path, mpp):
    with open_slide(path) as slide:
        pixels = cv2.blur(slide.read_overview(max(slide.size)), (3, 3))
    is_tissue = cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV)[..., 1] > 20  # a saturation of 8%

    def classify_tile(area):
        fraction = is_tissue[area].mean()
        return "tissue" if fraction >= 0.35 else "at most 10% tissue" if fraction <= 0.1 else None

    return count_kept_tiles(path, mpp, TILE_UM, classify_tile)


def print_rows(source, measurements):
    for name in sorted({name for counts in measurements for name in counts}):
        total, *kept_counts = sum(counts[name] for counts in measurements)
        print(f"| {source} | {name} | {total:,} |", *(f"{count / total:.1%} |" for count in kept_counts))


def main():
    root = Path(os.environ["DYKO_DATA"])
    print("| Images | Tiles | Count |", *(f"Kept by version {version} |" for version in TISSUE_DETECTORS))
    print("|---" * (3 + len(TISSUE_DETECTORS)) + "|")
    for name in THUMBNAILS:
        print_rows(name, [measure_thumbnail(root / "hard-inputs/thumbnails", name)])
    print_rows("slides", [measure_image(path, 0.5) for path in sorted(root.glob("slides/*.svs"))])
    for name, mpp in (("glas", 0.62), ("lung-fields", 0.5)):
        paths = sorted((root / name).rglob("*.jpg"))
        print_rows(name, [measure_image(path, mpp) for path in paths])


if __name__ == "__main__":
    main()
