"""Sampling and k-means that are deterministic and invariant to the order of the rows."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

ROWS_PER_CLUSTER = 128
MAX_ITERATIONS = 6
_CANDIDATE_COUNT = 24
_HASHED_COLUMN_COUNT = 32
_BLOCK_VALUE_COUNT = 2**22  # bounds the size of each temporary matrix


def sample_row_indices(rows: Tensor, max_count: int) -> Tensor:
    """Return the indices of at most `max_count` pseudo-random `rows` (N, d).

    The sample depends on a hash of each row, so it survives shuffling and rounding to float16.
    """
    for column_count in (_HASHED_COLUMN_COUNT, rows.shape[1]):
        blocks = rows[:, :column_count].split(_BLOCK_VALUE_COUNT // column_count)
        hashes = np.concatenate([_hash_rows(block) for block in blocks])
        order = np.argpartition(hashes, min(max_count, len(hashes) - 1))[: max_count + 1]
        order = order[hashes[order].argsort()]
        # Sparse rows can be equal in their first columns; a collision requires hashing all columns.
        if np.diff(hashes[order]).all():
            break
    return torch.from_numpy(order[:max_count]).to(rows.device)


def fit_kmeans(rows: Tensor, cluster_count: int) -> tuple[Tensor, Tensor]:
    """Cluster `rows` (N, d), and return the centers (M, d) and each row's cluster index (N,).

    No cluster is empty, so M is less than `cluster_count` when there are fewer distinct rows.
    """
    return fit_kmeans_batch([rows], cluster_count)[0]


def fit_kmeans_batch(matrices: Sequence[Tensor], cluster_count: int) -> list[tuple[Tensor, Tensor]]:
    """Return `fit_kmeans` of each of `matrices`. They are padded to one length, so they should be similar."""
    max_count = ROWS_PER_CLUSTER * cluster_count
    sample, is_sampled = _pad(
        [rows.index_select(0, sample_row_indices(rows, max_count)) for rows in matrices]
    )
    offsets = sample.sum(1, keepdim=True) / is_sampled.sum(1)[:, None, None]
    sample -= offsets  # centering prevents cancellation for features far from zero
    seed_row_count = max(256, cluster_count + min(3 * cluster_count, 3000))
    indices, is_used = _select_initial_centers(
        sample[:, :seed_row_count], is_sampled[:, :seed_row_count], cluster_count
    )
    centers, assignments = sample[torch.arange(len(sample))[:, None], indices], None
    for _ in range(MAX_ITERATIONS):
        previous, assignments = assignments, _assign_clusters(sample, is_sampled, centers, is_used, 0)
        if previous is not None and torch.equal(previous, assignments):
            break
        centers, is_used = _compute_centers(sample, assignments, centers.shape[1])
    rows, is_row = _pad(matrices)
    assignments = _assign_clusters(rows, is_row, centers, is_used, offsets)
    centers, is_used = _compute_centers(rows, assignments, centers.shape[1])
    assignments = (is_used.cumsum(1) - 1).gather(1, assignments * is_row)
    return list(
        zip(
            centers[is_used].split_with_sizes(is_used.sum(1).tolist()),
            assignments[is_row].split_with_sizes([len(rows) for rows in matrices]),
            strict=True,
        )
    )


def _pad(matrices: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return `matrices` as one tensor (B, N, d), without copying a single one, and its row mask (B, N)."""
    rows = matrices[0][None] if len(matrices) == 1 else pad_sequence(list(matrices), batch_first=True)
    lengths = torch.tensor([len(matrix) for matrix in matrices], device=rows.device)
    return rows, torch.arange(rows.shape[1], device=rows.device) < lengths[:, None]


def _hash_rows(rows: Tensor) -> NDArray[np.uint64]:
    bits = rows.half().cpu().numpy().view(np.uint16)
    hashes: NDArray[np.uint64] = np.einsum("nd,d->n", bits, _generate_random_integers(bits.shape[1]))
    return hashes


@lru_cache(maxsize=8)
def _generate_random_integers(count: int) -> NDArray[np.uint64]:
    # NumPy guarantees that the raw stream is stable across releases.
    return np.random.PCG64(0).random_raw(count)


def _select_initial_centers(rows: Tensor, is_row: Tensor, cluster_count: int) -> tuple[Tensor, Tensor]:
    """Return indices (B, M) into `rows` (B, N, d), chosen by greedy k-means++, and a mask of those in use."""
    distances = (rows @ rows.mT).cpu().numpy()
    squared_norms = distances.diagonal(axis1=1, axis2=2)[:, None].copy()
    distances *= -2  # in place, since the matrix of a large bank takes hundreds of megabytes
    distances += squared_norms
    distances += squared_norms.mT
    distances[(distances <= 1e-5 * squared_norms) | ~is_row.cpu().numpy()[:, None]] = 0
    batch, min_distances = np.arange(len(rows)), distances[:, 0]
    center_indices, is_used = [np.zeros_like(batch)], [batch >= 0]
    uniform_draws = _generate_random_integers(_CANDIDATE_COUNT * cluster_count) / 2**64
    for draws in uniform_draws.reshape(cluster_count, _CANDIDATE_COUNT)[1:]:
        cumulative = min_distances.cumsum(1, dtype=float)
        if not cumulative[:, -1].any():
            break
        candidates = (cumulative[:, None] < (draws * cumulative[:, -1:])[..., None]).sum(2)
        candidate_distances = np.minimum(min_distances[:, None], distances[batch[:, None], candidates])
        # Near ties go to the first candidate, so that rounding cannot make the choice depend on the batch.
        inertia = candidate_distances.sum(2, dtype=float)
        best = (inertia <= inertia.min(1, keepdims=True) * (1 + 1e-5)).argmax(1)
        center_indices.append(candidates[batch, best])
        is_used.append(cumulative[:, -1] > 0)
        min_distances = candidate_distances[batch, best]
    indices, mask = (
        torch.from_numpy(np.stack(columns, 1)).to(rows.device) for columns in (center_indices, is_used)
    )
    return indices, mask


def _assign_clusters(
    rows: Tensor, is_row: Tensor, centers: Tensor, is_used: Tensor, offsets: Tensor | float
) -> Tensor:
    """Return the index (B, N) of the nearest used one of `centers + offsets` (B, M, d), or M for padding."""
    bias = (centers * (centers / -2 - offsets)).sum(2).where(is_used, -torch.inf)[:, None]
    # BLAS is nearly twice as fast on contiguous columns in multiples of 16.
    padding = (0, -centers.shape[1] % 16)
    columns, bias = F.pad(centers.mT, padding).contiguous(), F.pad(bias, padding, value=-torch.inf)
    blocks = rows.split(max(1, _BLOCK_VALUE_COUNT // bias.numel()), 1)
    nearest = torch.cat([(block @ columns).add_(bias).max(2).indices for block in blocks], 1)
    return nearest.where(is_row, centers.shape[1])


def _compute_centers(rows: Tensor, assignments: Tensor, cluster_count: int) -> tuple[Tensor, Tensor]:
    """Return the mean (B, M, d) of `rows` in each cluster, and a mask (B, M) of the non-empty clusters."""
    shape = len(rows), cluster_count + 1  # padding has a cluster of its own
    keys = (assignments + shape[1] * torch.arange(len(rows), device=rows.device)[:, None]).flatten()
    counts = keys.bincount(minlength=shape[0] * shape[1])
    # One pass over the rows, and unlike index_add it sums in a deterministic order on a GPU.
    sums = F.embedding_bag(
        keys.argsort(stable=True), rows.flatten(0, 1), counts.cumsum(0) - counts, mode="sum"
    )
    means = sums.div_(counts.clamp_min(1)[:, None]).unflatten(0, shape)
    return means[:, :-1], counts.view(shape)[:, :-1] > 0
