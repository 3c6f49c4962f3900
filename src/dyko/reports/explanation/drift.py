"""Project the visual and the knowledge features of the same tiles onto one plane."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dyko.classifier.explanation import FloatArray

POINT_COUNT = 500  # of each stream, over the cohort


@dataclass(frozen=True, eq=False)
class DriftProjection:
    """The first two principal components of both streams, and how far the streams lie apart."""

    points: NDArray[np.float64]  # (2, n, 2) visual, then knowledge; from -1 to 1, on one scale for both axes
    explained_variance: float
    mean_cosine: float  # between a tile's two features
    centroid_distance: float  # between the streams' means


def sample_stream_features(stream_features: Mapping[str, FloatArray], slide_count: int) -> FloatArray | None:
    """Return a slide's part (2, n, d) of a sample over `slide_count` slides, or None for a single stream."""
    if "knowledge" not in stream_features:
        return None
    row_count = -(-POINT_COUNT // slide_count)
    return np.stack([stream_features[name][:row_count] for name in ("visual", "knowledge")])


def project_streams(samples: Sequence[FloatArray]) -> DriftProjection | None:
    """Apply PCA to `samples` at unit length, since concepts are compared by cosine."""
    if not samples:
        return None
    features = np.concatenate(samples, axis=1, dtype=np.float64)
    features = features[:, :: max(1, features.shape[1] // POINT_COUNT)]
    features /= np.linalg.norm(features, axis=2, keepdims=True) + 1e-30
    centered = (features - features.mean((0, 1))).reshape(-1, features.shape[2])
    # The size of the Gram matrix does not depend on the feature dimension.
    eigenvalues, eigenvectors = np.linalg.eigh(centered @ centered.T)
    points = eigenvectors[:, [-1, -2]] * np.sqrt(np.abs(eigenvalues[[-1, -2]]))
    points -= (points.min(0) + points.max(0)) / 2
    return DriftProjection(
        points.reshape(2, -1, 2) / (np.abs(points).max() + 1e-30),
        float(eigenvalues[-2:].sum() / (eigenvalues.sum() + 1e-30)),
        float((features[0] * features[1]).sum(1).mean()),
        float(np.linalg.norm(features[0].mean(0) - features[1].mean(0))),
    )
