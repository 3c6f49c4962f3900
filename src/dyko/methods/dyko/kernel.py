"""The similarity between bags, from their pooled streams and their prototype contrast."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dyko.methods.dyko.prototype_contrast import compute_contrast_kernel, compute_contrasts
from dyko.methods.dyko.settings import DEFAULT_SETTINGS
from dyko.methods.dyko.tissue_metric import fit_tissue_metric
from dyko.methods.tile_features import BagSummary, stack_partitions


@dataclass(frozen=True)
class BagEmbeddings:
    """Bags as the readout sees them. Their kernel is a weighted sum of inner products."""

    offsets: Tensor  # (n, S, d) each pooled stream minus its reference, scaled to unit norm under the metric
    points: Tensor  # (n, S, d) the offsets times the metric
    contrasts: Tensor  # (n, M + 1, d)

    def compute_kernel(self, weights: Tensor) -> Tensor:
        """Return the kernel (n, n). `weights` (S + 1,) has the contrast's weight last."""
        kernel = (self.points * weights[:-1, None]).flatten(1) @ self.points.flatten(1).T
        if weights[-1]:
            kernel += weights[-1] * compute_contrast_kernel(self.contrasts, self.contrasts)
        return kernel


def create_embeddings(offsets: Tensor, contrasts: Tensor, metric: Tensor) -> BagEmbeddings:
    """Normalize the pooled `offsets` (n, S, d) under `metric`, and pair them with `contrasts`."""
    points = offsets @ metric
    norms = points.norm(dim=2, keepdim=True).clamp_min(1e-30)
    return BagEmbeddings(offsets / norms, points / norms, contrasts)


def compute_bag_kernel(summaries: Sequence[BagSummary]) -> Tensor:
    """Return the positive semidefinite kernel (n, n) of `summaries` under their own tissue metric."""
    settings, batch = DEFAULT_SETTINGS, stack_partitions([summary.partition for summary in summaries])
    metric, reference = fit_tissue_metric(summaries, None, settings), batch.means.mean(0)
    contrasts = compute_contrasts(batch, metric, reference, settings.contrast_offset)
    bags = create_embeddings((batch.means - reference)[:, None], contrasts, metric)
    return bags.compute_kernel(F.normalize(torch.tensor([1, settings.contrast_weight]).to(metric), 1, 0))
