"""Synthetic bags: a mixture of background clusters, an offset for each slide, and a planted lesion."""

import numpy as np

BACKGROUND_CLUSTER_COUNT = 4


def make_planted_bags(class_count=2, shots=4, tile_count=60, feature_dim=16, lesion_fraction=0.3, seed=0):
    """Return bags and their labels. A bag's first rows are its class's lesion; class 0 has no lesion."""
    cluster_count = BACKGROUND_CLUSTER_COUNT + class_count
    centers = 1.5 * np.random.default_rng(feature_dim).normal(size=(cluster_count, feature_dim))
    rng = np.random.default_rng(seed)
    bags, labels = [], []
    for label in np.repeat(range(class_count), shots).tolist():
        cluster_weights = rng.dirichlet([8] * BACKGROUND_CLUSTER_COUNT)
        assignments = rng.choice(BACKGROUND_CLUSTER_COUNT, tile_count, p=cluster_weights)
        if label:
            assignments[: max(1, round(lesion_fraction * tile_count))] = BACKGROUND_CLUSTER_COUNT + label
        noise = 0.5 * rng.normal(size=(tile_count, feature_dim))
        slide_offset = 0.1 * rng.normal(size=feature_dim)
        bags.append((centers[assignments] + noise + slide_offset + 1).astype(np.float32))
        labels.append(label)
    return bags, labels
