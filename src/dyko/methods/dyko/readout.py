"""Logits from the pooled streams and the prototype contrast, by ridge regression around a prior."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dyko.methods.base import LabeledBags
from dyko.methods.dyko.kernel import BagEmbeddings, create_embeddings
from dyko.methods.dyko.prototype_contrast import compute_contrasts
from dyko.methods.dyko.ridge import compute_sample_weights, fit_calibrated_ridge
from dyko.methods.dyko.self_training import fit_self_training
from dyko.methods.dyko.settings import DefaultSettings
from dyko.methods.tile_features import PartitionBatch


class RidgeReadout(nn.Module):
    """A stream's logits are linear in the unit vector of (pooled − reference)·metric.

    The contrast's logits are Σ_s coefficients[s]·⟨FᵀF, F_sᵀF_s⟩ over the training bags s.
    """

    metric: Tensor  # (d, d)
    references: Tensor  # (S, d) each stream's training mean, at which the evidence is zero
    mean_reference: Tensor  # (d,) the training mean of the unadapted tiles
    directions: Tensor  # (S, C, d)
    contrast_rows: Tensor  # (R, d) the concatenated F of the training bags
    contrast_coefficients: Tensor  # (R, C)
    contrast_reference: Tensor  # (C,) the contrast's mean logits over the training bags
    bias: Tensor  # (C,)

    def __init__(self, feature_dim: int, class_count: int, settings: DefaultSettings) -> None:
        super().__init__()
        self.settings, stream_count = settings, 1 + settings.waki
        self.register_buffer("metric", torch.eye(feature_dim))
        self.register_buffer("references", torch.zeros(stream_count, feature_dim))
        self.register_buffer("mean_reference", torch.zeros(feature_dim))
        self.register_buffer("directions", torch.zeros(stream_count, class_count, feature_dim))
        self.register_buffer("contrast_rows", torch.zeros(0, feature_dim))
        self.register_buffer("contrast_coefficients", torch.zeros(0, class_count))
        self.register_buffer("contrast_reference", torch.zeros(class_count))
        self.register_buffer("bias", torch.zeros(class_count))

    def compute_stream_directions(self, pooled: Tensor) -> Tensor:
        """Return the directions (B, S, C, d) whose products with `pooled` − `references` are the logits."""
        norms: Tensor = ((pooled - self.references) @ self.metric).norm(dim=2).clamp_min(1e-30)
        return self.directions / norms[..., None, None]

    def compute_contrast_logits(self, batch: PartitionBatch) -> Tensor:
        """Return the logits (B, M + 1, C) of each prototype of `batch`, and lastly of the bag mean."""
        rows = compute_contrasts(batch, self.metric, self.mean_reference, self.settings.contrast_offset)
        logits = (rows @ self.contrast_rows.T).square() @ self.contrast_coefficients
        # The reference is split over the rows by squared norm, so zero contrast gives zero logits.
        shares = F.normalize(rows.square().sum(2, keepdim=True), p=1, dim=1, eps=1e-30)
        return logits - shares * self.contrast_reference

    def fit(
        self,
        training: LabeledBags,
        batch: PartitionBatch,
        pooled: Tensor,
        prior_directions: Tensor,
        kernel_weights: Tensor,
    ) -> Tensor:
        """Fit the readout, and return the training bags' held-out logits (n, C), NaN where there are none.

        Args:
            training: The n labeled bags.
            batch: Their partitions, followed by those of any unlabeled bags.
            pooled: The pooled streams (m, S, d) of the bags in `batch`.
            prior_directions: The expected direction (C, d) of each class in the visual stream.
            kernel_weights: The weight (S + 1,) of each stream and of the contrast.
        """
        settings, count = self.settings, len(training.labels)
        fractions = compute_sample_weights(training).to(pooled)
        self.references = torch.tensordot(fractions, pooled[:count], 1)
        self.mean_reference = fractions @ batch.means[:count]
        contrasts = compute_contrasts(batch, self.metric, self.mean_reference, settings.contrast_offset)
        bags = create_embeddings(pooled - self.references, contrasts, self.metric)
        prior_rms = (fractions @ (bags.offsets[:count, 0] @ prior_directions.T).square().mean(1)).sqrt()
        prior_directions = prior_directions * torch.where(
            prior_rms > 0, settings.prior_strength / prior_rms, 0
        )
        prior_scores = bags.offsets[:, 0] @ prior_directions.T
        kernel = bags.compute_kernel(kernel_weights)
        dual, bias, scale, holdout_logits = fit_calibrated_ridge(
            kernel[:count, :count], prior_scores[:count], training, settings
        )
        dual, bias = fit_self_training(kernel, prior_scores, training, dual, bias, settings)
        self._set_coefficients(bags, scale * dual, kernel_weights, fractions)
        self.directions[0] += scale * prior_directions
        self.bias = scale * bias + self.contrast_reference
        return holdout_logits

    def transform_logits(self, matrix: Tensor) -> None:
        """Multiply all logits by `matrix` (C, C) from the right."""
        self.directions = (matrix.T @ self.directions).contiguous()
        self.contrast_coefficients = self.contrast_coefficients @ matrix
        self.contrast_reference, self.bias = self.contrast_reference @ matrix, self.bias @ matrix

    def _set_coefficients(
        self, bags: BagEmbeddings, dual: Tensor, kernel_weights: Tensor, fractions: Tensor
    ) -> None:
        """Convert the `dual` coefficients (m, C) of `bags`. `fractions` (n,) weight the labeled ones."""
        points = bags.points * kernel_weights[:-1, None]
        self.directions = (dual.T @ points.transpose(0, 1) @ self.metric.T).contiguous()
        is_used = bags.contrasts.any(2) & (kernel_weights[-1] * dual).any(1, keepdim=True)
        self.contrast_rows = bags.contrasts[is_used]
        self.contrast_coefficients = kernel_weights[-1] * dual[is_used.nonzero()[:, 0]]
        # Σ_s fractions[s]·F_sᵀF_s is d × d, however many bags there are.
        rows = (bags.contrasts[: len(fractions)] * fractions.sqrt()[:, None, None]).flatten(0, 1)
        mean_products = (self.contrast_rows @ (rows.T @ rows) * self.contrast_rows).sum(1)
        self.contrast_reference = mean_products @ self.contrast_coefficients
