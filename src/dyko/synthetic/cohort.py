"""Write the demo's files: synthetic slides, labels, ground-truth lesions, and named tissue examples."""

import json
from itertools import product
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from tifffile import TiffWriter

from dyko.cohort.tables import write_table
from dyko.core.files import atomic_write
from dyko.core.progress import track_progress
from dyko.slides.regions import Points
from dyko.slides.slide import RGBImage
from dyko.synthetic.tissues import LESION_NAME, TISSUE_RENDERERS, draw_example, draw_section

MPP = 0.5
NORMAL_CLASS, LESION_CLASS = "normal", "tumour"
SLIDES_PER_CLASS, TRAINING_SLIDES_PER_CLASS, EXAMPLES_PER_TISSUE = 6, 4, 3
# Embedding dominates the demo's run time, so the training slides are smaller than the held-out slides.
TRAINING_SIZE_PX, HOLDOUT_SIZE_PX = (1568, 1120), (1792, 1344)


def write_cohort(directory: Path, *, overwrite: bool = False) -> None:
    """Write the synthetic cohort to `directory`, keeping existing files unless `overwrite` is set."""

    def should_write(path: Path) -> bool:
        return overwrite or not path.exists()

    slides = pd.DataFrame(
        {"slide_id": f"drawn-{number:02}", "label": label, "case_id": f"case-{number:02}"}
        for number, label in enumerate((NORMAL_CLASS, LESION_CLASS) * SLIDES_PER_CLASS, 1)
    )
    training_slides = slides.groupby("label").head(TRAINING_SLIDES_PER_CLASS)
    rows = track_progress(slides.to_numpy(), "Drawing slides", len(slides))
    for index, (slide_id, label, _) in enumerate(rows):
        if should_write(path := directory / "slides" / f"{slide_id}.tif"):
            size = TRAINING_SIZE_PX if index in training_slides.index else HOLDOUT_SIZE_PX
            rng = np.random.default_rng([0, index])
            pixels, contours = draw_section(rng, *size, has_lesion=label == LESION_CLASS)
            if contours:
                _write_lesion_geojson(directory / "lesions" / f"{slide_id}.geojson", contours)
            _write_pyramid(path, pixels)
    examples = pd.DataFrame(
        {"slide_id": f"{name.replace(' ', '-')}-{index + 1}", "label": name}
        for name, index in product(TISSUE_RENDERERS, range(EXAMPLES_PER_TISSUE))
    )
    for index, (slide_id, name) in enumerate(examples.to_numpy()):
        if should_write(path := directory / "examples" / f"{slide_id}.tif"):
            _write_pyramid(path, draw_example(np.random.default_rng([1, index]), name))
    for name, table in {"labels": slides, "training": training_slides, "examples": examples}.items():
        if should_write(path := directory / f"{name}.csv"):
            write_table(path, table)


def _write_pyramid(path: Path, pixels: RGBImage) -> None:
    with atomic_write(path) as temporary_path, TiffWriter(temporary_path) as tiff:
        for downsample in (1, 4):
            tiff.write(
                cv2.resize(pixels, None, fx=1 / downsample, fy=1 / downsample, interpolation=cv2.INTER_AREA),
                tile=(256, 256),
                compression="jpeg",
                compressionargs={"level": 88},
                subfiletype=int(downsample > 1),
                resolution=(1e4 / MPP / downsample,) * 2,
                resolutionunit="centimeter",
                description="Drawn by dyko. This is no real tissue.",
                metadata=None,
            )


def _write_lesion_geojson(path: Path, contours: list[Points]) -> None:
    polygons = [[[*contour.tolist(), contour[0].tolist()]] for contour in contours]
    feature = {
        "type": "Feature",
        "geometry": {"type": "MultiPolygon", "coordinates": polygons},
        "properties": {"objectType": "annotation", "classification": LESION_NAME},
    }
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(json.dumps({"type": "FeatureCollection", "features": [feature]}), "utf-8")
