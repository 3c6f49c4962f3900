"""Near-duplicate bags: copies in another precision, and rescans of one slide."""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

type Signatures = NDArray[np.float32] | Sequence[NDArray[np.float32]]

# Models store signatures, so their layout and the projection are a stored format: the tile count, the norm of
# the columns' standard deviations, the projected column means, and the projected standard deviations.
PROJECTION_DIM = 128
SIGNATURE_DIM = 2 + 2 * PROJECTION_DIM

BLOCK_VALUE_COUNT = 2**17  # fits in the CPU cache
BLOCK_PAIR_COUNT = 2**21
ROUNDING_SPREAD = 0.05  # of the mean's norm: gives a one-tile bag a tolerance that covers bfloat16
MAX_COPY_DISTANCE = 0.15  # in standard errors
MAX_RESCAN_DISTANCE = 0.5  # in standard deviations of the tiles
MAX_NEIGHBOR_RATIO = 0.4
NEIGHBOR_RANK = 3  # so that three scans of one slide do not hide each other
MIN_RESCAN_COHORT_SIZE = 8
MIN_RESAMPLED_COHORT_SIZE = 32  # in a smaller cohort, a homogeneous class looks like one slide resampled
SAMPLING_DISTANCE_RANGE = (0.7, 1.8)  # in standard errors: independent samples of one distribution


def compute_signature(features: NDArray[np.float32]) -> NDArray[np.float32]:
    """Summarize a bag for `find_near_duplicates`.

    Args:
        features: The bag's features (N, d), in any row order.

    Returns:
        The signature (`SIGNATURE_DIM`,).
    """
    tile_count, feature_dim = features.shape
    sums, squared_sums = np.zeros((2, feature_dim))
    step = max(1, BLOCK_VALUE_COUNT // feature_dim)
    for start in range(0, tile_count, step):
        offsets = features[start : start + step] - features[0]  # avoids cancellation in the variance
        sums += offsets.sum(0)
        squared_sums += np.einsum("ij,ij->j", offsets, offsets)
    mean_offset = sums / tile_count
    deviations = np.sqrt(np.maximum(squared_sums / tile_count - mean_offset**2, 0))
    parts = (
        [tile_count, np.linalg.norm(deviations)],
        _project_vector(features[0] + mean_offset),
        _project_vector(deviations),
    )
    return np.concatenate(parts).astype(np.float32)


def find_near_duplicates(
    signatures: Signatures, references: Signatures | None = None
) -> list[tuple[int, int]]:
    """Find the bags that are copies or rescans of one slide.

    A copy differs far less than two samples of the same tissue would. A rescan differs more, but far less
    than the tiles of either bag do, and far less than either bag differs from its other neighbors.

    Args:
        signatures: The signatures (n, `SIGNATURE_DIM`) of a whole cohort.
        references: Other signatures (m, `SIGNATURE_DIM`), such as those of a model's training bags.

    Returns:
        The sorted pairs of an index in `signatures` and an index in `references`. Without `references`,
        both indices are in `signatures`, and the first is the lower.
    """
    count = len(signatures)
    pool = np.array([*signatures, *(() if references is None else references)], np.float64)
    if len(pool) < 2:
        return []
    pairs = _find_pairs(pool)
    if references is None:
        return pairs
    return [(first, second - count) for first, second in pairs if first < count <= second]


def group_near_duplicates(
    signatures: Signatures, patient_ids: Sequence[object] | None = None
) -> NDArray[np.intp]:
    """Group the bags that must stay on one side of a split.

    Args:
        signatures: The signatures (n, `SIGNATURE_DIM`) of a whole cohort.
        patient_ids: The patient of each bag, if it is known.

    Returns:
        For each bag (n,), the lowest index of the bags that duplicates and patients link it to.
    """
    from scipy.cluster.hierarchy import DisjointSet  # slow to import

    groups = DisjointSet(range(len(signatures)))
    for pair in find_near_duplicates(signatures):
        groups.merge(*pair)
    first_indices: dict[object, int] = {}
    for index, patient_id in enumerate(() if patient_ids is None else patient_ids):
        groups.merge(index, first_indices.setdefault(patient_id, index))
    lowest_indices: dict[int, int] = {}
    return np.array([lowest_indices.setdefault(groups[index], index) for index in groups], np.intp)


def _project_vector(vector: NDArray[np.float64]) -> NDArray[np.float64]:
    """Fold `vector` to `PROJECTION_DIM` values with fixed random signs, which keeps distances on average."""
    bits = np.frombuffer(hashlib.shake_128(b"dyko signature").digest(len(vector)), np.uint8) & 1
    signed = np.where(bits, vector, -vector)
    return np.asarray(
        np.bincount(np.arange(len(vector)) % PROJECTION_DIM, signed, PROJECTION_DIM), np.float64
    )


def _find_pairs(signatures: NDArray[np.float64]) -> list[tuple[int, int]]:
    """Return the sorted pairs of near duplicates among two or more `signatures`."""
    tile_counts, spreads, vectors = signatures[:, 0], signatures[:, 1], signatures[:, 2:]
    # The variance of the means, and half as much of the standard deviations, as for a normal distribution.
    variances = 1.5 * spreads**2 + ROUNDING_SPREAD**2 * (vectors**2).sum(1)
    squared_errors = variances / tile_counts
    rank = min(NEIGHBOR_RANK, len(signatures) - 1)
    neighbors = np.empty((len(signatures), rank + 1), np.intp)  # including the bag itself
    pairs: set[tuple[int, int]] = set()
    for rows, squared_distances in _iterate_squared_distances(vectors):
        is_copy = squared_distances <= MAX_COPY_DISTANCE**2 * (squared_errors[rows, None] + squared_errors)
        offsets, columns = np.nonzero(is_copy)
        pairs.update(zip(rows[offsets].tolist(), columns.tolist(), strict=True))
        neighbors[rows] = np.argpartition(squared_distances, rank, axis=1)[:, : rank + 1]
    if len(signatures) >= MIN_RESCAN_COHORT_SIZE:
        pairs.update(_find_rescans(vectors, variances, squared_errors, neighbors))
    return sorted((first, second) for first, second in pairs if first < second)


def _find_rescans(
    vectors: NDArray[np.float64],
    variances: NDArray[np.float64],
    squared_errors: NDArray[np.float64],
    neighbors: NDArray[np.intp],
) -> Iterator[tuple[int, int]]:
    """Return the pairs of a bag and one of its nearest `neighbors` (n, k) that are unusually close."""
    squared_distances = ((vectors[:, None] - vectors[neighbors]) ** 2).sum(2)
    # An outlier's neighbors are all distant, so the typical bag's distance is a bound too.
    radii = np.minimum(squared_distances.max(1), np.median(squared_distances.max(1)))
    is_rescan = squared_distances < MAX_NEIGHBOR_RATIO**2 * np.minimum(radii[:, None], radii[neighbors])
    is_rescan &= squared_distances < MAX_RESCAN_DISTANCE**2 * np.minimum(
        variances[:, None], variances[neighbors]
    )
    if len(vectors) < MIN_RESAMPLED_COHORT_SIZE:
        low, high = np.multiply.outer(
            np.square(SAMPLING_DISTANCE_RANGE), squared_errors[:, None] + squared_errors[neighbors]
        )
        is_rescan &= (squared_distances < low) | (squared_distances > high)
    rows, offsets = np.nonzero(is_rescan)
    return zip(rows.tolist(), neighbors[rows, offsets].tolist(), strict=True)


def _iterate_squared_distances(
    vectors: NDArray[np.float64],
) -> Iterator[tuple[NDArray[np.intp], NDArray[np.float64]]]:
    """Yield blocks of row indices of `vectors` (n, k), each with its squared distances to all n rows."""
    centered = vectors - vectors.mean(0)
    squared_norms = (centered**2).sum(1)
    step = max(1, BLOCK_PAIR_COUNT // len(vectors))
    for start in range(0, len(vectors), step):
        rows = np.arange(start, min(start + step, len(vectors)))
        yield rows, np.maximum(squared_norms[rows, None] + squared_norms - 2 * centered[rows] @ centered.T, 0)
