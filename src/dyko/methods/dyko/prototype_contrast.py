"""The covariance of a bag's prototypes, which is invariant to a stain that shifts them all equally."""

import torch
from torch import Tensor

from dyko.methods.tile_features import PartitionBatch

BLOCK_VALUE_COUNT = 2**22  # bounds the size of the matrix of row products


def compute_contrasts(
    batch: PartitionBatch, metric: Tensor, reference: Tensor, offset_weight: float
) -> Tensor:
    """Return F (B, M + 1, d), with FᵀF the unit-norm square root of a bag's scatter matrix under `metric`.

    The first M rows belong to the prototypes. The last one adds the offset of the bag mean from `reference`,
    with the weight `offset_weight`.
    """
    rows = (batch.prototypes - batch.means[:, None]) * batch.fractions.sqrt()[..., None]
    rows = (torch.cat([rows, offset_weight * (batch.means - reference)[:, None]], 1) @ metric).double()
    eigenvalues, eigenvectors = torch.linalg.eigh(rows @ rows.mT)
    # The rows are linearly dependent, so one eigenvalue is rounding error, which the root would amplify.
    eigenvalues = eigenvalues.clamp_min(0)
    weights = (eigenvalues + 1e-3 * eigenvalues[:, -1:] + 1e-60) ** -0.25
    weights /= (eigenvalues * weights**2).norm(dim=1, keepdim=True).sqrt() + 1e-60
    contrasts: Tensor = (eigenvectors * weights[:, None] @ eigenvectors.mT @ rows).to(metric)
    return contrasts


def compute_contrast_kernel(left: Tensor, right: Tensor) -> Tensor:
    """Return ⟨FᵀF, GᵀG⟩ (m, n) for each F of `left` (m, R, d) and each G of `right` (n, S, d)."""
    columns = right.flatten(0, 1).T
    blocks = left.split(max(1, BLOCK_VALUE_COUNT // (left.shape[1] * columns.shape[1])))
    return torch.cat(
        [(block @ columns).square().sum(1).unflatten(1, right.shape[:2]).sum(2) for block in blocks]
    )
