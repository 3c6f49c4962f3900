"""Measure the fast mode's sensitivity to small lesions: `python -m benchmarks.embedding_fast`.

A slide is a composed disk of real benign colon tile features, with a square of cancer tiles at a random
position. Models are trained on all tiles of slides from `valid`, and tested on slides from `test`.
"""

import argparse

import numpy as np
import pandas as pd

import dyko
from benchmarks.cohorts import get_data_directory
from dyko.classifier.fast_mode import create_refinement
from dyko.embedding.refinement import encode_selectively
from dyko.slides.tiling import _sample_evenly

RADIUS_TILES = 25
LESION_SIDES = (1, 2, 3, 5)  # in tiles
SHOT_COUNT = 8
GRID_CELLS = np.argwhere(np.ones((2 * RADIUS_TILES, 2 * RADIUS_TILES)))
CELLS = GRID_CELLS[np.hypot(*(GRID_CELLS - RADIUS_TILES).T) < RADIUS_TILES]


def compose_slides(split, lesion_sides, rng):
    """Yield the features of a slide for each of `lesion_sides`, where 0 means no lesion."""
    directory = get_data_directory() / "colon-tiles"
    tiles = np.load(directory / f"{split}.npy").astype(np.float32)
    is_benign = pd.read_csv(directory / f"{split}.csv")["label"].to_numpy() == "benign"
    for side in lesion_sides:
        corner = rng.integers(RADIUS_TILES // 2, RADIUS_TILES * 3 // 2 - side, 2)
        in_lesion = ((corner <= CELLS) & (corner + side > CELLS)).all(1)
        features = rng.choice(tiles[is_benign], len(CELLS))
        features[in_lesion] = rng.choice(tiles[~is_benign], side**2, replace=False)
        yield features


def predict_each_way(model, refinement, features):
    """Return the probability of a lesion from each selection of `features`, and the fraction encoded."""
    counts = []

    def encode(indices):
        counts.append(len(indices))
        return indices, features[indices]

    _, fast_features = encode_selectively(CELLS.astype(float), encode, refinement)
    bags = {"all": features, "fast": fast_features, "sample": features[_sample_evenly(CELLS, sum(counts))]}
    return dict(zip(bags, model.predict_proba(list(bags.values()))[:, 1], strict=True)), sum(counts) / len(
        CELLS
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=3, help="the number of training sets")
    parser.add_argument("--slides", type=int, default=30, help="the test slides of each lesion size and draw")
    args = parser.parse_args()
    rng, rows, fractions = np.random.default_rng(0), [], []
    for _ in range(args.draws):
        sides = np.concatenate([np.zeros(SHOT_COUNT, int), np.resize(LESION_SIDES, SHOT_COUNT)])
        model = dyko.Classifier().fit(list(compose_slides("valid", sides, rng)), np.sign(sides))
        refinement, sides = create_refinement(model), np.repeat((0, *LESION_SIDES), args.slides)
        for side, features in zip(sides, compose_slides("test", sides, rng), strict=True):
            probabilities, fraction = predict_each_way(model, refinement, features)
            rows.append(probabilities | {"lesion side": side})
            fractions.append(fraction)
    print(f"The fast mode encodes {np.mean(fractions):.1%} of {len(CELLS):,} tiles, and so does the sample.")
    print("The fraction of slides that are called positive:")
    print((pd.DataFrame(rows).set_index("lesion side") > 0.5).groupby("lesion side").mean().round(2))


if __name__ == "__main__":
    main()
