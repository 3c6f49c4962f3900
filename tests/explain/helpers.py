"""Small synthetic bags whose class depends on a few lesion tiles, and slides that show those tiles."""

import json
import re
from base64 import b64decode
from io import BytesIO

import numpy as np
import pandas as pd
import tifffile
from imagecodecs import deflate_encode
from PIL import Image

from dyko import Bag, Classifier
from dyko.cohort.features import write_bag
from dyko.knowledge.examples import bank_from_examples

FEATURE_DIM = 16
TISSUE_MEANS = 6 * np.eye(FEATURE_DIM)[:4]  # the first is the background tissue
CLASSES = ("normal", "tumor")
GREEN = (0, 160, 0)


def make_features(tile_count, lesion_indices=(), tissue_index=1, seed=0):
    rows = TISSUE_MEANS[0] + np.random.default_rng(seed).normal(0, 0.3, (tile_count, FEATURE_DIM))
    rows[list(lesion_indices)] += TISSUE_MEANS[tissue_index] - TISSUE_MEANS[0]
    return rows.astype(np.float32)


def make_grid(column_count, row_count, side, corner=(0, 0)):
    return np.stack(np.meshgrid(range(column_count), range(row_count)), -1).reshape(-1, 2) * side + corner


def make_training_bags(class_count=2):
    """Return four bags of each class, interleaved. The first class has no lesion tiles."""
    return [
        Bag(
            make_features(48, range(4 * (i % class_count > 0)), i % class_count, 100 + i),
            make_grid(8, 6, 64),
            f"train-{i}",
        )
        for i in range(4 * class_count)
    ]


def fit_model(method="dyko", classes=CLASSES, names=("stroma", "carcinoma"), **settings):
    examples = [
        Bag(make_features(12, range(12), tissue_index, 50 + tissue_index))
        for tissue_index in range(len(names))
    ]
    bank = bank_from_examples(names, examples) if names else None
    model = Classifier(method, concepts=bank if method.startswith("dyko") else None, **settings)
    return model.fit(make_training_bags(len(classes)), list(classes) * 4)


def write_slide(path, size, mpp, square, description=None):
    """Write a white pyramid of any `size` with one green `square` (x, y, side)."""
    block_px = 512
    white_block = deflate_encode(np.full((block_px, block_px, 3), 255, np.uint8))

    def iter_blocks(width, height, x, y, side):
        for top in range(0, height, block_px):
            for left in range(0, width, block_px):
                if not (-side < x - left < block_px and -side < y - top < block_px):
                    yield white_block
                    continue
                pixels = np.full((block_px, block_px, 3), 255, np.uint8)
                pixels[max(0, y - top) : y - top + side, max(0, x - left) : x - left + side] = GREEN
                yield deflate_encode(pixels)

    path.parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(path) as tiff:
        for downsample in (1, 32) if max(size) > 10_000 else (1,):
            width, height, *level_square = (value // downsample for value in (*size, *square))
            scale = (
                {"resolution": (1e4 / mpp / downsample,) * 2, "resolutionunit": "centimeter"} if mpp else {}
            )
            tiff.write(
                iter_blocks(width, height, *level_square),
                shape=(height, width, 3),
                dtype=np.uint8,
                tile=(block_px, block_px),
                compression="zlib",
                subfiletype=int(downsample > 1),
                description=description,
                metadata=None,
                **scale,
            )
    return path


def read_tiles(geojson):
    """Return the corner, side and measurements of each tile in `geojson`."""
    rows = []
    for feature in json.loads(geojson.read_text())["features"]:
        if feature["properties"]["objectType"] == "tile":
            (x, y), (right, _), *_ = feature["geometry"]["coordinates"][0]
            rows.append({"x": x, "y": y, "side": right - x, **feature["properties"]["measurements"]})
    return pd.DataFrame(rows)


def write_features(directory, slide_id="case", lesion_indices=(9,), tissue_index=1, seed=0, **overrides):
    """Write a feature file of 8 × 6 tiles of 64 px."""
    fields = {"coords": make_grid(8, 6, 64), "tile_side": 64, "mpp": 0.5} | overrides
    write_bag(
        directory / f"{slide_id}.h5", Bag(make_features(48, lesion_indices, tissue_index, seed), **fields)
    )
    return directory


def extract_images(page):
    """Return the map images in `page` (the overview, then the overlays), and the tile images by index."""

    def decode_image(data):
        return np.asarray(Image.open(BytesIO(b64decode(data))).convert("RGBA"), int)

    images = re.findall(
        r'<image (?:id="(?:tile-(\d+)|overview)" )?[^>]*;base64,([^"]+)"', page.read_text("utf-8")
    )
    maps = (decode_image(data) for index, data in images if not index)
    return maps, {int(index): decode_image(data) for index, data in images if index}


def is_green(pixels):
    return pixels[..., 1] - pixels[..., [0, 2]].max(-1).astype(int) > GREEN[1] / 2


def is_orange(pixels):
    """Return a mask of the `pixels` that are orange and mostly opaque."""
    return (pixels[..., 0] - pixels[..., 2].astype(int) > 150) & (pixels[..., 3:] > 150).all(-1)


def get_bounding_box(mask):
    rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
    return np.array([columns[0], rows[0], columns[-1] + 1, rows[-1] + 1])
